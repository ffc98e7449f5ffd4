//! Notices that Redis has lost keys or refused them, whoever caused it, and starts the refilling.

use std::{
    cell::Cell,
    collections::BTreeMap,
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{InfoDict, RedisResult};
use tokio::{task::spawn_local, time::sleep};

use super::warm::Warmer;
use crate::{
    cache::Cache,
    protect::own_keys,
    stats::{RedisEvent, Tally, Throttle},
    upstream::{BorrowedCredentials, ControlClient, is_refusal},
};

const POLL: Duration = Duration::from_millis(400);
/// Redis is asked only this often when there is nothing to refill and few reads miss, or when there has been
/// no traffic for this long.
const POLL_WHEN_CALM: Duration = Duration::from_secs(10);
const MANY_MISSES: u64 = 10;
const AWAITING_LOGIN: Duration = Duration::from_millis(50);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// How long a sidecar that notices late can still see that another has warmed.
const CLAIM_SECONDS: u64 = 600;

/// The figures in a primary's `INFO` that change when it loses or refuses keys.
#[derive(Clone, Debug, Default)]
struct ServerState {
    run_id: String,
    flushes: u64,
    evictions: u64,
    refused_writes: u64,
}

/// Each primary's state, by its address.
type ServerStates = BTreeMap<String, ServerState>;

/// Lists what has happened between two looks. A new primary has taken over another's keys, and lost none.
fn events_between(before: &ServerStates, after: &ServerStates) -> Vec<RedisEvent> {
    let pairs = after.iter().filter_map(|(node, after)| Some((before.get(node)?, after)));
    let signs = pairs.flat_map(|(before, after)| {
        [
            (after.run_id != before.run_id, RedisEvent::Restart),
            (after.flushes > before.flushes, RedisEvent::Flush),
            (after.evictions > before.evictions, RedisEvent::Evictions),
            (after.refused_writes > before.refused_writes, RedisEvent::Full),
        ]
    });
    signs.filter_map(|(has_happened, event)| has_happened.then_some(event)).collect()
}

/// Watches Redis for flushes, restarts, evictions and refused writes.
pub struct Losses {
    cache: Rc<Cache>,
    warmer: Rc<Warmer>,
    reader: BorrowedCredentials,
    writer: BorrowedCredentials,
    is_suspected: Cell<bool>,
    count: Cell<u64>,
}

impl Losses {
    pub(super) fn new(cache: Rc<Cache>, warmer: Rc<Warmer>) -> Self {
        let [reader, writer] = [(); 2].map(|()| BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL));
        Self { cache, warmer, reader, writer, is_suspected: Cell::new(false), count: Cell::new(0) }
    }

    /// Makes the next poll ask Redis about flushes and restarts, because one of snowshed's keys has vanished.
    pub fn check_soon(&self) {
        self.is_suspected.set(true);
    }

    /// How many flushes and restarts have been noticed.
    pub(super) fn count(&self) -> u64 {
        self.count.get()
    }

    pub(super) async fn watch(self: Rc<Self>) {
        let (mut known, mut pending, warning) = (ServerStates::new(), None, Throttle::default());
        let (mut asked, mut total) = (Instant::now(), Tally::default());
        let (mut activity, mut last_active) = (self.cache.upstream.activity(), Instant::now());
        let mut outcome: RedisResult<()> = Err(io::Error::other("Redis has not been asked").into());
        loop {
            let rules = self.cache.rules().clone();
            let refills = rules.iter().any(|rule| rule.loader.is_some()) || self.warmer.is_set_up();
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
                _ if self.is_suspected.take() || lately.misses >= MANY_MISSES && lately.misses_often() => {
                    true
                }
                // An idle sidecar need not poll. Its record in the fleet vanishes with the other keys, and that
                // reveals the loss.
                _ => (refills || last_active.elapsed() < POLL) && asked.elapsed() >= POLL_WHEN_CALM,
            };
            if is_due && (refills || !rules.set.is_empty()) {
                asked = Instant::now();
                outcome = self.compare_states(&mut known, &mut pending).await;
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

    async fn compare_states(
        &self,
        known: &mut ServerStates,
        pending: &mut Option<RedisEvent>,
    ) -> RedisResult<()> {
        let upstream = &self.cache.upstream;
        let latest = self.reader.run(upstream, async |control| self.read_states(control).await).await?;
        if known.is_empty() {
            tracing::info!("watching Redis for restarts and flushes");
        }
        let redis_events = events_between(known, &latest);
        redis_events.iter().for_each(|event| self.cache.telemetry.redis_events.note(*event));
        let news = redis_events
            .into_iter()
            .filter(|event| matches!(event, RedisEvent::Flush | RedisEvent::Restart))
            .max();
        (*known, *pending) = (latest, news.max(*pending));
        if let Some(news) = news {
            tracing::warn!(
                "Redis {}",
                if news == RedisEvent::Flush { "was flushed" } else { "has restarted" }
            );
            self.warmer.stop(false);
            self.count.update(|count| count + 1);
        }
        // A Cluster is flushed node by node. Once that is over, every sidecar sees the same states.
        if pending.is_none() || news.is_some() || !self.is_redis_serving().await {
            return Ok(());
        }
        if *pending == Some(RedisEvent::Restart) {
            // Hot keys are reloaded only once, however often the claim below has to be tried.
            *pending = Some(RedisEvent::Flush);
            spawn_local(self.cache.loader.clone().reload_hot_keys());
        }
        if let Some(warm) = self.warmer.offer() {
            let is_first =
                self.writer.run(upstream, async |it| claim(it, warm.host.as_deref(), known).await).await?;
            let who = if is_first { "this" } else { "another" };
            tracing::info!("Redis has restarted or been flushed, and {who} sidecar warms it");
            if is_first {
                // This fails only if a reload has just removed `[warm]`.
                self.warmer.start(true).ok();
            }
        }
        *pending = None;
        Ok(())
    }

    /// Whether every primary serves keys. A Cluster node refuses them for its first seconds.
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

    async fn read_states(&self, control: ControlClient) -> RedisResult<ServerStates> {
        let (routes, mut states) = (self.cache.upstream.routes(), ServerStates::new());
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
            // Takes the first number from a value such as `calls=3,usec=20` or `count=3`.
            let calls = |field| {
                let figures: String = info.get(field)?;
                figures.split_once('=')?.1.split(',').next()?.parse::<u64>().ok()
            };
            let flushes = ["cmdstat_flushall", "cmdstat_flushdb"].into_iter().filter_map(calls).sum();
            let history = ServerState {
                run_id: info.get("run_id").unwrap_or_default(),
                flushes,
                evictions: info.get("evicted_keys").unwrap_or_default(),
                refused_writes: calls("errorstat_OOM").unwrap_or_default(),
            };
            states.insert(node.address.to_string(), history);
        }
        Ok(states)
    }
}

/// Whether this sidecar is the first to tell Redis of the loss that left these states.
async fn claim(control: ControlClient, site: Option<&str>, states: &ServerStates) -> RedisResult<bool> {
    // Sidecars may know one server by different addresses.
    let mut parts: Vec<_> = states.values().map(|it| format!("{}/{}", it.run_id, it.flushes)).collect();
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

    fn one(node: &str, run_id: &str, flushes: u64) -> ServerStates {
        [(node.into(), ServerState { run_id: run_id.into(), flushes, ..ServerState::default() })].into()
    }

    #[test]
    fn a_failover_or_a_reset_of_statistics_is_no_loss() {
        let after = [one("a", "x", 3), one("a", "y", 0), one("a", "x", 0), one("b", "y", 7)];
        assert_eq!(
            after.map(|after| events_between(&one("a", "x", 2), &after)),
            [vec![RedisEvent::Flush], vec![RedisEvent::Restart], vec![], vec![]]
        );
    }
}
