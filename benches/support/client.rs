//! A blocking RESP2 client that reads every reply as text.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use socket2::Socket;

const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const PIPELINE_DEPTH: usize = 500;

pub struct Client {
    stream: BufReader<Socket>,
}

/// `None` is nil, an array is its items joined by spaces, and an error reply is an `Err`.
pub type Reply = io::Result<Option<String>>;

impl Client {
    pub fn try_connect(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_nodelay(true)?;
        Self::over(stream.into())
    }

    pub fn over(stream: Socket) -> io::Result<Self> {
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self { stream: BufReader::new(stream) })
    }

    pub fn connect(port: u16) -> Self {
        Self::try_connect(port).unwrap_or_else(|error| panic!("cannot connect to port {port}: {error}"))
    }

    pub fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.stream.get_ref().set_read_timeout(Some(timeout))
    }

    pub fn try_call(&mut self, command: &[&str]) -> Reply {
        let mut request = Vec::with_capacity(256);
        encode(command, &mut request);
        self.stream.get_mut().write_all(&request)?;
        self.read_reply()
    }

    pub fn call(&mut self, command: &[&str]) -> Option<String> {
        self.try_call(command).unwrap_or_else(|error| panic!("{} failed: {error}", command[0]))
    }

    /// Sends `verb key arguments...` for each key, pipelined.
    pub fn call_for_each(&mut self, verb: &str, keys: &[String], arguments: &[&str]) -> Vec<Option<String>> {
        let commands: Vec<_> = keys.iter().map(|key| [&[verb, key], arguments].concat()).collect();
        self.pipeline(&commands)
    }

    pub fn pipeline(&mut self, commands: &[Vec<&str>]) -> Vec<Option<String>> {
        let mut replies = Vec::with_capacity(commands.len());
        for batch in commands.chunks(PIPELINE_DEPTH) {
            let mut request = Vec::new();
            batch.iter().for_each(|command| encode(command, &mut request));
            self.stream.get_mut().write_all(&request).expect("the server reads a pipeline");
            for command in batch {
                replies
                    .push(self.read_reply().unwrap_or_else(|error| panic!("{} failed: {error}", command[0])));
            }
        }
        replies
    }

    /// A counter from `INFO`.
    pub fn info(&mut self, field: &str) -> f64 {
        let info = self.call(&["INFO"]).expect("INFO is text");
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.parse().ok());
        value.unwrap_or_else(|| panic!("INFO has no number called {field}"))
    }

    fn read_reply(&mut self) -> Reply {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        match line.trim_end().split_at_checked(1) {
            None => Err(io::ErrorKind::UnexpectedEof.into()),
            Some(("$", "-1")) => Ok(None),
            Some(("$", length)) => self.read_bulk(length.parse().map_err(io::Error::other)?),
            Some(("+" | ":", text)) => Ok(Some(text.to_owned())),
            Some(("*", length)) => {
                let items = (0..length.parse().map_err(io::Error::other)?).map(|_: usize| self.read_reply());
                let items: Vec<_> = items.collect::<io::Result<_>>()?;
                Ok(Some(items.into_iter().flatten().collect::<Vec<_>>().join(" ")))
            }
            Some((_, error)) => Err(io::Error::other(error)),
        }
    }

    fn read_bulk(&mut self, length: usize) -> Reply {
        let mut bytes = vec![0; length + 2];
        self.stream.read_exact(&mut bytes)?;
        bytes.truncate(length);
        String::from_utf8(bytes).map(Some).map_err(io::Error::other)
    }
}

pub fn encode(command: &[&str], request: &mut Vec<u8>) {
    let mut number = itoa::Buffer::new();
    let mut line = |prefix: &str, text: &str| {
        request.extend_from_slice(prefix.as_bytes());
        request.extend_from_slice(text.as_bytes());
        request.extend_from_slice(b"\r\n");
    };
    line("*", number.format(command.len()));
    for argument in command {
        line("$", number.format(argument.len()));
        line("", argument);
    }
}
