//! The idle connections of one account to one server.
//!
//! A connection outlives the token that logged it in, so one is kept in reserve for the day that Redis
//! lets no new one in.

use std::{
    cell::RefCell,
    io, mem,
    pin::Pin,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use bb8::{ManageConnection, PooledConnection};
use tokio::{
    io::{AsyncRead, ReadBuf},
    sync::Notify,
};

use super::{
    dial::Dialer,
    failure::Failure,
    keyed_pools::{KeyedPools, Liveness},
    stream::Stream,
};
use crate::config::Address;

const IDLE: Duration = Duration::from_secs(5);
/// How long a refused login is not tried again.
const REFUSAL_STANDS: Duration = Duration::from_secs(1);

/// The state of a connection apart from its login.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Mode {
    pub db: u32,
    pub resp3: bool,
}

pub struct Connection {
    pub stream: Stream,
    pub mode: Mode,
}

impl Liveness for Connection {
    /// An idle connection with anything to read has been closed.
    fn is_alive(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(&mut cx, &mut ReadBuf::new(&mut [0])).is_pending()
    }
}

/// Opens connections to one server. The link that asked for one logs it in.
#[derive(Clone)]
pub struct StreamManager {
    pub dialer: Dialer,
    pub address: Address,
}

impl ManageConnection for StreamManager {
    type Connection = Connection;
    type Error = io::Error;

    async fn connect(&self) -> io::Result<Connection> {
        Ok(Connection { stream: self.dialer.dial(&self.address).await?, mode: Mode::default() })
    }

    async fn is_valid(&self, connection: &mut Connection) -> io::Result<()> {
        connection.is_alive().then_some(()).ok_or(io::ErrorKind::NotConnected.into())
    }

    fn has_broken(&self, connection: &mut Connection) -> bool {
        !connection.is_alive()
    }
}

pub struct Pool {
    manager: StreamManager,
    idle: KeyedPools<Mode, StreamManager>,
    keeps_reserve: bool,
    /// The connection that was returned last. It is kept out of bb8, which would close it for being idle.
    reserve: RefCell<Option<Connection>>,
    refusal: RefCell<Option<(Instant, Failure)>>,
    pub returned: Notify,
}

impl Pool {
    pub fn new(manager: StreamManager, keeps_reserve: bool) -> Self {
        Self {
            manager,
            idle: KeyedPools::new(IDLE),
            keeps_reserve,
            reserve: RefCell::default(),
            refusal: RefCell::default(),
            returned: Notify::new(),
        }
    }

    /// Prefers a connection that is in this mode already, and leaves one in reserve.
    pub fn take(&self, mode: Mode) -> Option<Connection> {
        let mut taken = detach(self.idle.check_out(&mode).or_else(|| self.idle.check_out_any())?);
        if let Some(reserve) = &mut *self.reserve.borrow_mut()
            && reserve.mode == mode
            && reserve.is_alive()
        {
            mem::swap(reserve, &mut taken);
        }
        Some(taken)
    }

    pub fn take_even_the_reserve(&self, mode: Mode) -> Option<Connection> {
        self.take(mode).or_else(|| self.reserve.take().and_then(|mut it| it.is_alive().then_some(it)))
    }

    pub fn put(&self, connection: Connection) {
        let surplus =
            if self.keeps_reserve { self.reserve.replace(Some(connection)) } else { Some(connection) };
        if let Some(connection) = surplus {
            self.idle.add(connection.mode, self.manager.clone(), connection);
        }
        self.returned.notify_one();
    }

    pub fn sweep(&self) {
        self.idle.drop_empty();
    }

    pub fn close_all(&self) {
        self.idle.close(|_| true);
        self.reserve.take();
    }

    /// Notes whether Redis refused the latest login.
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

/// Takes a connection out of bb8's care, since its link may change its mode or keep it for good. The
/// stream that is left in its place is at its end, so bb8 discards it as broken.
fn detach(mut pooled: PooledConnection<StreamManager>) -> Connection {
    Connection { stream: mem::replace(&mut pooled.stream, Box::new(tokio::io::empty())), mode: pooled.mode }
}
