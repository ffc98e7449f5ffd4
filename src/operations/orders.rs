//! Operators' orders to degrade a rule or to switch its protection. They are shared through one hash,
//! which every sidecar reads, and puts back if Redis loses it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisError, RedisResult};
use tokio::time::sleep;

use super::settings::CurrentSettings;
use crate::{
    cache::Cache,
    protect::{envelope::UnixMillis, own_keys},
    upstream::{BorrowedCredentials, ControlClient, is_refusal},
};

const POLL: Duration = Duration::from_millis(400);
/// While no known user may read the orders, the next to log in is tried this soon.
const AWAITING_LOGIN: Duration = Duration::from_millis(50);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// After this long every sidecar has heard that a rule is restored, so that order need not be put back.
const RESTORING_IS_NEWS_FOR_MS: u64 = 3_600_000;
/// A sidecar that missed the end of an order may take this long to put the order back.
const END_IS_WATCHED_FOR_MS: u64 = 60_000;
/// This prefix keeps the field of a rule's switch apart from that of its degrade order, which is the bare
/// name.
const SWITCH_PREFIX: &str = "~snowshed~protect:";
const EVERY_RULE: &str = "*";
const MAX_ORDERS: usize = 4096;
/// An incident may well have filled Redis. A full Redis lets a script run `PERSIST`, and once a script has
/// written, it may run any other write.
const WRITE_WHEN_FULL: &str =
    "redis.call('persist', KEYS[1]) return redis.call(ARGV[1], KEYS[1], ARGV[2], ARGV[3])";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verb {
    /// Ends a `Degrade`.
    Restore,
    Degrade,
    /// Ends a `Protect` or an `Observe`, so that the settings decide again.
    Reset,
    Protect,
    Observe,
}

impl Verb {
    /// Version 0.2 knows the first two words, and passes over an order with any other.
    const STORED: [(Self, &str); 5] = [
        (Self::Restore, "off"),
        (Self::Degrade, "on"),
        (Self::Reset, "reset"),
        (Self::Protect, "protect"),
        (Self::Observe, "observe"),
    ];

    fn is_a_switch(self) -> bool {
        !matches!(self, Self::Degrade | Self::Restore)
    }
}

/// Of two orders for one field, the greater stands, which is the later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    given: UnixMillis,
    verb: Verb,
}

impl Order {
    fn encode(self) -> String {
        format!("1:{}:{}", self.given.0, Verb::STORED[self.verb as usize].1)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (given, word) = str::from_utf8(bytes).ok()?.strip_prefix("1:")?.split_once(':')?;
        let (verb, _) = Verb::STORED.into_iter().find(|(_, known)| *known == word)?;
        Some(Self { given: UnixMillis(given.parse().ok()?), verb })
    }

    /// Returns the command that brings Redis up to date with this order, if Redis is behind.
    fn repair(self, stored: Option<&[u8]>, now: UnixMillis) -> Option<&'static str> {
        match stored.map(Self::decode) {
            // Putting a lost order back must not overwrite one that has just been given elsewhere.
            None => (self.verb != Verb::Restore || now.since(self.given) < RESTORING_IS_NEWS_FOR_MS)
                .then_some("HSETNX"),
            Some(stored) => stored.is_some_and(|stored| stored < self).then_some("HSET"),
        }
    }
}

/// The contents of the hash, by field.
type Stored = BTreeMap<Vec<u8>, Vec<u8>>;

/// Where an order is in force.
pub enum Reach {
    Fleet,
    /// The order holds only on this sidecar so far. The sentence says why.
    Here(String),
}

/// The orders that this sidecar knows of, which it applies to the rules and keeps in step with Redis.
pub struct Orders {
    cache: Rc<Cache>,
    settings: CurrentSettings,
    /// The name of the hash that the fleet shares.
    key: String,
    known: RefCell<BTreeMap<Vec<u8>, Order>>,
    reader: BorrowedCredentials,
    writer: BorrowedCredentials,
    is_refused: Cell<bool>,
}

impl Orders {
    pub(super) fn new(cache: Rc<Cache>, settings: CurrentSettings) -> Self {
        Self {
            cache,
            settings,
            key: own_keys::fleet_name("degraded"),
            known: RefCell::default(),
            is_refused: Cell::new(false),
            reader: BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL),
            writer: BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL),
        }
    }

    fn degradation(&self, rule: &str) -> Option<Order> {
        self.known.borrow().get(rule.as_bytes()).copied()
    }

    /// Returns the later of the rule's own switch and the one for every rule.
    fn switch(&self, rule: &str) -> Option<Order> {
        let order = |name| self.known.borrow().get(format!("{SWITCH_PREFIX}{name}").as_bytes()).copied();
        order(rule).max(order(EVERY_RULE))
    }

    /// Gives every sidecar an order about a rule. A switch may name `*` for every rule.
    /// If Redis cannot be told, the order still holds here, and is passed on when it can be.
    pub async fn give(&self, rule: &str, verb: Verb) -> Result<Reach, String> {
        let rules = self.cache.rules().clone();
        match rules.named(rule) {
            _ if verb.is_a_switch() && rule == EVERY_RULE => {}
            None => return Err(format!("no rule is named {rule:?}; INFO snowshed lists the names")),
            Some(named) if named.observe && verb == Verb::Degrade => {
                return Err(format!("rule {rule:?} only observes; switch it on with SNOWSHED PROTECT first"));
            }
            Some(_) => {}
        }
        self.reader.forget_refusals();
        self.writer.forget_refusals();
        // This order must outrank the latest, even if that came from a sidecar whose clock is ahead.
        drop(self.read().await);
        let latest = self.known.borrow().values().map(|order| order.given).max();
        let order = Order { given: self.fleet_time().max(latest.unwrap_or_default().plus(1)), verb };
        let field = format!("{}{rule}", if verb.is_a_switch() { SWITCH_PREFIX } else { "" }).into_bytes();
        self.known.borrow_mut().insert(field.clone(), order);
        self.obey();
        Ok(match self.write("HSET", &field, order).await {
            Ok(()) => Reach::Fleet,
            Err(error) => Reach::Here(format!(
                "the order holds on this sidecar only, until Redis takes {}: {error}",
                self.key
            )),
        })
    }

    /// Whether Redis has let none of the known users read the orders, and so most likely no key of snowshed's.
    pub fn is_shut_out(&self) -> bool {
        self.is_refused.get()
    }

    /// Polls the fleet's hash while the sidecar is in use or an order stands.
    pub(super) async fn follow(self: Rc<Self>) {
        let upstream = &self.cache.upstream;
        let (mut has_warned, mut activity) = (false, upstream.activity());
        loop {
            let has_rules = !self.cache.rules().set.is_empty();
            let is_down = upstream.node_for(Some(self.key.as_bytes())).is_some_and(|it| it.is_down());
            let outcome = if has_rules && !is_down { self.synchronise().await } else { Ok(()) };
            let is_owed = is_down || outcome.as_ref().is_err_and(RedisError::is_io_error);
            let refusal = outcome.err().filter(is_refusal);
            self.is_refused.set(refusal.is_some());
            if let Some(error) = refusal.as_ref().filter(|error| error.code() == Some("NOPERM"))
                && !std::mem::replace(&mut has_warned, true)
            {
                let key = &self.key;
                tracing::info!(
                    "`SNOWSHED DEGRADE` and `PROTECT` reach this sidecar once one of its users may read {key}: {error}"
                );
            }
            sleep(if refusal.is_some() { AWAITING_LOGIN } else { POLL }).await;
            // A held read sends no command, and must still be released when its rule is switched off.
            let has_held_reads = || self.cache.misses.coordinator().backlog().reads > 0;
            if !activity.take() && !is_owed && !self.has_live_order() && !has_held_reads() {
                activity.next().await;
            }
        }
    }

    /// Whether an order stands or has just ended. Even an idle sidecar keeps such an order in Redis, and must
    /// hear of its end.
    fn has_live_order(&self) -> bool {
        let is_live = |order: &Order| {
            !matches!(order.verb, Verb::Restore | Verb::Reset)
                || self.fleet_time().since(order.given) < END_IS_WATCHED_FOR_MS
        };
        let rules = self.cache.rules();
        let orders = rules.iter().flat_map(|it| [self.degradation(&it.name), self.switch(&it.name)]);
        orders.flatten().any(|order| is_live(&order))
    }

    /// Reads the fleet's orders, and puts back those that Redis lacks.
    async fn synchronise(&self) -> RedisResult<()> {
        let (stored, known) = (self.read().await?, self.known.borrow().clone());
        for (field, order) in known {
            if let Some(command) = order.repair(stored.get(&field).map(Vec::as_slice), self.fleet_time()) {
                // A failure is ignored, since another sidecar may succeed in writing the same order.
                drop(self.write(command, &field, order).await);
            }
        }
        Ok(())
    }

    async fn read(&self) -> RedisResult<Stored> {
        let Self { key, known, reader, .. } = self;
        let read = async |control: ControlClient| {
            control.hurried().query(0, key.as_bytes(), &Cmd::hgetall(key)).await
        };
        let (stored, mut has_news): (Stored, _) = (reader.run(&self.cache.upstream, read).await?, false);
        for (rule, order) in stored.iter().filter_map(|(rule, order)| Some((rule, Order::decode(order)?))) {
            let mut known = known.borrow_mut();
            if known.get(rule).map_or(known.len() < MAX_ORDERS, |known| *known < order) {
                known.insert(rule.clone(), order);
                has_news = true;
            }
        }
        if has_news {
            self.obey();
        }
        Ok(stored)
    }

    async fn write(&self, command: &str, rule: &[u8], order: Order) -> RedisResult<()> {
        let Self { key, writer, .. } = self;
        let write = async |control: ControlClient| {
            let mut plain = redis::cmd(command);
            match control.query(0, key.as_bytes(), plain.arg(key).arg(rule).arg(order.encode())).await {
                Err(error) if error.code() == Some("OOM") => {
                    let mut script = super::sweep::eval(WRITE_WHEN_FULL, key.as_bytes());
                    control.query(0, key.as_bytes(), script.arg(command).arg(rule).arg(order.encode())).await
                }
                outcome => outcome,
            }
        };
        writer.run(&self.cache.upstream, write).await
    }

    /// Applies the known orders to the rules in force.
    pub(super) fn obey(&self) {
        let mut has_switched = false;
        for rule in self.cache.rules().iter() {
            let is_degraded = self.degradation(&rule.name).is_some_and(|it| it.verb == Verb::Degrade);
            match (rule.state.is_degraded.replace(is_degraded), is_degraded) {
                (false, true) => tracing::warn!("rule {:?} is degraded by order", rule.name),
                (true, false) => tracing::info!("rule {:?} is no longer degraded by order", rule.name),
                _ => {}
            }
            let switch = self.switch(&rule.name).filter(|order| order.verb != Verb::Reset);
            let switched = switch.map(|order| order.verb == Verb::Protect);
            if rule.state.switched.replace(switched) != switched {
                has_switched = true;
                match switched {
                    Some(true) => tracing::info!("rule {:?} is switched on by order", rule.name),
                    Some(false) => tracing::warn!("rule {:?} is switched off by order", rule.name),
                    None => tracing::info!("rule {:?} follows its settings again", rule.name),
                }
            }
        }
        if has_switched {
            self.cache.apply(&self.settings.get());
        }
    }

    fn fleet_time(&self) -> UnixMillis {
        self.cache.upstream.time_at(self.key.as_bytes(), Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON: Order = Order { given: UnixMillis(17), verb: Verb::Degrade };
    const OFF: Order = Order { given: UnixMillis(18), verb: Verb::Restore };

    #[test]
    fn version_1_orders_stay_readable_and_others_are_not_guessed_at() {
        assert_eq!([ON.encode(), OFF.encode()], ["1:17:on", "1:18:off"]);
        let decoded =
            ["1:17:on", "1:18:off", "2:19:on", "1:19:maybe"].map(|text| Order::decode(text.as_bytes()));
        assert_eq!(decoded, [Some(ON), Some(OFF), None, None]);
    }

    #[test]
    fn every_verb_is_read_back() {
        for (verb, _) in Verb::STORED {
            assert_eq!(Order::decode(Order { verb, ..ON }.encode().as_bytes()), Some(Order { verb, ..ON }));
        }
    }

    #[test]
    fn only_a_missing_or_older_order_is_repaired() {
        let (soon, much_later) = (UnixMillis(20), UnixMillis(20 + RESTORING_IS_NEWS_FOR_MS));
        assert_eq!([ON.repair(None, much_later), OFF.repair(None, soon)], [Some("HSETNX"); 2]);
        assert_eq!(OFF.repair(Some(b"1:17:on"), much_later), Some("HSET"));
        assert_eq!(OFF.repair(None, much_later), None);
        assert_eq!(
            ["1:17:on", "1:18:off", "2:"].map(|stored| ON.repair(Some(stored.as_bytes()), soon)),
            [None; 3]
        );
    }
}
