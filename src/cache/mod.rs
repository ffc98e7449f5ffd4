//! Carries out what `protect` decides.

mod admission;
mod answer;
mod caller;
mod capabilities;
mod claim;
mod context;
mod flight;
mod fold;
pub mod guard;
mod hold;
mod loader;
mod local;
mod lookup;
mod near_cache;
mod outage;
mod plan;
mod planner;
mod read;
mod rules;
mod sampling;
pub mod scripts;
mod slow_path;
mod split;
mod telemetry;
mod tracker;
mod writes;

use std::{
    cell::{Cell, Ref, RefCell},
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

pub use caller::Caller;
pub use context::{Context, TxState};
pub use flight::Flight;
pub use fold::Folded;
pub use plan::{Plan, Treatment};
pub use planner::Step;
pub use read::{PipelineBatch, Read, Settled};
pub use rules::{ActiveRule, ActiveRules, RuleState};
pub use split::spans_slots;

use crate::{
    config::Settings,
    protect::{
        fill_times::Pace,
        hits::Hits,
        recent::{KeyId, Recent},
        rules::Priority,
    },
    stats::Throttle,
    upstream::Upstream,
};

const UPKEEP: Duration = Duration::from_millis(200);

pub struct Cache {
    pub upstream: Rc<Upstream>,
    pub telemetry: telemetry::Telemetry,
    pub samplers: sampling::Samplers,
    pub guard: guard::Guard,
    pub outage: Rc<outage::OutageStore>,
    rules: RefCell<Rc<ActiveRules>>,
    slow_fill: Cell<Option<Duration>>,
    pace: RefCell<Pace>,
    hasher: foldhash::quality::RandomState,
    history: RefCell<KeyHistory>,
    hits: Hits,
    flights: flight::Flights,
    leases: claim::LeaseHealth,
    admission: Rc<admission::Admission>,
    loader: loader::Loader,
    local: RefCell<Option<local::LocalTier>>,
    uncovered_warning: Throttle,
}

/// What has just happened to keys, as far as it changes how the next command is treated.
struct KeyHistory {
    /// Set with no TTL. An `EXPIRE` may be its second half.
    just_written: Recent<()>,
    reported_ttl_ms: Recent<u64>,
    /// A hold ran to its deadline.
    unheld: Recent<()>,
}

impl KeyHistory {
    #[inline]
    fn has_any_for_writes(&self) -> bool {
        self.just_written.is_in_use() || self.unheld.is_in_use()
    }
}

impl Cache {
    pub fn start(upstream: Rc<Upstream>, settings: &Settings) -> Rc<Self> {
        let seconds = Duration::from_secs;
        let cache = Rc::new(Self {
            outage: outage::OutageStore::new(upstream.clone()),
            upstream,
            telemetry: Default::default(),
            guard: Default::default(),
            rules: RefCell::default(),
            slow_fill: Cell::new(None),
            pace: RefCell::default(),
            hasher: Default::default(),
            history: RefCell::new(KeyHistory {
                just_written: Recent::new(seconds(1)),
                reported_ttl_ms: Recent::new(seconds(1)),
                unheld: Recent::new(seconds(60)),
            }),
            hits: Hits::default(),
            flights: Default::default(),
            leases: Default::default(),
            admission: Rc::default(),
            loader: Default::default(),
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
        self.rules.replace(rules);
        self.slow_fill.set(settings.slow_fill);
        self.admission.set_caps(settings.caps);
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

    pub fn flight(&self, db: u32, key: &[u8]) -> Option<Rc<Flight>> {
        self.flights.get(self.key_id(db, key))
    }

    /// By an operator's order, or because the database is slow.
    pub fn is_degraded(&self, rule: &ActiveRule, now: Instant) -> bool {
        let is_slow = |limit| self.pace.borrow().is_slower_than(limit, now);
        rule.state.is_degraded.get()
            || rule.priority == Priority::Optional && self.slow_fill.get().is_some_and(is_slow)
    }

    fn is_unheld(&self, id: KeyId, now: Instant) -> bool {
        self.history.borrow().unheld.get(id, now).is_some()
    }

    async fn keep_up(self: Rc<Self>) {
        loop {
            tokio::time::sleep(UPKEEP).await;
            let now = Instant::now();
            self.flights.sweep(now);
            self.guard.sweep(now);
            self.outage.sweep(now);
            self.refresh_hot_keys(now);
            let KeyHistory { just_written, reported_ttl_ms, unheld } = &mut *self.history.borrow_mut();
            just_written.sweep(now);
            reported_ttl_ms.sweep(now);
            unheld.sweep(now);
        }
    }
}
