//! Commands typed as a line of words, with Redis's quoting.

/// Splits the line into words, unless a quote is left open or is not followed by a space.
pub fn split(line: &[u8]) -> Option<Vec<Vec<u8>>> {
    // Redis reads the line as a C string.
    let mut rest = &line[..memchr::memchr(0, line).unwrap_or(line.len())];
    let mut words = Vec::new();
    loop {
        while let [first, tail @ ..] = rest
            && is_space(*first)
        {
            rest = tail;
        }
        if rest.is_empty() {
            return Some(words);
        }
        let mut word = Vec::new();
        rest = bare(rest, &mut word)?;
        words.push(word);
    }
}

fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}

fn bare<'a>(mut rest: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        match rest {
            [] | [b' ' | b'\t' | b'\r' | b'\n', ..] => return Some(rest),
            [quote @ (b'"' | b'\''), tail @ ..] => return quoted(tail, *quote, word),
            [byte, tail @ ..] => {
                word.push(*byte);
                rest = tail;
            }
        }
    }
}

fn quoted<'a>(mut rest: &'a [u8], quote: u8, word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, tail) = match (quote, rest) {
            (_, []) => return None,
            (b'"', [b'\\', b'x', high, low, tail @ ..]) if hex(high).and(hex(low)).is_some() => {
                (hex(high)? << 4 | hex(low)?, tail)
            }
            (b'"', [b'\\', escaped, tail @ ..]) => (unescape(*escaped), tail),
            (b'\'', [b'\\', b'\'', tail @ ..]) => (b'\'', tail),
            (_, [byte, tail @ ..]) if *byte == quote => {
                return tail.first().is_none_or(|next| is_space(*next)).then_some(tail);
            }
            (_, [byte, tail @ ..]) => (*byte, tail),
        };
        word.push(byte);
        rest = tail;
    }
}

fn unescape(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}
