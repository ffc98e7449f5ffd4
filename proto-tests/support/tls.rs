//! A throwaway certificate authority, and servers and clients that trust it.

use std::{
    fs,
    net::{Ipv4Addr, TcpStream},
    sync::Arc,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use super::{Client, Port, Redis};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    pub fn create() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let issuer =
            CertifiedIssuer::self_signed(params, KeyPair::generate().expect("a key")).expect("a root");
        Self { issuer, folder: tempfile::tempdir().expect("a folder") }
    }

    /// The path of the root certificate.
    pub fn root(&self) -> String {
        self.save("root.crt", &self.issuer.pem())
    }

    /// The root certificate and its key, as PEM.
    pub fn own_pair(&self) -> (String, String) {
        (self.issuer.pem(), self.issuer.key().serialize_pem())
    }

    /// The paths of a new certificate for `name`, and of its key.
    pub fn issue(&self, name: &str) -> (String, String) {
        let key = KeyPair::generate().expect("a key");
        let params = CertificateParams::new([name.to_owned()]).expect("a name");
        let certificate = params.signed_by(&key, &self.issuer).expect("a certificate");
        (
            self.save(&format!("{name}.crt"), &certificate.pem()),
            self.save(&format!("{name}.key"), &key.serialize_pem()),
        )
    }

    fn save(&self, name: &str, pem: &str) -> String {
        let path = self.folder.path().join(name);
        fs::write(&path, pem).expect("a PEM file");
        path.display().to_string()
    }

    /// A server certified as `name`, and its TLS port. It keeps a plain port for the test's own use.
    pub fn redis(&self, name: &str, client_certificates: bool) -> (Redis, Port) {
        let (port, options) = (Port::reserve(), self.options(name, client_certificates));
        (Redis::with(&format!("--tls-port {port} {options}")), port)
    }

    /// For any number of servers, which also need a `--tls-port` each.
    pub fn options(&self, name: &str, client_certificates: bool) -> String {
        let ((cert, key), root) = (self.issue(name), self.root());
        let demand = if client_certificates { "yes" } else { "no" };
        format!(
            "--tls-cert-file {cert:?} --tls-key-file {key:?} --tls-ca-cert-file {root:?} --tls-auth-clients {demand}"
        )
    }

    /// A client that verifies the server as 127.0.0.1.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, which a test does not need")]
    pub fn client(&self, port: u16) -> Client {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).expect("a root");
        let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()
            .expect("TLS versions")
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut session =
            ClientConnection::new(Arc::new(config), Ipv4Addr::LOCALHOST.into()).expect("a session");
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).expect("a connection");
        stream.set_read_timeout(Some(super::TIMEOUT)).expect("a read timeout");
        session.complete_io(&mut stream).expect("a handshake");
        Client::over(stream.into(), |socket| StreamOwned::new(session, socket))
    }
}
