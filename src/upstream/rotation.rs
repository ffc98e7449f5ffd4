//! Rotates passwords and certificates: the new ones apply to the connections that snowshed opens from now on.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use tokio::{task::spawn_local, time::sleep};

use super::{auth_check::AuthChecks, login::Logins};
use crate::config::{self, Credentials};

const RETRY_EVERY: Duration = Duration::from_secs(2);

pub struct Rotation {
    pub logins: Rc<Logins>,
    pub auth_checks: Rc<AuthChecks>,
    /// The credentials that were last read from the settings. Redis may not accept them yet.
    pub latest_credentials: RefCell<Option<Credentials>>,
}

impl Rotation {
    /// The settings must be for the same servers. An error keeps the old certificates.
    pub fn rotate(self: &Rc<Self>, settings: &config::Upstream) -> io::Result<()> {
        if self.latest_credentials.replace(settings.credentials.clone()) != settings.credentials {
            spawn_local(self.clone().switch_to(settings.credentials.clone()));
        }
        self.logins.control.reload(settings)
    }

    /// Switches once Redis accepts the new credentials, since a file may get its new password before Redis
    /// does.
    async fn switch_to(self: Rc<Self>, new: Option<Credentials>) {
        let (in_use, mut has_warned) = (self.logins.control.own_credentials(), false);
        loop {
            let old = in_use.borrow().clone();
            let keeps_old = old.is_some() && self.refuses(&new).await && !self.refuses(&old).await;
            if *self.latest_credentials.borrow() != new {
                return;
            } else if !keeps_old {
                in_use.replace(new);
                return tracing::info!("snowshed's own work now uses the new credentials");
            } else if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("keeping the old credentials until Redis accepts the new ones");
            }
            sleep(RETRY_EVERY).await;
        }
    }

    async fn refuses(&self, credentials: &Option<Credentials>) -> bool {
        credentials.is_some()
            && matches!(
                self.auth_checks.check_account(&self.logins.account(credentials.clone())).await,
                Ok(Err(_))
            )
    }
}
