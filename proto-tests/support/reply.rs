//! RESP2 and RESP3 replies. Shares nothing with the proxy's scanner, so that one cannot excuse the other.

use std::{
    fmt,
    io::{self, BufRead, ErrorKind},
};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reply {
    Nil,
    Status(String),
    Error(String),
    Int(i64),
    /// A bulk or verbatim string.
    Bulk(Vec<u8>),
    /// A double, boolean or big number, with its type byte.
    Scalar(String),
    /// An array or set, or a map as alternating keys and values.
    Array(Vec<Reply>),
    Push(Vec<Reply>),
}

impl Reply {
    /// Decodes one reply, and appends the bytes that it came as to `raw`.
    pub fn read(input: &mut impl BufRead, raw: &mut Vec<u8>) -> io::Result<Self> {
        let start = raw.len();
        input.read_until(b'\n', raw)?;
        let Some([kind, line @ ..]) = raw[start..].strip_suffix(b"\r\n") else {
            return Err(ErrorKind::UnexpectedEof.into());
        };
        let (kind, line) = (*kind, String::from_utf8_lossy(line).into_owned());
        let number = || line.parse::<i64>().unwrap_or_else(|_| panic!("{line:?} is not a number"));
        Ok(match kind {
            b'+' => Self::Status(line),
            b'-' => Self::Error(line),
            b':' => Self::Int(number()),
            b',' | b'#' | b'(' => Self::Scalar(format!("{}{line}", char::from(kind))),
            b'_' => Self::Nil,
            b'$' | b'*' if number() == -1 => Self::Nil,
            b'$' => Self::Bulk(read_bulk(input, raw, number())?),
            b'=' => Self::Bulk(read_bulk(input, raw, number())?.split_off("txt:".len())),
            b'*' | b'~' => Self::Array(read_items(input, raw, number())?),
            b'%' => Self::Array(read_items(input, raw, number() * 2)?),
            b'>' => Self::Push(read_items(input, raw, number())?),
            _ => panic!("not a reply: {}", raw[start..].escape_ascii()),
        })
    }

    pub fn is_nil(&self) -> bool {
        *self == Self::Nil
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Error(_))
    }

    /// Whether this is an error that starts with `prefix`.
    pub fn fails_with(&self, prefix: &str) -> bool {
        matches!(self, Self::Error(message) if message.starts_with(prefix))
    }

    #[track_caller]
    pub fn int(&self) -> i64 {
        let Self::Int(number) = self else { panic!("expected a number, got {self:?}") };
        *number
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bulk(bytes) => bytes,
            Self::Status(text) => text.as_bytes(),
            _ => panic!("expected a string, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    #[track_caller]
    pub fn items(&self) -> &[Self] {
        let (Self::Array(items) | Self::Push(items)) = self else { panic!("expected a list, got {self:?}") };
        items
    }
}

fn read_bulk(input: &mut impl BufRead, raw: &mut Vec<u8>, length: i64) -> io::Result<Vec<u8>> {
    let mut body = vec![0; usize::try_from(length).expect("a length") + 2];
    input.read_exact(&mut body)?;
    assert!(body.ends_with(b"\r\n"), "a bulk string is not as long as it says");
    raw.extend_from_slice(&body);
    body.truncate(body.len() - 2);
    Ok(body)
}

fn read_items(input: &mut impl BufRead, raw: &mut Vec<u8>, count: i64) -> io::Result<Vec<Reply>> {
    (0..count).map(|_| Reply::read(input, raw)).collect()
}

/// A status or bulk string equals its text. An error equals no text.
impl PartialEq<&str> for Reply {
    fn eq(&self, text: &&str) -> bool {
        matches!(self, Self::Bulk(_) | Self::Status(_)) && self.bytes() == text.as_bytes()
    }
}

impl PartialEq<String> for Reply {
    fn eq(&self, text: &String) -> bool {
        *self == text.as_str()
    }
}

impl PartialEq<i64> for Reply {
    fn eq(&self, number: &i64) -> bool {
        *self == Self::Int(*number)
    }
}

/// In the notation of `.wire` files.
impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 1500;
        match self {
            Self::Nil => f.write_str("nil"),
            Self::Status(text) => write!(f, "+{text}"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Bulk(bytes) if bytes.len() > SHOWN => {
                write!(f, "\"{}\"... ({} bytes)", bytes[..SHOWN].escape_ascii(), bytes.len())
            }
            Self::Bulk(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Scalar(text) => f.write_str(text),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::Push(items) => write!(f, "push {items:?}"),
        }
    }
}
