//! One Redis server.

use std::{
    cell::{Cell, RefCell},
    fmt, io,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    Dialer, Failure, Identity, auth_check::AnonymousLink, backoff::Backoff, clock::Clock, link::Pipe,
    pool::StreamManager,
};
use crate::{config::Address, resp::reply, stats::SidecarCounters};

/// A `WAIT` seldom comes later than this after its write.
const PARKED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Up,
    Down,
    /// The rest of its Cluster says so too, and no command waits for it.
    Failed,
}

pub struct Node {
    pub address: Address,
    pub(super) clock: Clock,
    /// When a key's TTL may next be asked for, to work out the time.
    pub(super) next_inference: Cell<Instant>,
    pub(super) manager: StreamManager,
    pub(super) counters: Rc<SidecarCounters>,
    /// Idle connections on which new clients with no password are checked.
    pub(super) auth_links: RefCell<Vec<AnonymousLink>>,
    /// A read that it turned away, which is tried again to see whether it has recovered.
    pub(super) canary: RefCell<Option<(Rc<Identity>, Vec<u8>)>>,
    pub(super) last_asked: Cell<Option<Instant>>,
    pub(super) examined: tokio::sync::Mutex<Option<Instant>>,
    pub(super) is_retired: Cell<bool>,
    /// Counts the times that all its connections were replaced.
    pub(super) generation: Cell<u64>,
    /// These three are for its health watcher to look into.
    pub(super) last_heard: Cell<Instant>,
    pub(super) has_lost_link: Cell<bool>,
    pub(super) has_said_readonly: Cell<bool>,
    /// Wakes its health watcher early.
    pub(super) needs_a_look: Notify,
    lost: Rc<Notify>,
    state: Cell<State>,
    heard_before_outage: Cell<Instant>,
    backoff: RefCell<Option<Backoff>>,
    pipes: RefCell<foldhash::HashMap<*const Pipe, Weak<Pipe>>>,
}

impl Node {
    pub(super) fn new(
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
            auth_links: RefCell::default(),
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

    /// While it is down, when it was last known to be up.
    pub fn away_since(&self) -> Option<Instant> {
        self.is_down().then(|| self.heard_before_outage.get())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.state.get() == State::Failed
    }

    /// It has just answered something, so it need not be asked whether it is there.
    #[inline]
    pub fn note_heard(&self, now: Instant) {
        self.last_heard.set(now);
    }

    #[cold]
    pub(super) fn note_error(&self, pipe: &Pipe, frame: &[u8]) {
        if frame.starts_with(b"-READONLY") && pipe.is_current() {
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

    /// If not, how the last attempt ended.
    pub(super) fn may_dial(&self) -> Result<(), Failure> {
        let Some(backoff) = &mut *self.backoff.borrow_mut() else { return Ok(()) };
        if backoff.allows(Instant::now(), rand::random()) { Ok(()) } else { Err(backoff.failure.clone()) }
    }

    /// Redis is there, but serves no key for now.
    pub fn is_outage_reply(frame: &[u8]) -> bool {
        ["LOADING", "MASTERDOWN", "CLUSTERDOWN"].iter().any(|code| reply::has_code(frame, code))
            && !reply::mentions(frame, "not served")
    }

    pub fn note_outage_reply(&self, frame: &[u8], identity: Rc<Identity>, key: &[u8]) {
        self.canary.replace(Some((identity, key.into())));
        self.mark_down(reply::error(frame).unwrap_or_default().escape_ascii());
    }

    pub(super) fn mark_down(&self, reason: impl fmt::Display) {
        if !self.is_down() {
            self.state.set(State::Down);
            self.heard_before_outage.set(self.last_heard.get());
            self.counters.outages.add_one();
            tracing::warn!("Redis at {} is unavailable: {reason}", self.address);
        }
    }

    /// It takes no connection, so a client that was connected to it would have been cut off.
    pub(super) fn mark_lost(&self, reason: impl fmt::Display) {
        if !self.is_down() {
            self.lost.notify_one();
        }
        self.mark_down(reason);
    }

    pub(super) fn mark_failed(&self) {
        let reason = "the Cluster has declared it failed";
        self.mark_down(reason);
        if self.state.replace(State::Failed) != State::Failed {
            self.pipes().iter().for_each(|pipe| pipe.close(reason));
        }
    }

    pub(super) fn mark_up(&self) {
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

    pub(super) fn connections(&self) -> usize {
        self.pipes.borrow().len()
    }

    pub(super) fn pipes(&self) -> Vec<Rc<Pipe>> {
        self.pipes.borrow().values().filter_map(Weak::upgrade).collect()
    }

    /// The longest that it has kept anybody waiting who is owed a prompt reply.
    pub(super) fn silence(&self, now: Instant) -> Duration {
        let pipes = self.pipes.borrow();
        let waiting = pipes.values().filter_map(Weak::upgrade).filter(|pipe| pipe.is_awaited_promptly());
        waiting.filter_map(|pipe| pipe.silent_since.get()).min().map_or(Duration::ZERO, |since| now - since)
    }

    pub(super) fn close_idle(&self, now: Instant) {
        self.auth_links.borrow_mut().retain(|link| !link.has_idled(now));
        let is_due = |pipe: &Rc<Pipe>| pipe.parked_since.get().is_some_and(|since| now >= since + PARKED);
        self.pipes().into_iter().filter(is_due).for_each(|pipe| pipe.release());
    }
}
