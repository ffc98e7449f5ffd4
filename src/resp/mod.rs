//! The wire format. Frames are scanned in place and keep the bytes that they arrived in.

pub mod encode;
mod inline;
pub mod reply;
mod request;
mod scanner;

pub use request::{Limits, MAX_BULK, MAX_REQUEST, ProtocolError, Request, RequestScanner};
pub use scanner::{Malformed, ReplyScanner};

/// Parses an integer as strictly as Redis does: no `+`, no padding, no `-0`.
pub fn integer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        b"0" => return Some(0),
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    };
    if !matches!(digits.first(), Some(b'1'..=b'9')) || digits.len() > 19 {
        return None;
    }
    let mut magnitude = 0_u64;
    for digit in digits {
        if !digit.is_ascii_digit() {
            return None;
        }
        magnitude = magnitude * 10 + u64::from(digit - b'0');
    }
    if negative { 0_i64.checked_sub_unsigned(magnitude) } else { i64::try_from(magnitude).ok() }
}

/// The common case of a length line, `123\r\n`: its value and its size.
#[inline]
fn short_length(line: &[u8]) -> Option<(usize, usize)> {
    let mut value = 0;
    for (at, &byte) in line.iter().enumerate().take(9) {
        match byte {
            b'0'..=b'9' if at == 0 || value > 0 => value = value * 10 + usize::from(byte - b'0'),
            b'\r' if at > 0 && line.get(at + 1) == Some(&b'\n') => return Some((value, at + 2)),
            _ => break,
        }
    }
    None
}

#[cfg(test)]
mod tests;
