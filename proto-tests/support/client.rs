//! A blocking client that sends exactly what it is told to.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{Ipv4Addr, TcpStream},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use socket2::Socket;

use super::{Reply, TIMEOUT, words};

/// A line of words such as `"SET k \"two words\""`, or a list of arguments taken as they are.
pub trait Command {
    fn encode(&self) -> Vec<u8>;
}

impl<A: AsRef<[u8]>> Command for [A] {
    fn encode(&self) -> Vec<u8> {
        let mut frame = format!("*{}\r\n", self.len()).into_bytes();
        for argument in self.iter().map(AsRef::as_ref) {
            frame.extend_from_slice(format!("${}\r\n", argument.len()).as_bytes());
            frame.extend_from_slice(argument);
            frame.extend_from_slice(b"\r\n");
        }
        frame
    }
}

impl<A: AsRef<[u8]>, const N: usize> Command for [A; N] {
    fn encode(&self) -> Vec<u8> {
        self.as_slice().encode()
    }
}

impl<A: AsRef<[u8]>> Command for Vec<A> {
    fn encode(&self) -> Vec<u8> {
        self.as_slice().encode()
    }
}

impl Command for str {
    fn encode(&self) -> Vec<u8> {
        words(self, b"").into_iter().map(|word| word.bytes).collect::<Vec<_>>().encode()
    }
}

impl Command for String {
    fn encode(&self) -> Vec<u8> {
        self.as_str().encode()
    }
}

impl<C: Command + ?Sized> Command for &C {
    fn encode(&self) -> Vec<u8> {
        (**self).encode()
    }
}

pub trait Stream: Read + Write + Send {}
impl<S: Read + Write + Send> Stream for S {}

/// Methods fail the test when the connection does, apart from those named `try_`.
pub struct Client(BufReader<Box<dyn Stream>>);

impl Client {
    /// The wait after which a client counts as having had no reply.
    const QUIET: Duration = Duration::from_millis(100);

    #[track_caller]
    pub fn connect(port: u16) -> Self {
        Self::try_connect(port).expect("a connection")
    }

    pub fn try_connect(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        Ok(Self::over(stream.into(), |socket| socket))
    }

    pub fn try_connect_unix(path: &Path) -> io::Result<Self> {
        Ok(Self::over(UnixStream::connect(path)?.into(), |socket| socket))
    }

    /// Speaks over whatever `layer` makes of a connected socket.
    pub fn over<S: Stream + 'static>(socket: Socket, layer: impl FnOnce(Socket) -> S) -> Self {
        socket.set_read_timeout(Some(Self::QUIET)).expect("a read timeout");
        socket.set_write_timeout(Some(TIMEOUT)).expect("a write timeout");
        Self(BufReader::new(Box::new(layer(socket))))
    }

    #[track_caller]
    pub fn call(&mut self, command: impl Command) -> Reply {
        self.send(command);
        self.read()
    }

    pub fn try_call(&mut self, command: impl Command) -> io::Result<Reply> {
        self.try_write(&command.encode())?;
        self.try_read()
    }

    /// Whether the other side hangs up instead of answering.
    pub fn is_cut_off_by(&mut self, command: impl Command) -> bool {
        self.try_write(&command.encode()).is_err() || self.is_closed()
    }

    /// Calls a command that must answer `OK`.
    #[track_caller]
    pub fn ok(&mut self, command: impl Command) {
        assert_eq!(self.call(&command), "OK", "for {}", command.encode().escape_ascii());
    }

    /// Sends the commands in one write, then reads a reply for each.
    #[track_caller]
    pub fn pipeline<C: Command>(&mut self, commands: impl IntoIterator<Item = C>) -> Vec<Reply> {
        let frames: Vec<_> = commands.into_iter().map(|command| command.encode()).collect();
        self.write(&frames.concat());
        frames.iter().map(|_| self.read()).collect()
    }

    /// Gives `EXEC`'s reply to a transaction that is sent command by command, and so borrows a connection.
    #[track_caller]
    pub fn transact(&mut self, command: &str) -> Reply {
        self.call("MULTI");
        self.call(command);
        self.call("EXEC")
    }

    #[track_caller]
    pub fn send(&mut self, command: impl Command) {
        self.write(&command.encode());
    }

    #[track_caller]
    pub fn write(&mut self, bytes: &[u8]) {
        self.try_write(bytes).expect("the request is accepted");
    }

    pub fn try_write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)
    }

    #[track_caller]
    pub fn read(&mut self) -> Reply {
        self.try_read().expect("a reply")
    }

    pub fn try_read(&mut self) -> io::Result<Reply> {
        Reply::read(&mut Patient(self), &mut Vec::new())
    }

    /// The next reply, and the bytes that it came as.
    #[track_caller]
    pub fn read_exactly(&mut self) -> (Reply, Vec<u8>) {
        let mut raw = Vec::new();
        (Reply::read(&mut Patient(self), &mut raw).expect("a reply"), raw)
    }

    /// Whether the connection stays open and silent for 100 ms.
    pub fn is_quiet(&mut self) -> bool {
        self.0.fill_buf().is_err_and(|error| is_silence(&error))
    }

    /// Whether the other side hangs up with nothing more to say.
    pub fn is_closed(&mut self) -> bool {
        match Patient(self).fill_buf() {
            Ok(bytes) => bytes.is_empty(),
            Err(error) => !is_silence(&error),
        }
    }

    /// The database's keys, less the records and lessons that sidecars write by a timer of their own.
    #[track_caller]
    pub fn keys(&mut self) -> Vec<String> {
        let is_timed =
            |key: &str| ["snowshed:fleet:", "snowshed:learned:"].iter().any(|it| key.starts_with(it));
        self.call("KEYS *").items().iter().map(Reply::text).filter(|key| !is_timed(key)).collect()
    }

    /// One field of one section of `INFO`.
    #[track_caller]
    pub fn info(&mut self, section: &str, field: &str) -> Option<String> {
        let text = self.call(["INFO", section]).text();
        text.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_owned()))
    }

    #[track_caller]
    pub fn count(&mut self, section: &str, field: &str) -> i64 {
        let Some(value) = self.info(section, field) else { panic!("INFO {section} has no {field}") };
        value.parse().expect("a number")
    }
}

fn is_silence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}

/// Reads through the socket's short timeouts until patience runs out.
struct Patient<'a>(&'a mut Client);

impl BufRead for Patient<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let input = &mut self.0.0;
        for _ in 0..TIMEOUT.as_millis() / Client::QUIET.as_millis() {
            match input.fill_buf() {
                Ok(_) => return Ok(input.buffer()),
                Err(error) if is_silence(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Err(ErrorKind::TimedOut.into())
    }

    fn consume(&mut self, amount: usize) {
        self.0.0.consume(amount);
    }
}

impl Read for Patient<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(into)?;
        self.consume(amount);
        Ok(amount)
    }
}
