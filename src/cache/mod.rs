//! Carries out what `protect` decides.

mod answer;
mod caller;
mod capabilities;
mod context;
mod fold;
pub mod guard;
mod loader;
mod local;
mod lookup;
mod misses;
mod near_cache;
mod outage;
mod plan;
mod planner;
mod read;
mod records;
mod reports;
mod rules;
mod sampling;
pub mod scripts;
mod slow_path;
mod split;
mod telemetry;
mod tracker;
pub mod writes;

use std::{
    cell::{Ref, RefCell},
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

pub use caller::Caller;
pub use context::{Context, TxState};
pub use fold::Folded;
pub use plan::{Plan, Treatment};
pub use planner::Step;
pub use read::{Asker, Read};
pub use rules::{ActiveRule, ActiveRules, RuleState};
pub use split::spans_slots;

use crate::{
    config::Settings,
    protect::{
        hits::Hits,
        recent::{KeyId, Recent},
    },
    stats::Throttle,
    upstream::Upstream,
};

const UPKEEP: Duration = Duration::from_millis(200);

pub struct Cache {
    pub upstream: Rc<Upstream>,
    pub telemetry: Rc<telemetry::Telemetry>,
    pub misses: Rc<misses::Misses>,
    pub loader: Rc<loader::Loader>,
    pub samplers: sampling::Samplers,
    pub guard: guard::Guard,
    pub outage: Rc<outage::OutageStore>,
    rules: RefCell<Rc<ActiveRules>>,
    hasher: foldhash::quality::RandomState,
    history: RefCell<KeyHistory>,
    hits: Hits,
    local: RefCell<Option<local::LocalTier>>,
    uncovered_warning: Throttle,
}

/// What has just happened to keys, as far as it changes how the next command is treated.
struct KeyHistory {
    /// Set with no TTL. An `EXPIRE` may be its second half.
    just_written: Recent<()>,
    reported_ttl_ms: Recent<u64>,
}

impl Cache {
    pub fn start(upstream: Rc<Upstream>, settings: &Settings) -> Rc<Self> {
        let seconds = Duration::from_secs;
        let telemetry = Rc::<telemetry::Telemetry>::default();
        let misses = misses::Misses::start(upstream.clone(), telemetry.clone());
        let cache = Rc::new(Self {
            loader: loader::Loader::new(upstream.clone(), misses.clone()),
            misses,
            outage: outage::OutageStore::new(upstream.clone()),
            upstream,
            telemetry,
            guard: Default::default(),
            rules: RefCell::default(),
            hasher: Default::default(),
            history: RefCell::new(KeyHistory {
                just_written: Recent::new(seconds(1)),
                reported_ttl_ms: Recent::new(seconds(1)),
            }),
            hits: Hits::default(),
            local: RefCell::default(),
            samplers: Default::default(),
            uncovered_warning: Throttle::default(),
        });
        cache.apply(settings);
        tokio::task::spawn_local(cache.clone().keep_up());
        cache
    }

    /// Takes on new rules and caps. A rule that keeps its name keeps what was learned about it.
    pub fn apply(&self, settings: &Settings) {
        let rules = Rc::new(self.rules().succeeded_by(settings.rules.clone()));
        self.upstream.breaker.set(rules.rides_out_outages().then_some(settings.outage_timeout));
        self.local.replace(local::LocalTier::new(&self.upstream, &rules, settings.local_memory));
        self.guard.apply(&settings.rules, &self.upstream);
        self.misses.set_limits(settings.caps, settings.has_automatic_cap, settings.slow_fill);
        rules.iter().for_each(|rule| self.misses.define(rule));
        self.loader.apply(rules.clone());
        self.rules.replace(rules);
    }

    /// Not to be kept across an `await`.
    #[inline]
    pub fn rules(&self) -> Ref<'_, Rc<ActiveRules>> {
        self.rules.borrow()
    }

    /// `None` unless a rule asks for it. Not to be kept across an `await`.
    #[inline]
    pub fn local(&self) -> Ref<'_, Option<local::LocalTier>> {
        self.local.borrow()
    }

    /// What users may do has changed.
    pub fn forget_permissions(&self) {
        self.upstream.forget_capabilities();
        if let Some(local) = &*self.local() {
            local.clear();
        }
    }

    #[inline]
    pub fn key_id(&self, db: u32, key: &[u8]) -> KeyId {
        KeyId(self.hasher.hash_one((db, key)))
    }

    async fn keep_up(self: Rc<Self>) {
        loop {
            tokio::time::sleep(UPKEEP).await;
            let now = Instant::now();
            self.misses.sweep(now);
            self.guard.sweep(now);
            self.outage.sweep(now);
            self.loader.refresh_hot_keys(now);
            let KeyHistory { just_written, reported_ttl_ms } = &mut *self.history.borrow_mut();
            just_written.sweep(now);
            reported_ttl_ms.sweep(now);
        }
    }
}
