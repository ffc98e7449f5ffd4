//! The rules in force, each with what has been counted and learned under it.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    rc::Rc,
    time::{Duration, Instant},
};

use crate::{
    command::Command,
    protect::{
        coordinator::{Coordinator, Library, RuleId},
        envelope::{Lifetime, UnixMillis},
        guard::Appeals,
        rules::{OnOutage, Rule, RuleSet},
    },
    stats::{Comparison, Histogram, Periods, RuleCounters, Tally, Throttle, Trend, Trouble},
};

#[derive(Default)]
pub struct RuleState {
    pub counters: RuleCounters,
    pub fill_times: Histogram,
    pub hold_times: Histogram,
    pub trend: RefCell<Trend>,
    pub comparison: RefCell<Comparison>,
    /// Its id in the coordinator.
    pub id: Cell<RuleId>,
    /// Those of the clients that have missed.
    pub libraries: RefCell<BTreeSet<Library>>,
    pub(super) cap_warning: Throttle,
    pub(super) appeals: RefCell<Appeals>,
    /// For so many more `EXPIRE`s, an envelope that needs a new header is likely.
    pub(super) expects_stamps: Cell<u8>,
    /// For each database, when a key of `invalidated_by` last changed, as far as is known.
    changes: RefCell<BTreeMap<u32, UnixMillis>>,
    /// By an operator's order.
    pub is_degraded: Cell<bool>,
    /// Whether an operator has switched protection on or off. Such an order outranks `observe`.
    pub switched: Cell<Option<bool>>,
}

pub struct ActiveRule {
    /// As it is in force, which differs from the settings while it only observes.
    pub rule: Rc<Rule>,
    pub state: Rc<RuleState>,
}

impl Deref for ActiveRule {
    type Target = Rule;

    fn deref(&self) -> &Rule {
        &self.rule
    }
}

impl ActiveRule {
    #[inline]
    pub fn counters(&self) -> &RuleCounters {
        &self.state.counters
    }

    pub fn trouble(&self) -> Option<Trouble> {
        self.state.trend.borrow().trouble()
    }

    pub fn periods(&self, now: Instant) -> Periods {
        self.state.comparison.borrow_mut().periods(Tally::of(self.counters()), now)
    }

    /// Whether the rule protects, and whether that is by order.
    pub fn protection(&self) -> &'static str {
        match (self.state.switched.get(), self.observe) {
            (Some(true), _) => "switched_on",
            (Some(false), _) => "switched_off",
            (None, true) => "observing",
            (None, false) => "on",
        }
    }

    /// How long a read may be held now, for each library that has missed.
    pub fn patience(&self, coordinator: &Coordinator, now: Instant) -> Vec<(Library, Duration)> {
        let of = |&library: &Library| {
            let most = coordinator.rule(self.state.id.get()).policy.patience(library);
            let learned = coordinator.patience(library).limit(now).filter(|_| self.wait.is_none());
            (library, learned.map_or(most, |limit| limit.min(most)))
        };
        self.state.libraries.borrow().iter().map(of).collect()
    }

    /// A key of `invalidated_by` may itself be one of the rule's.
    #[inline]
    pub fn can_outdate(&self, key: &[u8]) -> bool {
        !self.invalidated_by.is_empty() && self.invalidated_by.iter().all(|other| other.as_bytes() != key)
    }

    #[inline]
    pub fn is_outdated(&self, db: u32, key: &[u8], lifetime: &Lifetime) -> bool {
        self.can_outdate(key) && lifetime.written_at <= self.last_change(db)
    }

    pub fn last_change(&self, db: u32) -> UnixMillis {
        self.state.changes.borrow().get(&db).copied().unwrap_or_default()
    }

    pub fn note_change(&self, db: u32, time: UnixMillis) {
        let latest = self.last_change(db).max(time);
        self.state.changes.borrow_mut().insert(db, latest);
    }

    /// Empty if the rule has none.
    pub fn marker(&self) -> &[u8] {
        self.absence.as_ref().map_or(&[], |absence| &absence.marker)
    }

    #[inline]
    pub fn is_marker(&self, value: &[u8]) -> bool {
        self.absence.as_ref().is_some_and(|absence| absence.marker == value)
    }
}

#[derive(Default)]
pub struct ActiveRules {
    /// As the settings have them.
    pub set: Rc<RuleSet>,
    active: Vec<Rc<ActiveRule>>,
    /// Those with an `invalidated_by`.
    dated: Vec<Rc<ActiveRule>>,
    has_fence: bool,
    /// Their keys may still be in envelopes.
    former: Vec<Rc<RuleSet>>,
}

impl ActiveRules {
    pub(super) fn succeeded_by(&self, set: Rc<RuleSet>) -> Self {
        let activate = |rule: &Rc<Rule>| {
            let state = self.named(&rule.name).map(|known| known.state.clone()).unwrap_or_default();
            let rule = match state.switched.get().unwrap_or(!rule.observe) {
                true => Rule { observe: false, ..Rule::clone(rule) },
                false => rule.observing(),
            };
            state.comparison.borrow_mut().switch(!rule.observe, Tally::of(&state.counters), Instant::now());
            Rc::new(ActiveRule { rule: rule.into(), state })
        };
        let mut former = self.former.clone();
        if !self.set.is_empty() && !former.iter().chain([&set]).any(|other| select_alike(&self.set, other)) {
            former.push(self.set.clone());
        }
        for rule in self.set.iter().filter(|rule| !set.iter().any(|new| selects_like(rule, new))) {
            tracing::warn!(
                "rule {:?} is gone or changed; run `snowshed unwrap` for the keys that it no longer covers",
                rule.name
            );
        }
        let active: Vec<_> = set.iter().map(activate).collect();
        let dated = active.iter().filter(|rule| !rule.invalidated_by.is_empty()).cloned().collect();
        Self { has_fence: active.iter().any(|rule| rule.fence), active, dated, set, former }
    }

    #[inline]
    pub fn has_fence(&self) -> bool {
        self.has_fence
    }

    #[inline]
    pub fn has_invalidators(&self) -> bool {
        !self.dated.is_empty()
    }

    /// The rules whose values a change of this key outdates.
    pub fn invalidated_by(&self, db: u32, key: &[u8]) -> impl Iterator<Item = &Rc<ActiveRule>> {
        self.dated.iter().filter(move |rule| rule.db.is_none_or(|only| only == db) && !rule.can_outdate(key))
    }

    /// The rule that protects the key, if any.
    #[inline]
    pub fn find(&self, db: u32, key: &[u8]) -> Option<&Rc<ActiveRule>> {
        self.set.find(db, key).map(|rule| &self.active[rule.index])
    }

    /// An expired envelope there must not make the key seem to exist.
    #[inline]
    pub fn protected_destination<'c>(&self, command: &'c Command) -> Option<(u32, &'c [u8])> {
        command.destination().filter(|(db, key)| self.may_be_wrapped(*db, key))
    }

    /// The key is protected, or was earlier in this process's life.
    #[inline]
    pub fn may_be_wrapped(&self, db: u32, key: &[u8]) -> bool {
        self.set.find(db, key).is_some() || self.former.iter().any(|set| set.find(db, key).is_some())
    }

    pub fn named(&self, name: &str) -> Option<&Rc<ActiveRule>> {
        self.set.named(name).map(|rule| &self.active[rule.index])
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Rc<ActiveRule>> {
        self.active.iter()
    }

    pub(super) fn rides_out_outages(&self) -> bool {
        self.iter().any(|rule| rule.on_outage == OnOutage::Miss)
    }
}

fn selects_like(a: &Rule, b: &Rule) -> bool {
    (&a.patterns, &a.except, a.db) == (&b.patterns, &b.except, b.db)
}

fn select_alike(a: &RuleSet, b: &RuleSet) -> bool {
    a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| selects_like(a, b))
}
