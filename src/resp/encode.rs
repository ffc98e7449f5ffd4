//! Appends frames straight to an outgoing buffer.

use super::{LARGE, Sink};

fn line(out: &mut Vec<u8>, kind: u8, number: impl itoa::Integer) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.extend_from_slice(b"\r\n");
}

/// An array of known size is copied without a call.
#[inline(always)]
fn header(out: &mut Vec<u8>, kind: u8, length: usize) {
    let digit = |place: usize| b'0' + (length / place % 10) as u8;
    match length {
        0..10 => out.extend_from_slice(&[kind, digit(1), b'\r', b'\n']),
        10..100 => out.extend_from_slice(&[kind, digit(10), digit(1), b'\r', b'\n']),
        100..1000 => out.extend_from_slice(&[kind, digit(100), digit(10), digit(1), b'\r', b'\n']),
        _ => line(out, kind, length),
    }
}

#[inline]
pub fn array(out: &mut impl Sink, length: usize) {
    header(out.buffer(), b'*', length);
}

#[inline]
pub fn bulk(out: &mut impl Sink, value: &[u8]) {
    prefixed_bulk(out, &[], value);
}

#[inline(always)]
pub fn prefixed_bulk<const N: usize>(out: &mut impl Sink, prefix: &[u8; N], value: &[u8]) {
    out.buffer().reserve(N + value.len().min(LARGE) + 16);
    header(out.buffer(), b'$', N + value.len());
    out.extend_from_slice(prefix);
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

/// A number as a command's argument.
#[inline]
pub fn number(out: &mut impl Sink, value: u64) {
    bulk(out, itoa::Buffer::new().format(value).as_bytes());
}

pub fn command(out: &mut Vec<u8>, arguments: &[&[u8]]) {
    array(out, arguments.len());
    arguments.iter().for_each(|argument| bulk(out, argument));
}

pub fn nil(resp3: bool) -> &'static [u8] {
    if resp3 { b"_\r\n" } else { b"$-1\r\n" }
}

pub fn integer_reply(value: i64) -> Vec<u8> {
    let mut out = Vec::new();
    line(&mut out, b':', value);
    out
}

pub fn bulk_reply(value: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    bulk(&mut out, value);
    out
}

/// Text for people: redis-cli prints a verbatim string without escaping it.
pub fn text_reply(text: &[u8], resp3: bool) -> Vec<u8> {
    if !resp3 {
        return bulk_reply(text);
    }
    let mut out = Vec::new();
    prefixed_bulk(&mut out, b"txt:", text);
    out[0] = b'=';
    out
}

/// A line break in `text` would end the frame early, so it becomes a space.
pub fn error_reply(text: impl std::fmt::Display) -> Vec<u8> {
    format!("-{}\r\n", text.to_string().replace(['\r', '\n'], " ")).into_bytes()
}

pub fn array_reply<F: AsRef<[u8]>>(frames: &[F]) -> Vec<u8> {
    let mut out = Vec::new();
    array(&mut out, frames.len());
    frames.iter().for_each(|frame| out.extend_from_slice(frame.as_ref()));
    out
}

/// Names, each with its frame. RESP2 has no maps, and lists them in turn.
pub fn map_reply(fields: &[(&str, Vec<u8>)], resp3: bool) -> Vec<u8> {
    let mut out = Vec::new();
    if resp3 {
        header(&mut out, b'%', fields.len());
    } else {
        array(&mut out, fields.len() * 2);
    }
    for (name, frame) in fields {
        bulk(&mut out, name.as_bytes());
        out.extend_from_slice(frame);
    }
    out
}
