//! Keys that differ only in their ids behave alike, so what is learned is kept per shape.

pub const LONGEST_SHAPE: usize = 128;

/// Replaces `out` with the key's shape: `post:17` becomes `post:{n}`, and a hash becomes `{h}`.
pub fn shape_of(mut key: &[u8], out: &mut Vec<u8>) {
    out.clear();
    while !key.is_empty() && out.len() < LONGEST_SHAPE {
        let word_len = key.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let taken = if starts_with_uuid(key) { 36 } else { word_len.max(1) };
        let (word, rest) = key.split_at(taken);
        if taken > word_len.max(1) || is_hash(word) {
            out.extend_from_slice(b"{h}");
        } else {
            for run in word.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).take(LONGEST_SHAPE) {
                out.extend_from_slice(if run[0].is_ascii_digit() {
                    b"{n}"
                } else {
                    &run[..run.len().min(LONGEST_SHAPE)]
                });
            }
        }
        key = rest;
    }
    out.truncate(LONGEST_SHAPE);
}

fn starts_with_uuid(text: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| {
        if [8, 13, 18, 23].contains(&at) { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    text.get(..36).is_some_and(|start| start.iter().enumerate().all(fits))
}

fn is_hash(word: &[u8]) -> bool {
    let digits = word.iter().filter(|byte| byte.is_ascii_digit()).count();
    let is_hex = || word.iter().all(u8::is_ascii_hexdigit);
    digits < word.len()
        && ((word.len() >= 8 && is_hex()) || (word.len() >= 16 && digits > 0) || word.len() >= 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_hashes_collapse() {
        for (key, shape) in [
            ("post:17", "post:{n}"),
            (":1:v2.user42", ":{n}:v{n}.user{n}"),
            ("page:9e107d9d372bb6826bd81d3542a419d6", "page:{h}"),
            ("u:12345678-aaaa-4bbb-8ccc-123456789012:bio", "u:{h}:bio"),
            ("feed:home", "feed:home"),
        ] {
            let mut out = Vec::new();
            shape_of(key.as_bytes(), &mut out);
            assert_eq!(String::from_utf8_lossy(&out), shape);
        }
    }
}
