//! Commands that travel together.

use crate::resp::{Request, encode};

#[derive(Clone, Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    pub frames: u32,
    /// The position of the one command whose redirect means that the batch had no effect.
    /// If there is none, then any redirect means that, or else the batch is safe to repeat.
    pub decisive: Option<u32>,
}

impl Batch {
    pub fn of(arguments: &[&[u8]]) -> Self {
        Self::default().and(arguments)
    }

    pub fn and(mut self, arguments: &[&[u8]]) -> Self {
        // Leaves room for a short command to follow.
        self.bytes.reserve(arguments.iter().map(|argument| argument.len() + 32).sum());
        encode::command(&mut self.bytes, arguments);
        self.frames += 1;
        self
    }

    pub fn then(mut self, request: &Request) -> Self {
        self.bytes.extend_from_slice(request.bytes());
        self.frames += 1;
        self
    }
}

impl From<&Request> for Batch {
    fn from(request: &Request) -> Self {
        Self::default().then(request)
    }
}
