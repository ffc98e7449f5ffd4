//! A connection to the sidecar that runs at `--listen`.

use std::{io, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use crate::{
    advice::Sample,
    config::{Address, Settings},
    resp::{ReplyScanner, encode, reply},
    upstream::{Dialer, Stream, tls::Connector},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_REPLY: usize = 16 << 20;

pub struct Remote {
    pub address: Address,
    stream: Stream,
    input: BytesMut,
}

impl Remote {
    /// Logs in with the credentials of `--upstream`, if there are any: the sidecar leaves that to Redis.
    pub async fn connect(settings: &Settings) -> io::Result<Self> {
        let address = settings.listen.as_seen_from_here();
        let open = async {
            let stream = Dialer::default().dial(&address).await?;
            match &settings.listen_tls {
                Some(pair) => timeout(TIMEOUT, Connector::to_sidecar(pair)?.secure(stream, "")).await?,
                None => Ok(stream),
            }
        };
        let stream = open.await.map_err(|error| {
            io::Error::new(error.kind(), format!("no sidecar answers at {address}: {error}"))
        })?;
        let mut remote = Self { address, stream, input: BytesMut::new() };
        if let Some(credentials) = &settings.upstream.credentials {
            remote.send(&credentials.auth_command()).await?;
            remote.receive(Duration::ZERO).await?;
        }
        Ok(remote)
    }

    /// Asks the sidecar for a sample of its traffic, which ends early when `interrupt` completes.
    pub async fn sample(&mut self, length: Duration, interrupt: impl Future) -> io::Result<Sample> {
        self.send(&[b"SNOWSHED", b"SAMPLE", length.as_millis().to_string().as_bytes()]).await?;
        let frame = tokio::select! {
            frame = self.receive(length) => frame?,
            _ = interrupt => {
                self.stream.shutdown().await?;
                self.receive(Duration::ZERO).await?
            }
        };
        let sample = reply::bulk(&frame).and_then(|json| serde_json::from_slice::<Sample>(json).ok());
        sample
            .filter(|sample| sample.version == Sample::VERSION)
            .ok_or_else(|| self.problem("runs another version of snowshed; use the same one for this"))
    }

    async fn send(&mut self, command: &[&[u8]]) -> io::Result<()> {
        let mut bytes = Vec::new();
        encode::command(&mut bytes, command);
        self.stream.write_all(&bytes).await?;
        self.stream.flush().await
    }

    /// Waits for the next reply, which is not due before `delay`. An error reply becomes an error.
    async fn receive(&mut self, delay: Duration) -> io::Result<BytesMut> {
        let read = async {
            let mut scanner = ReplyScanner::default();
            loop {
                if let Some(length) = scanner.scan(&self.input, 1).ok()? {
                    return Some(self.input.split_to(length));
                }
                let count = self.stream.read_buf(&mut self.input).await.ok()?;
                if count == 0 || self.input.len() > LONGEST_REPLY {
                    return None;
                }
            }
        };
        let frame =
            timeout(delay + TIMEOUT, read).await.map_err(|_| self.problem("did not answer in time"))?;
        let frame = frame.ok_or_else(|| {
            self.problem(
                "hung up or does not speak RESP; if it uses TLS, give --listen-cert and --listen-key",
            )
        })?;
        match reply::error(&frame) {
            None => Ok(frame),
            Some(_) if reply::has_code(&frame, "NOAUTH") => Err(self.problem(
                "asks for Redis's password; give it in --upstream or with --upstream-password-file",
            )),
            // Redis quotes the arguments of an unknown command, and those of `AUTH` are secret.
            Some(_) if reply::mentions(&frame, "unknown command") => {
                Err(self.problem("is not a snowshed sidecar; --listen is the sidecar's address, not Redis's"))
            }
            Some(error) => Err(self.problem(&format!("answered: {}", error.escape_ascii()))),
        }
    }

    fn problem(&self, what: &str) -> io::Error {
        io::Error::other(format!("{} {what}", self.address))
    }
}
