//! `snowshed ping`: a probe for images that have no shell.

use std::{
    io::{self, Write},
    time::Duration,
};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::runtime::Outcome;
use crate::{config::Settings, upstream::Dialer};

const TIMEOUT: Duration = Duration::from_secs(3);
/// The sidecar answers `QUIT` by itself, with no password, so an outage of Redis does not get it restarted.
const QUESTION: &[u8] = b"*1\r\n$4\r\nQUIT\r\n";

pub async fn run(settings: Settings) -> Outcome {
    let address = settings.listen.as_seen_from_here();
    let probe = async {
        let (mut stream, mut answer) = (Dialer::default().dial(&address).await?, Vec::with_capacity(64));
        stream.write_all(QUESTION).await?;
        // There is only one read, because a full sidecar says so and hangs up, which may reset the
        // connection.
        stream.take(64).read_buf(&mut answer).await?;
        io::Result::Ok(answer)
    };
    match tokio::time::timeout(TIMEOUT, probe).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        // A TLS listener answers plain text with an alert, which shows as well that it is there.
        Ok(answer) if answer.starts_with(if settings.listen_tls.is_some() { b"\x15\x03" } else { b"+O" }) => {
            Ok(writeln!(io::stdout(), "PONG")?)
        }
        Ok(answer) => Err(format!("{address} answered \"{}\"", answer.trim_ascii().escape_ascii()).into()),
        Err(error) => Err(format!("no sidecar answers at {address}: {error}").into()),
    }
}
