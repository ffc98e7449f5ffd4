//! The state of one pipelined connection. Senders append to its buffer, and its task writes that out once
//! for each turn of the event loop.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::VecDeque,
    rc::{Rc, Weak},
    task::Waker,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{
    failure::Failure,
    pool::{Connection, Mode, Pool},
};
use crate::{
    config::{Address, Credentials},
    resp::Output,
};

pub const STALL: Duration = Duration::from_millis(50);

/// Whoever has sent a command on a link, and gets the replies to it.
pub trait Recipient {
    fn receive(self: Rc<Self>, tag: u64, frames: Result<&[u8], &Failure>, now: Instant);

    /// Takes the place of `receive` for a reply so large that it should not be copied.
    fn receive_large(self: Rc<Self>, tag: u64, frames: Bytes, now: Instant) {
        self.receive(tag, Ok(&frames), now);
    }

    /// Whether there is memory for a large reply, of which `size` bytes have come. If not, the link is
    /// closed.
    fn can_take(&self, _size: usize) -> bool {
        true
    }

    /// Whether the recipient could send its command again on another connection.
    fn can_recall(&self) -> bool {
        false
    }

    /// Tells the recipient that it will not get this reply, and has to send its command again.
    fn recall(&self, _tag: u64) {}
}

/// The owner of a dedicated connection, on which Redis also speaks unasked.
pub trait Listener {
    /// Sees every frame first, and returns whether it took the frame. It must take any that is not `awaited`.
    fn intercept(&self, frame: &[u8], awaited: bool) -> bool;
    /// Whether the connection has stopped speaking RESP, so that its bytes must be passed on unread.
    fn is_tunnel(&self) -> bool;
    /// Whether the client can take more. If not, nothing is read, so that Redis's own output limits apply.
    fn has_room(&self) -> bool;
    fn lost(&self, failure: &Failure);

    /// Whether the client should go on waiting for a silent Redis, as a blocked or subscribed one should.
    fn is_patient(&self) -> bool {
        true
    }
}

pub struct Awaited {
    pub recipient: Option<Rc<dyn Recipient>>,
    pub tag: u64,
    pub frames: u32,
}

impl Awaited {
    fn can_recall(&self) -> bool {
        self.recipient.as_ref().is_some_and(|it| it.can_recall())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Shared,
    /// The link serves one piece of work, and is closed after it.
    Private,
    /// The link serves one client at a time. Its connection goes back to the pool, as an auth check's does.
    Dedicated,
    AuthCheck,
    /// The link is for asking whether the server is there.
    HealthCheck,
}

/// What a link's handle and its task share.
pub struct Pipe {
    address: Address,
    pub purpose: Purpose,
    pub pool: Option<Rc<Pool>>,
    /// The server's generation at the time that this link was opened.
    pub generation: u64,
    fallback: Weak<Pipe>,
    pub is_connected: Cell<bool>,
    /// The connection has been dialled, and the other side has yet to say anything.
    pub is_unproven: Cell<bool>,
    /// Since when a client has kept this link only in case a `WAIT` follows.
    pub parked_since: Cell<Option<Instant>>,
    pub out: RefCell<Output>,
    pub awaited: RefCell<VecDeque<Awaited>>,
    pub silent_since: Cell<Option<Instant>>,
    /// Since when a large reply has been coming in, with all other replies waiting behind it.
    pub clogged_since: Cell<Option<Instant>>,
    pub waker: Cell<Option<Waker>>,
    /// Set once, by whoever ends the link.
    pub failure: OnceCell<Failure>,
    pub has_sent: Cell<bool>,
    pub is_released: Cell<bool>,
    pub is_reusable: Cell<bool>,
    pub listener: Option<Weak<dyn Listener>>,
}

impl Pipe {
    pub fn new(address: Address, generation: u64, opening: &mut Opening) -> Self {
        Self {
            address,
            purpose: opening.purpose,
            pool: opening.pool.take(),
            generation,
            fallback: opening.fallback.clone(),
            is_connected: Cell::new(false),
            is_unproven: Cell::new(false),
            parked_since: Cell::new(None),
            out: RefCell::default(),
            awaited: RefCell::default(),
            silent_since: Cell::new(None),
            clogged_since: Cell::new(None),
            waker: Cell::new(None),
            failure: OnceCell::new(),
            has_sent: Cell::new(false),
            is_released: Cell::new(false),
            is_reusable: Cell::new(matches!(opening.purpose, Purpose::Dedicated | Purpose::AuthCheck)),
            listener: opening.listener.take(),
        }
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn close(&self, reason: impl std::fmt::Display) {
        let reason = format!("{}: {reason}", self.address).into();
        self.failure.get_or_init(|| {
            if self.has_sent.get() { Failure::MaybeApplied(reason) } else { Failure::NotSent(reason) }
        });
        self.wake();
    }

    pub fn release(&self) {
        self.is_released.set(true);
        self.wake();
    }

    pub fn fallback(&self) -> Option<Rc<Self>> {
        self.fallback.upgrade().filter(|pipe| pipe.failure.get().is_none() && !pipe.is_released.get())
    }

    /// Hands the commands that have not been sent to another link.
    pub fn pass_to(&self, other: &Self) {
        other.out.borrow_mut().append(self.out.take());
        other.awaited.borrow_mut().append(&mut self.awaited.borrow_mut());
        other.silent_since.update(|since| since.or(self.silent_since.get()));
        other.wake();
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        self.silent_since.get().is_some_and(|since| now >= since + STALL)
    }

    /// Whether somebody is owed a reply that a working Redis gives at once.
    pub fn is_awaited_promptly(&self) -> bool {
        let is_impatient =
            |listener: &Weak<dyn Listener>| listener.upgrade().is_some_and(|it| !it.is_patient());
        self.silent_since.get().is_some() && self.listener.as_ref().is_none_or(is_impatient)
    }

    /// Has reads sent elsewhere if they are behind a write that Redis may have paused, or behind a large
    /// reply that has stopped halfway.
    pub fn recall_reads(&self) {
        let first_write = self.awaited.borrow().iter().position(|awaited| !awaited.can_recall());
        self.recall_from(first_write.unwrap_or(usize::MAX));
        if self.clogged_since.get().is_some() {
            self.recall_clogged_reads();
        }
    }

    /// Has other clients' reads sent elsewhere if they are behind the large reply.
    pub fn recall_clogged_reads(&self) {
        let recipient = |awaited: &Awaited| awaited.recipient.as_ref().map(|it| Rc::as_ptr(it).addr());
        let awaited = self.awaited.borrow();
        let first_other = awaited.iter().position(|other| recipient(other) != recipient(&awaited[0]));
        drop(awaited);
        self.recall_from(first_other.unwrap_or(usize::MAX));
    }

    pub fn recall_from(&self, position: usize) {
        for awaited in self.awaited.borrow_mut().iter_mut().skip(position).filter(|it| it.can_recall()) {
            awaited.recipient.take().inspect(|recipient| recipient.recall(awaited.tag));
        }
    }
}

pub struct Opening {
    pub purpose: Purpose,
    /// Without a pool, the connection is neither logged in nor told anything.
    pub pool: Option<Rc<Pool>>,
    pub credentials: Option<Credentials>,
    pub mode: Mode,
    pub asks_time: bool,
    /// A connection to use as it is, in place of opening one.
    pub connection: Option<Connection>,
    /// The link that takes the commands if Redis refuses the credentials.
    pub fallback: Weak<Pipe>,
    pub listener: Option<Weak<dyn Listener>>,
}

impl Opening {
    pub fn bare(purpose: Purpose) -> Self {
        Self {
            purpose,
            pool: None,
            credentials: None,
            mode: Mode::default(),
            asks_time: false,
            connection: None,
            fallback: Weak::new(),
            listener: None,
        }
    }
}
