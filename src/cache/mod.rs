//! Carries out what `protect` decides.
//!
//! | Part | Job |
//! |---|---|
//! | `rules`, `context`, `scripts`, `telemetry`, `sampling` | what all other parts share |
//! | `expiry` | jitter, envelopes and early refresh |
//! | `miss` | drives the coordinator, and keeps its leases and permits in Redis |
//! | `fence`, `guard`, `invalidated_by`, `loader`, `local`, `outage` | one optional feature each |
//! | `plan` | what is sent for a command, and how its replies are folded |
//! | `execute` | runs plans, and takes in what came of them |
//! | `read` | takes a read from Redis's reply to the client's |

mod context;
mod execute;
mod expiry;
pub mod fence;
pub mod guard;
pub mod invalidated_by;
mod loader;
mod local;
mod miss;
mod outage;
mod plan;
mod read;
mod rules;
mod sampling;
pub mod scripts;
mod telemetry;

use std::{
    cell::{Ref, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

pub use context::{Context, TxState};
pub use execute::{
    caller::Caller,
    completion::Settled,
    purge,
    queue::{Queue, Queued},
    store::PlainStore,
    writes,
};
pub use expiry::refresh::Kind;
pub use plan::{
    fold::{Folded, withheld},
    split::{CROSS_SLOT, spans_slots},
    steps::Plan,
    treatment::Treatment,
};
pub use read::{
    group::{Group, Part, needs_read},
    missed::{Asker, Read},
};
pub use rules::{ActiveRule, ActiveRules, Leftovers, RuleState};

use self::{
    expiry::history::KeyHistory,
    fence::{FenceState, Fencer},
    guard::Guard,
    loader::Loader,
    local::LocalTier,
    miss::driver::MissDriver,
    outage::Outage,
    read::lookup::Lookup,
    sampling::Samplers,
    telemetry::Telemetry,
};
use crate::{
    config::Settings,
    protect::{coordinator::Event, recent::KeyId},
    stats::Throttle,
    upstream::Upstream,
};

const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub struct Cache {
    pub upstream: Rc<Upstream>,
    pub telemetry: Rc<Telemetry>,
    pub misses: Rc<MissDriver>,
    pub loader: Rc<Loader>,
    pub samplers: Samplers,
    pub guard: Guard,
    pub outage: Outage,
    rules: RefCell<Rc<ActiveRules>>,
    history: KeyHistory,
    fence: FenceState,
    local: RefCell<Option<LocalTier>>,
    uncovered_warning: Throttle,
}

impl Cache {
    pub fn start(upstream: Rc<Upstream>, settings: &Settings) -> Rc<Self> {
        let telemetry = Rc::<Telemetry>::default();
        let misses = MissDriver::start(upstream.clone(), telemetry.clone());
        let cache = Rc::new(Self {
            loader: Loader::new(upstream.clone(), misses.clone()),
            misses,
            outage: Outage::new(upstream.clone()),
            upstream,
            telemetry,
            guard: Default::default(),
            rules: RefCell::default(),
            history: Default::default(),
            fence: Default::default(),
            local: RefCell::default(),
            samplers: Default::default(),
            uncovered_warning: Throttle::default(),
        });
        cache.apply(settings);
        tokio::task::spawn_local(cache.clone().sweep_for_ever());
        cache
    }

    /// Takes on new rules and caps. A rule that keeps its name keeps what was learned about it.
    pub fn apply(&self, settings: &Settings) {
        let rules = Rc::new(self.rules().succeeded_by(settings.rules.clone()));
        self.upstream.breaker.set(rules.hides_outages().then_some(settings.outage_timeout));
        self.local.replace(LocalTier::new(&self.upstream, &rules, settings.local_memory));
        self.guard.apply(&settings.rules, &self.upstream);
        self.misses.set_limits(settings.caps, settings.has_automatic_cap, settings.slow_fill);
        rules.iter().for_each(|rule| self.misses.define(rule));
        self.loader.apply(rules.clone());
        self.outage.apply(rules.clone());
        self.rules.replace(rules);
        self.misses.handle(Event::Reconfigured, Instant::now());
    }

    /// The rules in force. The result must not be kept across an `await`.
    #[inline]
    pub fn rules(&self) -> Ref<'_, Rc<ActiveRules>> {
        self.rules.borrow()
    }

    /// The local tier, if a rule asks for one. The result must not be kept across an `await`.
    #[inline]
    pub fn local(&self) -> Ref<'_, Option<LocalTier>> {
        self.local.borrow()
    }

    #[inline(always)]
    pub fn lookup(&self) -> Lookup<'_> {
        let Self { rules, upstream, history, misses, loader, telemetry, uncovered_warning, .. } = self;
        Lookup { rules, upstream, history, misses, loader, telemetry, uncovered_warning }
    }

    fn fencer(&self) -> Fencer<'_> {
        let Self { fence: state, upstream, history, misses, .. } = self;
        Fencer { state, upstream, history, misses }
    }

    /// Forgets what was learned of each user's rights, because the ACL has changed.
    pub fn forget_permissions(&self) {
        self.upstream.logins.forget_capabilities();
        if let Some(local) = &*self.local() {
            local.clear();
        }
    }

    #[inline]
    pub fn key_id(&self, db: u32, key: &[u8]) -> KeyId {
        self.history.id(db, key)
    }

    async fn sweep_for_ever(self: Rc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let now = Instant::now();
            self.misses.sweep(now);
            self.guard.sweep(now);
            self.outage.sweep(now);
            self.loader.refresh_hot_keys(now);
            self.history.sweep(now);
            self.fence.sweep(now);
        }
    }
}
