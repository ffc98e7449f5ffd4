//! Reads certificates and password files again when they change.

use std::{
    cell::RefCell,
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    rc::Rc,
    time::{Duration, SystemTime},
};

use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::Sidecar;
use crate::{
    config::{self, Secret, Settings},
    upstream::{Upstream, tls},
};

const POLL: Duration = Duration::from_secs(1);

/// Those that clients are shown or asked for. Redis's are the upstream's.
#[derive(Default)]
pub struct Secrets {
    pub acceptor: RefCell<Option<TlsAcceptor>>,
    pub admin_token: Rc<RefCell<Option<Secret>>>,
}

impl Secrets {
    /// Each that is bad stays as it was. None is switched on or off.
    pub(super) fn renew(&self, upstream: &Rc<Upstream>, old: &Settings, new: &Settings) -> io::Result<()> {
        if old.admin_token.is_some() && new.admin_token.is_some() {
            self.admin_token.replace(new.admin_token.clone());
        }
        let listener = match old.listen_tls.as_ref().and(new.listen_tls.as_ref()) {
            Some(pair) => tls::acceptor(pair).map(|acceptor| drop(self.acceptor.replace(Some(acceptor)))),
            None => Ok(()),
        };
        let redis =
            if old.upstream.has_same_servers(&new.upstream) { upstream.renew(&new.upstream) } else { Ok(()) };
        listener.and(redis).map_err(|error| io::Error::other(format!("keeping the old certificate: {error}")))
    }
}

/// Follows links, since Kubernetes replaces a Secret by repointing one.
fn stamps(files: &[PathBuf]) -> Vec<Option<(u64, u64, SystemTime)>> {
    let stamp = |path: &PathBuf| {
        let file = path.metadata().ok()?;
        Some((file.ino(), file.len(), file.modified().ok()?))
    };
    files.iter().map(stamp).collect()
}

pub async fn watch(sidecar: Rc<Sidecar>) {
    let (mut applied, mut last_error) = (stamps(&sidecar.settings().secret_files), None);
    loop {
        sleep(POLL).await;
        let old = sidecar.settings();
        let found = stamps(&old.secret_files);
        if found == applied && last_error.is_none() {
            continue;
        }
        let error = match config::load(&sidecar.flags) {
            Ok(new) => {
                sidecar.secrets.renew(&sidecar.cache.upstream, &old, &new).err().map(|it| it.to_string())
            }
            Err(error) => Some(format!("keeping the old certificates and passwords: {error}")),
        };
        match &error {
            None => tracing::info!("read the certificates and password files again"),
            Some(text) if error != last_error => tracing::error!("{text}"),
            Some(_) => {}
        }
        (applied, last_error) = (found, error);
    }
}
