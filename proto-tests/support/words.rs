//! Splits a line of a test into words.

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    pub bytes: Vec<u8>,
    /// A quoted word is never syntax.
    pub quoted: bool,
}

impl Word {
    pub fn bare(&self) -> Option<&str> {
        if self.quoted { None } else { str::from_utf8(&self.bytes).ok() }
    }
}

/// Words end at a space. Double quotes keep spaces and allow `\r`, `\n`, `\xff`, `\"` and `\\`.
/// Each byte of `punctuation` outside quotes is a word of its own.
pub fn words(line: &str, punctuation: &[u8]) -> Vec<Word> {
    let mut bytes = line.bytes().peekable();
    let mut words = Vec::new();
    while let Some(first) = bytes.next() {
        match first {
            b' ' => {}
            b'"' => words.push(Word { bytes: unquote(&mut bytes), quoted: true }),
            _ if punctuation.contains(&first) => words.push(Word { bytes: vec![first], quoted: false }),
            _ => {
                let rest =
                    std::iter::from_fn(|| bytes.next_if(|b| !b" \"".contains(b) && !punctuation.contains(b)));
                words.push(Word { bytes: [first].into_iter().chain(rest).collect(), quoted: false });
            }
        }
    }
    words
}

fn unquote(bytes: &mut impl Iterator<Item = u8>) -> Vec<u8> {
    let mut next = || bytes.next().expect("a closing quote");
    let hex = |digit: u8| char::from(digit).to_digit(16).expect("two hex digits after \\x") as u8;
    let mut text = Vec::new();
    loop {
        text.push(match next() {
            b'"' => return text,
            b'\\' => match next() {
                b'r' => b'\r',
                b'n' => b'\n',
                b'x' => hex(next()) << 4 | hex(next()),
                other => other,
            },
            other => other,
        });
    }
}
