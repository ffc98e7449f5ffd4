//! One `GET` to the application, for warm-up and loaders. Redirects are never followed.

use std::{error::Error, pin::pin, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::{Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};
use url::{Position, Url};

const USER_AGENT: &str = concat!("snowshed/", env!("CARGO_PKG_VERSION"));

pub struct Get<'a> {
    /// The server to ask. Only its host and port are used, and nothing else decides where the request goes.
    pub server: &'a Url,
    /// The `Host` header, if not the server's.
    pub host: Option<&'a str>,
    /// The path and query, already encoded.
    pub target: &'a str,
    pub timeout: Duration,
    /// The largest body that is accepted. With none, the body is read and thrown away.
    pub keep: Option<usize>,
}

impl Get<'_> {
    pub async fn send(&self) -> Result<(StatusCode, Vec<u8>), String> {
        match timeout(self.timeout, self.exchange()).await {
            Ok(outcome) => outcome.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer within {}", humantime::format_duration(self.timeout))),
        }
    }

    async fn exchange(&self) -> Result<(StatusCode, Vec<u8>), Box<dyn Error>> {
        let request = Request::get(self.target)
            .header(
                header::HOST,
                self.host.unwrap_or(&self.server[Position::BeforeHost..Position::AfterPort]),
            )
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::ACCEPT, "*/*")
            .header(header::CONNECTION, "close")
            .body(Empty::<Bytes>::new())?;
        let name = self.server.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let stream = TcpStream::connect((name, self.server.port().unwrap_or(80))).await?;
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        let mut response = pin!(async {
            let (head, mut incoming) = sender.send_request(request).await?.into_parts();
            let mut body = Vec::new();
            while let Some(frame) = incoming.frame().await {
                let Some((most, data)) = self.keep.zip(frame?.into_data().ok()) else { continue };
                if body.len() + data.len() > most {
                    return Err(format!("the body is larger than {}", bytesize::ByteSize(most as u64)).into());
                }
                body.extend_from_slice(&data);
            }
            Ok((head.status, body))
        });
        tokio::select! {
            outcome = &mut response => outcome,
            // The connection has ended, but what it read is still to be taken. Any error reaches the response
            // too.
            _ = connection => response.await,
        }
    }
}
