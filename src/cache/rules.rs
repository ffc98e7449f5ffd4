//! The rules in force, each with what has been counted and learned under it.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use crate::{
    command::Command,
    protect::{
        coordinator::{BudgetView, Coordinator, Library, RuleId, Scope},
        envelope::{Lifetime, UnixMillis},
        guard::RefusedIds,
        rules::{OnOutage, Overflow, Rule, RuleSet, Stale},
    },
    stats::{Comparison, Histogram, Periods, RuleCounters, Tally, Throttle, Trend, Trouble},
    upstream::Account,
};

/// What is known of envelopes under a rule that writes none. An earlier rule or release may have left some.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leftovers {
    #[default]
    Unknown,
    /// An envelope was last seen at this time.
    Met(Instant),
    None,
}

#[derive(Default)]
pub struct RuleState {
    pub counters: RuleCounters,
    pub fill_times: Histogram,
    pub hold_times: Histogram,
    pub trend: RefCell<Trend>,
    pub comparison: RefCell<Comparison>,
    /// The rule's id in the coordinator.
    pub id: Cell<RuleId>,
    /// The libraries of the clients that have missed under the rule.
    pub libraries: RefCell<BTreeSet<Library>>,
    pub(super) cap_warning: Throttle,
    pub(super) refused_ids: RefCell<RefusedIds>,
    pub leftovers: Cell<Leftovers>,
    /// The user who missed last. The TTLs of hot keys are looked up as that user.
    reader: RefCell<Weak<Account>>,
    pub(super) lookups_rest_until: Cell<Option<Instant>>,
    /// For each database, when a key of `invalidated_by` last changed, as far as is known.
    changes: RefCell<BTreeMap<u32, UnixMillis>>,
    /// Whether an operator has degraded the rule.
    pub is_degraded: Cell<bool>,
    /// Whether an operator has switched protection on or off. Such an order outranks `observe`.
    pub switched: Cell<Option<bool>>,
}

impl RuleState {
    /// Takes note of a client that has missed.
    pub(super) fn note_reader(&self, library: Library, account: &Rc<Account>) {
        self.libraries.borrow_mut().insert(library);
        self.reader.replace(Rc::downgrade(account));
    }

    pub(super) fn last_reader(&self) -> Option<Rc<Account>> {
        self.reader.borrow().upgrade()
    }
}

pub struct ActiveRule {
    /// The rule as it is in force, which differs from its settings while it only observes.
    pub rule: Rc<Rule>,
    pub state: Rc<RuleState>,
    /// Whether its settings ask for envelopes, which other sidecars may write while this one only observes,
    /// or have `stale = "0s"`, which is the stage before and after envelopes in a roll-out.
    pub may_wrap: bool,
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

    /// Whether commands on its keys must reckon with envelopes.
    #[inline]
    pub fn may_have_envelopes(&self) -> bool {
        self.may_wrap || self.state.leftovers.get() != Leftovers::None
    }

    #[inline]
    pub fn note_envelope(&self, now: Instant) {
        self.state.leftovers.set(Leftovers::Met(now));
    }

    /// Whether its hot keys are refreshed before Redis drops them. A `stale` span does that afterwards.
    #[inline]
    pub fn refreshes_early(&self) -> bool {
        self.stale == Stale::Auto
    }

    /// Whether one of its features depends on the coordinator knowing of every nil.
    pub(super) fn needs_every_nil(&self) -> bool {
        self.fence || self.overflow != Overflow::Miss || self.on_outage == OnOutage::Miss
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
        let of = |&library: &Library| (library, coordinator.patience(self.state.id.get(), library, now));
        self.state.libraries.borrow().iter().map(of).collect()
    }

    /// The fleet's permits for this rule or, if only they have a limit, those that all rules share.
    pub fn budget(&self, coordinator: &Coordinator, now: Instant) -> BudgetView {
        let [own, shared] =
            [Scope::Rule(self.state.id.get()), Scope::AllRules].map(|it| coordinator.budget(it, now));
        match own.limit.is_none() && shared.limit.is_some() {
            true => BudgetView { queued: own.queued + shared.queued, ..shared },
            false => BudgetView { queued: own.queued + shared.queued, ..own },
        }
    }

    /// Whether `invalidated_by` applies to this key. It does not apply to the keys that it lists itself.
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

    /// The application's "not found" marker, which is empty if the rule has none.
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
    /// The rules as the settings have them.
    pub set: Rc<RuleSet>,
    active: Vec<Rc<ActiveRule>>,
    /// The rules that have an `invalidated_by`.
    dated: Vec<Rc<ActiveRule>>,
    has_fence: bool,
    /// Earlier sets of rules, whose keys may still be in envelopes.
    former: Vec<Rc<RuleSet>>,
}

impl ActiveRules {
    pub(super) fn succeeded_by(&self, set: Rc<RuleSet>) -> Self {
        let activate = |rule: &Rc<Rule>| {
            let state = self.named(&rule.name).map(|known| known.state.clone()).unwrap_or_default();
            let may_wrap = rule.wraps() || rule.stale == Stale::Off;
            match self.named(&rule.name) {
                Some(known) if known.may_wrap => known.note_envelope(Instant::now()),
                Some(known) if !known.may_have_envelopes() && !select_alike(&self.set, &set) => {
                    state.leftovers.set(Leftovers::Unknown)
                }
                _ => {}
            }
            let rule = match state.switched.get().unwrap_or(!rule.observe) {
                true => Rule { observe: false, ..Rule::clone(rule) },
                false => rule.observing(),
            };
            state.comparison.borrow_mut().switch(!rule.observe, Tally::of(&state.counters), Instant::now());
            Rc::new(ActiveRule { may_wrap, rule: rule.into(), state })
        };
        let mut former = self.former.clone();
        if self.iter().any(|rule| rule.may_have_envelopes())
            && !former.iter().chain([&set]).any(|other| select_alike(&self.set, other))
        {
            former.push(self.set.clone());
        }
        let is_gone = |rule: &Rule| !set.iter().any(|new| selects_like(rule, new));
        for rule in self.iter().filter(|rule| rule.may_have_envelopes() && is_gone(rule)) {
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

    /// The key that the command writes in another database, if an expired envelope could make it seem to exist.
    #[inline]
    pub fn protected_destination<'c>(&self, command: &'c Command) -> Option<(u32, &'c [u8])> {
        command.destination().filter(|(db, key)| self.may_be_wrapped(*db, key))
    }

    /// Whether the key's rule may have envelopes, or one that covered it earlier in this process's life.
    #[inline]
    pub fn may_be_wrapped(&self, db: u32, key: &[u8]) -> bool {
        self.find(db, key).map_or_else(|| self.was_covered(db, key), |rule| rule.may_have_envelopes())
    }

    #[inline]
    pub fn was_covered(&self, db: u32, key: &[u8]) -> bool {
        self.former.iter().any(|set| set.find(db, key).is_some())
    }

    pub fn named(&self, name: &str) -> Option<&Rc<ActiveRule>> {
        self.set.named(name).map(|rule| &self.active[rule.index])
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Rc<ActiveRule>> {
        self.active.iter()
    }

    pub(super) fn hides_outages(&self) -> bool {
        self.iter().any(|rule| rule.on_outage == OnOutage::Miss)
    }
}

fn selects_like(a: &Rule, b: &Rule) -> bool {
    (&a.patterns, &a.except, a.db) == (&b.patterns, &b.except, b.db)
}

fn select_alike(a: &RuleSet, b: &RuleSet) -> bool {
    a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| selects_like(a, b))
}
