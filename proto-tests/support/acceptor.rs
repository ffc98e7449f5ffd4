//! A loopback listener that serves each connection on a thread until it is dropped.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

pub struct Acceptor {
    pub address: SocketAddr,
    alive: Option<Arc<()>>,
}

impl Acceptor {
    pub fn start(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a listener");
        let address = listener.local_addr().expect("an address");
        let (alive, serve) = (Arc::new(()), Arc::new(serve));
        let owner = Arc::downgrade(&alive);
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| owner.strong_count() > 0) {
                let serve = Arc::clone(&serve);
                thread::spawn(move || serve(stream));
            }
        });
        Self { address, alive: Some(alive) }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.alive = None;
        // Wakes the accepting thread, which then sees that its owner is gone.
        drop(TcpStream::connect(self.address));
    }
}
