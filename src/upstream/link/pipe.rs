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

/// Gets the replies to what it sent.
pub trait Recipient {
    fn receive(self: Rc<Self>, tag: u64, frames: Result<&[u8], &Failure>, now: Instant);

    /// For a reply so large that it should not be copied.
    fn receive_large(self: Rc<Self>, tag: u64, frames: Bytes, now: Instant) {
        self.receive(tag, Ok(&frames), now);
    }

    /// `size` bytes of such a reply have come. False closes the link, since there is no memory for the rest.
    fn can_take(&self, _size: usize) -> bool {
        true
    }

    /// Whether it could ask again on another connection.
    fn can_recall(&self) -> bool {
        false
    }

    /// It will not get this reply, and has to ask again.
    fn recall(&self, _tag: u64) {}
}

/// The owner of a dedicated connection, on which Redis also speaks unasked.
pub trait Listener {
    /// Sees every frame first, and says whether it took it. It must take any that is not `awaited`.
    fn intercept(&self, frame: &[u8], awaited: bool) -> bool;
    /// The bytes are no longer RESP.
    fn is_tunnel(&self) -> bool;
    /// While false nothing is read, so that Redis's own output limits apply.
    fn has_room(&self) -> bool;
    fn lost(&self, failure: &Failure);

    /// Redis's silence is no fault, or an error would gain it nothing.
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
    /// For one piece of work, and closed after it.
    Private,
    /// For one client at a time. It goes back to the pool, as an auth check's does.
    Dedicated,
    AuthCheck,
    /// Asks whether the server is there.
    Probe,
}

/// What a link's handle and its task share.
pub struct Pipe {
    address: Address,
    pub purpose: Purpose,
    pub pool: Option<Rc<Pool>>,
    /// The node's, when it was opened.
    pub generation: u64,
    fallback: Weak<Pipe>,
    pub is_connected: Cell<bool>,
    /// It has been dialled, and the other side has yet to say anything.
    pub is_unproven: Cell<bool>,
    /// Its client keeps it only in case a `WAIT` follows.
    pub parked_since: Cell<Option<Instant>>,
    pub out: RefCell<Output>,
    pub awaited: RefCell<VecDeque<Awaited>>,
    pub silent_since: Cell<Option<Instant>>,
    /// A large reply is coming in, and all others wait behind it.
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

    /// Gives another link the commands that it has not sent.
    pub fn pass_to(&self, other: &Self) {
        other.out.borrow_mut().append(self.out.take());
        other.awaited.borrow_mut().append(&mut self.awaited.borrow_mut());
        other.silent_since.update(|since| since.or(self.silent_since.get()));
        other.wake();
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        self.silent_since.get().is_some_and(|since| now >= since + STALL)
    }

    /// Somebody is owed a reply that a working Redis gives at once.
    pub fn is_awaited_promptly(&self) -> bool {
        let is_impatient =
            |listener: &Weak<dyn Listener>| listener.upgrade().is_some_and(|it| !it.is_patient());
        self.silent_since.get().is_some() && self.listener.as_ref().is_none_or(is_impatient)
    }

    /// Redis may have paused a write, or a large reply have stopped halfway. Reads behind either are sent elsewhere.
    pub fn recall_reads(&self) {
        let first_write = self.awaited.borrow().iter().position(|awaited| !awaited.can_recall());
        self.recall_from(first_write.unwrap_or(usize::MAX));
        if self.clogged_since.get().is_some() {
            self.recall_clogged_reads();
        }
    }

    /// Sends elsewhere the reads of others that are behind the large reply.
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
    /// With none, the connection is not logged in or told anything.
    pub pool: Option<Rc<Pool>>,
    pub credentials: Option<Credentials>,
    pub mode: Mode,
    pub asks_time: bool,
    /// To be used as it is.
    pub connection: Option<Connection>,
    /// Takes the commands if Redis refuses the credentials.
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
