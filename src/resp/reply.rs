//! Looks inside replies that have already been scanned.

use super::{ReplyScanner, short_length};

pub const OK: &[u8] = b"+OK\r\n";

pub fn is_nil(frame: &[u8]) -> bool {
    matches!(frame, b"$-1\r\n" | b"_\r\n" | b"*-1\r\n")
}

#[inline]
pub fn is_error(frame: &[u8]) -> bool {
    matches!(frame.first(), Some(b'-' | b'!'))
}

/// An error's text, code included.
pub fn error(frame: &[u8]) -> Option<&[u8]> {
    frame.strip_prefix(b"-")?.strip_suffix(b"\r\n")
}

pub fn has_code(frame: &[u8], code: &str) -> bool {
    error(frame).is_some_and(|text| text.split(|&byte| byte == b' ').next() == Some(code.as_bytes()))
}

pub fn mentions(frame: &[u8], words: &str) -> bool {
    error(frame).is_some_and(|text| memchr::memmem::find(text, words.as_bytes()).is_some())
}

pub fn integer(frame: &[u8]) -> Option<i64> {
    super::integer(frame.strip_prefix(b":")?.strip_suffix(b"\r\n")?)
}

#[inline(always)]
pub fn bulk(frame: &[u8]) -> Option<&[u8]> {
    let line = frame.strip_prefix(b"$")?;
    let (length, start) = length(line)?;
    line.get(start..start + length)
}

/// A bulk, verbatim or simple string.
pub fn text(frame: &[u8]) -> Option<&[u8]> {
    match frame.split_first()? {
        (b'+', line) => line.strip_suffix(b"\r\n"),
        (b'=', line) => {
            length(line).and_then(|(length, start)| line.get(start + "txt:".len()..start + length))
        }
        _ => bulk(frame),
    }
}

/// The frames inside an aggregate; a map's keys and values alternate.
pub fn elements(frame: &[u8]) -> Option<Frames<'_>> {
    let (b'*' | b'~' | b'>' | b'%', line) = frame.split_first()? else { return None };
    length(line).map(|(_, start)| Frames(&line[start..]))
}

/// The value of `name` in a map, or in an array of names and values.
pub fn field<'a>(frame: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut frames = elements(frame)?;
    loop {
        let (key, value) = (frames.next()?, frames.next()?);
        if text(key) == Some(name.as_bytes()) {
            return Some(value);
        }
    }
}

#[inline(always)]
fn length(line: &[u8]) -> Option<(usize, usize)> {
    short_length(line).or_else(|| {
        let end = memchr::memchr(b'\r', line)?;
        Some((usize::try_from(super::integer(&line[..end])?).ok()?, end + 2))
    })
}

/// Consecutive whole frames.
#[derive(Clone, Copy)]
pub struct Frames<'a>(pub &'a [u8]);

impl<'a> Frames<'a> {
    /// Takes the next `count` frames as one slice, or nothing if there are fewer.
    pub fn take_frames(&mut self, count: u32) -> &'a [u8] {
        let size = ReplyScanner::default().scan(self.0, count).ok().flatten().unwrap_or(0);
        let taken;
        (taken, self.0) = self.0.split_at(size);
        taken
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        Some(self.take_frames(1)).filter(|frame| !frame.is_empty())
    }
}
