//! What a lease's key in Redis says.

use crate::protect::envelope::UnixMillis;

/// `1:<started>:<length>:<nils>:<token>:<epoch>:<overwrites>`. The first release wrote no more than
/// the nils, and ignores the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub started: UnixMillis,
    pub length_ms: u64,
    pub nils: u32,
    /// Identifies the holder, who alone may release it. It is zero in a record of the first release.
    pub token: u64,
    /// Names the lease through all its takeovers. It has the bit [`WON_BY_EXISTS`] if an `EXISTS` won it.
    pub epoch: u64,
    /// A value that appears meanwhile may be an old row, which this lease's fill will replace.
    pub overwrites: bool,
}

/// What Redis was seen to have under a lease's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Absent,
    /// The key was deleted during its lease.
    Void,
    Taken(Record),
    /// Redis did not say, or a later release wrote it.
    Unknown,
}

pub const VOID: &[u8] = b"1:void";
/// No token has this bit, and earlier releases pass an epoch on without looking into it.
pub const WON_BY_EXISTS: u64 = 1 << 62;

impl Record {
    pub fn is_won_by_exists(&self) -> bool {
        self.epoch & WON_BY_EXISTS != 0
    }

    /// Gives back the very bytes that it was decoded from, so that Redis can compare them.
    pub fn encode(&self) -> Vec<u8> {
        let Self { started, length_ms, nils, token, epoch, overwrites } = *self;
        let (mut out, mut digits) = (Vec::with_capacity(80), itoa::Buffer::new());
        out.push(b'1');
        let fields = [started.0, length_ms, nils.into(), token, epoch, overwrites.into()];
        for field in &fields[..if token == 0 { 3 } else { 6 }] {
            out.push(b':');
            out.extend_from_slice(digits.format(*field).as_bytes());
        }
        out
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(bytes).ok()?.strip_prefix("1:")?.split(':');
        let mut next = || fields.next()?.parse::<u64>().ok();
        let (started, length_ms, nils) = (next()?, next()?, next()?.try_into().ok()?);
        let (token, epoch, overwrites) = (next().unwrap_or(0), next().unwrap_or(started), next() == Some(1));
        let record = Self { started: UnixMillis(started), length_ms, nils, token, epoch, overwrites };
        (record.encode() == bytes).then_some(record)
    }
}

impl Seen {
    pub fn decode(bytes: &[u8]) -> Self {
        if bytes == VOID { Self::Void } else { Record::decode(bytes).map_or(Self::Unknown, Self::Taken) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_of_both_releases_round_trip() {
        for (bytes, token, epoch) in [(&b"1:17:5000:2"[..], 0, 17), (b"1:17:5000:2:9:8:0", 9, 8)] {
            let record =
                Record { started: UnixMillis(17), length_ms: 5000, nils: 2, token, epoch, overwrites: false };
            assert_eq!((Seen::decode(bytes), record.encode()), (Seen::Taken(record), bytes.to_vec()));
        }
    }

    #[test]
    fn junk_holds_nobody() {
        let seen = [VOID, b"2:1:1:1", b"", b"1:01:1:1", b"1:1:1:1:1"].map(Seen::decode);
        assert_eq!(seen, [Seen::Void, Seen::Unknown, Seen::Unknown, Seen::Unknown, Seen::Unknown]);
    }
}
