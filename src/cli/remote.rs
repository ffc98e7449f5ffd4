//! A connection to the sidecar that runs at `--listen`.

use std::{io, sync::Arc, time::Duration};

use bytes::BytesMut;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::{
    advice::Sample,
    config::{Address, KeyPair, Settings},
    resp::{ReplyScanner, encode, reply},
    upstream::{self, Dialer, Stream},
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
            let stream = Dialer::new(None)?.dial(&address).await?;
            match &settings.listen_tls {
                Some(pair) => timeout(TIMEOUT, secure(stream, pair)).await?,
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

    /// The sample ends early if `interrupt` does.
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

    /// The next reply, which is not due before `delay`. An error reply is an error.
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

async fn secure(stream: Stream, pair: &KeyPair) -> io::Result<Stream> {
    let (provider, (chain, _)) = (upstream::crypto_provider(), upstream::read_key_pair(pair)?);
    let verifier = Pinned { chain, algorithms: provider.signature_verification_algorithms };
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
    Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(name, stream).await?))
}

/// Trusts the certificate in `listen_cert` and no other. It seldom names the address that is dialled here.
#[derive(Debug)]
struct Pinned {
    chain: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let is_pinned = self.chain.first() == Some(shown);
        is_pinned.then(ServerCertVerified::assertion).ok_or(CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
