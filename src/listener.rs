//! A listening socket, TCP or Unix.

use std::{cell::Cell, fs::File, io, os::unix::fs::FileTypeExt, path::PathBuf, rc::Rc, time::Duration};

use futures_util::FutureExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream, lookup_host};

use crate::{
    config::Address,
    stats::Throttle,
    upstream::{Stream, lacks_descriptors},
};

const BACKLOG: u32 = 4096;
/// This is Redis's own keepalive time, after which a client whose host has vanished is let go.
const KEEPALIVE: Duration = Duration::from_secs(300);

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

pub struct Listener {
    /// The bound address, with the port that was chosen if 0 was asked for.
    pub address: Rc<Address>,
    socket: Socket,
    /// A spare file descriptor. It is closed when no other is left, so that a client can be accepted and
    /// refused instead of being left waiting.
    reserve: Cell<Option<File>>,
    warning: Throttle,
}

pub struct Accepted {
    pub stream: Stream,
    /// The address to which the client connected.
    pub reached: Rc<Address>,
    pub is_from_this_host: bool,
    /// Whether the client has the spare descriptor, and so should be refused at once.
    pub is_surplus: bool,
}

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        let in_context =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"));
        let (socket, address) = Self::open(address).await.map_err(in_context)?;
        Ok(Self { address: address.into(), socket, reserve: Cell::new(None), warning: Throttle::default() })
    }

    async fn open(address: &Address) -> io::Result<(Socket, Address)> {
        match address {
            Address::Tcp { host, port } => {
                let resolved =
                    lookup_host((host.as_str(), *port)).await?.min_by_key(|address| address.is_ipv6());
                let resolved = resolved.ok_or(io::ErrorKind::AddrNotAvailable)?;
                let socket = if resolved.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                // Accepted sockets inherit these.
                socket.set_nodelay(true)?;
                SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
                socket.bind(resolved)?;
                let bound = socket.local_addr()?;
                Ok((
                    Socket::Tcp(socket.listen(BACKLOG)?),
                    Address::Tcp { host: bound.ip().to_string(), port: bound.port() },
                ))
            }
            Address::Unix(path) => {
                let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
                if is_socket
                    && UnixStream::connect(path)
                        .await
                        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
                {
                    // The socket file was left behind by a process that was killed.
                    std::fs::remove_file(path)?;
                }
                Ok((Socket::Unix(UnixListener::bind(path)?, path.clone()), address.clone()))
            }
        }
    }

    /// Accepts the next client. Errors are waited out, because a lack of file descriptors passes.
    pub async fn accept(&self) -> Accepted {
        loop {
            self.reserve.set(self.reserve.take().or_else(|| File::open("/dev/null").ok()));
            let error = match self.try_accept().await {
                Ok(accepted) => return accepted,
                Err(error) => error,
            };
            if self.warning.allows(std::time::Instant::now()) {
                tracing::warn!("cannot accept a client: {error}");
            }
            if lacks_descriptors(&error) && self.reserve.take().is_some() {
                match self.try_accept().now_or_never() {
                    Some(Ok(accepted)) => return Accepted { is_surplus: true, ..accepted },
                    Some(Err(_)) => {}
                    None => continue,
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn try_accept(&self) -> io::Result<Accepted> {
        let reached = self.address.clone();
        match &self.socket {
            Socket::Unix(listener, _) => Ok(Accepted {
                stream: Box::new(listener.accept().await?.0),
                reached,
                is_from_this_host: true,
                is_surplus: false,
            }),
            Socket::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                let reached = match &*reached {
                    Address::Tcp { host, port } if matches!(host.as_str(), "0.0.0.0" | "::") => {
                        Rc::new(Address::Tcp {
                            host: stream.local_addr()?.ip().to_canonical().to_string(),
                            port: *port,
                        })
                    }
                    _ => reached,
                };
                Ok(Accepted {
                    stream: Box::new(stream),
                    reached,
                    is_from_this_host: peer.ip().to_canonical().is_loopback(),
                    is_surplus: false,
                })
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Socket::Unix(_, path) = &self.socket {
            drop(std::fs::remove_file(path));
        }
    }
}
