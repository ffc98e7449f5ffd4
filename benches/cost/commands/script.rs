//! What one connection sends, with the replies that it must get.
//!
//! A script is encoded before the clock starts. Playing it is then only a write, a read and a comparison
//! of bytes, so the client takes little of the core that it shares with the servers.

use std::{
    io::{Read, Write},
    mem,
    net::TcpStream,
    time::Duration,
};

use crate::support::client::{self, Client};

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// In an expected reply, this byte stands for any digit.
const ANY_DIGIT: u8 = b'#';

/// Commands that are written together, and all of their replies.
#[derive(Default)]
struct Exchange {
    request: Vec<u8>,
    replies: Vec<u8>,
}

/// The exchanges that count as one operation.
#[derive(Default)]
pub struct Operation {
    exchanges: Vec<Exchange>,
    opens_connection: bool,
}

pub struct Script {
    /// Every key has this in its name, so that no two connections share a key.
    owner: String,
    /// The number in the next key's name.
    next_key: usize,
    /// Commands that create the keys which the operations expect to find.
    setup: Vec<Vec<String>>,
    pipeline: Exchange,
    operation: Operation,
}

impl Script {
    pub fn new(owner: String) -> Self {
        Self {
            owner,
            next_key: 0,
            setup: Vec::new(),
            pipeline: Exchange::default(),
            operation: Operation::default(),
        }
    }

    /// A protected key that this script has not used before.
    pub fn key(&mut self) -> String {
        self.key_under("cache")
    }

    pub fn keys(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.key()).collect()
    }

    pub fn key_under(&mut self, prefix: &str) -> String {
        self.next_key += 1;
        format!("{prefix}:{}:{}", self.owner, self.next_key)
    }

    /// Adds a command that is sent before the clock starts.
    pub fn prepare(&mut self, command: &[&str]) {
        self.setup.push(command.iter().map(|&word| word.to_owned()).collect());
    }

    /// Adds a command to the current pipeline.
    pub fn send(&mut self, command: &[&str], reply: &str) {
        client::encode(command, &mut self.pipeline.request);
        self.pipeline.replies.extend_from_slice(reply.as_bytes());
    }

    /// Ends the current pipeline: later commands are sent only once its replies have come.
    pub fn wait(&mut self) {
        if !self.pipeline.request.is_empty() {
            self.operation.exchanges.push(mem::take(&mut self.pipeline));
        }
    }

    pub fn call(&mut self, command: &[&str], reply: &str) {
        self.send(command, reply);
        self.wait();
    }

    /// Makes the current operation start on a new connection.
    pub fn reconnect(&mut self) {
        self.operation.opens_connection = true;
    }

    /// Writes `count` operations, and creates the keys that they need through the server on `port`.
    pub fn operations(&mut self, count: usize, write: impl Fn(&mut Self), port: u16) -> Vec<Operation> {
        let write_one = |_| {
            write(self);
            self.wait();
            mem::take(&mut self.operation)
        };
        let operations = (0..count).map(write_one).collect();
        let setup = mem::take(&mut self.setup);
        let commands: Vec<Vec<&str>> =
            setup.iter().map(|words| words.iter().map(String::as_str).collect()).collect();
        Client::connect(port).pipeline(&commands);
        operations
    }
}

/// A connection that plays operations, and panics at the first reply that is not the expected one.
pub struct Player {
    port: u16,
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Player {
    pub fn connect(port: u16) -> Self {
        Self { port, stream: open(port), buffer: vec![0; 256 * 1024] }
    }

    pub fn play(&mut self, operation: &Operation) {
        if operation.opens_connection {
            self.stream = open(self.port);
        }
        for exchange in &operation.exchanges {
            self.stream.write_all(&exchange.request).expect("the route takes a request");
            let mut awaited = exchange.replies.as_slice();
            while !awaited.is_empty() {
                let length = self.stream.read(&mut self.buffer).expect("the route replies in time");
                let (received, expected) = (&self.buffer[..length], &awaited[..length.min(awaited.len())]);
                assert!(
                    length > 0 && fits(received, expected),
                    "`{}` got `{}` where `{}` was expected",
                    excerpt(&exchange.request),
                    excerpt(received),
                    excerpt(awaited),
                );
                awaited = &awaited[length..];
            }
        }
    }
}

fn open(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).expect("the route accepts connections");
    stream.set_nodelay(true).expect("a TCP socket");
    stream.set_read_timeout(Some(REPLY_TIMEOUT)).expect("a TCP socket");
    stream
}

fn fits(received: &[u8], expected: &[u8]) -> bool {
    let byte_fits = |(got, wanted): (&u8, &u8)| got == wanted || *wanted == ANY_DIGIT && got.is_ascii_digit();
    received == expected || received.len() == expected.len() && received.iter().zip(expected).all(byte_fits)
}

fn excerpt(bytes: &[u8]) -> String {
    bytes[..bytes.len().min(300)].escape_ascii().to_string()
}
