//! Takes on new certificates, passwords and tokens at a reload.

use std::{cell::RefCell, io};

use tokio_rustls::TlsAcceptor;

use crate::{
    config::{Secret, Settings},
    upstream::{Upstream, tls},
};

/// The certificate that clients are shown, and the admin token. `Upstream` keeps the secrets for Redis.
#[derive(Default)]
pub struct Secrets {
    pub acceptor: RefCell<Option<TlsAcceptor>>,
    pub admin_token: RefCell<Option<Secret>>,
}

impl Secrets {
    /// Renews every secret. One that is invalid keeps its old value, and none is switched on or off.
    pub(super) fn renew(&self, upstream: &Upstream, old: &Settings, new: &Settings) -> io::Result<()> {
        if old.admin_token.is_some() && new.admin_token.is_some() {
            self.admin_token.replace(new.admin_token.clone());
        }
        let listener = match old.listen_tls.as_ref().and(new.listen_tls.as_ref()) {
            Some(pair) => tls::acceptor(pair).map(|acceptor| drop(self.acceptor.replace(Some(acceptor)))),
            None => Ok(()),
        };
        let redis = if old.upstream.has_same_servers(&new.upstream) {
            upstream.rotation.rotate(&new.upstream)
        } else {
            Ok(())
        };
        listener.and(redis).map_err(|error| io::Error::other(format!("keeping the old certificate: {error}")))
    }
}
