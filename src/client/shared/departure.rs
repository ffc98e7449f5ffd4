//! Clients that have hung up with commands still to run.
//!
//! A stalled Redis finds such commands in its sockets when it wakes, and runs them before any that are
//! sent later. Here they may first need a check of the login or its permissions, so later writes to their keys wait.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    sync::Notify,
    time::{Instant, Sleep, sleep, timeout},
};

use crate::{
    command::{Class, Command},
    resp::{Limits, RequestScanner},
};

/// With no reply for this long, to a client or to those ahead of it, its unsent commands are dropped.
/// It may only have shut down its sending side, and still want its replies.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Redis too would let other clients in during a longer backlog.
const MAX_SCANNED: usize = 1 << 20;
const EVERY_KEY: u64 = 0;

#[derive(Default)]
pub struct Departures {
    /// The clients' tasks by turn, which is the order in which they hung up.
    tasks: RefCell<BTreeMap<u64, Waker>>,
    next_turn: Cell<u64>,
    /// The hash of a key that is yet to be written, and the writer's turn.
    unsent: RefCell<BTreeSet<(u64, u64)>>,
    sent: Notify,
    /// When any of these clients last had a reply.
    last_reply: Cell<Option<Instant>>,
    hasher: foldhash::quality::RandomState,
}

impl Departures {
    /// `started` is a command that has been taken off the `backlog`, and perhaps not sent.
    /// The client has had `replies` so far.
    pub fn add(
        self: &Rc<Self>,
        started: Option<&Command>,
        backlog: &[u8],
        replies: u64,
        task: &Waker,
    ) -> Departure {
        let turn = self.next_turn.replace(self.next_turn.get() + 1);
        let mut backlog = BytesMut::from(&backlog[..backlog.len().min(MAX_SCANNED)]);
        let mut scanner = RequestScanner::default();
        let mut keys = started.map_or(Vec::new(), |command| self.written_by(command));
        while let Ok(Some(request)) = scanner.next(&mut backlog, Limits::AfterAuth) {
            keys.extend(self.written_by(&Command::new(request)));
        }
        self.unsent.borrow_mut().extend(keys.iter().map(|key| (*key, turn)));
        self.tasks.borrow_mut().insert(turn, task.clone());
        let (is_queued, timer) = (self.are_ahead(&keys, turn), Box::pin(sleep(TIMEOUT)));
        Departure { all: self.clone(), turn, keys, replies, is_queued, timer }
    }

    fn written_by(&self, command: &Command) -> Vec<u64> {
        let hash = |key| self.hasher.hash_one(key);
        match command.class {
            Class::Flush => vec![EVERY_KEY],
            Class::Unknown => command.request.args_from(1).map(hash).collect(),
            _ if command.writes => command.keys().map(hash).collect(),
            _ => Vec::new(),
        }
    }

    #[inline]
    pub fn have_unsent_writes(&self) -> bool {
        !self.unsent.borrow().is_empty()
    }

    /// What the command has to wait for, if anything. `own` is its sender's departure.
    pub fn ahead_of(
        self: &Rc<Self>,
        command: &Command,
        own: Option<&Departure>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (all, keys) = (self.clone(), self.written_by(command));
        let turn = own.map_or(self.next_turn.get(), |own| own.turn);
        self.are_ahead(&keys, turn).then_some(async move {
            let wait = async {
                while all.are_ahead(&keys, turn) {
                    all.sent.notified().await;
                }
            };
            timeout(TIMEOUT * 2, wait).await.unwrap_or_default();
        })
    }

    fn are_ahead(&self, keys: &[u64], turn: u64) -> bool {
        let unsent = self.unsent.borrow();
        let is_ahead = |key: &u64| unsent.range((*key, 0)..(*key, turn)).next().is_some();
        match keys {
            [] => false,
            [EVERY_KEY] => unsent.iter().any(|(_, writer)| *writer < turn),
            _ => is_ahead(&EVERY_KEY) || keys.iter().any(is_ahead),
        }
    }

    /// Gives up on the client that hung up first, and says whether there was one.
    pub fn drop_oldest(&self) -> bool {
        self.tasks.borrow_mut().pop_first().map(|(_, task)| task.wake()).is_some()
    }
}

pub struct Departure {
    all: Rc<Departures>,
    turn: u64,
    keys: Vec<u64>,
    replies: u64,
    /// Whether other clients were ahead of this one when it hung up, or when its time last ran out.
    is_queued: bool,
    timer: Pin<Box<Sleep>>,
}

impl Departure {
    pub fn note_all_sent(&mut self) {
        if !self.keys.is_empty() {
            let mut unsent = self.all.unsent.borrow_mut();
            for key in self.keys.drain(..) {
                unsent.remove(&(key, self.turn));
            }
            self.all.sent.notify_waiters();
        }
    }

    /// This is ready once the client, which has had `replies` so far, is to be given up on.
    pub fn poll_abandoned(&mut self, replies: u64, cx: &mut Context<'_>) -> Poll<()> {
        if std::mem::replace(&mut self.replies, replies) != replies {
            let now = Instant::now();
            self.all.last_reply.set(Some(now));
            self.timer.as_mut().reset(now + TIMEOUT);
        }
        while self.all.tasks.borrow().contains_key(&self.turn) {
            ready!(self.timer.as_mut().poll(cx));
            // A client that only waits for its turn at a Redis that answers must not lose its writes.
            let was_queued =
                std::mem::replace(&mut self.is_queued, self.all.are_ahead(&self.keys, self.turn));
            match self.all.last_reply.get().map(|at| at + TIMEOUT) {
                Some(later) if was_queued && later > self.timer.deadline() => {
                    self.timer.as_mut().reset(later)
                }
                _ => break,
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        self.note_all_sent();
        self.all.tasks.borrow_mut().remove(&self.turn);
    }
}
