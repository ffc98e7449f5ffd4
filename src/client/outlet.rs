//! Writes a client's replies to its socket.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::AsyncWrite;

use super::Client;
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
    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<usize> {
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
    fn flush(&mut self, cx: &mut Context<'_>) {
        self.needs_flush =
            self.needs_flush && !self.is_unwritable && Pin::new(&mut self.stream).poll_flush(cx).is_pending();
    }
}

impl Client {
    /// Says whether it wrote anything.
    pub(super) fn write(&self, cx: &mut Context<'_>) -> bool {
        let (mut replies, mut socket, mut has_written) =
            (self.replies.borrow_mut(), self.socket.borrow_mut(), false);
        let Some(socket) = &mut *socket else { return false };
        if replies.unwritten().is_empty() && !socket.needs_flush {
            return false;
        }
        self.caller.set_congested(replies.is_congested());
        while !replies.unwritten().is_empty()
            && let Poll::Ready(size) = socket.poll_write(cx, replies.unwritten())
        {
            replies.mark_written(size, &self.service.spares);
            has_written = true;
        }
        socket.flush(cx);
        if self.caller.set_congested(replies.is_congested()) {
            self.session().own_links().iter().for_each(|link| link.resume());
        }
        if replies.is_idle() {
            self.order.borrow_mut().reset();
        }
        has_written
    }

    /// If all that its task would do is write, doing that here saves waking it.
    #[inline]
    pub(super) fn write_or_wake(&self) {
        match self.waker.get().filter(|_| self.is_resting.get() && !self.replies.borrow().has_open_entries())
        {
            Some(waker) if !self.caller.has_left.get() => {
                self.write(&mut Context::from_waker(waker));
            }
            _ => self.wake(),
        }
    }
}
