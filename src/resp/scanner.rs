//! Finds where replies end, in RESP2 or RESP3, without building or recursing into them.

use super::{integer, short_length};

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// Remembers its place in a partial reply, so that no element is scanned twice.
#[derive(Default)]
pub struct ReplyScanner {
    offset: usize,
    /// Nesting needs no stack: an aggregate only adds to the number of frames still to come.
    missing: u64,
}

impl ReplyScanner {
    /// The size of the first `frames` frames of `input`, once they are all there.
    /// Until then, call it again with the same `frames` and the same start of input.
    #[inline(always)]
    pub fn scan(&mut self, input: &[u8], frames: u32) -> Result<Option<usize>, Malformed> {
        if self.offset == 0 {
            self.missing = frames.into();
        }
        while self.missing > 0 {
            let Some((size, children)) = element(&input[self.offset..])? else { return Ok(None) };
            self.offset += size;
            self.missing = (self.missing - 1).checked_add(children).ok_or(Malformed)?;
        }
        Ok(Some(std::mem::take(&mut self.offset)))
    }
}

/// The size of a scalar or of an aggregate's header, and how many frames belong to it.
#[inline(always)]
fn element(input: &[u8]) -> Result<Option<(usize, u64)>, Malformed> {
    match input {
        [b'+', b'O', b'K', b'\r', b'\n', ..] | [b'$', b'-', b'1', b'\r', b'\n', ..] => Ok(Some((5, 0))),
        [b'$', line @ ..] if let Some((length, size)) = short_length(line) => {
            Ok(Some((1 + size + length + 2, 0)).filter(|(size, _)| *size <= input.len()))
        }
        _ => any_element(input),
    }
}

fn any_element(input: &[u8]) -> Result<Option<(usize, u64)>, Malformed> {
    let Some((&kind, line)) = input.split_first() else { return Ok(None) };
    if matches!(kind, b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(') {
        return Ok(memchr::memchr(b'\n', line).map(|end| (end + 2, 0)));
    }
    let (length, header) = match short_length(line) {
        Some((length, size)) => (length, size + 1),
        None => {
            let Some(end) = memchr::memchr(b'\n', line) else {
                return if line.len() > 22 { Err(Malformed) } else { Ok(None) };
            };
            match line[..end].strip_suffix(b"\r").and_then(integer) {
                Some(-1) if matches!(kind, b'$' | b'*') => return Ok(Some((end + 2, 0))),
                Some(length @ 0..=0xffff_ffff_ffff) => (usize::try_from(length).or(Err(Malformed))?, end + 2),
                _ => return Err(Malformed),
            }
        }
    };
    let count = length as u64;
    Ok(match kind {
        b'$' | b'=' | b'!' => Some((header + length + 2, 0)).filter(|(size, _)| *size <= input.len()),
        b'*' | b'~' | b'>' => Some((header, count)),
        b'%' => Some((header, count * 2)),
        // An attribute belongs to the frame after it.
        b'|' => Some((header, count * 2 + 1)),
        _ => return Err(Malformed),
    })
}
