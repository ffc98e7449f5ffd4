//! Notices that Redis has restarted or been flushed, whoever did it, and starts the refilling.

use std::{
    collections::BTreeMap,
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{InfoDict, RedisResult};
use tokio::{task::spawn_local, time::sleep};

use super::Operations;
use crate::{
    protect::own_keys,
    stats::Throttle,
    upstream::{BorrowedCredentials, ControlClient, is_refusal},
};

const POLL: Duration = Duration::from_millis(400);
const AWAITING_LOGIN: Duration = Duration::from_millis(50);
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// How long a sidecar that notices late can still see that another has warmed.
const CLAIM_SECONDS: u64 = 600;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct History {
    run_id: String,
    flushes: u64,
}

/// By the primary's address.
type Histories = BTreeMap<String, History>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    Flush,
    Restart,
}

/// A primary that is new has taken over its keys from another, and lost none.
fn loss_between(before: &Histories, after: &Histories) -> Option<Loss> {
    let loss = |(node, after): (&String, &History)| match before.get(node)? {
        before if before.run_id != after.run_id => Some(Loss::Restart),
        before => (after.flushes > before.flushes).then_some(Loss::Flush),
    };
    after.iter().filter_map(loss).max()
}

impl Operations {
    pub(super) async fn watch_for_losses(self: Rc<Self>) {
        let [reader, writer] = [(); 2].map(|()| BorrowedCredentials::resting(REST_AFTER_REFUSAL));
        let (mut known, mut pending, warning) = (Histories::new(), None, Throttle::default());
        loop {
            let has_loader = self.cache.rules().iter().any(|rule| rule.loader.is_some());
            let outcome = if has_loader || self.warm.borrow().is_some() {
                self.follow_histories(&reader, &writer, &mut known, &mut pending).await
            } else {
                (known, pending) = Default::default();
                Ok(())
            };
            let refusal = outcome.err().filter(is_refusal);
            if let Some(error) = refusal.as_ref().filter(|error| error.code() == Some("NOPERM"))
                && warning.allows(Instant::now())
            {
                tracing::warn!(
                    "nothing is refilled after a restart or flush without this permission: {error}"
                );
            }
            sleep(if refusal.is_some() && known.is_empty() { AWAITING_LOGIN } else { POLL }).await;
        }
    }

    async fn follow_histories(
        self: &Rc<Self>,
        reader: &BorrowedCredentials,
        writer: &BorrowedCredentials,
        known: &mut Histories,
        pending: &mut Option<Loss>,
    ) -> RedisResult<()> {
        let upstream = &self.cache.upstream;
        let latest = reader.run(upstream, async |control| self.read_histories(control).await).await?;
        if known.is_empty() {
            tracing::info!("watching Redis for restarts and flushes");
        }
        let news = loss_between(known, &latest);
        (*known, *pending) = (latest, news.max(*pending));
        if news.is_some() {
            self.stop_warming();
        }
        // A Cluster is flushed node by node. Once that is over, every sidecar sees the same histories.
        if pending.is_none() || news.is_some() || !self.is_redis_serving().await {
            return Ok(());
        }
        if *pending == Some(Loss::Restart) {
            // Only once, however often the claim below has to be tried.
            *pending = Some(Loss::Flush);
            spawn_local(self.cache.clone().reload_hot_keys());
        }
        let warm = self.warm.borrow().clone().filter(|_| !self.is_leaving.get());
        if let Some(warm) = warm {
            let is_first =
                writer.run(upstream, async |it| claim(it, warm.host.as_deref(), known).await).await?;
            let who = if is_first { "this" } else { "another" };
            tracing::info!("Redis has restarted or been flushed, and {who} sidecar warms it");
            let operations = self.clone();
            is_first.then(|| spawn_local(async move { operations.warm().await }));
        }
        *pending = None;
        Ok(())
    }

    /// A Cluster node refuses keys for its first seconds.
    async fn is_redis_serving(&self) -> bool {
        let upstream = &self.cache.upstream;
        let (control, mut question) = (upstream.control.hurried(), redis::cmd("CLUSTER"));
        question.arg("INFO");
        for node in upstream.routes().primaries.iter().filter(|_| upstream.is_cluster()) {
            let info: RedisResult<String> = control.query_on(&node.address, 0, &question).await;
            if !info.map_or_else(|error| is_refusal(&error), |info| info.contains("cluster_state:ok")) {
                return false;
            }
        }
        !upstream.is_any_down()
    }

    async fn read_histories(&self, control: ControlClient) -> RedisResult<Histories> {
        let (routes, mut histories) = (self.cache.upstream.routes(), Histories::new());
        if !routes.is_complete {
            return Err(io::Error::other("the primaries are not known yet").into());
        }
        let mut question = redis::cmd("INFO");
        question.arg(&["server", "persistence", "commandstats"]);
        for node in &routes.primaries {
            let info: InfoDict = control.hurried().query_on(&node.address, 0, &question).await?;
            if info.get("loading") == Some(1) {
                return Err(io::Error::other("Redis is loading").into());
            }
            let calls = |field| {
                let figures: String = info.get(field)?;
                figures.strip_prefix("calls=")?.split(',').next()?.parse::<u64>().ok()
            };
            let flushes = ["cmdstat_flushall", "cmdstat_flushdb"].into_iter().filter_map(calls).sum();
            let run_id = info.get("run_id").unwrap_or_default();
            histories.insert(node.address.to_string(), History { run_id, flushes });
        }
        Ok(histories)
    }
}

/// Whether this sidecar is the first to tell Redis of the loss that left these histories.
async fn claim(control: ControlClient, site: Option<&str>, histories: &Histories) -> RedisResult<bool> {
    // Sidecars may know one server by different addresses.
    let mut parts: Vec<_> = histories.values().map(|it| format!("{}/{}", it.run_id, it.flushes)).collect();
    parts.sort();
    let loss = format!("1:{}", parts.join(","));
    let key = own_keys::fleet_name(&format!("warmed:{}", site.unwrap_or_default()));
    let mut swap = redis::cmd("SET");
    swap.arg(&key).arg(&loss).arg("GET").arg("EX").arg(CLAIM_SECONDS);
    let before: Option<Vec<u8>> = control.query(0, key.as_bytes(), &swap).await?;
    Ok(before != Some(loss.into_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(node: &str, run_id: &str, flushes: u64) -> Histories {
        [(node.into(), History { run_id: run_id.into(), flushes })].into()
    }

    #[test]
    fn a_failover_or_a_reset_of_statistics_is_no_loss() {
        let after = [one("a", "x", 3), one("a", "y", 0), one("a", "x", 0), one("b", "y", 7)];
        assert_eq!(
            after.map(|after| loss_between(&one("a", "x", 2), &after)),
            [Some(Loss::Flush), Some(Loss::Restart), None, None]
        );
    }
}
