//! Refreshes a rule's values from the application's own endpoint, so that no caller has to.
//!
//! This part owns the list of hot keys and the loads under way. It takes its permits from the coordinator.
//! The rest of the sidecar sees only [`Loader`].

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use redis::{Cmd, FromRedisValue, RedisResult};
use tokio::{task::spawn_local, time::sleep};
use url::Url;

use crate::{
    cache::{
        miss::{driver::MissDriver, subject::Target},
        rules::{ActiveRule, ActiveRules},
        scripts::{self, Call},
    },
    protect::{
        coordinator::{Event, Miss, MissKind, ReadId, Record},
        envelope::{self, FOR_EVER_MS, Header, Lifetime, UnixMillis},
        hot_keys::{HotKey, HotKeys},
        own_keys,
        recent::{KeyId, Recent},
        ttl::{self, Roll, Timing},
    },
    stats::Throttle,
    upstream::{BorrowedCredentials, ControlClient, Upstream},
    web::Get,
};

const MAX_CONCURRENT: usize = 16;
const RELOADS_AT_ONCE: usize = 4;
const LARGEST_VALUE: usize = 8 << 20;
/// How long a load may take, unless the rule sets `lease`.
const LOAD_TIMEOUT: Duration = Duration::from_secs(5);
/// A load's lease outlasts its request by this much, to leave time for the write.
const TIME_TO_STORE: Duration = Duration::from_millis(500);
/// After a failure, callers fill the key for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// How soon a lease that somebody else had is asked for again.
const RETRY: Duration = Duration::from_millis(100);
const RELOAD_TRIES: usize = 100;
const PERCENT_ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct Loader {
    upstream: Rc<Upstream>,
    misses: Rc<MissDriver>,
    rules: RefCell<Rc<ActiveRules>>,
    running: RefCell<foldhash::HashSet<KeyId>>,
    /// For each key whose load has failed, when the value was written that it was to replace.
    failed: RefCell<Recent<UnixMillis>>,
    busy: RefCell<Recent<()>>,
    hot: RefCell<HotKeys>,
    credentials: BorrowedCredentials,
    warning: Throttle,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Replacing {
    /// The value with the key's `lifetime`, and no other.
    OldValue,
    Nothing,
}

/// One key's turn at the loader.
struct Load {
    loader: Rc<Loader>,
    rule: Rc<ActiveRule>,
    of: HotKey,
    replacing: Replacing,
    id: ReadId,
    record: Record,
    /// How long the value took to fetch.
    took: Cell<Option<Duration>>,
}

impl Loader {
    pub(super) fn new(upstream: Rc<Upstream>, misses: Rc<MissDriver>) -> Rc<Self> {
        Rc::new(Self {
            upstream,
            misses,
            rules: RefCell::default(),
            running: RefCell::default(),
            failed: Recent::new(PAUSE_AFTER_FAILURE).into(),
            busy: Recent::new(RETRY).into(),
            hot: RefCell::default(),
            credentials: BorrowedCredentials::default(),
            warning: Throttle::default(),
        })
    }

    pub(super) fn apply(&self, rules: Rc<ActiveRules>) {
        self.rules.replace(rules);
    }

    #[inline(never)]
    pub(super) fn note_read(&self, id: KeyId, db: u32, key: &[u8], lifetime: Lifetime, now: Instant) {
        self.hot.borrow_mut().note_read(id, db, key, lifetime, now);
    }

    /// Sees to the refresh of a stale value, or says that a caller has to.
    pub(super) fn refresh_stale(
        self: &Rc<Self>,
        id: KeyId,
        db: u32,
        key: &[u8],
        old: Lifetime,
        now: Instant,
    ) -> bool {
        self.note_read(id, db, key, old, now);
        if self.failed.borrow().get(id, now) == Some(old.written_at) {
            return false;
        }
        // With no room for it now, the next stale read tries again.
        self.start_refresh(&HotKey { id, db, key: key.into(), lifetime: old }, now);
        true
    }

    fn start_refresh(self: &Rc<Self>, key: &HotKey, now: Instant) -> bool {
        Load::admit(self, key, Replacing::OldValue, now).map(|load| spawn_local(load.run())).is_some()
    }

    pub(super) fn refresh_hot_keys(self: &Rc<Self>, now: Instant) {
        self.failed.borrow_mut().sweep(now);
        self.busy.borrow_mut().sweep(now);
        self.hot.borrow_mut().sweep(now);
        let time_at = |key: &[u8]| self.upstream.time_at(key, now);
        self.hot.borrow_mut().offer_due(now, time_at, |key| self.start_refresh(key, now));
    }

    /// Loads the keys that were hot before Redis restarted, unless somebody has filled them since.
    pub async fn reload_hot_keys(self: Rc<Self>) {
        let reload = async |key: HotKey| {
            for _ in 0..RELOAD_TRIES {
                let now = Instant::now();
                if self.loading_rule(&key, now).is_none() {
                    return;
                } else if let Some(load) = Load::admit(&self, &key, Replacing::Nothing, now) {
                    return load.run().await;
                }
                sleep(RETRY).await;
            }
        };
        let keys = self.hot.borrow().remembered();
        stream::iter(keys).for_each_concurrent(RELOADS_AT_ONCE, reload).await;
    }

    /// The rule whose loader may load the key now. There is none while somebody has the key's lease, and the
    /// rules may have changed since the key was read.
    fn loading_rule(&self, key: &HotKey, now: Instant) -> Option<Rc<ActiveRule>> {
        let is_leased = self.misses.coordinator().flight(key.id).is_some_and(|flight| flight.is_leased);
        let rule = self.rules.borrow().find(key.db, &key.key).cloned();
        rule.filter(|rule| rule.loader.is_some() && !self.misses.is_degraded(rule, now) && !is_leased)
    }
}

impl Load {
    fn admit(loader: &Rc<Loader>, key: &HotKey, replacing: Replacing, now: Instant) -> Option<Self> {
        let (misses, mut running) = (&loader.misses, loader.running.borrow_mut());
        let is_untimely = running.len() >= MAX_CONCURRENT
            || running.contains(&key.id)
            || loader.busy.borrow().get(key.id, now).is_some()
            || loader.upstream.is_breaker_open(Some(&key.key));
        let rule = loader.loading_rule(key, now).filter(|_| !is_untimely)?;
        let (id, shape) = (misses.waiters.next_id(), misses.shape_of(&rule, &key.key, Target::String, now));
        let (name_len, time) = (key.key.len(), loader.upstream.time_at(&key.key, now));
        let miss = Miss { subject: key.id, db: key.db, shape, kind: MissKind::Absent, name_len, time };
        let record = misses
            .handle(Event::LoadWanted { load: id, miss, length: load_timeout(&rule) + TIME_TO_STORE }, now)?;
        running.insert(key.id);
        Some(Self {
            loader: loader.clone(),
            rule,
            of: key.clone(),
            replacing,
            id,
            record,
            took: Cell::new(None),
        })
    }

    async fn run(self) {
        let loader = &self.loader;
        let outcome = match self.claim().await {
            Ok(true) => self.fetch_and_store().await,
            Ok(false) => return loader.busy.borrow_mut().note(self.of.id, (), Instant::now()),
            Err(error) => Err(format!("Redis gives no lease: {error}")),
        };
        let (counters, now) = (self.rule.counters(), Instant::now());
        match outcome {
            Ok(true) => counters.loads.add_one(),
            Ok(false) => counters.loads_discarded.add_one(),
            Err(why) => {
                counters.loads_failed.add_one();
                loader.failed.borrow_mut().note(self.of.id, self.of.lifetime.written_at, now);
                if loader.warning.allows(now) {
                    tracing::warn!(
                        "rule {:?}: the loader failed, so a caller will fill: {why}",
                        self.rule.name
                    );
                }
            }
        }
    }

    /// Loads the value, gives the lease back, and returns whether the value was stored.
    async fn fetch_and_store(&self) -> Result<bool, String> {
        let asked = Instant::now();
        let outcome = match self.fetch().await {
            Ok(value) => {
                self.took.set(Some(asked.elapsed()));
                let stored = self.replace_if_unchanged(&self.arguments_of_set(value)).await;
                stored.map_err(|error| format!("Redis does not take its value: {error}"))
            }
            Err(why) => Err(why),
        };
        self.release().await;
        outcome
    }

    async fn fetch(&self) -> Result<Vec<u8>, String> {
        let template = self.rule.loader.as_deref().unwrap_or_default();
        let server = Url::parse(template).map_err(|error| error.to_string())?;
        let target = target(template, &self.of.key).ok_or("the key would lead out of the loader's path")?;
        let timeout = load_timeout(&self.rule);
        match (Get { server: &server, host: None, target: &target, timeout, keep: Some(LARGEST_VALUE) })
            .send()
            .await?
        {
            (StatusCode::OK, value) => Ok(value),
            (status, _) => Err(format!("it answered {status}")),
        }
    }

    /// What the application's own write of this value, with the same TTL as before, would have become.
    fn arguments_of_set(&self, value: Vec<u8>) -> Vec<Vec<u8>> {
        let (rule, key, now) = (&self.rule, &self.of.key, Instant::now());
        let asked_ms = Some(self.of.lifetime.ttl_ms).filter(|ms| *ms < FOR_EVER_MS);
        let (real_ms, lifetime) = match (asked_ms, rule.absence.as_ref().filter(|_| rule.is_marker(&value))) {
            (_, Some(absence)) => (Some(self.of.lifetime.ttl_ms.min(absence.ttl.as_millis() as u64)), None),
            (Some(asked_ms), None) if !ttl::is_counter(&value) => {
                let timing = Timing::new(rule, asked_ms, Roll(rand::random()));
                (Some(timing.real_ms()), Some(timing.starting(self.loader.upstream.time_at(key, now))))
            }
            _ => (asked_ms, None),
        };
        let stored = match lifetime.is_some() || envelope::looks_wrapped(&value) {
            true => [&Header::for_value(&value, lifetime).encode()[..], &value].concat(),
            false => value,
        };
        let expiry = real_ms.into_iter().flat_map(|ms| ["PX".into(), ms.to_string().into()]);
        [stored].into_iter().chain(expiry).collect()
    }

    /// Takes the lease, and returns whether the key still needs the load. The key is looked at last, since a
    /// fill that ends a lease has been stored by then.
    async fn claim(&self) -> RedisResult<bool> {
        let mut take = redis::cmd("SET");
        take.arg(self.lease()).arg(self.record.encode()).arg("NX").arg("PX").arg(self.record.length_ms);
        if !self.query(&take).await? {
            return Ok(false);
        }
        let is_wanted = self.replace_if_unchanged(&[]).await;
        if !matches!(is_wanted, Ok(true)) {
            self.release().await;
        }
        is_wanted
    }

    async fn release(&self) {
        let mut call = scripts::SWAP.command(Call::Whole, &[self.lease()]);
        drop(self.query::<redis::Value>(call.arg(self.record.encode())).await);
    }

    /// Stores the value if the key is unchanged, and returns whether it was. With no arguments, this only looks.
    /// A refresh declares just its key, since a sharded service may keep the lease elsewhere.
    async fn replace_if_unchanged(&self, arguments_of_set: &[Vec<u8>]) -> RedisResult<bool> {
        let (old, lease) = (self.of.lifetime, (self.replacing == Replacing::Nothing).then(|| self.lease()));
        let keys: Vec<_> = [self.of.key.to_vec()].into_iter().chain(lease).collect();
        let mut call = scripts::LOAD.command(Call::Whole, &keys);
        call.arg(old.written_at.0).arg(old.expire_at.0).arg(self.record.encode()).arg(arguments_of_set);
        self.query(&call).await
    }

    fn lease(&self) -> Vec<u8> {
        own_keys::lease_name(&self.of.key, self.loader.upstream.is_cluster())
    }

    async fn query<T: FromRedisValue>(&self, call: &Cmd) -> RedisResult<T> {
        let work = async |control: ControlClient| control.query(self.of.db, &self.of.key, call).await;
        self.loader.credentials.run(&self.loader.upstream, work).await
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.loader.running.borrow_mut().remove(&self.of.id);
        let (load, subject, record, took) = (self.id, self.of.id, self.record, self.took.get());
        self.loader.misses.handle(Event::LoadEnded { load, subject, record, took }, Instant::now());
    }
}

fn load_timeout(rule: &ActiveRule) -> Duration {
    rule.lease.unwrap_or(LOAD_TIMEOUT)
}

/// The path and query that ask for this key.
fn target(template: &str, key: &[u8]) -> Option<String> {
    let rest = template.strip_prefix("http://")?;
    let target =
        rest[rest.find(['/', '?'])?..].replace("{key}", &percent_encode(key, PERCENT_ENCODED).to_string());
    let target = if target.starts_with('/') { target } else { format!("/{target}") };
    (!matches!(key, b"." | b"..")).then_some(target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_stays_one_value_of_the_url() {
        let key = b"a/../b?c&d=#{key} \r\n\xff";
        let encoded = "a%2F..%2Fb%3Fc%26d%3D%23%7Bkey%7D%20%0D%0A%FF";
        assert_eq!(target("http://app/x/{key}", key), Some(format!("/x/{encoded}")));
        assert_eq!(target("http://app:80?k={key}", key), Some(format!("/?k={encoded}")));
        assert_eq!(target("http://app/x/{key}", b".."), None);
    }
}
