//! Reads certificates, and decides which servers to trust.

use std::{io, path::Path, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, PeerMisbehaved, RootCertStore, ServerConfig,
    SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime, pem::PemObject,
    },
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use webpki::{EndEntityCert, RawPublicKeyEntity};

use super::stream::Stream;
use crate::config::{KeyPair, UpstreamTls};

type Certificates = Vec<CertificateDer<'static>>;

const VERSION_1: &str = "Redis's certificate is X.509 version 1, which cannot name a host: put that certificate \
    itself in `upstream_ca`, or reissue it with `openssl x509 -req -extfile FILE`, where FILE has a line such as \
    subjectAltName=DNS:redis.internal";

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
        let config = match client {
            Some(pair) => builder.with_client_cert_resolver(read_key_pair("upstream", pair)?),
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
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(read_key_pair("listen", pair)?);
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
        if matches!(EndEntityCert::try_from(shown), Err(webpki::Error::UnsupportedCertVersion)) {
            return Err(rustls::Error::General(VERSION_1.into()));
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
        // rustls has no counterpart of `verify_tls13_signature_with_raw_key`. In TLS 1.2, a scheme does not
        // fix the curve, so it stands for several algorithms.
        let offered = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signature.scheme);
        let (_, algorithms) = offered.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
        let key = public_key(certificate)?;
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let is_signed =
            algorithms.iter().any(|it| key.verify_signature(*it, message, signature.signature()).is_ok());
        is_signed.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(certificate)?, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Only the parser of trust anchors reads X.509 version 1, which `openssl x509 -req` writes before OpenSSL 3.2.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    let anchor = webpki::anchor_from_trusted_cert(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(webpki::spki_for_anchor(&anchor))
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

/// `side` is how the two settings begin: "listen" or "upstream".
fn read_key_pair(side: &str, pair: &KeyPair) -> io::Result<Arc<SingleCertAndKey>> {
    let key = PrivateKeyDer::from_pem_slice(&read_pem(&pair.key)?)
        .map_err(|_| unreadable(&pair.key, "holds no unencrypted PEM private key"))?;
    let key = provider().key_provider.load_private_key(key).map_err(|error| unreadable(&pair.key, error))?;
    let chain = read_certificates(&pair.cert)?;
    let certified = public_key(&chain[0]).map_err(|error| unreadable(&pair.cert, error))?;
    if key.public_key().is_some_and(|own| own != certified) {
        let (cert, key) = (pair.cert.display(), pair.key.display());
        return Err(io::Error::other(format!(
            "`{side}_cert` and `{side}_key`: {key} is not the key of {cert}"
        )));
    }
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}
