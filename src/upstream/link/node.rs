//! One Redis server: whether it is up, when it may be dialled, and the connections that are open to it.

use std::{
    cell::{Cell, RefCell},
    fmt, io,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    backoff::Backoff,
    clock::Clock,
    dial::Dialer,
    failure::Failure,
    pipe::{Opening, Pipe, Purpose},
    pool::StreamManager,
};
use crate::{config::Address, resp::reply, stats::SidecarCounters};

/// A `WAIT` seldom comes later than this after its write.
const PARKED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Up,
    Down,
    /// The server is down and the rest of its Cluster says so too, so no command waits for it.
    Failed,
}

/// Knows how to log a new connection in as one user.
pub trait Login {
    fn opening(&self, node: &Rc<Node>, purpose: Purpose) -> Opening;
}

/// A read that a server has turned away, which is tried again to see whether the server has recovered.
#[derive(Clone)]
pub struct Canary {
    pub login: Rc<dyn Login>,
    pub key: Vec<u8>,
}

pub struct Node {
    pub address: Address,
    pub(in crate::upstream) clock: Clock,
    /// When a key's TTL may next be asked for, to work out the time.
    pub(in crate::upstream) next_inference: Cell<Instant>,
    pub(in crate::upstream) manager: StreamManager,
    pub(in crate::upstream) counters: Rc<SidecarCounters>,
    pub(in crate::upstream) canary: RefCell<Option<Canary>>,
    pub(in crate::upstream) last_asked: Cell<Option<Instant>>,
    pub(in crate::upstream) examined: tokio::sync::Mutex<Option<Instant>>,
    pub(in crate::upstream) is_retired: Cell<bool>,
    /// Counts the times that all connections to this server were replaced.
    pub(in crate::upstream) generation: Cell<u64>,
    /// This field and the next two tell the health watcher what to look into.
    pub(in crate::upstream) last_heard: Cell<Instant>,
    pub(in crate::upstream) has_lost_link: Cell<bool>,
    pub(in crate::upstream) has_said_readonly: Cell<bool>,
    /// Wakes the health watcher early.
    pub(in crate::upstream) needs_a_look: Notify,
    lost: Rc<Notify>,
    state: Cell<State>,
    heard_before_outage: Cell<Instant>,
    backoff: RefCell<Option<Backoff>>,
    pipes: RefCell<foldhash::HashMap<*const Pipe, Weak<Pipe>>>,
}

impl Node {
    pub(in crate::upstream) fn new(
        address: Address,
        clock: Clock,
        dialer: Dialer,
        counters: Rc<SidecarCounters>,
        lost: Rc<Notify>,
    ) -> Self {
        Self {
            manager: StreamManager { dialer, address: address.clone() },
            address,
            clock,
            next_inference: Instant::now().into(),
            counters,
            canary: RefCell::default(),
            last_asked: Cell::new(None),
            examined: Default::default(),
            is_retired: Cell::new(false),
            generation: Cell::new(0),
            last_heard: Instant::now().into(),
            has_lost_link: Cell::new(false),
            has_said_readonly: Cell::new(false),
            needs_a_look: Notify::new(),
            lost,
            state: State::Up.into(),
            heard_before_outage: Instant::now().into(),
            backoff: RefCell::default(),
            pipes: RefCell::default(),
        }
    }

    #[inline]
    pub fn is_down(&self) -> bool {
        self.state.get() != State::Up
    }

    /// While the server is down, when it was last known to be up.
    pub fn away_since(&self) -> Option<Instant> {
        self.is_down().then(|| self.heard_before_outage.get())
    }

    pub(in crate::upstream) fn has_failed(&self) -> bool {
        self.state.get() == State::Failed
    }

    /// Notes that the server has just answered something, so it need not be asked whether it is there.
    #[inline]
    pub fn note_heard(&self, now: Instant) {
        self.last_heard.set(now);
    }

    #[inline]
    pub(super) fn note_heard_on(&self, pipe: &Pipe, now: Instant) {
        self.note_heard(now);
        if pipe.is_unproven.take() {
            self.end_backoff();
        }
    }

    /// Whether the pipe was opened after this server's connections were last replaced.
    pub(in crate::upstream) fn is_current(&self, pipe: &Pipe) -> bool {
        pipe.generation == self.generation.get()
    }

    #[cold]
    pub(super) fn note_error(&self, pipe: &Pipe, frame: &[u8]) {
        if frame.starts_with(b"-READONLY") && self.is_current(pipe) {
            self.has_said_readonly.set(true);
        }
    }

    pub(super) fn note_broken(&self, pipe: &Pipe, error: &io::Error) {
        self.counters.upstream_failures.add_one();
        self.has_lost_link.set(true);
        if pipe.is_unproven.get() {
            self.mark_lost(error);
            self.back_off(&Failure::not_sent(format_args!("{}: {error}", self.address)));
        } else if !self.is_down() {
            self.needs_a_look.notify_one();
        }
    }

    pub(super) fn back_off(&self, failure: &Failure) {
        let mut backoff = self.backoff.borrow_mut();
        backoff.get_or_insert_with(|| Backoff::new(failure.clone(), Instant::now())).failure =
            failure.clone();
    }

    pub(super) fn end_backoff(&self) {
        self.backoff.take();
    }

    /// Fails as the last attempt to connect did, unless the back-off allows another.
    pub(super) fn may_dial(&self) -> Result<(), Failure> {
        let Some(backoff) = &mut *self.backoff.borrow_mut() else { return Ok(()) };
        if backoff.allows(Instant::now(), rand::random()) { Ok(()) } else { Err(backoff.failure.clone()) }
    }

    /// Whether this reply says that Redis is there, but serves no key for now.
    pub fn is_outage_reply(frame: &[u8]) -> bool {
        ["LOADING", "MASTERDOWN", "CLUSTERDOWN"].iter().any(|code| reply::has_code(frame, code))
            && !reply::mentions(frame, "not served")
    }

    pub fn note_outage_reply(&self, frame: &[u8], login: Rc<dyn Login>, key: &[u8]) {
        self.canary.replace(Some(Canary { login, key: key.into() }));
        self.mark_down(reply::error(frame).unwrap_or_default().escape_ascii());
    }

    pub(in crate::upstream) fn mark_down(&self, reason: impl fmt::Display) {
        if !self.is_down() {
            self.state.set(State::Down);
            self.heard_before_outage.set(self.last_heard.get());
            self.counters.outages.add_one();
            tracing::warn!("Redis at {} is unavailable: {reason}", self.address);
        }
    }

    /// Marks the server down because it takes no connection. A direct client would have been cut off.
    pub(super) fn mark_lost(&self, reason: impl fmt::Display) {
        if !self.is_down() {
            self.lost.notify_one();
        }
        self.mark_down(reason);
    }

    pub(in crate::upstream) fn mark_failed(&self) {
        let reason = "the Cluster has declared it failed";
        self.mark_down(reason);
        if self.state.replace(State::Failed) != State::Failed {
            self.pipes().iter().for_each(|pipe| pipe.close(reason));
        }
    }

    pub(in crate::upstream) fn mark_up(&self) {
        self.canary.take();
        if self.state.replace(State::Up) != State::Up {
            tracing::info!("Redis at {} is back", self.address);
        }
    }

    pub(super) fn enrol(&self, pipe: &Rc<Pipe>) {
        self.pipes.borrow_mut().insert(Rc::as_ptr(pipe), Rc::downgrade(pipe));
    }

    pub(super) fn dismiss(&self, pipe: &Rc<Pipe>) {
        self.pipes.borrow_mut().remove(&Rc::as_ptr(pipe));
    }

    pub(in crate::upstream) fn connections(&self) -> usize {
        self.pipes.borrow().len()
    }

    pub(in crate::upstream) fn pipes(&self) -> Vec<Rc<Pipe>> {
        self.pipes.borrow().values().filter_map(Weak::upgrade).collect()
    }

    /// The longest that the server has kept anybody waiting who is owed a prompt reply.
    pub(in crate::upstream) fn silence(&self, now: Instant) -> Duration {
        let pipes = self.pipes.borrow();
        let waiting = pipes.values().filter_map(Weak::upgrade).filter(|pipe| pipe.is_awaited_promptly());
        waiting.filter_map(|pipe| pipe.silent_since.get()).min().map_or(Duration::ZERO, |since| now - since)
    }

    pub(in crate::upstream) fn release_parked(&self, now: Instant) {
        let is_due = |pipe: &Rc<Pipe>| pipe.parked_since.get().is_some_and(|since| now >= since + PARKED);
        self.pipes().into_iter().filter(is_due).for_each(|pipe| pipe.release());
    }
}
