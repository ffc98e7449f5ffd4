//! A client's socket, its queue of replies and its way to Redis.

use std::{
    cell::{Cell, OnceCell, RefCell},
    future::poll_fn,
    rc::{Rc, Weak},
    task::{Context, Poll, Waker},
    time::Instant,
};

use bytesize::ByteSize;

use super::{
    features::Features,
    replies::{Replies, order::Order},
    shared::Shared,
    socket::Socket,
};
use crate::{
    cache::{Cache, Caller},
    command::Command,
    config::Address,
    protect::recent::KeyId,
    upstream::{Batch, Failure, Identity, Lane, Listener, Session, Stream, Upstream},
};

pub type Outcome = Result<Vec<u8>, Failure>;

/// Closing a client that holds fewer bytes than this would gain nothing.
const LEAST_EVICTED: usize = 32 << 10;
/// The memory that a command may take until it has its reply. A held read takes the most.
const OPEN_ENTRY_BYTES: usize = 700;
const EVICTED: &[u8] =
    b"-OOM snowshed is near its memory limit, and is closing this connection, which holds the most\r\n";

/// The clients that are connected, by id.
#[derive(Default)]
pub struct Clients(pub RefCell<foldhash::HashMap<u64, Rc<Client>>>);

impl Clients {
    /// As a last resort, closes the clients that hold the most memory, so that the process is not killed.
    #[cold]
    pub fn keep_within_memory(&self, shared: &Shared) {
        let mut excess = shared.memory.measure_excess(shared.console.max_memory());
        if excess == 0 {
            return;
        }
        let mut largest: Vec<_> = self.0.borrow().values().map(|it| (it.memory_used(), it.clone())).collect();
        // Clients that were closed a moment ago have yet to free their memory, so they count first.
        largest.sort_unstable_by_key(|(size, client)| (client.is_evicted.get(), *size));
        while let Some((size, client)) = largest.pop().filter(|_| excess > 0) {
            excess = excess.saturating_sub(size);
            if size >= LEAST_EVICTED && !client.is_evicted.get() {
                client.evict(size);
            }
        }
    }
}

/// What a client holds apart from its replies and its commands on the wire, in bytes.
#[derive(Default)]
pub struct BytesHeld {
    pub input: Cell<usize>,
    pub barrier: Cell<usize>,
    pub transaction: Cell<usize>,
    /// A reply that has only partly come.
    pub arriving: Cell<usize>,
}

pub struct Client {
    pub shared: Rc<Shared>,
    pub all: Rc<Clients>,
    pub caller: Rc<Caller>,
    pub features: Features,
    pub reached: Rc<Address>,
    /// This is `None` once the client's task has ended.
    pub socket: RefCell<Option<Socket>>,
    pub replies: RefCell<Replies>,
    pub order: RefCell<Order>,
    pub waker: OnceCell<Waker>,
    /// The client is in a command such as `BLPOP`, which may wait for ever.
    pub is_blocked: Cell<bool>,
    /// The client's task has no command to start and no barrier command to run.
    pub is_resting: Cell<bool>,
    /// No more of the client's commands are run.
    pub is_closing: Cell<bool>,
    /// The client's task must end at once, to free its memory.
    pub is_evicted: Cell<bool>,
    /// The client has sent `CLIENT SETINFO LIB-NAME`, so it is an application and not an operator.
    pub has_named_library: Cell<bool>,
    /// The client's held reads may be waiting for a server that has gone.
    pub has_outage_to_check: Cell<bool>,
    pub bytes_held: BytesHeld,
}

impl Client {
    pub fn new(
        shared: Rc<Shared>,
        all: Rc<Clients>,
        id: u64,
        stream: Stream,
        reached: Rc<Address>,
        listener: Weak<dyn Listener>,
    ) -> Rc<Self> {
        let upstream = &shared.cache.upstream;
        let session = Session::new(upstream.clone(), upstream.anonymous(), listener);
        let caller = Rc::new(Caller::new(shared.cache.clone(), session, id));
        Rc::new(Self {
            features: Features::new(caller.clone()),
            caller,
            shared,
            all,
            reached,
            socket: Some(Socket::new(stream)).into(),
            replies: RefCell::default(),
            order: RefCell::default(),
            waker: OnceCell::new(),
            is_blocked: Cell::new(false),
            is_resting: Cell::new(false),
            is_closing: Cell::new(false),
            is_evicted: Cell::new(false),
            has_named_library: Cell::new(false),
            has_outage_to_check: Cell::new(false),
            bytes_held: BytesHeld::default(),
        })
    }

    #[inline]
    pub fn cache(&self) -> &Rc<Cache> {
        &self.shared.cache
    }

    #[inline]
    pub fn upstream(&self) -> &Rc<Upstream> {
        &self.shared.cache.upstream
    }

    #[inline]
    pub fn session(&self) -> &Session {
        &self.caller.session
    }

    pub fn identity(&self) -> Rc<Identity> {
        self.session().identity()
    }

    #[inline]
    pub fn key_ids<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> impl Iterator<Item = KeyId> {
        let db = self.session().current().db;
        keys.map(move |key| self.cache().key_id(db, key))
    }

    /// Sends a command as it came, with no regard to its keys.
    pub async fn forward(&self, command: &Command) -> Outcome {
        self.session().exchange(None, &Batch::from(&command.request), command.writes).await
    }

    /// Asks on a shared connection, whatever state the client's own is in.
    pub async fn ask(&self, question: &Batch) -> Outcome {
        self.session().ask_on_shared_link(Lane::Reads, None, question).await
    }

    /// The reply to the command in place `seq`, which Redis did not answer. Usually it is never sent: the
    /// client gets the replies before it and is hung up on. Libraries reconnect and retry after that, as
    /// they do with Redis itself, but they hand an error reply to the application.
    #[cold]
    pub fn report_failure(&self, seq: u64, failure: &Failure) -> Vec<u8> {
        if !self.is_disconnected_by(failure) {
            return failure.reply();
        } else if failure.locks_out() {
            self.identity().account.note_refused();
        } else if self.shared.disconnect_warning.allows(Instant::now()) {
            tracing::warn!("disconnecting clients whose commands get no reply: {failure}");
        }
        // It will be back at once, and by then a replica may have taken over.
        self.upstream().router.recheck_soon();
        self.replies.borrow_mut().cut_off_from(seq);
        self.close();
        failure.reply()
    }

    /// Whether the client is hung up on after this failure. A refusal is Redis's own reply and is passed on
    /// instead, unless it calls for a new login.
    pub fn is_disconnected_by(&self, failure: &Failure) -> bool {
        failure.locks_out()
            || !matches!(failure, Failure::Refused(_)) && !self.upstream().is_any_breaker_open()
    }

    /// Like [`Self::report_failure`], for a command that has no reply entry yet.
    pub fn report_next_failure(&self, failure: &Failure) -> Vec<u8> {
        let seq = self.replies.borrow().next_seq();
        self.report_failure(seq, failure)
    }

    /// Takes in that a server has just gone away.
    pub fn note_outage(&self) {
        self.has_outage_to_check.set(true);
        // Redis's own clients learn of its end while they are idle, and queue their commands until they are
        // connected again. Libraries that do not resend would otherwise lose their next command.
        if self.has_named_library.get() && self.upstream().is_down(None) {
            self.close();
        }
        self.wake();
    }

    pub fn open_entry(&self) {
        self.replies.borrow_mut().open(&self.shared.spares);
    }

    pub fn answer(&self, seq: u64, reply: &[u8]) {
        self.replies.borrow_mut().fill(seq, Some(Instant::now()), |out| {
            out.extend_from_slice(reply);
            true
        });
    }

    /// Answers a command that has no reply entry yet.
    pub fn answer_next(&self, reply: &[u8]) {
        let seq = self.replies.borrow().next_seq();
        self.open_entry();
        self.answer(seq, reply);
    }

    /// Writes the replies that are ready to the socket, and says whether it wrote anything.
    pub fn write(&self, cx: &mut Context<'_>) -> bool {
        let (mut replies, mut socket, mut has_written) =
            (self.replies.borrow_mut(), self.socket.borrow_mut(), false);
        let Some(socket) = &mut *socket else {
            replies.discard_unwritten();
            return false;
        };
        if replies.unwritten().is_empty() && !socket.needs_flush {
            return false;
        }
        self.caller.set_congested(replies.is_congested());
        while !replies.unwritten().is_empty()
            && let Poll::Ready(size) = socket.poll_write(cx, replies.unwritten().front())
        {
            replies.mark_written(size, &self.shared.spares);
            has_written = true;
        }
        socket.flush(cx);
        let sent = replies.sent();
        if let Some((_, began)) = replies.timed.take_if(|(seq, _)| *seq < sent) {
            self.shared.cache.telemetry.command_times.histogram.record(began.elapsed());
        }
        if self.caller.set_congested(replies.is_congested()) {
            self.session().own_links().iter().for_each(|link| link.resume());
        }
        if replies.is_idle() {
            self.order.borrow_mut().reset();
        }
        has_written
    }

    /// Wakes the client's task. If all that the task would do is write, this writes in its place.
    #[inline]
    pub fn write_or_wake(&self) {
        match self.waker.get().filter(|_| self.is_resting.get() && !self.replies.borrow().has_open_entries())
        {
            Some(waker) if !self.caller.has_left.get() => {
                self.write(&mut Context::from_waker(waker));
            }
            _ => self.wake(),
        }
    }

    #[inline]
    pub fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }

    /// Waits for the condition. Only a barrier command may do so, since it is polled whenever anything
    /// happens to its client.
    pub async fn until(&self, condition: impl Fn() -> bool) {
        poll_fn(|_| if condition() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Reads no more from the socket. Commands that have already arrived are still run, as Redis would run
    /// them.
    pub fn stop_reading(&self) {
        self.caller.has_left.set(true);
        self.wake();
    }

    /// Hangs up after the replies that are due.
    pub fn close(&self) {
        self.is_closing.set(true);
        self.stop_reading();
    }

    /// Notes that the client's memory has grown by `size`. This may evict any client, so nothing of theirs
    /// may be borrowed.
    #[inline]
    pub fn note_intake(&self, size: usize) {
        if self.shared.memory.note_intake(size) {
            self.all.keep_within_memory(&self.shared);
        }
    }

    fn memory_used(&self) -> usize {
        let (BytesHeld { input, barrier, transaction, arriving }, replies) =
            (&self.bytes_held, self.replies.borrow());
        [input, barrier, transaction, arriving].map(Cell::get).iter().sum::<usize>()
            + replies.unwritten().len()
            + replies.parked_bytes()
            + replies.window.bytes()
            + (replies.next_seq() - replies.sent()) as usize * OPEN_ENTRY_BYTES
    }

    fn evict(&self, size: usize) {
        self.upstream().counters.clients_evicted.add_one();
        if self.shared.eviction_warning.allows(Instant::now()) {
            tracing::warn!("near the memory limit; closing a client that holds {}", ByteSize(size as u64));
        }
        // In the middle of a reply, the error would pass for data.
        if let Some(mut socket) = self.socket.take().filter(|_| self.replies.borrow().unwritten().is_empty())
        {
            let _ = socket.poll_write(&mut Context::from_waker(Waker::noop()), EVICTED);
        }
        self.is_evicted.set(true);
        self.close();
    }

    /// Cleans up once the client's task has ended. The cache still hears of the writes that are on the wire.
    pub fn leave(&self) {
        self.is_closing.set(true);
        self.caller.has_left.set(true);
        self.socket.take();
        self.replies.borrow_mut().discard_unwritten();
        self.session().close();
        self.caller.set_congested(false);
    }
}
