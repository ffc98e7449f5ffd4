//! Opens a stream to an address, over TLS if asked. Names are resolved each time.

use std::{io, path::Path, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::Stream;
use crate::config::{Address, KeyPair, UpstreamTls};

const TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(5);

pub struct Dialer(Option<TlsConnector>);

impl Dialer {
    pub fn new(tls: Option<&UpstreamTls>) -> io::Result<Self> {
        let Some(tls) = tls else { return Ok(Self(None)) };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &tls.ca {
            Some(path) => read_certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots);
        let config = match tls.client.as_ref().map(read_key_pair).transpose()? {
            Some((chain, key)) => builder
                .with_client_auth_cert(chain, key)
                .map_err(|error| io::Error::other(format!("`upstream_cert` and `upstream_key`: {error}")))?,
            None => builder.with_no_client_auth(),
        };
        Ok(Self(Some(Arc::new(config).into())))
    }

    pub async fn dial(&self, address: &Address) -> io::Result<Stream> {
        let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer");
        tokio::time::timeout(TIMEOUT, self.connect(address)).await.map_err(timed_out)?
    }

    async fn connect(&self, address: &Address) -> io::Result<Stream> {
        let (host, port) = match address {
            Address::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            Address::Tcp { host, port } => (host, *port),
        };
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        // A host that vanishes sends nothing, and would otherwise be waited for until TCP gives up.
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(Some(KEEPALIVE * 6))?;
        let Some(tls) = &self.0 else { return Ok(Box::new(stream)) };
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, stream).await?))
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{}: {error}", path.display()))
}

pub(super) fn read_pem(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|error| unreadable(path, error))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn read_certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read_pem(path)?)
        .collect::<Result<_, _>>()
        .map_err(|error| unreadable(path, error))?;
    if chain.is_empty() { Err(unreadable(path, "holds no PEM certificate")) } else { Ok(chain) }
}

pub fn read_key_pair(pair: &KeyPair) -> io::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let key = PrivateKeyDer::from_pem_slice(&read_pem(&pair.key)?)
        .map_err(|_| unreadable(&pair.key, "holds no unencrypted PEM private key"))?;
    Ok((read_certificates(&pair.cert)?, key))
}
