//! Writes a client's replies to its socket.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::AsyncWrite,
    time::{Sleep, sleep},
};

use crate::upstream::Stream;

/// A client that takes no byte for this long is not reading at all.
const UNREAD: Duration = Duration::from_millis(250);

pub struct Socket {
    pub stream: Stream,
    pub needs_flush: bool,
    /// A write has failed, so replies are thrown away. The commands that have arrived still run.
    pub is_unwritable: bool,
    /// How many bytes the socket has taken.
    pub written: u64,
    unread: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub fn new(stream: Stream) -> Self {
        Self { stream, needs_flush: false, is_unwritable: false, written: 0, unread: None }
    }

    /// This is called while the socket is full, and is ready once it has stayed full for a while.
    pub fn poll_unread(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.unread.get_or_insert_with(|| Box::pin(sleep(UNREAD))).as_mut().poll(cx)
    }

    pub fn is_unread(&self) -> bool {
        self.unread.as_ref().is_some_and(|timer| timer.is_elapsed())
    }

    /// Gives how much of `bytes` has been written, or thrown away.
    #[inline]
    pub fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<usize> {
        if !self.is_unwritable {
            self.needs_flush = true;
            match std::task::ready!(Pin::new(&mut self.stream).poll_write(cx, bytes)) {
                Ok(size @ 1..) => {
                    (self.written, self.unread) = (self.written + size as u64, None);
                    return Poll::Ready(size);
                }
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
