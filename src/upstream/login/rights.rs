//! Remembers who may look at the sidecar and give it orders, for when Redis cannot be asked.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use crate::{
    resp::{encode, reply},
    upstream::{
        control::{Feature, Features},
        link::{Batch, Failure, Link},
    },
};

const REVIEW_AFTER: Duration = Duration::from_secs(50);
/// Harmless commands of Redis's `@admin` category. Hosted services lack some of them.
const ADMIN_COMMANDS: [&str; 3] = ["SLOWLOG LEN", "ACL USERS", "LATENCY LATEST"];

/// Whether one account may use `INFO` and `SNOWSHED`, as Redis last said.
#[derive(Default)]
pub struct OperatorRights {
    pub may_see_info: Cell<bool>,
    pub may_administer: Cell<bool>,
    reviewed: Cell<Option<Instant>>,
}

impl OperatorRights {
    pub fn has_any(&self) -> bool {
        self.may_see_info.get() || self.may_administer.get()
    }

    /// Asks Redis whether the account may use `SNOWSHED`. If it may not, gives the reply that says why.
    pub async fn ask_to_administer(
        &self,
        features: &Features,
        ask: impl AsyncFn(&Batch) -> Result<Vec<u8>, Failure>,
    ) -> Result<Result<(), Vec<u8>>, Failure> {
        for command in &ADMIN_COMMANDS[usize::from(features.lacking.contains(&Feature::SlowLog))..] {
            let words: Vec<_> = command.split(' ').map(str::as_bytes).collect();
            let answer = ask(&Batch::of(&words)).await?;
            if reply::has_code(&answer, "NOPERM") {
                self.may_administer.set(false);
                return Ok(Err(encode::error_reply(format_args!(
                    "NOPERM SNOWSHED needs a user who may run admin commands, such as {command}"
                ))));
            } else if !reply::is_error(&answer) {
                self.may_administer.set(true);
                return Ok(Ok(()));
            } else if !reply::has_code(&answer, "ERR") {
                return Ok(Err(answer));
            }
        }
        let names = ADMIN_COMMANDS.join(", ");
        Ok(Err(encode::error_reply(format_args!(
            "ERR SNOWSHED is for users who may run one of {names}, and Redis has none of them"
        ))))
    }

    /// Asks on a link that is logged in as the account. Each refusal lands in Redis's `ACL LOG`, so an
    /// account that has no rights is asked about only once.
    pub(in crate::upstream) async fn review(&self, features: &Features, link: &Link) {
        if self.reviewed.get().is_some_and(|at| !self.has_any() || at.elapsed() < REVIEW_AFTER) {
            return;
        }
        let earlier = self.reviewed.replace(Some(Instant::now()));
        match link.call(&Batch::of(&[b"INFO", b"snowshed"])).await {
            Ok(info) if !reply::is_error(&info) => self.may_see_info.set(true),
            Ok(info) if reply::has_code(&info, "NOPERM") || reply::has_code(&info, "ERR") => {
                self.may_see_info.set(false)
            }
            _ => return self.reviewed.set(earlier),
        }
        if self.has_any() {
            drop(self.ask_to_administer(features, async |question| link.call(question).await).await);
        }
    }
}
