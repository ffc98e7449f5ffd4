//! Writes a client's replies to its socket.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::AsyncWrite;

use crate::upstream::Stream;

pub struct Socket {
    pub stream: Stream,
    pub needs_flush: bool,
    /// Its replies are thrown away, and the commands that have arrived still run.
    pub is_unwritable: bool,
}

impl Socket {
    pub fn new(stream: Stream) -> Self {
        Self { stream, needs_flush: false, is_unwritable: false }
    }

    /// How much of `bytes` it is rid of.
    #[inline]
    pub fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<usize> {
        if !self.is_unwritable {
            self.needs_flush = true;
            match std::task::ready!(Pin::new(&mut self.stream).poll_write(cx, bytes)) {
                Ok(size @ 1..) => return Poll::Ready(size),
                _ => self.is_unwritable = true,
            }
        }
        Poll::Ready(bytes.len())
    }

    #[inline]
    pub fn flush(&mut self, cx: &mut Context<'_>) {
        self.needs_flush =
            self.needs_flush && !self.is_unwritable && Pin::new(&mut self.stream).poll_flush(cx).is_pending();
    }
}
