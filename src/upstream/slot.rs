//! A key's Cluster slot. A hit needs it twice, so the checksum takes four bytes at a step.

pub const SLOTS: usize = 1 << 14;

/// The CRC16 (XMODEM) of each byte when it is followed by 0 to 3 zero bytes.
static CRC: [[u16; 256]; 4] = {
    let (mut tables, mut byte) = ([[0; 256]; 4], 0);
    while byte < 256 {
        let (mut crc, mut bit) = ((byte as u16) << 8, 0);
        while bit < 32 {
            crc = crc << 1 ^ if crc >> 15 == 1 { 0x1021 } else { 0 };
            tables[bit / 8][byte] = crc;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

pub fn slot_of(key: &[u8]) -> u16 {
    let (steps, rest) = hash_tag(key).unwrap_or(key).as_chunks();
    let of = |zeros: usize, byte: u8| CRC[zeros][usize::from(byte)];
    let crc = steps.iter().fold(0_u16, |crc, &[a, b, c, d]| {
        let [high, low] = crc.to_be_bytes();
        of(3, a ^ high) ^ of(2, b ^ low) ^ of(1, c) ^ of(0, d)
    });
    rest.iter().fold(crc, |crc, byte| crc << 8 ^ of(0, byte ^ (crc >> 8) as u8)) % SLOTS as u16
}

fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr::memchr(b'{', key)? + 1..];
    Some(&rest[..memchr::memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_another_implementation(key in "[ab{}]{0,9}|.{0,40}") {
            prop_assert_eq!(slot_of(key.as_bytes()), redis_protocol::redis_keyslot(key.as_bytes()));
        }
    }
}
