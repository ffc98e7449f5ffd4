//! Reads certificates, and decides which servers to trust.

use std::{io, path::Path, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Stream;
use crate::config::{KeyPair, UpstreamTls};

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Clone)]
pub struct Connector {
    connector: TlsConnector,
    /// Expected of every server, in place of the host that is dialled.
    name: Option<String>,
}

impl Connector {
    pub fn to_redis(tls: &UpstreamTls) -> io::Result<Self> {
        let pinned = tls.ca.as_deref().map(read_certificates).transpose()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            pinned.clone().unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        // With no usable root, only a pinned certificate will do.
        let authorities = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build().ok();
        Self::new(
            Verifier::new(pinned.unwrap_or_default(), authorities),
            tls.client.as_ref(),
            tls.name.clone(),
        )
    }

    /// Trusts the certificate in `listen_cert` and no other. It seldom names the address that is dialled.
    pub fn to_sidecar(pair: &KeyPair) -> io::Result<Self> {
        let own = read_certificates(&pair.cert)?.into_iter().take(1).collect();
        Self::new(Verifier::new(own, None), None, Some("localhost".into()))
    }

    fn new(verifier: Verifier, client: Option<&KeyPair>, name: Option<String>) -> io::Result<Self> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match client.map(read_key_pair).transpose()? {
            Some((chain, key)) => builder
                .with_client_auth_cert(chain, key)
                .map_err(|error| io::Error::other(format!("`upstream_cert` and `upstream_key`: {error}")))?,
            None => builder.with_no_client_auth(),
        };
        Ok(Self { connector: Arc::new(config).into(), name })
    }

    pub async fn secure(&self, stream: Stream, host: &str) -> io::Result<Stream> {
        let name = ServerName::try_from(self.name.as_deref().unwrap_or(host).to_owned());
        Ok(Box::new(self.connector.connect(name.map_err(io::Error::other)?, stream).await?))
    }
}

pub fn acceptor(pair: &KeyPair) -> io::Result<TlsAcceptor> {
    let (chain, key) = read_key_pair(pair)?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| io::Error::other(format!("`listen_cert` and `listen_key`: {error}")))?;
    Ok(Arc::new(config).into())
}

/// Accepts a certificate that is pinned byte for byte, or that an authority has issued for the name.
/// Either way, the server must prove that it has the key.
#[derive(Debug)]
struct Verifier {
    pinned: Certificates,
    authorities: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(pinned: Certificates, authorities: Option<Arc<WebPkiServerVerifier>>) -> Self {
        Self { pinned, authorities, algorithms: provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.pinned.iter().any(|pinned| pinned == shown) {
            return Ok(ServerCertVerified::assertion());
        }
        let authorities = self.authorities.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        authorities.verify_server_cert(shown, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{}: {error}", path.display()))
}

fn read_pem(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|error| unreadable(path, error))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn read_certificates(path: &Path) -> io::Result<Certificates> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read_pem(path)?)
        .collect::<Result<_, _>>()
        .map_err(|error| unreadable(path, error))?;
    if chain.is_empty() { Err(unreadable(path, "holds no PEM certificate")) } else { Ok(chain) }
}

fn read_key_pair(pair: &KeyPair) -> io::Result<(Certificates, PrivateKeyDer<'static>)> {
    let key = PrivateKeyDer::from_pem_slice(&read_pem(&pair.key)?)
        .map_err(|_| unreadable(&pair.key, "holds no unencrypted PEM private key"))?;
    Ok((read_certificates(&pair.cert)?, key))
}
