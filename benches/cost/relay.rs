//! Puts Redis further away: a TCP relay that holds every reply back for a fixed time.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use crate::support::{client::Client, report};

/// Past this many delayed reads, the relay stops reading, as a full network would.
const CHUNKS_IN_FLIGHT: usize = 1024;

/// Returns the relay's port. It listens until the process ends.
pub fn start(upstream: u16, delay: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let port = listener.local_addr().expect("the listener's address").port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // A failure closes the client's connection, which is how the client learns of it.
            thread::spawn(move || relay(&client, upstream, delay));
        }
    });
    port
}

/// The median time of a `PING` to this port.
pub fn round_trip(port: u16) -> Duration {
    let mut client = Client::connect(port);
    let pings = (0..31).map(|_| {
        let sent = Instant::now();
        client.call(&["PING"]);
        sent.elapsed()
    });
    report::quantile(pings, 0.5).expect("at least one ping")
}

fn relay(client: &TcpStream, upstream: u16, delay: Duration) -> io::Result<()> {
    let server = &TcpStream::connect(("127.0.0.1", upstream))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (delayed, ready) = mpsc::sync_channel::<(Instant, Vec<u8>)>(CHUNKS_IN_FLIGHT);
    thread::scope(|scope| {
        scope.spawn(move || {
            for_each_chunk(client, |chunk| { server }.write_all(chunk).is_ok());
            server.shutdown(Shutdown::Both)
        });
        scope.spawn(move || {
            for_each_chunk(server, |chunk| delayed.send((Instant::now() + delay, chunk.to_vec())).is_ok());
        });
        let delivered = ready.into_iter().try_for_each(|(due, chunk)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            { client }.write_all(&chunk)
        });
        delivered.and(client.shutdown(Shutdown::Both))
    })
}

/// Until the stream ends, or `deliver` returns false.
fn for_each_chunk(mut stream: &TcpStream, mut deliver: impl FnMut(&[u8]) -> bool) {
    let mut buffer = [0; 16 * 1024];
    while let Ok(length @ 1..) = stream.read(&mut buffer)
        && deliver(&buffer[..length])
    {}
}
