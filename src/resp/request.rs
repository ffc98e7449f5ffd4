//! Splits a client's bytes into commands, accepting and refusing what Redis does.

use std::{fmt, ops::Range};

use bytes::{Buf, Bytes, BytesMut};
use smallvec::SmallVec;

use super::{encode, inline, integer, short_length};

pub const MAX_BULK: usize = 512 << 20;
/// Redis's query-buffer limit.
pub const MAX_REQUEST: usize = 1 << 30;
const MAX_LINE: usize = 64 << 10;

const FEW: usize = 5;

type Spans = SmallVec<[(u32, u32); FEW]>;

/// One command with at least a name, as a well-formed RESP array.
#[derive(Clone)]
pub struct Request {
    bytes: Bytes,
    spans: Spans,
}

impl Request {
    pub fn new<A: AsRef<[u8]>>(
        name: &[u8],
        rest: impl IntoIterator<Item = A, IntoIter: ExactSizeIterator>,
    ) -> Self {
        let rest = rest.into_iter();
        let (mut bytes, mut spans) = (Vec::new(), Spans::new());
        encode::array(&mut bytes, rest.len() + 1);
        let mut push = |argument: &[u8]| {
            encode::bulk(&mut bytes, argument);
            let end = bytes.len() - 2;
            spans.push(((end - argument.len()) as u32, end as u32));
        };
        push(name);
        rest.for_each(|argument| push(argument.as_ref()));
        Self { bytes: bytes.into(), spans }
    }

    pub fn short(bytes: Bytes) -> Option<Self> {
        short_and_whole(&bytes).map(|(_, spans)| Self { bytes, spans })
    }

    /// Its bytes, from which [`Self::short`] can make it again, and where its first argument is in them.
    #[inline]
    pub fn into_parts(self) -> (Bytes, Range<u32>) {
        let (start, end) = self.spans.get(1).copied().unwrap_or_default();
        (self.bytes, start..end)
    }

    pub fn shared_bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The number of arguments, the name included.
    #[inline]
    pub fn arity(&self) -> usize {
        self.spans.len()
    }

    /// An argument past the end is empty, so that a short command needs no check of its own: Redis refuses
    /// it.
    #[inline(always)]
    pub fn arg(&self, index: usize) -> &[u8] {
        self.spans.get(index).map_or(&[], |&(start, end)| &self.bytes[start as usize..end as usize])
    }

    pub fn args_from(&self, first: usize) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (first..self.arity()).map(|index| self.arg(index))
    }

    pub fn arg_is(&self, index: usize, word: &str) -> bool {
        self.arg(index).eq_ignore_ascii_case(word.as_bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limits {
    BeforeAuth,
    AfterAuth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolError {
    Expected(u8),
    Other(&'static str),
}

impl ProtocolError {
    /// Whether the same bytes would be fine from a client that has logged in, or needs no password.
    pub fn is_for_lack_of_auth(self) -> bool {
        matches!(self, Self::Other(text) if text.starts_with("unauthenticated"))
    }
}

impl fmt::Display for ProtocolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Expected(got) => write!(f, "ERR Protocol error: expected '$', got '{}'", char::from(got)),
            Self::Other(text) => write!(f, "ERR Protocol error: {text}"),
        }
    }
}

/// Remembers its place in a partial command, so that no byte is scanned twice.
#[derive(Default)]
pub struct RequestScanner {
    offset: usize,
    missing: usize,
    spans: Spans,
    /// How much of an unfinished line is known to have no terminator.
    searched: usize,
    /// Whether the command has a wrong line ending. Some Redis versions overlook that and others hang up, so
    /// such a command is encoded anew.
    irregular: bool,
}

impl RequestScanner {
    /// Takes the next whole command off `input`. After an error, the same call can be made again.
    #[inline(always)]
    pub fn next(&mut self, input: &mut BytesMut, limits: Limits) -> Result<Option<Request>, ProtocolError> {
        if self.is_between_commands()
            && limits == Limits::AfterAuth
            && let Some((size, spans)) = short_and_whole(input)
        {
            return Ok(Some(Request { bytes: input.split_to(size).freeze(), spans }));
        }
        self.resume(input, limits)
    }

    #[inline]
    pub fn is_between_commands(&self) -> bool {
        self.missing == 0 && self.searched == 0
    }

    fn resume(&mut self, input: &mut BytesMut, limits: Limits) -> Result<Option<Request>, ProtocolError> {
        while self.missing == 0 {
            match input.first() {
                None => return Ok(None),
                Some(b'*') => {
                    let Some((count, end)) = self.length(input, 0, "too big mbulk count string")? else {
                        return Ok(None);
                    };
                    match count {
                        Some(..=0) => input.advance(end),
                        Some(11..=0x7fff_ffff) if limits == Limits::BeforeAuth => {
                            return Err(ProtocolError::Other("unauthenticated multibulk length"));
                        }
                        Some(count @ ..=0x7fff_ffff) => (self.missing, self.offset) = (count as usize, end),
                        _ => return Err(ProtocolError::Other("invalid multibulk length")),
                    }
                }
                Some(_) => {
                    let Some(end) = self.find(b'\n', input, "too big inline request")? else {
                        return Ok(None);
                    };
                    let words = inline::split(&input[..end])
                        .ok_or(ProtocolError::Other("unbalanced quotes in request"))?;
                    input.advance(end + 1);
                    if let Some((name, rest)) = words.split_first() {
                        return Ok(Some(Request::new(name, rest)));
                    }
                }
            }
        }
        while self.missing > 0 {
            if !self.argument(input, limits)? {
                return Ok(None);
            }
        }
        let bytes = input.split_to(std::mem::take(&mut self.offset)).freeze();
        let request = Request { bytes, spans: std::mem::take(&mut self.spans) };
        if std::mem::take(&mut self.irregular) {
            return Ok(Some(Request::new(request.arg(0), request.args_from(1))));
        }
        Ok(Some(request))
    }

    #[inline]
    fn argument(&mut self, input: &[u8], limits: Limits) -> Result<bool, ProtocolError> {
        let Some(&kind) = input.get(self.offset) else { return Ok(false) };
        let Some((length, start)) = self.length(input, self.offset, "too big bulk count string")? else {
            return Ok(false);
        };
        if kind != b'$' {
            return Err(ProtocolError::Expected(kind));
        }
        let end = match length.and_then(|length| usize::try_from(length).ok()) {
            Some(16_385..=MAX_BULK) if limits == Limits::BeforeAuth => {
                return Err(ProtocolError::Other("unauthenticated bulk length"));
            }
            Some(length @ ..=MAX_BULK) => start + length,
            _ => return Err(ProtocolError::Other("invalid bulk length")),
        };
        if end > MAX_REQUEST {
            return Err(ProtocolError::Other("command is larger than 1 GiB"));
        }
        let Some(terminator) = input.get(end..end + 2) else { return Ok(false) };
        self.irregular |= terminator != b"\r\n";
        self.spans.push((start as u32, end as u32));
        self.offset = end + 2;
        self.missing -= 1;
        Ok(true)
    }

    /// The number on the line at `at`, if it is one, and where the next line starts.
    #[inline]
    fn length(
        &mut self,
        input: &[u8],
        at: usize,
        too_big: &'static str,
    ) -> Result<Option<(Option<i64>, usize)>, ProtocolError> {
        if self.searched == 0
            && let Some((value, size)) = short_length(&input[at + 1..])
        {
            return Ok(Some((Some(value as i64), at + 1 + size)));
        }
        let line = &input[at..];
        let Some(end) = self.find(b'\r', line, too_big)? else { return Ok(None) };
        let Some(&last) = line.get(end + 1) else { return Ok(None) };
        self.irregular |= last != b'\n';
        Ok(Some((line.get(1..end).and_then(integer), at + end + 2)))
    }

    fn find(&mut self, byte: u8, line: &[u8], too_big: &'static str) -> Result<Option<usize>, ProtocolError> {
        let window = &line[..line.len().min(MAX_LINE + 2)];
        if let Some(found) = memchr::memchr(byte, &window[self.searched..]) {
            return Ok(Some(std::mem::take(&mut self.searched) + found));
        }
        self.searched = window.len();
        if line.len() > MAX_LINE { Err(ProtocolError::Other(too_big)) } else { Ok(None) }
    }
}

/// Scans the usual command, which is well formed, has a few arguments and has arrived in one piece.
#[inline(always)]
fn short_and_whole(input: &[u8]) -> Option<(usize, Spans)> {
    let [b'*', count @ b'1'..=b'9', b'\r', b'\n', ref rest @ ..] = *input else { return None };
    let (count, mut spans, mut rest) = (usize::from(count - b'0'), [(0, 0); FEW], rest);
    for span in spans.get_mut(..count)? {
        let line = rest.strip_prefix(b"$")?;
        let (length, size) = short_length(line)?;
        let start = input.len() - line.len() + size;
        rest = line.get(size + length..)?.strip_prefix(b"\r\n")?;
        *span = (start as u32, (start + length) as u32);
    }
    Some((input.len() - rest.len(), Spans::from_buf_and_len(spans, count)))
}

/// Where the key is, if `input` starts with a whole `GET`. The command ends two bytes after it.
#[inline(always)]
pub fn plain_get(input: &[u8]) -> Option<Range<usize>> {
    let rest = input.strip_prefix(b"*2\r\n$3\r\n")?;
    let line = rest.strip_prefix(b"GET\r\n$").or_else(|| rest.strip_prefix(b"get\r\n$"))?;
    let (length, size) = short_length(line)?;
    let start = input.len() - line.len() + size;
    line.get(size + length..)?.starts_with(b"\r\n").then_some(start..start + length)
}
