//! The idle connections of one account to one server.
//!
//! A connection outlives the token that logged it in, so one is kept in reserve for the day that Redis
//! lets no new one in.

use std::{
    cell::RefCell,
    pin::Pin,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    sync::Notify,
};

use super::{Failure, Stream};

const IDLE: Duration = Duration::from_secs(5);
/// How long a refused login is not tried again.
const REFUSAL_STANDS: Duration = Duration::from_secs(1);

/// What a connection has been told, apart from who it is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Mode {
    pub db: u32,
    pub resp3: bool,
}

pub struct Connection {
    pub stream: Stream,
    pub mode: Mode,
}

impl Connection {
    /// An idle connection with anything to read has been closed.
    fn is_alive(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(&mut cx, &mut ReadBuf::new(&mut [0])).is_pending()
    }
}

#[derive(Default)]
pub struct Pool {
    reserve: usize,
    /// The latest last.
    idle: RefCell<Vec<(Instant, Connection)>>,
    refusal: RefCell<Option<(Instant, Failure)>>,
    pub returned: Notify,
}

impl Pool {
    pub fn with_reserve(reserve: usize) -> Self {
        Self { reserve, ..Self::default() }
    }

    /// Prefers one that is in this mode already.
    pub fn take(&self, mode: Mode) -> Option<Connection> {
        self.take_above(self.reserve, mode)
    }

    pub fn take_even_the_reserve(&self, mode: Mode) -> Option<Connection> {
        self.take_above(0, mode)
    }

    fn take_above(&self, kept: usize, mode: Mode) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        while idle.len() > kept {
            let position = idle.iter().rposition(|(_, it)| it.mode == mode).unwrap_or(idle.len() - 1);
            let (_, mut connection) = idle.remove(position);
            if connection.is_alive() {
                return Some(connection);
            }
        }
        None
    }

    pub fn put(&self, connection: Connection) {
        self.idle.borrow_mut().push((Instant::now(), connection));
        self.returned.notify_one();
    }

    pub fn close_idle(&self, now: Instant) {
        let mut idle = self.idle.borrow_mut();
        let unused = idle.partition_point(|(since, _)| now >= *since + IDLE);
        let surplus = unused.min(idle.len().saturating_sub(self.reserve));
        idle.drain(..surplus);
    }

    pub fn close_all(&self) {
        self.idle.take();
    }

    /// How the latest login went.
    pub fn note_login(&self, refusal: Option<&Failure>) {
        self.refusal.replace(refusal.map(|refusal| (Instant::now(), refusal.clone())));
    }

    pub fn is_locked_out(&self) -> bool {
        self.refusal.borrow().is_some()
    }

    pub fn recent_refusal(&self) -> Option<Failure> {
        self.refusal.borrow().clone().filter(|(at, _)| at.elapsed() < REFUSAL_STANDS).map(|(_, it)| it)
    }
}
