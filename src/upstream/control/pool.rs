//! Opens and pools the connections of snowshed's own work.
//!
//! bb8-redis has such a manager too, but it dials through the `redis` crate, which would need a second
//! copy of the TLS settings. It also finds a dead connection only by a `PING` before each command.

use std::{io, time::Duration};

use bb8::ManageConnection;
use redis::{
    AsyncConnectionConfig, Cmd, RedisConnectionInfo, RedisError, RedisResult, aio::MultiplexedConnection,
};
use tokio::{task::JoinHandle, time::timeout};

use crate::{
    config::{Address, Credentials},
    upstream::link::{Dialer, KeyedPools, Liveness, naming},
};

pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// While the pools have this many connections in all, a further one is closed after its command.
const MAX_POOLED: u32 = 256;

/// Commands can take turns on a connection only if they agree on all of this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Target {
    pub server: Address,
    pub db: u32,
    pub credentials: Option<Credentials>,
}

pub struct ControlConnection {
    pub redis: MultiplexedConnection,
    /// The task that reads the socket. It ends when Redis hangs up.
    driver: JoinHandle<()>,
    /// Whether a command is under way. If its caller is cancelled, this stays set and the connection is not
    /// used again, since the command may be a paused write that would hold up the next.
    is_busy: bool,
}

impl Liveness for ControlConnection {
    fn is_alive(&mut self) -> bool {
        !self.is_busy && !self.driver.is_finished()
    }
}

pub struct ControlManager {
    pub dialer: Dialer,
    pub target: Target,
    /// How long Redis has for each reply.
    pub timeout: Duration,
}

impl ManageConnection for ControlManager {
    type Connection = ControlConnection;
    type Error = RedisError;

    async fn connect(&self) -> RedisResult<ControlConnection> {
        let Target { server, db, credentials } = &self.target;
        let mut login = RedisConnectionInfo::default().set_db((*db).into()).set_skip_set_lib_name();
        if let Some(Credentials { user, password }) = credentials {
            login = login.set_password(String::from_utf8_lossy(&password.0));
            login = user.iter().fold(login, |login, user| login.set_username(String::from_utf8_lossy(user)));
        }
        let stream = self.dialer.dial(server).await?;
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(self.timeout));
        let opening = MultiplexedConnection::new_with_config(&login, stream, config);
        let (mut redis, driver) = timeout(self.timeout, opening).await.map_err(io::Error::from)??;
        let driver = tokio::spawn(driver);
        match Cmd::new().arg(&naming(false)).exec_async(&mut redis).await {
            Err(error) if error.is_io_error() => Err(error),
            _ => Ok(ControlConnection { redis, driver, is_busy: false }),
        }
    }

    async fn is_valid(&self, connection: &mut ControlConnection) -> RedisResult<()> {
        connection.is_alive().then_some(()).ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected).into())
    }

    fn has_broken(&self, connection: &mut ControlConnection) -> bool {
        !connection.is_alive()
    }
}

/// Each connection serves one caller at a time, so that a paused write holds up no other command.
pub type ControlPools = KeyedPools<Target, ControlManager>;

impl ControlManager {
    /// Does the work on an idle connection to the target, or else on a new one.
    pub async fn run<T>(
        self,
        pools: &ControlPools,
        work: impl AsyncFnOnce(&mut MultiplexedConnection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        let (mut pooled, mut new) = (pools.check_out(&self.target), None);
        let connection = match &mut pooled {
            Some(pooled) => &mut **pooled,
            None => new.insert(self.connect().await?),
        };
        connection.redis.set_response_timeout(self.timeout);
        connection.is_busy = true;
        let outcome = work(&mut connection.redis).await;
        if outcome.as_ref().is_err_and(ends_the_connection) {
            // The target's other connections have most likely met the same end.
            pools.close(|target| *target == self.target);
            return outcome;
        }
        connection.is_busy = false;
        if let Some(new) = new.filter(|_| pools.connections() < MAX_POOLED) {
            pools.add(self.target.clone(), self, new);
        }
        outcome
    }
}

fn ends_the_connection(error: &RedisError) -> bool {
    error.is_io_error() || error.is_unrecoverable_error() || error.code() == Some("NOAUTH")
}
