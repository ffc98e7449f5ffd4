//! Opens a stream to an address, over TLS if asked. Names are resolved each time.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::{stream::Stream, tls::Connector};
use crate::config::{Address, UpstreamTls};

const TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(5);

/// Clones share their certificates. The lock is there only because bb8 wants managers to be `Sync`.
#[derive(Clone, Default)]
pub struct Dialer(Arc<Mutex<Option<Connector>>>);

impl Dialer {
    /// Reads the certificates, for the connections that are opened from now on.
    pub fn load(&self, tls: Option<&UpstreamTls>) -> io::Result<()> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = tls.map(Connector::to_redis).transpose()?;
        Ok(())
    }

    pub async fn dial(&self, address: &Address) -> io::Result<Stream> {
        let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer");
        tokio::time::timeout(TIMEOUT, self.connect(address)).await.map_err(timed_out)?
    }

    async fn connect(&self, address: &Address) -> io::Result<Stream> {
        let (host, port) = match address {
            Address::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            Address::Tcp { host, port } => (host, *port),
        };
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        // A host that vanishes sends nothing, and would otherwise be waited for until TCP gives up.
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(KEEPALIVE * 6))?;
        let tls = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let Some(tls) = tls else { return Ok(Box::new(stream)) };
        tls.secure(Box::new(stream), host).await
    }
}
