//! A link's task: connects, then moves bytes both ways and hands out the replies.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    rc::{Rc, Weak},
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::AsyncWrite,
    time::{Sleep, sleep_until},
};

use super::{
    connect::{connect, hung_up, not_redis},
    failure::Failure,
    node::Node,
    pipe::{Listener, Opening, Pipe, Purpose, Recipient, STALL},
    pool::Connection,
    stream::{Stream, poll_fill},
};
use crate::resp::{Malformed, ReplyScanner};

const SHARED_STEP: usize = 256 << 10;
const DEDICATED_STEP: usize = 8 << 10;
/// A buffer that grew past this for one large value is given back.
const LARGEST_KEPT: usize = 1 << 20;

pub async fn run(node: Rc<Node>, pipe: Rc<Pipe>, opening: Opening) {
    if let Some(Connection { stream, mode }) = connect_unless_closed(&node, &pipe, opening).await {
        pipe.is_connected.set(true);
        let mut pump = Pump::new(&node, &pipe, stream);
        if let Err(error) = poll_fn(|cx| pump.poll(cx)).await {
            node.note_broken(&pipe, &error);
            pipe.close(error);
        } else if let Some(pool) = pipe.pool.as_ref().filter(|_| pump.is_clean()) {
            pool.put(Connection { stream: pump.stream, mode });
        }
    }
    pipe.close("closed");
    node.dismiss(&pipe);
    pipe.out.take();
    let (Some(failure), now) = (pipe.failure.get(), Instant::now()) else { return };
    for awaited in pipe.awaited.take() {
        if let Some(recipient) = awaited.recipient {
            recipient.receive(awaited.tag, Err(failure), now);
        }
    }
    if let Some(listener) = pipe.listener.as_ref().and_then(Weak::upgrade).filter(|_| !pipe.is_released.get())
    {
        listener.lost(failure);
    }
}

fn is_finished(pipe: &Pipe) -> bool {
    let sees_it_through = matches!(pipe.purpose, Purpose::Shared | Purpose::Private);
    pipe.failure.get().is_some()
        || pipe.is_released.get() && (!sees_it_through || pipe.awaited.borrow().is_empty())
}

async fn connect_unless_closed(node: &Node, pipe: &Pipe, opening: Opening) -> Option<Connection> {
    let mut connecting = Box::pin(connect(node, pipe, opening));
    let outcome = poll_fn(|cx| {
        pipe.waker.set(Some(cx.waker().clone()));
        if is_finished(pipe) { Poll::Ready(None) } else { connecting.as_mut().poll(cx).map(Some) }
    });
    let failure: Failure = match outcome.await? {
        Ok(connection) => return Some(connection),
        Err(failure) => failure,
    };
    if let Some(fallback) = pipe.fallback().filter(|_| failure.locks_out()) {
        pipe.pass_to(&fallback);
    }
    drop(pipe.failure.set(failure));
    None
}

struct Pump<'a> {
    node: &'a Node,
    pipe: &'a Pipe,
    stream: Stream,
    input: BytesMut,
    has_grown: bool,
    scanner: ReplyScanner,
    /// On a shared link, the bytes and frames of the next reply that have come whole.
    scanned: (usize, u32),
    /// On a dedicated link, the frames of one reply so far. They are copied, since a push may fall between
    /// them.
    gathered: (Vec<u8>, u32),
    /// This timer is left to run out when replies come, so that a busy link sets only one for each [`STALL`].
    stall: Option<Pin<Box<Sleep>>>,
}

impl<'a> Pump<'a> {
    fn new(node: &'a Node, pipe: &'a Pipe, stream: Stream) -> Self {
        Self {
            node,
            pipe,
            stream,
            input: BytesMut::new(),
            has_grown: false,
            scanner: ReplyScanner::default(),
            scanned: (0, 0),
            gathered: Default::default(),
            stall: None,
        }
    }

    fn is_clean(&self) -> bool {
        let pipe = self.pipe;
        pipe.is_reusable.get()
            && self.node.is_current(pipe)
            && pipe.failure.get().is_none()
            && pipe.awaited.borrow().is_empty()
            && self.input.is_empty()
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !is_finished(self.pipe) {
            if let Poll::Ready(error) = self.poll_replies(cx) {
                return Poll::Ready(Err(error));
            }
            if let Poll::Ready(Err(error)) = self.poll_requests(cx) {
                return Poll::Ready(Err(error));
            }
            self.watch_for_stall(cx);
        }
        self.pipe.waker.set(Some(cx.waker().clone()));
        if is_finished(self.pipe) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn watch_for_stall(&mut self, cx: &mut Context<'_>) {
        while let Some(since) = self.pipe.silent_since.get().filter(|_| self.pipe.listener.is_none()) {
            let deadline = (since + STALL).into();
            let timer = self.stall.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
            if timer.as_mut().poll(cx).is_pending() {
                return;
            } else if timer.deadline() == deadline {
                return self.pipe.recall_reads();
            }
            timer.as_mut().reset(deadline);
        }
    }

    fn poll_requests(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut out = self.pipe.out.borrow_mut();
        while !out.is_empty() {
            self.pipe.has_sent.set(true);
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, out.front()))?;
            out.advance(written);
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_replies(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let listener = self.pipe.listener.as_ref().and_then(Weak::upgrade);
        let step = if self.pipe.purpose == Purpose::Shared { SHARED_STEP } else { DEDICATED_STEP };
        while listener.as_ref().is_none_or(|listener| listener.has_room()) {
            match ready!(poll_fill(&mut self.stream, &mut self.input, step, cx)) {
                Ok(0) => return Poll::Ready(hung_up()),
                Ok(_) => self.has_grown |= self.input.len() > LARGEST_KEPT,
                Err(error) => return Poll::Ready(error),
            }
            let now = Instant::now();
            self.node.note_heard_on(self.pipe, now);
            let delivered = match &listener {
                Some(listener) => self.deliver_around_pushes(listener.as_ref(), now),
                None => self.deliver(now),
            };
            if let Err(malformed) = delivered {
                return Poll::Ready(not_redis(malformed));
            }
            self.pipe.silent_since.set((!self.pipe.awaited.borrow().is_empty()).then_some(now));
            if self.input.len() <= LARGEST_KEPT {
                self.pipe.clogged_since.set(None);
            } else if !self.note_large_reply(now) {
                return Poll::Ready(io::Error::other("a reply is too large for snowshed's memory"));
            }
            if self.input.is_empty() && std::mem::take(&mut self.has_grown) {
                self.input = BytesMut::new();
            }
        }
        Poll::Pending
    }

    #[inline(always)]
    fn notice(&self, frame: &[u8]) {
        if frame[0] == b'-' {
            self.node.note_error(self.pipe, frame);
        }
    }

    fn next_awaited(&self) -> Option<u32> {
        self.pipe.awaited.borrow().front().map(|awaited| awaited.frames)
    }

    /// Returns false if the recipient has no memory for the reply.
    #[cold]
    fn note_large_reply(&self, now: Instant) -> bool {
        let pipe = self.pipe;
        let since = pipe.clogged_since.get().unwrap_or(now);
        pipe.clogged_since.set(Some(since));
        if now >= since + STALL && pipe.listener.is_none() {
            pipe.recall_clogged_reads();
        }
        let recipient = pipe.awaited.borrow().front().and_then(|awaited| awaited.recipient.clone());
        recipient.is_none_or(|recipient| recipient.can_take(self.input.len()))
    }

    fn next_recipient(&self) -> Option<(Rc<dyn Recipient>, u64)> {
        let awaited = self.pipe.awaited.borrow_mut().pop_front()?;
        Some((awaited.recipient?, awaited.tag))
    }

    /// Takes a whole reply off the input.
    #[inline(always)]
    fn hand_over(&mut self, size: usize, now: Instant) {
        match self.next_recipient() {
            Some((recipient, tag)) if size > LARGEST_KEPT => {
                return recipient.receive_large(tag, self.input.split_to(size).freeze(), now);
            }
            Some((recipient, tag)) => recipient.receive(tag, Ok(&self.input[..size]), now),
            None => {}
        }
        self.input.advance(size);
    }

    fn deliver(&mut self, now: Instant) -> Result<(), Malformed> {
        // A recipient may close the link, if the replies behind its own cannot be trusted.
        while self.pipe.failure.get().is_none()
            && let Some(size) = self.scanner.scan(&self.input[self.scanned.0..], 1)?
        {
            let (start, frames) = self.scanned;
            self.notice(&self.input[start..]);
            if self.input[start] == b'>' {
                // A push is no reply, and on a shared connection there is no telling whom it is for.
                self.input.copy_within(..start, size);
                self.input.advance(size);
            } else if frames + 1 < self.next_awaited().ok_or(Malformed)? {
                self.scanned = (start + size, frames + 1);
            } else {
                self.scanned = (0, 0);
                self.hand_over(start + size, now);
            }
        }
        Ok(())
    }

    fn deliver_around_pushes(&mut self, listener: &dyn Listener, now: Instant) -> Result<(), Malformed> {
        if listener.is_tunnel() {
            listener.intercept(&self.input.split(), false);
        }
        while let Some(size) = self.scanner.scan(&self.input, 1)? {
            let (frame, wanted) = (&self.input[..size], self.next_awaited());
            self.notice(frame);
            if !listener.intercept(frame, wanted.is_some()) {
                if wanted == Some(1) {
                    self.hand_over(size, now);
                    continue;
                }
                self.gathered.0.extend_from_slice(frame);
                self.gathered.1 += 1;
                if Some(self.gathered.1) == wanted {
                    let (frames, _) = std::mem::take(&mut self.gathered);
                    if let Some((recipient, tag)) = self.next_recipient() {
                        recipient.receive(tag, Ok(&frames), now);
                    }
                }
            }
            self.input.advance(size);
        }
        Ok(())
    }
}
