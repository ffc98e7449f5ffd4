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
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{Sleep, sleep_until},
};

use super::{
    Failure, Listener, Recipient, Stream, clock,
    link::{Opening, Pipe, STALL},
    poll_fill,
};
use crate::resp::{Malformed, ReplyScanner, reply};

const SHARED_STEP: usize = 256 << 10;
const DEDICATED_STEP: usize = 8 << 10;
/// A buffer that grew past this for one large value is given back.
const LARGEST_KEPT: usize = 1 << 20;

pub async fn run(pipe: Rc<Pipe>, opening: Opening) {
    let mut pooled = match &opening.pool {
        Some(pool) => pool.get_owned().await.ok(),
        None => None,
    };
    let stream = match pooled.as_mut().and_then(|pooled| pooled.take_live()) {
        Some(stream) => Some(stream),
        None => connect_unless_closed(&pipe, opening).await,
    };
    if let Some(stream) = stream {
        let mut pump = Pump::new(&pipe, stream);
        if let Err(error) = poll_fn(|cx| pump.poll(cx)).await {
            pipe.node.counters.upstream_failures.add_one();
            pipe.close(error);
        } else if let Some(pooled) = pooled.as_mut().filter(|_| pump.is_clean()) {
            pooled.put(pump.stream);
        }
    }
    pipe.close("closed");
    pipe.node.dismiss(&pipe);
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
    pipe.failure.get().is_some()
        || pipe.is_released.get() && (pipe.listener.is_some() || pipe.awaited.borrow().is_empty())
}

async fn connect_unless_closed(pipe: &Pipe, opening: Opening) -> Option<Stream> {
    let mut connecting = Box::pin(connect(pipe, opening));
    let outcome = poll_fn(|cx| {
        pipe.waker.set(Some(cx.waker().clone()));
        if is_finished(pipe) { Poll::Ready(None) } else { connecting.as_mut().poll(cx).map(Some) }
    });
    match outcome.await? {
        Ok(Ok(stream)) => return Some(stream),
        Ok(Err(refusal)) => drop(pipe.failure.set(refusal)),
        Err(error) => {
            pipe.node.counters.upstream_failures.add_one();
            // The sidecar's own lack of descriptors says nothing about Redis.
            if !super::lacks_descriptors(&error) {
                pipe.node.mark_down(&error);
            }
            pipe.close(error);
        }
    }
    None
}

async fn connect(pipe: &Pipe, opening: Opening) -> io::Result<Result<Stream, Failure>> {
    let mut stream = pipe.node.dialer.dial(&pipe.node.address).await?;
    pipe.node.counters.upstream_connections_opened.add_one();
    let required = opening.handshake.frames;
    let handshake = if opening.asks_time { opening.handshake.and(&[b"TIME"]) } else { opening.handshake };
    let (judged, handshake) =
        (handshake.frames, opening.naming.iter().fold(handshake, |all, it| all.and(it)));
    let asked = Instant::now();
    stream.write_all(&handshake.bytes).await?;
    stream.flush().await?;
    let mut input = Vec::new();
    for position in 0..handshake.frames {
        let frame = next_frame(&mut stream, &mut input).await?;
        // A client that has not logged in must get `NOAUTH` in the words for its own command.
        let is_about_naming = position >= judged && reply::has_code(&frame, "NOAUTH");
        if reply::is_error(&frame) && (position < required || Failure::turns_away(&frame) && !is_about_naming)
        {
            return Ok(Err(Failure::Refused(frame.into())));
        } else if let Some(told) = clock::told_by_time(&frame).filter(|_| position == required) {
            pipe.node.clock.set(told, asked, Instant::now());
        }
    }
    Ok(Ok(stream))
}

async fn next_frame(stream: &mut Stream, input: &mut Vec<u8>) -> io::Result<Vec<u8>> {
    let mut scanner = ReplyScanner::default();
    loop {
        if let Some(size) = scanner.scan(input, 1).map_err(not_redis)? {
            let frame: Vec<_> = input.drain(..size).collect();
            if frame[0] != b'>' {
                return Ok(frame);
            }
        } else if input.len() > DEDICATED_STEP {
            return Err(not_redis(Malformed));
        } else if stream.read_buf(input).await? == 0 {
            return Err(hung_up());
        }
    }
}

fn not_redis(_: Malformed) -> io::Error {
    io::Error::other("its reply is not RESP")
}

fn hung_up() -> io::Error {
    io::Error::other("it hung up")
}

struct Pump<'a> {
    pipe: &'a Pipe,
    stream: Stream,
    input: BytesMut,
    has_grown: bool,
    scanner: ReplyScanner,
    /// On a shared link, the bytes and frames of the next reply that have come whole.
    scanned: (usize, u32),
    /// On a dedicated link a push may fall between the frames of one reply.
    gathered: (Vec<u8>, u32),
    /// Left to run out when replies come, so that a busy link sets one timer per [`STALL`].
    stall: Option<Pin<Box<Sleep>>>,
}

impl<'a> Pump<'a> {
    fn new(pipe: &'a Pipe, stream: Stream) -> Self {
        Self {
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
        let step = if self.pipe.listener.is_some() { DEDICATED_STEP } else { SHARED_STEP };
        while listener.as_ref().is_none_or(|listener| listener.has_room()) {
            match ready!(poll_fill(&mut self.stream, &mut self.input, step, cx)) {
                Ok(0) => return Poll::Ready(hung_up()),
                Ok(_) => self.has_grown |= self.input.len() > LARGEST_KEPT,
                Err(error) => return Poll::Ready(error),
            }
            let now = Instant::now();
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

    fn next_awaited(&self) -> Option<u32> {
        self.pipe.awaited.borrow().front().map(|awaited| awaited.frames)
    }

    /// False if its recipient has no memory for it.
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
        while let Some(size) = self.scanner.scan(&self.input[self.scanned.0..], 1)? {
            let (start, frames) = self.scanned;
            if self.input[start] == b'>' {
                // It is no reply, and on a shared connection there is no telling whom it is for.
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
