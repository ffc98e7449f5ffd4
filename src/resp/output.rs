//! Bytes on their way to a socket. A large value stays in the buffer that it arrived in.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

/// From this size, bytes are worth sharing and not copying.
pub const LARGE: usize = 256 << 10;

/// Something that frames can be appended to.
pub trait Sink {
    fn extend_from_slice(&mut self, bytes: &[u8]);
    /// The buffer to append to, for writers that always copy.
    fn buffer(&mut self) -> &mut Vec<u8>;
}

impl Sink for Vec<u8> {
    #[inline(always)]
    fn extend_from_slice(&mut self, bytes: &[u8]) {
        Vec::extend_from_slice(self, bytes);
    }

    #[inline(always)]
    fn buffer(&mut self) -> &mut Vec<u8> {
        self
    }
}

#[derive(Default)]
pub struct Output {
    /// The parts that go out before `last`. Only large values and backlogs need any.
    earlier: Option<Box<Earlier>>,
    last: Vec<u8>,
}

#[derive(Default)]
struct Earlier {
    parts: VecDeque<Bytes>,
    size: usize,
    source: Bytes,
}

impl Earlier {
    fn is_unused(&self) -> bool {
        self.size == 0 && self.source.is_empty()
    }
}

impl Output {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.last.len() + self.earlier.as_ref().map_or(0, |earlier| earlier.size)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Until the next call, large slices of `source` are not copied.
    pub fn share_with(&mut self, source: Bytes) {
        self.earlier.get_or_insert_default().source = source;
        self.earlier.take_if(|earlier| earlier.is_unused());
    }

    #[inline(always)]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        if bytes.len() < LARGE { self.last.extend_from_slice(bytes) } else { self.extend_large(bytes) }
    }

    #[cold]
    fn extend_large(&mut self, bytes: &[u8]) {
        let source = self.earlier.as_ref().map(|earlier| &earlier.source);
        let part = match source.filter(|source| source.as_ptr_range().contains(&bytes.as_ptr())) {
            Some(source) => source.slice_ref(bytes),
            None => Bytes::copy_from_slice(bytes),
        };
        self.push_part(part);
    }

    pub fn append(&mut self, other: Self) {
        for part in other.earlier.into_iter().flat_map(|earlier| earlier.parts) {
            self.push_part(part);
        }
        if other.last.len() < LARGE {
            self.last.extend(other.last)
        } else {
            self.push_part(other.last.into())
        }
    }

    fn push_part(&mut self, part: Bytes) {
        let (earlier, last) = (self.earlier.get_or_insert_default(), std::mem::take(&mut self.last));
        earlier.size += last.len() + part.len();
        earlier.parts.extend([last.into(), part].into_iter().filter(|part| !part.is_empty()));
    }

    /// What is to be written next.
    #[inline(always)]
    pub fn front(&self) -> &[u8] {
        self.earlier.as_ref().and_then(|earlier| earlier.parts.front()).map_or(&self.last, |part| part)
    }

    /// Drops the first `size` bytes of [`Self::front`], which have been written.
    #[inline(always)]
    pub fn advance(&mut self, size: usize) {
        if self.earlier.is_none() && size == self.last.len() && size <= LARGE * 4 {
            self.last.clear();
        } else {
            self.advance_by_parts(size);
        }
    }

    /// A backlog is never shifted, and is freed part by part.
    fn advance_by_parts(&mut self, size: usize) {
        if self.earlier.as_ref().is_none_or(|earlier| earlier.parts.is_empty()) {
            self.push_part(Bytes::new());
        }
        if let Some(earlier) = &mut self.earlier
            && let Some(part) = earlier.parts.front_mut()
        {
            part.advance(size);
            earlier.size -= size;
            earlier.parts.pop_front_if(|part| part.is_empty());
        }
        self.earlier.take_if(|earlier| earlier.is_unused());
    }
}

impl Sink for Output {
    #[inline(always)]
    fn extend_from_slice(&mut self, bytes: &[u8]) {
        Output::extend_from_slice(self, bytes);
    }

    #[inline(always)]
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.last
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn write(output: &mut Output, most: usize, socket: &mut Vec<u8>) {
        let size = output.front().len().min(most);
        socket.extend_from_slice(&output.front()[..size]);
        output.advance(size);
    }

    #[test]
    fn a_large_slice_of_the_source_is_not_copied() {
        let (source, mut output) = (Bytes::from(vec![7; LARGE * 2]), Output::default());
        output.share_with(source.clone());
        output.extend_from_slice(&source[5..]);
        assert_eq!(output.front().as_ptr(), source[5..].as_ptr());
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn bytes_come_out_as_they_went_in(
            steps in prop::collection::vec((0..4, prop_oneof![0..9_usize, LARGE - 1..LARGE * 2]), 0..12),
        ) {
            let (mut output, mut expected, mut socket) = (Output::default(), Vec::new(), Vec::new());
            for (number, (step, size)) in steps.into_iter().enumerate() {
                let (bytes, mut other) = (Bytes::from(vec![number as u8; size]), Output::default());
                match step {
                    0 => write(&mut output, size, &mut socket),
                    1 => output.share_with(bytes.clone()),
                    2 => other.extend_from_slice(b"parked"),
                    _ => {}
                }
                expected.extend_from_slice(&[other.front(), &bytes].concat());
                if step == 2 {
                    other.extend_from_slice(&bytes);
                    output.append(other);
                } else {
                    output.extend_from_slice(&bytes);
                }
                prop_assert_eq!(output.len(), expected.len() - socket.len());
            }
            while !output.is_empty() {
                write(&mut output, 100_000, &mut socket);
            }
            prop_assert!(socket == expected);
        }
    }
}
