//! Keeps dedicated connections between uses.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};

use tokio::io::{AsyncRead, ReadBuf};

use super::Stream;

const IDLE: Duration = Duration::from_secs(10);

pub type Pool = bb8::Pool<Manager>;

pub fn new() -> Pool {
    // `max_clients` is the bound: a client has one dedicated connection to a server.
    Pool::builder()
        .max_size(1 << 24)
        .test_on_check_out(false)
        .queue_strategy(bb8::QueueStrategy::Lifo)
        .max_lifetime(None)
        .idle_timeout(IDLE)
        .reaper_rate(IDLE)
        .build_unchecked(Manager)
}

/// Starts empty, so that the borrower dials and hears at once why that failed.
/// Is empty while in use, so that only a connection that was put back clean is lent again.
pub struct PooledConnection(Option<Stream>);

impl PooledConnection {
    pub fn take_live(&mut self) -> Option<Stream> {
        let mut stream = self.0.take()?;
        let unasked = Pin::new(&mut stream)
            .poll_read(&mut Context::from_waker(Waker::noop()), &mut ReadBuf::new(&mut [0]));
        unasked.is_pending().then_some(stream)
    }

    pub fn put(&mut self, stream: Stream) {
        self.0 = Some(stream);
    }
}

pub struct Manager;

impl bb8::ManageConnection for Manager {
    type Connection = PooledConnection;
    type Error = Infallible;

    async fn connect(&self) -> Result<PooledConnection, Infallible> {
        Ok(PooledConnection(None))
    }

    async fn is_valid(&self, _: &mut PooledConnection) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, pooled: &mut PooledConnection) -> bool {
        pooled.0.is_none()
    }
}
