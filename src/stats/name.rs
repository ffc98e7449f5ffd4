//! A key's name, kept without allocating and shown without surprises.

use std::fmt::{self, Write};

const LONGEST: usize = 200;
const ELLIPSIS: &[u8] = b"...";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    bytes: [u8; LONGEST],
    length: u8,
}

impl Name {
    pub fn new(key: &[u8]) -> Self {
        let (mut bytes, length) = ([0; LONGEST], key.len().min(LONGEST));
        bytes[..length].copy_from_slice(&key[..length]);
        if key.len() > LONGEST {
            bytes[LONGEST - ELLIPSIS.len()..].copy_from_slice(ELLIPSIS);
        }
        Self { bytes, length: length as u8 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

/// Text in any script stays readable. Whatever could break a line or disguise the name is escaped.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.as_bytes().utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '\'' | '"' => f.write_char(character)?,
                    _ => write!(f, "{}", character.escape_debug())?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_not_text_is_escaped() {
        let key = ["café \"雪\"\r\n\x1b\u{202e}".as_bytes(), b"\xff"].concat();
        assert_eq!(Name::new(&key).to_string(), r#"café "雪"\r\n\u{1b}\u{202e}\xff"#);
    }

    #[test]
    fn a_long_name_shows_that_it_was_cut() {
        assert_eq!(Name::new(&[b'k'; LONGEST]).as_bytes(), [b'k'; LONGEST]);
        assert!(Name::new(&[b'k'; LONGEST + 1]).as_bytes().ends_with(b"k..."));
    }
}
