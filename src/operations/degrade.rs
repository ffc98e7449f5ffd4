//! Orders to degrade a rule, shared through one hash that every sidecar reads and puts back.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisError, RedisResult};
use tokio::time::sleep;

use super::Operations;
use crate::{
    protect::{envelope::UnixMillis, own_keys},
    upstream::{Activity, BorrowedCredentials, ControlClient, is_refusal},
};

const POLL: Duration = Duration::from_millis(400);
/// While no known user may read the orders, the next to log in is tried this soon.
const AWAITING_LOGIN: Duration = Duration::from_millis(50);
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// By then every sidecar has heard of an `OFF`, and an emptied Redis can stay empty.
const OFF_IS_NEWS_FOR_MS: u64 = 3_600_000;
/// So long may a sidecar that missed an `OFF` take to put the `ON` back.
const OFF_IS_WATCHED_FOR_MS: u64 = 60_000;
const MAX_ORDERS: usize = 4096;
/// An incident may well have filled Redis, which allows a `PERSIST`, and after it any other write.
const WRITE_WHEN_FULL: &str =
    "redis.call('persist', KEYS[1]) return redis.call(ARGV[1], KEYS[1], ARGV[2], ARGV[3])";

/// Of two orders for one rule, the greater stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    given: UnixMillis,
    is_on: bool,
}

impl Order {
    fn encode(self) -> String {
        format!("1:{}:{}", self.given.0, if self.is_on { "on" } else { "off" })
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (given, switch) = str::from_utf8(bytes).ok()?.strip_prefix("1:")?.split_once(':')?;
        let order = Self { given: UnixMillis(given.parse().ok()?), is_on: switch == "on" };
        matches!(switch, "on" | "off").then_some(order)
    }

    /// The command that brings Redis up to date with this order, if it is behind.
    fn repair(self, stored: Option<&[u8]>, now: UnixMillis) -> Option<&'static str> {
        match stored.map(Self::decode) {
            // Putting it back must not overwrite an order that has just been given elsewhere.
            None => (self.is_on || now.since(self.given) < OFF_IS_NEWS_FOR_MS).then_some("HSETNX"),
            Some(stored) => stored.is_some_and(|stored| stored < self).then_some("HSET"),
        }
    }
}

/// By the rule's name.
type Stored = BTreeMap<Vec<u8>, Vec<u8>>;

pub(super) struct Orders {
    key: String,
    known: RefCell<BTreeMap<Vec<u8>, Order>>,
    reader: BorrowedCredentials,
    writer: BorrowedCredentials,
}

impl Default for Orders {
    fn default() -> Self {
        Self {
            key: own_keys::fleet_name("degraded"),
            known: RefCell::default(),
            reader: BorrowedCredentials::resting(REST_AFTER_REFUSAL),
            writer: BorrowedCredentials::resting(REST_AFTER_REFUSAL),
        }
    }
}

/// Where an order is in force.
pub enum Reach {
    Fleet,
    /// With a sentence on why it has gone no further yet.
    Here(String),
}

impl Operations {
    /// Stops a rule's misses from reaching the database on every sidecar, or lets them again.
    /// If Redis cannot be told, the order still holds here, and is passed on when it can be.
    pub async fn degrade(&self, rule: &str, is_on: bool) -> Result<Reach, String> {
        if self.cache.rules().named(rule).is_none() {
            return Err(format!("no rule is named {rule:?}; INFO snowshed lists the names"));
        }
        let orders = &self.orders;
        orders.reader.forget_refusals();
        orders.writer.forget_refusals();
        // This order must outrank the latest, even if that came from a sidecar whose clock is ahead.
        drop(self.read_orders().await);
        let latest = orders.known.borrow().get(rule.as_bytes()).map(|order| order.given);
        let order = Order { given: self.fleet_time().max(latest.unwrap_or_default().plus(1)), is_on };
        orders.known.borrow_mut().insert(rule.into(), order);
        self.obey_orders();
        Ok(match self.write_order("HSET", rule.as_bytes(), order).await {
            Ok(()) => Reach::Fleet,
            Err(error) => Reach::Here(format!(
                "the order holds on this sidecar only, until Redis takes {}: {error}",
                orders.key
            )),
        })
    }

    pub(super) async fn follow_orders(self: Rc<Self>) {
        let upstream = &self.cache.upstream;
        let (mut has_warned, mut activity) = (false, Activity::of(upstream));
        loop {
            let has_rules = !self.cache.rules().set.is_empty();
            let is_down = upstream.node_for(Some(self.orders.key.as_bytes())).is_some_and(|it| it.is_down());
            let outcome = if has_rules && !is_down { self.share_orders().await } else { Ok(()) };
            let is_owed = is_down || outcome.as_ref().is_err_and(RedisError::is_io_error);
            let refusal = outcome.err().filter(is_refusal);
            if let Some(error) = refusal.as_ref().filter(|error| error.code() == Some("NOPERM"))
                && !std::mem::replace(&mut has_warned, true)
            {
                let key = &self.orders.key;
                tracing::info!(
                    "`SNOWSHED DEGRADE` reaches this sidecar once one of its users may read {key}: {error}"
                );
            }
            sleep(if refusal.is_some() { AWAITING_LOGIN } else { POLL }).await;
            if !is_owed && !self.has_live_order() {
                activity.next().await;
            }
        }
    }

    /// Even an idle sidecar keeps such an order in Redis, and hears of its end.
    fn has_live_order(&self) -> bool {
        let is_live =
            |order: &Order| order.is_on || self.fleet_time().since(order.given) < OFF_IS_WATCHED_FOR_MS;
        self.orders.known.borrow().values().any(is_live)
    }

    async fn share_orders(&self) -> RedisResult<()> {
        let (stored, known) = (self.read_orders().await?, self.orders.known.borrow().clone());
        for (rule, order) in known {
            if let Some(command) = order.repair(stored.get(&rule).map(Vec::as_slice), self.fleet_time()) {
                // Another sidecar may have the permission or the luck that this one lacks.
                drop(self.write_order(command, &rule, order).await);
            }
        }
        Ok(())
    }

    async fn read_orders(&self) -> RedisResult<Stored> {
        let Orders { key, known, reader, .. } = &self.orders;
        let read = async |control: ControlClient| {
            control.hurried().query(0, key.as_bytes(), &Cmd::hgetall(key)).await
        };
        let stored: Stored = reader.run(&self.cache.upstream, read).await?;
        for (rule, order) in stored.iter().filter_map(|(rule, order)| Some((rule, Order::decode(order)?))) {
            let mut known = known.borrow_mut();
            if known.get(rule).map_or(known.len() < MAX_ORDERS, |known| *known < order) {
                known.insert(rule.clone(), order);
            }
        }
        self.obey_orders();
        Ok(stored)
    }

    async fn write_order(&self, command: &str, rule: &[u8], order: Order) -> RedisResult<()> {
        let Orders { key, writer, .. } = &self.orders;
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

    pub(super) fn obey_orders(&self) {
        let rules = self.cache.rules();
        for (name, order) in self.orders.known.borrow().iter() {
            let Some(rule) = str::from_utf8(name).ok().and_then(|name| rules.named(name)) else { continue };
            match (rule.state.is_degraded.replace(order.is_on), order.is_on) {
                (false, true) => tracing::warn!("rule {:?} is degraded by order", rule.name),
                (true, false) => tracing::info!("rule {:?} is no longer degraded by order", rule.name),
                _ => {}
            }
        }
    }

    fn fleet_time(&self) -> UnixMillis {
        self.cache.upstream.time_at(self.orders.key.as_bytes(), Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON: Order = Order { given: UnixMillis(17), is_on: true };
    const OFF: Order = Order { given: UnixMillis(18), is_on: false };

    #[test]
    fn version_1_orders_stay_readable_and_others_are_not_guessed_at() {
        assert_eq!([ON.encode(), OFF.encode()], ["1:17:on", "1:18:off"]);
        let decoded =
            ["1:17:on", "1:18:off", "2:19:on", "1:19:maybe"].map(|text| Order::decode(text.as_bytes()));
        assert_eq!(decoded, [Some(ON), Some(OFF), None, None]);
    }

    #[test]
    fn only_a_missing_or_older_order_is_repaired() {
        let (soon, much_later) = (UnixMillis(20), UnixMillis(20 + OFF_IS_NEWS_FOR_MS));
        assert_eq!([ON.repair(None, much_later), OFF.repair(None, soon)], [Some("HSETNX"); 2]);
        assert_eq!(OFF.repair(Some(b"1:17:on"), much_later), Some("HSET"));
        assert_eq!(OFF.repair(None, much_later), None);
        assert_eq!(
            ["1:17:on", "1:18:off", "2:"].map(|stored| ON.repair(Some(stored.as_bytes()), soon)),
            [None; 3]
        );
    }
}
