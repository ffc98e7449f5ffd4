//! Answers misses on rows that do not exist with the application's marker, and keeps the filters complete.
//!
//! This part owns the filters and their copies in memory. A read meets it in [`screen`] before it takes a
//! lease, and a write in [`follow_up`] before it is acknowledged. `store` serves `snowshed bloom` too.

mod filter;
mod follow_up;
pub(super) mod marker;
mod screen;
pub mod store;
mod watch;

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

pub use filter::Filter;
pub use follow_up::{FollowUp, amend, follow_up};
pub(super) use screen::screen;

use crate::{
    command::{Class, Command},
    protect::{
        own_keys,
        recent::{KeyId, Recent},
        rules::{Rule, RuleSet},
    },
    upstream::{Batch, Upstream},
};

/// A fill that comes later than this is not taken as the answer to a miss.
const SLOWEST_FILL: Duration = Duration::from_secs(60);

pub struct Guard {
    filters: RefCell<Vec<Rc<Filter>>>,
    has_markers: Cell<bool>,
    /// The keys that got nil in place of a refusal, and how often. A fill shows that their row exists.
    spared: RefCell<Recent<u32>>,
    hasher: foldhash::quality::RandomState,
}

impl Default for Guard {
    fn default() -> Self {
        Self {
            filters: RefCell::default(),
            has_markers: false.into(),
            spared: Recent::new(SLOWEST_FILL).into(),
            hasher: Default::default(),
        }
    }
}

impl Guard {
    /// Takes on new rules. A filter that stays configured keeps its snapshot.
    pub(super) fn apply(&self, rules: &RuleSet, upstream: &Rc<Upstream>) {
        let start = |name| {
            let filter = Filter::new(name, upstream);
            tokio::task::spawn_local(watch::watch(Rc::downgrade(&filter)));
            filter
        };
        let activate = |name| self.named(str::as_bytes(name)).unwrap_or_else(|| start(name));
        let filters = rules.filter_names().into_iter().map(activate).collect();
        self.filters.replace(filters);
        self.has_markers.set(rules.iter().any(|rule| rule.absence.is_some()));
    }

    pub(super) fn sweep(&self, now: Instant) {
        self.spared.borrow_mut().sweep(now);
    }

    pub fn filters(&self) -> Vec<Rc<Filter>> {
        self.filters.borrow().clone()
    }

    pub fn inactive_filters(&self) -> usize {
        self.filters.borrow().iter().filter(|filter| filter.inactive().is_some()).count()
    }

    /// Whether any rule has a marker.
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.has_markers.get()
    }

    /// Whether the command may need a [`FollowUp`].
    #[inline]
    pub fn may_follow(&self, command: &Command) -> bool {
        self.has_markers.get() && (command.writes || command.class == Class::Bloom)
    }

    /// The guard answers a `BF.*` command on one of its filters. In place of that, Redis gets this command,
    /// which only shows whether the caller may read or write that name.
    pub(super) fn stand_in_for(&self, command: &Command) -> Option<Batch> {
        // No set has this member, and a full Redis allows either command.
        let name: &[u8] = if command.writes { b"SREM" } else { b"SISMEMBER" };
        self.named(command.key()).map(|_| Batch::of(&[name, command.key(), own_keys::MARK.as_bytes()]))
    }

    fn key_id(&self, db: u32, key: &[u8]) -> KeyId {
        KeyId(self.hasher.hash_one((db, key)))
    }

    fn named(&self, name: &[u8]) -> Option<Rc<Filter>> {
        self.filters.borrow().iter().find(|filter| filter.name().as_bytes() == name).cloned()
    }

    /// The rule's filter, and the key's id in it.
    fn place_of<'k>(&self, rule: &Rule, key: &'k [u8]) -> Option<(Rc<Filter>, &'k [u8])> {
        self.named(rule.absence.as_ref()?.bloom.as_ref()?.as_bytes()).zip(rule.id_of(key))
    }
}
