//! The wire format. Frames are scanned in place and keep the bytes that they arrived in.

pub mod encode;
pub mod inline;
mod output;
pub mod reply;
mod request;
mod scanner;

pub use output::{LARGE, Output, Sink};
pub use request::{Limits, MAX_BULK, MAX_REQUEST, ProtocolError, Request, RequestScanner, plain_get};
pub use scanner::{Malformed, ReplyScanner};

/// Parses an integer as strictly as Redis does: no `+`, no padding, no `-0`.
#[inline]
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
#[inline(always)]
fn short_length(line: &[u8]) -> Option<(usize, usize)> {
    let digit = |byte: u8| usize::from(byte - b'0');
    match *line {
        [a @ b'0'..=b'9', b'\r', b'\n', ..] => Some((digit(a), 3)),
        [a @ b'1'..=b'9', b @ b'0'..=b'9', b'\r', b'\n', ..] => Some((digit(a) * 10 + digit(b), 4)),
        [a @ b'1'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Some((digit(a) * 100 + digit(b) * 10 + digit(c), 5))
        }
        _ => longer_length(line),
    }
}

fn longer_length(line: &[u8]) -> Option<(usize, usize)> {
    let digits = line.iter().take(8).take_while(|byte| byte.is_ascii_digit()).count();
    let value = integer(&line[..digits]).filter(|_| line[digits..].starts_with(b"\r\n"))?;
    Some((value as usize, digits + 2))
}

#[cfg(test)]
mod tests;
