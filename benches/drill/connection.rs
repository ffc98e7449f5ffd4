//! The application's Redis client, which reconnects as client libraries do.

use std::{io, time::Duration};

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

pub struct Connection {
    pub endpoint: Endpoint,
    client: Option<Client>,
}

impl Connection {
    pub fn open(endpoint: Endpoint) -> Self {
        let mut client = endpoint.connect().expect("the cache takes a connection");
        // A connection's first command also pays for its admission.
        client.call(&["PING"]);
        Self { endpoint, client: Some(client) }
    }

    /// A command is sent once. If the connection breaks or times out, the next command opens a new one.
    pub fn call(&mut self, command: &[&str]) -> Reply {
        let mut client = self.client.take().map_or_else(|| self.endpoint.connect(), Ok)?;
        let reply = client.try_call(command);
        if reply.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::Other) {
            self.client = Some(client);
        }
        reply
    }
}
