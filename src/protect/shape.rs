//! Keys that differ only in their ids behave alike, so what is learned is kept per shape.

pub const LONGEST_SHAPE: usize = 128;

/// Replaces `out` with the key's shape: `post:17` becomes `post:{n}`, and a digest or a UUID becomes `{h}`.
pub fn shape_of(mut key: &[u8], out: &mut Vec<u8>) {
    out.clear();
    while let [first, ..] = key
        && out.len() < LONGEST_SHAPE
    {
        let (length, kinds) = first_word(key);
        let (word, rest) = key.split_at(length.max(1));
        key = rest;
        if length == 0 {
            out.push(*first);
        } else if let Some(rest) = after_uuid(word, kinds, rest) {
            out.extend_from_slice(b"{h}");
            key = rest;
        } else if kinds == DIGIT {
            out.extend_from_slice(b"{n}");
        } else if length >= 8 && kinds & OTHER_LETTER == 0
            || length >= 16 && kinds & DIGIT != 0
            || length >= 32
        {
            out.extend_from_slice(b"{h}");
        } else if kinds & DIGIT == 0 {
            out.extend_from_slice(word);
        } else {
            for run in word.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
                out.extend_from_slice(if run[0].is_ascii_digit() { b"{n}" } else { run });
            }
        }
    }
    out.truncate(LONGEST_SHAPE);
}

const DIGIT: u8 = 1;
const HEX_LETTER: u8 = 2;
const OTHER_LETTER: u8 = 4;

/// The kind of each byte, or 0 if it is neither a letter nor a digit.
static KINDS: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = match byte as u8 {
            b'0'..=b'9' => DIGIT,
            b'a'..=b'f' | b'A'..=b'F' => HEX_LETTER,
            b'g'..=b'z' | b'G'..=b'Z' => OTHER_LETTER,
            _ => 0,
        };
        byte += 1;
    }
    table
};

/// How many letters and digits the text starts with, and which kinds they are.
#[inline]
fn first_word(text: &[u8]) -> (usize, u8) {
    let kinds = text.iter().map(|byte| KINDS[usize::from(*byte)]).take_while(|kind| *kind != 0);
    kinds.fold((0, 0), |(length, all), kind| (length + 1, all | kind))
}

/// Returns what follows the UUID, if `word` begins one.
#[inline]
fn after_uuid<'k>(word: &[u8], kinds: u8, rest: &'k [u8]) -> Option<&'k [u8]> {
    let (tail, after) = rest.split_at_checked(28).filter(|_| word.len() == 8 && kinds & OTHER_LETTER == 0)?;
    let fits = |(at, byte): (usize, &u8)| {
        if at % 5 == 0 && at <= 15 { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    tail.iter().enumerate().all(fits).then_some(after)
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
