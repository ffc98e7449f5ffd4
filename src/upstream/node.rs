//! One Redis server.

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::{Rc, Weak},
    time::Instant,
};

use super::{Dialer, Identity, Link, clock::Clock, link::Pipe};
use crate::{config::Address, resp::reply, stats::SidecarCounters};

pub struct Node {
    pub address: Address,
    pub(super) clock: Clock,
    /// When a key's TTL may next be asked for, to work out the time.
    pub(super) next_inference: Cell<Instant>,
    pub(super) dialer: Rc<Dialer>,
    pub(super) counters: Rc<SidecarCounters>,
    /// Idle connections on which new clients are checked.
    pub(super) auth_links: RefCell<Vec<Rc<Link>>>,
    /// A read that it turned away, which is tried again to see whether it has recovered.
    pub(super) canary: RefCell<Option<(Rc<Identity>, Vec<u8>)>>,
    pub(super) last_asked: Cell<Option<Instant>>,
    pub(super) examined: tokio::sync::Mutex<Option<Instant>>,
    pub(super) is_retired: Cell<bool>,
    is_down: Cell<bool>,
    pipes: RefCell<foldhash::HashMap<*const Pipe, Weak<Pipe>>>,
}

impl Node {
    pub(super) fn new(
        address: Address,
        clock: Clock,
        dialer: Rc<Dialer>,
        counters: Rc<SidecarCounters>,
    ) -> Self {
        Self {
            address,
            clock,
            next_inference: Instant::now().into(),
            dialer,
            counters,
            auth_links: RefCell::default(),
            canary: RefCell::default(),
            last_asked: Cell::new(None),
            examined: Default::default(),
            is_retired: Cell::new(false),
            is_down: Cell::new(false),
            pipes: RefCell::default(),
        }
    }

    #[inline]
    pub fn is_down(&self) -> bool {
        self.is_down.get()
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
        if !self.is_down.replace(true) {
            self.counters.outages.add_one();
            tracing::warn!("Redis at {} is unavailable: {reason}", self.address);
        }
    }

    pub(super) fn mark_up(&self) {
        self.canary.take();
        if self.is_down.replace(false) {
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

    pub(super) fn has_stalled_link(&self, now: Instant) -> bool {
        let pipes = self.pipes.borrow();
        pipes
            .values()
            .filter_map(Weak::upgrade)
            .any(|pipe| pipe.is_stalled(now) && pipe.is_awaited_promptly())
    }
}
