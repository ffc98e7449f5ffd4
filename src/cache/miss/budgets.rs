//! Asks Redis about the permits that the whole fleet shares.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisResult};

use crate::{
    cache::scripts::{self, Call},
    protect::{
        coordinator::{BudgetCall, BudgetReply, BudgetSync, BudgetSynced},
        own_keys,
    },
    stats::Throttle,
    upstream::{BorrowedCredentials, ControlClient, Upstream},
};

const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub struct Budgets {
    upstream: Rc<Upstream>,
    reader: BorrowedCredentials,
    writer: BorrowedCredentials,
    warning: Throttle,
}

impl Budgets {
    pub fn new(upstream: Rc<Upstream>) -> Self {
        let [reader, writer] = [(); 2].map(|()| BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL));
        Self { upstream, reader, writer, warning: Throttle::default() }
    }

    /// Makes a call about one rule's budget, or about the budget of all rules.
    pub async fn call(&self, rule: Option<&str>, call: BudgetCall) -> BudgetReply {
        let keys = own_keys::budget_names(rule);
        match call {
            BudgetCall::Look => self.look(&keys[0]).await.map_or(BudgetReply::Failed, BudgetReply::Looked),
            BudgetCall::Sync(sync) => match self.sync(&keys, &sync).await {
                Ok(synced) => BudgetReply::Synced(synced),
                Err(error) => {
                    if self.warning.allows(Instant::now()) {
                        tracing::warn!(
                            "Redis cannot keep the fleet's permits, so this sidecar keeps to its share of \
                             any limit on fills: {error}"
                        );
                    }
                    BudgetReply::Failed
                }
            },
        }
    }

    async fn look(&self, key: &str) -> RedisResult<Vec<u8>> {
        let get =
            async |control: ControlClient| control.hurried().query(0, key.as_bytes(), &Cmd::get(key)).await;
        let state: Option<Vec<u8>> = self.reader.run(&self.upstream, get).await?;
        Ok(state.unwrap_or_default())
    }

    async fn sync(&self, keys: &[String], sync: &BudgetSync) -> RedisResult<BudgetSynced> {
        let key = keys[0].as_bytes();
        let time = || self.upstream.time_at(key, Instant::now());
        let run = async |control: ControlClient| {
            let command = |call| with_arguments(scripts::BUDGET.command(call, keys), time().0, sync);
            match control.hurried().query(0, key, &command(Call::ByHash)).await {
                // An ACL may allow `EVAL` and deny `EVALSHA`.
                Err(error) if error.code() == Some("NOSCRIPT") || error.to_string().contains("'evalsha'") => {
                    control.hurried().query(0, key, &command(Call::Whole)).await
                }
                outcome => outcome,
            }
        };
        let (state, was_unknown, in_use, queued, sidecars, places) =
            self.writer.run(&self.upstream, run).await?;
        Ok(BudgetSynced { time: time(), state, was_unknown, in_use, queued, sidecars, places })
    }
}

/// Appends the arguments in the order in which `budget.lua` reads them.
fn with_arguments(mut command: Cmd, now_ms: u64, sync: &BudgetSync) -> Cmd {
    command
        .arg(now_ms)
        .arg(format!("{:x}", sync.sidecar))
        .arg(sync.fixed_limit.unwrap_or(0))
        .arg(sync.others);
    command.arg(&sync.expected).arg(sync.proposed.clone().unwrap_or_default());
    command.arg(sync.returned.len()).arg(&sync.returned).arg(sync.taken.len()).arg(&sync.taken);
    command.arg(sync.wanted.len());
    for wanted in &sync.wanted {
        command.arg(wanted.ticket).arg(wanted.waited_ms).arg(wanted.length_ms);
    }
    command
}
