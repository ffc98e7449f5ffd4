//! A stretch of network between a sidecar and its Redis that a test can break.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst},
    },
    thread,
};

use super::{Redis, acceptor::Acceptor};

pub struct Relay {
    acceptor: Acceptor,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    port: AtomicU16,
    accepted: AtomicU64,
    /// The first so many connections carry nothing any more.
    forgotten: AtomicU64,
    sockets: Mutex<Vec<Arc<TcpStream>>>,
    /// Replies that contain these bytes wait, with everything behind them on their connection.
    delayed: Mutex<Option<Vec<u8>>>,
    released: Condvar,
    /// Requests are counted if they contain one of these.
    counted: Mutex<Vec<String>>,
    round_trips: AtomicU64,
}

impl Relay {
    pub fn to(redis: &Redis) -> Self {
        let shared = Arc::new(Shared { port: redis.port.number.into(), ..Shared::default() });
        let state = Arc::clone(&shared);
        let acceptor = Acceptor::start(move |near| {
            let (number, port) = (state.accepted.fetch_add(1, SeqCst), state.port.load(SeqCst));
            let is_known = || number >= state.forgotten.load(SeqCst);
            let Ok(far) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { return };
            let (near, far) = (Arc::new(near), Arc::new(far));
            state.sockets.lock().unwrap().extend([Arc::clone(&near), Arc::clone(&far)]);
            let has_replied = AtomicBool::new(true);
            thread::scope(|scope| {
                scope.spawn(|| {
                    pump(&near, &far, |request| {
                        if state.is_counted(request) && has_replied.swap(false, SeqCst) {
                            state.round_trips.fetch_add(1, SeqCst);
                        }
                        is_known()
                    })
                });
                pump(&far, &near, |reply| {
                    state.await_release(reply);
                    has_replied.store(true, SeqCst);
                    is_known()
                });
            });
        });
        Self { acceptor, shared }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.acceptor.address)
    }

    pub fn accepted(&self) -> u64 {
        self.shared.accepted.load(SeqCst)
    }

    /// Starts to count the round trips whose requests contain one of `texts`.
    pub fn count_round_trips_with(&self, texts: &[&str]) {
        *self.shared.counted.lock().unwrap() = texts.iter().map(|text| text.to_string()).collect();
        self.shared.round_trips.store(0, SeqCst);
    }

    /// Requests on one connection belong to one round trip unless a reply has passed between them.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(SeqCst)
    }

    pub fn port(&self) -> u16 {
        self.acceptor.address.port()
    }

    /// Only new connections go there.
    pub fn repoint(&self, redis: &Redis) {
        self.shared.port.store(redis.port.number, SeqCst);
    }

    /// Open connections go silent, and nobody is told.
    pub fn forget(&self) {
        self.shared.forgotten.store(self.accepted(), SeqCst);
    }

    /// Breaks every open connection. New ones are accepted.
    pub fn cut(&self) {
        for socket in self.shared.sockets.lock().unwrap().drain(..) {
            drop(socket.shutdown(Shutdown::Both));
        }
    }

    /// Stalls each connection at its first reply that contains `text`, until [`Self::release`].
    pub fn delay_replies_with(&self, text: &str) {
        *self.shared.delayed.lock().unwrap() = Some(text.into());
    }

    pub fn release(&self) {
        *self.shared.delayed.lock().unwrap() = None;
        self.shared.released.notify_all();
    }
}

impl Shared {
    fn is_counted(&self, request: &[u8]) -> bool {
        self.counted
            .lock()
            .unwrap()
            .iter()
            .any(|text| memchr::memmem::find(request, text.as_bytes()).is_some())
    }

    fn await_release(&self, reply: &[u8]) {
        let stalls = |delayed: &mut Option<Vec<u8>>| {
            delayed.as_ref().is_some_and(|text| memchr::memmem::find(reply, text).is_some())
        };
        drop(self.released.wait_while(self.delayed.lock().unwrap(), stalls));
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, passes: impl Fn(&[u8]) -> bool) {
    drop(to.set_nodelay(true));
    let mut buffer = vec![0; 256 * 1024];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if passes(&buffer[..length]) && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    drop(to.shutdown(Shutdown::Both));
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.release();
    }
}
