//! Loopback ports that no other test, in any process, will take.

use std::{
    env, fmt,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
};

use socket2::{Domain, Socket, Type};

/// Below the ephemeral range, so that no outgoing connection takes one while its server is down.
const RANGE: Range<u16> = 20_000..22_000;

/// Reserved until dropped, so a server can stop and come back on it.
pub struct Port {
    pub number: u16,
    _lock: File,
}

impl Port {
    pub fn reserve() -> Self {
        let locks =
            env::temp_dir().join(format!("snowshed-test-ports-{}", rustix::process::getuid().as_raw()));
        fs::create_dir_all(&locks).expect("a folder for port locks");
        let attempt = |_| {
            let number = rand::random_range(RANGE);
            let lock = File::create(locks.join(number.to_string())).expect("a port lock");
            (lock.try_lock().is_ok() && is_free(number)).then_some(Self { number, _lock: lock })
        };
        RANGE.into_iter().find_map(attempt).expect("a free port")
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{self}")
    }
}

/// Binds without listening: a child being spawned by another test could keep a listener alive.
fn is_free(port: u16) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
    socket.set_reuse_address(true).expect("SO_REUSEADDR");
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).is_ok()
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
