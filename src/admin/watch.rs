//! Reloads the settings when the config file, a certificate or a password file changes.

use std::{mem, rc::Rc, time::Duration};

use tokio::time::sleep;

use super::Sidecar;
use crate::config;

const POLL: Duration = Duration::from_millis(500);

pub async fn reload_on_change(sidecar: Rc<Sidecar>) {
    let (mut previous, mut refused) = (sidecar.settings().source_files.clone(), None);
    loop {
        sleep(POLL).await;
        let applied = sidecar.settings().source_files.clone();
        let found = applied.current();
        // A file that is still being written may be valid and yet lack most of its rules.
        let is_settled = found == mem::replace(&mut previous, found.clone());
        if found == applied || !is_settled || !found.can_be_read_again() {
            continue;
        }
        // Settings that were refused are reported only once. They are still tried again, because they may
        // become valid without changing, when a file that they name appears.
        let emptied = found.emptied_since(&applied);
        if refused.as_ref() == Some(&found) && (emptied.is_some() || config::load(&sidecar.flags).is_err()) {
            continue;
        }
        // A failed `generate > file` leaves an empty file, which is valid and would end all protection.
        let outcome = match emptied {
            Some(path) => {
                let error = format!("{} is empty; if that is meant, run SNOWSHED RELOAD", path.display());
                tracing::error!("keeping the old rules: {error}");
                sidecar.note_reload(Err(error.into()))
            }
            None => sidecar.reload(),
        };
        match outcome {
            Ok(()) => tracing::info!("the changed files are in use"),
            Err(_) => refused = Some(found),
        }
    }
}
