//! The application's Redis client: a connection for each worker, or a bb8-redis pool that workers share.

use std::{io, time::Duration};

use bb8_redis::{RedisConnectionManager, bb8, redis};
use tokio::runtime::Handle;

use crate::support::client::{Client, Reply};

/// The default of redis-py 8, as which the application introduces itself.
pub const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The name by which Sentinel knows the primary.
pub const SENTINEL_GROUP: &str = "cache";

/// The port that the application is configured with.
#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    /// Redis or a sidecar, which the application cannot tell apart.
    Server(u16),
    /// A Sentinel, which is asked for the primary's address before each new connection.
    Sentinel(u16),
}

impl Endpoint {
    fn connect(self) -> io::Result<Client> {
        let mut client = Client::try_connect(self.resolve()?)?;
        client.set_read_timeout(READ_TIMEOUT)?;
        for (attribute, value) in [("LIB-NAME", "redis-py"), ("LIB-VER", "8.2.1")] {
            // Redis before 7.2 answers with an error, which redis-py ignores.
            let _ = client.try_call(&["CLIENT", "SETINFO", attribute, value]);
        }
        Ok(client)
    }

    /// The port that commands should go to now.
    pub fn resolve(self) -> io::Result<u16> {
        match self {
            Self::Server(port) => Ok(port),
            Self::Sentinel(port) => {
                let question = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", SENTINEL_GROUP];
                let address = Client::try_connect(port)?.try_call(&question)?;
                let port = address.and_then(|address| address.split_once(' ')?.1.parse().ok());
                port.ok_or_else(|| io::Error::other("Sentinel names no primary"))
            }
        }
    }
}

/// One instance's pool of bb8-redis, which starts full. Its other settings, and redis-rs's, are the defaults.
#[derive(Clone)]
pub struct Pool {
    endpoint: Endpoint,
    pool: bb8::Pool<RedisConnectionManager>,
    runtime: Handle,
}

impl Pool {
    /// Another thread must be driving the runtime.
    pub fn open(endpoint: Endpoint, size: u32, runtime: Handle) -> Self {
        let port = endpoint.resolve().expect("the cache has an address");
        let manager = RedisConnectionManager::new(("127.0.0.1", port)).expect("the address is valid");
        let building = bb8::Pool::builder().max_size(size).min_idle(size).build(manager);
        Self { endpoint, pool: runtime.block_on(building).expect("the cache takes connections"), runtime }
    }

    /// Borrows a connection for this one command, so a fill has to wait for its turn like any read.
    fn call(&self, command: &[&str]) -> Reply {
        self.runtime.block_on(async {
            let mut connection = self.pool.get().await.map_err(io::Error::other)?;
            redis::Cmd::new().arg(command).query_async(&mut *connection).await.map_err(io::Error::other)
        })
    }
}

pub enum Connection {
    /// The worker's own, which is `None` after it has broken.
    Own(Endpoint, Option<Client>),
    Pooled(Pool),
}

impl Connection {
    pub fn open(endpoint: Endpoint) -> Self {
        let mut client = endpoint.connect().expect("the cache takes a connection");
        // A connection's first command also pays for its admission.
        client.call(&["PING"]);
        Self::Own(endpoint, Some(client))
    }

    pub fn endpoint(&self) -> Endpoint {
        match self {
            Self::Own(endpoint, _) | Self::Pooled(Pool { endpoint, .. }) => *endpoint,
        }
    }

    /// A command is sent once. If the connection breaks or times out, the next command opens a new one.
    pub fn call(&mut self, command: &[&str]) -> Reply {
        let (endpoint, kept) = match self {
            Self::Own(endpoint, kept) => (endpoint, kept),
            Self::Pooled(pool) => return pool.call(command),
        };
        let mut client = kept.take().map_or_else(|| endpoint.connect(), Ok)?;
        let reply = client.try_call(command);
        if reply.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::Other) {
            *kept = Some(client);
        }
        reply
    }
}
