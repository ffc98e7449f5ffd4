//! Shares each rule's fill times through a hash in Redis, so that a new sidecar starts with them.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisResult};
use tokio::time::{sleep, timeout};

use super::losses::Losses;
use crate::{
    cache::{ActiveRule, Cache},
    protect::{
        coordinator::{Event, SharedTimes},
        own_keys,
    },
    upstream::{BorrowedCredentials, ControlClient, is_refusal},
};

const TICK: Duration = Duration::from_millis(200);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// A rule with misses reads its hash this often, and less often the larger that is.
const READ_EVERY: Duration = Duration::from_secs(2);
const READ_LATER_PER_FIELD: Duration = Duration::from_millis(20);
/// Fields with other names were written by release 0.2.0, and are left alone.
const FIELD_PREFIX: &[u8] = b"shape:";
/// No time from another sidecar is believed beyond this.
const LONGEST: Duration = Duration::from_secs(3600);
const MAX_FIELDS: usize = 1024;
/// The hash expires after this long, and is built anew without the shapes that nobody uses any more.
const LIFESPAN_SECONDS: i64 = 24 * 3600;

type Stored = BTreeMap<Vec<u8>, Vec<u8>>;

/// What one rule has read from its hash and written to it.
#[derive(Default)]
struct Exchange {
    /// This sidecar's times for each field when it last agreed with Redis.
    agreed: BTreeMap<Vec<u8>, SharedTimes>,
    stored: Stored,
    /// When the hash was last read, with the rule's activity and the count of Redis's losses at that time.
    read: Option<(Instant, u64, u64)>,
}

pub(super) async fn share(cache: Rc<Cache>, noticed: Rc<Losses>) {
    let losses = || noticed.count() + cache.upstream.counters.flushes.get();
    let (mut exchanges, mut activity) = (BTreeMap::<String, Exchange>::new(), cache.upstream.activity());
    let [reader, writer] = [(); 2].map(|()| BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL));
    loop {
        let (rules, mut is_refused) = (cache.rules().clone(), false);
        exchanges.retain(|name, _| rules.named(name).is_some());
        for rule in rules.iter().filter(|_| !cache.upstream.is_any_down()) {
            let exchange = exchanges.entry(rule.name.clone()).or_default();
            if exchange.is_due(&cache, rule, losses())
                && exchange
                    .run(&cache, rule, losses(), [&reader, &writer])
                    .await
                    .is_err_and(|it| is_refusal(&it))
            {
                is_refused = true;
                break;
            }
        }
        sleep(SHORTEST_PAUSE).await;
        if is_refused {
            activity.next().await;
        } else {
            drop(timeout(TICK, cache.misses.next_hold()).await);
        }
    }
}

impl Exchange {
    fn is_due(&self, cache: &Cache, rule: &ActiveRule, losses: u64) -> bool {
        let Some((at, misses, lost)) = self.read else { return true };
        let has_rested = at.elapsed() >= READ_EVERY + READ_LATER_PER_FIELD * self.stored.len() as u32;
        let has_news = || own_times(cache, rule).iter().any(|(field, times)| self.is_news(field, *times));
        lost != losses || misses != activity_of(rule) && (has_rested || has_news())
    }

    fn is_news(&self, field: &[u8], times: SharedTimes) -> bool {
        times.differ_from(self.agreed.get(field).copied().unwrap_or_default())
    }

    async fn run(
        &mut self,
        cache: &Cache,
        rule: &ActiveRule,
        losses: u64,
        [reader, writer]: [&BorrowedCredentials; 2],
    ) -> RedisResult<()> {
        let (key, upstream) = (own_keys::fleet_name(&format!("learned:{}", rule.name)), &cache.upstream);
        let read = async |control: ControlClient| {
            control.hurried().query(0, key.as_bytes(), &Cmd::hgetall(&key)).await
        };
        let stored = reader.run(upstream, read).await;
        if !stored.as_ref().is_err_and(is_refusal) {
            self.read = Some((Instant::now(), activity_of(rule), losses));
        }
        let stored: Stored = stored?;
        let is_news = |(field, times): &(Vec<u8>, SharedTimes)| match stored.contains_key(field) {
            true => self.is_news(field, *times),
            false => stored.len() < MAX_FIELDS,
        };
        let news = own_times(cache, rule).into_iter().filter(is_news);
        let fields: Vec<_> = news.map(|(field, times)| (field, encode(times))).collect();
        let changed = stored.iter().filter(|(field, value)| self.stored.get(*field) != Some(value));
        let shapes: Vec<_> = changed
            .filter_map(|(field, value)| Some((field.strip_prefix(FIELD_PREFIX)?.to_vec(), decode(value)?)))
            .collect();
        if !shapes.is_empty() {
            cache.misses.handle(Event::Learned { rule: rule.state.id.get(), shapes }, Instant::now());
        }
        self.agreed = own_times(cache, rule);
        self.stored = stored;
        self.stored.extend(fields.iter().cloned());
        let write = async |control: ControlClient| {
            control.query::<()>(0, key.as_bytes(), &Cmd::hset_multiple(&key, &fields)).await?;
            // The hash may have expired or been flushed since it was read.
            if control.query::<i64>(0, key.as_bytes(), &Cmd::ttl(&key)).await? == -1 {
                control.query(0, key.as_bytes(), &Cmd::expire(&key, LIFESPAN_SECONDS)).await
            } else {
                Ok(())
            }
        };
        if !fields.is_empty() {
            // Fill times are only hints, so a failed write is not repeated until there is more news.
            drop(writer.run(upstream, write).await);
        }
        Ok(())
    }
}

/// Returns the rule's fill times on this sidecar, by their fields in the hash.
fn own_times(cache: &Cache, rule: &ActiveRule) -> BTreeMap<Vec<u8>, SharedTimes> {
    let coordinator = cache.misses.coordinator();
    let shapes = coordinator.shared_times(rule.state.id.get());
    shapes.map(|(shape, times)| ([FIELD_PREFIX, shape].concat(), times)).collect()
}

/// Times are in microseconds, and zero is "not known". Version 1 has two more numbers, which are unused.
fn encode(SharedTimes { typical, slow, usual }: SharedTimes) -> Vec<u8> {
    let [typical, slow, usual] = [typical, slow, usual].map(|time| time.unwrap_or_default().as_micros());
    format!("1:{typical}:{slow}:{usual}:0:0").into()
}

fn decode(value: &[u8]) -> Option<SharedTimes> {
    let mut numbers = str::from_utf8(value).ok()?.strip_prefix("1:")?.split(':');
    let mut time = || {
        let micros = numbers.next()?.parse().ok()?;
        Some((micros > 0).then(|| Duration::from_micros(micros).min(LONGEST)))
    };
    Some(SharedTimes { typical: time()?, slow: time()?, usual: time()? })
}

/// Returns a number that changes whenever the rule may have learned something.
fn activity_of(rule: &ActiveRule) -> u64 {
    let counters = rule.counters();
    [
        &counters.misses,
        &counters.reads_held,
        &counters.fills,
        &counters.duplicate_fills,
        &counters.origin_calls_saved,
    ]
    .map(|it| it.get())
    .iter()
    .sum()
}
