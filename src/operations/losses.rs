//! Notices that Redis has lost keys or refused them, whoever caused it, and starts the refilling.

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
    stats::{Tally, Throttle, Upset},
    upstream::{Activity, BorrowedCredentials, ControlClient, is_refusal},
};

const POLL: Duration = Duration::from_millis(400);
/// With nothing to refill, only the diagnosis needs to know, and only when reads miss.
/// After so long with no traffic, refilling is in no hurry either.
const POLL_WHEN_CALM: Duration = Duration::from_secs(10);
const MANY_MISSES: u64 = 10;
const AWAITING_LOGIN: Duration = Duration::from_millis(50);
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// How long a sidecar that notices late can still see that another has warmed.
const CLAIM_SECONDS: u64 = 600;

#[derive(Clone, Debug, Default)]
struct History {
    run_id: String,
    flushes: u64,
    evictions: u64,
    refused_writes: u64,
}

/// By the primary's address.
type Histories = BTreeMap<String, History>;

/// A primary that is new has taken over its keys from another, and lost none.
fn upsets_between(before: &Histories, after: &Histories) -> Vec<Upset> {
    let pairs = after.iter().filter_map(|(node, after)| Some((before.get(node)?, after)));
    let signs = pairs.flat_map(|(before, after)| {
        [
            (after.run_id != before.run_id, Upset::Restart),
            (after.flushes > before.flushes, Upset::Flush),
            (after.evictions > before.evictions, Upset::Evictions),
            (after.refused_writes > before.refused_writes, Upset::Full),
        ]
    });
    signs.filter_map(|(has_happened, upset)| has_happened.then_some(upset)).collect()
}

impl Operations {
    pub(super) async fn watch_for_losses(self: Rc<Self>) {
        let [reader, writer] = [(); 2].map(|()| BorrowedCredentials::resting(REST_AFTER_REFUSAL));
        let (mut known, mut pending, warning) = (Histories::new(), None, Throttle::default());
        let (mut asked, mut total) = (Instant::now(), Tally::default());
        let (mut activity, mut last_active) = (Activity::of(&self.cache.upstream), Instant::now());
        let mut outcome: RedisResult<()> = Err(io::Error::other("Redis has not been asked").into());
        loop {
            let rules = self.cache.rules().clone();
            let refills = rules.iter().any(|rule| rule.loader.is_some()) || self.settings().warm.is_some();
            let before =
                std::mem::replace(&mut total, rules.iter().map(|rule| Tally::of(rule.counters())).sum());
            let lately = total.since(before);
            if activity.take() {
                last_active = Instant::now();
            }
            let is_due = match &outcome {
                // Another user may have logged in.
                Err(error) if is_refusal(error) => last_active.elapsed() < POLL,
                Err(error) if refills || error.is_io_error() => !self.cache.upstream.is_any_down(),
                _ if refills && (pending.is_some() || last_active.elapsed() < POLL_WHEN_CALM) => true,
                _ if self.suspects_loss.take() || lately.misses >= MANY_MISSES && lately.misses_often() => {
                    true
                }
                // An idle sidecar learns of a loss from its record in the fleet, which goes with the keys.
                _ => (refills || last_active.elapsed() < POLL) && asked.elapsed() >= POLL_WHEN_CALM,
            };
            if is_due && (refills || !rules.set.is_empty()) {
                asked = Instant::now();
                outcome = self.follow_histories(&reader, &writer, &mut known, &mut pending).await;
            }
            if let Some(error) = outcome.as_ref().err().filter(|error| error.code() == Some("NOPERM"))
                && refills
                && warning.allows(Instant::now())
            {
                tracing::warn!(
                    "nothing is refilled after a restart or flush without this permission: {error}"
                );
            }
            let awaits_login = known.is_empty() && outcome.as_ref().is_err_and(is_refusal);
            sleep(if awaits_login { AWAITING_LOGIN } else { POLL }).await;
        }
    }

    async fn follow_histories(
        self: &Rc<Self>,
        reader: &BorrowedCredentials,
        writer: &BorrowedCredentials,
        known: &mut Histories,
        pending: &mut Option<Upset>,
    ) -> RedisResult<()> {
        let upstream = &self.cache.upstream;
        let latest = reader.run(upstream, async |control| self.read_histories(control).await).await?;
        if known.is_empty() {
            tracing::info!("watching Redis for restarts and flushes");
        }
        let upsets = upsets_between(known, &latest);
        upsets.iter().for_each(|upset| self.cache.telemetry.upsets.note(*upset));
        let news = upsets.into_iter().filter(|upset| matches!(upset, Upset::Flush | Upset::Restart)).max();
        (*known, *pending) = (latest, news.max(*pending));
        if let Some(news) = news {
            tracing::warn!("Redis {}", if news == Upset::Flush { "was flushed" } else { "has restarted" });
            self.stop_warming(false);
            self.losses.update(|count| count + 1);
        }
        // A Cluster is flushed node by node. Once that is over, every sidecar sees the same histories.
        if pending.is_none() || news.is_some() || !self.is_redis_serving().await {
            return Ok(());
        }
        if *pending == Some(Upset::Restart) {
            // Only once, however often the claim below has to be tried.
            *pending = Some(Upset::Flush);
            spawn_local(self.cache.loader.clone().reload_hot_keys());
        }
        let warm = self.settings().warm.clone().filter(|_| !self.is_leaving.get());
        if let Some(warm) = warm {
            let is_first =
                writer.run(upstream, async |it| claim(it, warm.host.as_deref(), known).await).await?;
            let who = if is_first { "this" } else { "another" };
            tracing::info!("Redis has restarted or been flushed, and {who} sidecar warms it");
            if is_first {
                // It fails only if a reload has just removed `[warm]`.
                self.warm(true).ok();
            }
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
        // Redis 6 takes only one section.
        question.arg("all");
        for node in &routes.primaries {
            let info: InfoDict = control.hurried().query_on(&node.address, 0, &question).await?;
            node.note_heard(Instant::now());
            if info.get("loading") == Some(1) {
                return Err(io::Error::other("Redis is loading").into());
            }
            // Such as `calls=3,usec=20` or `count=3`.
            let calls = |field| {
                let figures: String = info.get(field)?;
                figures.split_once('=')?.1.split(',').next()?.parse::<u64>().ok()
            };
            let flushes = ["cmdstat_flushall", "cmdstat_flushdb"].into_iter().filter_map(calls).sum();
            let history = History {
                run_id: info.get("run_id").unwrap_or_default(),
                flushes,
                evictions: info.get("evicted_keys").unwrap_or_default(),
                refused_writes: calls("errorstat_OOM").unwrap_or_default(),
            };
            histories.insert(node.address.to_string(), history);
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
        [(node.into(), History { run_id: run_id.into(), flushes, ..History::default() })].into()
    }

    #[test]
    fn a_failover_or_a_reset_of_statistics_is_no_loss() {
        let after = [one("a", "x", 3), one("a", "y", 0), one("a", "x", 0), one("b", "y", 7)];
        assert_eq!(
            after.map(|after| upsets_between(&one("a", "x", 2), &after)),
            [vec![Upset::Flush], vec![Upset::Restart], vec![], vec![]]
        );
    }
}
