//! Finds credentials for snowshed's own work when it was given none.

use std::{
    cell::{Cell, RefCell},
    io,
    time::{Duration, Instant},
};

use redis::{RedisError, RedisResult};

use super::registry::Logins;
use crate::{
    config::Credentials,
    upstream::{
        activity::Activity,
        control::{ControlClient, is_refusal, retry_if_dropped},
    },
};

const MAX_TRIED: usize = 8;

/// Does one kind of work as whichever known user Redis allows it to.
#[derive(Default)]
pub struct BorrowedCredentials {
    /// One of the refused users is tried again this often, since each refusal lands in Redis's `ACL LOG`.
    retry_after: Duration,
    last_retry: Cell<Option<Instant>>,
    /// The count of [`Activity`] when users were last tried.
    activity: Cell<u64>,
    last_allowed: RefCell<Option<Option<Credentials>>>,
    refused: RefCell<foldhash::HashMap<Option<Credentials>, (Instant, RedisError)>>,
}

impl BorrowedCredentials {
    pub fn retrying_after(retry_after: Duration) -> Self {
        Self { retry_after, ..Self::default() }
    }

    /// Lets the next piece of work be tried as every user again.
    pub fn forget_refusals(&self) {
        self.refused.take();
    }

    /// Does the work as each candidate in turn, until Redis allows it. The work must be safe to repeat.
    pub(in crate::upstream) async fn run_among<T>(
        &self,
        logins: &Logins,
        work: impl AsyncFn(ControlClient) -> RedisResult<T>,
    ) -> RedisResult<T> {
        if self.retry_after.is_zero() {
            self.forget_refusals();
        }
        for user in self.candidates(logins) {
            match retry_if_dropped(|| work(logins.control.acting_as(user.clone()))).await {
                Err(error) if is_refusal(&error) => {
                    if self.retry_after > Duration::ZERO {
                        logins.control.close_all_of(user.as_ref());
                    }
                    self.refused.borrow_mut().insert(user, (Instant::now(), error));
                }
                outcome => {
                    self.refused.borrow_mut().remove(&user);
                    if outcome.is_ok() {
                        self.last_allowed.replace(Some(user));
                    }
                    return outcome;
                }
            }
        }
        let latest = self.refused.borrow().values().max_by_key(|(at, _)| *at).map(|(_, error)| error.clone());
        Err(latest.unwrap_or_else(|| io::Error::other("no user may do this").into()))
    }

    /// Returns the users to try, in order: those who have not been refused, and then at most one who has.
    fn candidates(&self, logins: &Logins) -> Vec<Option<Credentials>> {
        let mut known = vec![logins.control.credentials()];
        if !logins.control.has_own_credentials() {
            known.splice(..0, self.last_allowed.borrow().clone());
            known.extend(logins.accepted_credentials());
        }
        let (mut refused, now) = (self.refused.borrow_mut(), Instant::now());
        let still_known: foldhash::HashSet<_> = known.iter().collect();
        refused.retain(|user, _| still_known.contains(user));
        // Each user who is tried costs a connection, so an idle sidecar does not go on searching.
        let activity = Activity::new(logins.counters.clone()).count();
        let is_idle = self.activity.replace(activity) == activity && !refused.is_empty();
        let may_try =
            |user: &Option<Credentials>| !is_idle || self.last_allowed.borrow().as_ref() == Some(user);
        let mut chosen = Vec::new();
        for user in known.iter().filter(|user| !refused.contains_key(*user) && may_try(user)) {
            if chosen.len() < MAX_TRIED && !chosen.contains(user) {
                chosen.push(user.clone());
            }
        }
        let has_waited = |since: Instant| now >= since + self.retry_after;
        if let Some((user, (at, _))) =
            refused.iter().filter(|(user, _)| may_try(user)).min_by_key(|(_, (at, _))| *at)
            && has_waited(*at)
            && self.last_retry.get().is_none_or(has_waited)
        {
            self.last_retry.set(Some(now));
            chosen.push(user.clone());
        }
        chosen
    }
}
