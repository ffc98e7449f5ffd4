//! Stands in for a Redis that is down, for the rules with `on_outage = "miss"`.
//!
//! A read gets what was filled here during the outage (`fills`), or else what a replica has (`replicas`),
//! unless the key has been changed meanwhile (`changes`), or else it misses. A fill is kept here. Every
//! other command fails. The rest of the sidecar sees only [`Outage`].

mod changes;
mod fills;
mod replicas;

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use self::{changes::Changes, fills::Fills, replicas::Replicas};
use crate::{
    cache::rules::{ActiveRule, ActiveRules},
    command::{Class, Command, Expiry, Set},
    protect::{rules::OnOutage, ttl},
    resp::{encode, reply},
    upstream::{Failure, Identity, Upstream},
};

pub struct Outage {
    upstream: Rc<Upstream>,
    rules: RefCell<Rc<ActiveRules>>,
    fills: Rc<Fills>,
    changes: Changes,
    replicas: Replicas,
}

impl Outage {
    pub(super) fn new(upstream: Rc<Upstream>) -> Self {
        Self {
            rules: RefCell::default(),
            fills: Fills::new(upstream.clone()),
            changes: Changes::default(),
            replicas: Replicas::new(upstream.clone()),
            upstream,
        }
    }

    pub(super) fn apply(&self, rules: Rc<ActiveRules>) {
        self.rules.replace(rules);
    }

    fn rule_of(&self, db: u32, key: &[u8]) -> Option<Rc<ActiveRule>> {
        self.rules.borrow().find(db, key).filter(|rule| rule.on_outage == OnOutage::Miss).cloned()
    }

    /// The reply that Redis is not there to give, if a rule allows one. A write is kept only if each of
    /// its keys `awaits_fill`.
    pub(super) fn answer(
        &self,
        identity: &Rc<Identity>,
        command: &Command,
        awaits_fill: impl Fn(&[u8]) -> bool,
        now: Instant,
    ) -> Option<Vec<u8>> {
        let rule_of =
            |key| self.rule_of(identity.db, key).filter(|_| self.upstream.is_breaker_open(Some(key)));
        let is_served =
            identity.account.is_authenticated(now) && command.keys().all(|key| rule_of(key).is_some());
        let key = command.keys().next().filter(|_| is_served)?;
        // Otherwise an application would lose its cache ten minutes into a long outage.
        identity.account.note_in_use(now);
        let read = |key| self.fills.read(identity, key, now);
        let fills: Vec<_> = match command.class {
            Class::Get if command.request.arity() == 2 => return Some(read(key)),
            Class::MGet => return Some(encode::array_reply(&command.keys().map(read).collect::<Vec<_>>())),
            Class::MSet if command.request.arity() % 2 == 1 => {
                command.stored_values().map(|(key, value)| (key, value, None)).collect()
            }
            Class::Set(form) => {
                let set = Set::parse(form, &command.request).filter(|set| !set.depends_on_old_value())?;
                let ttl = match set.expiry {
                    Expiry::AfterMs(ms) => Some(Duration::from_millis(ms)),
                    Expiry::Never if set.is_plain_overwrite() => None,
                    _ => return None,
                };
                (set.is_plain_overwrite() || rule_of(key)?.fill_nx && !ttl::is_counter(set.value))
                    .then(|| vec![(key, set.value, ttl)])?
            }
            _ => return None,
        };
        if !fills.iter().all(|(key, ..)| awaits_fill(key)) {
            return None;
        }
        for (key, value, own_ttl) in fills {
            let rule = rule_of(key)?;
            let marker_ttl = rule.absence.as_ref().filter(|it| it.marker == value).map(|it| it.ttl);
            let ttl = [own_ttl, marker_ttl].into_iter().flatten().fold(rule.outage_ttl, Ord::min);
            self.fills.keep(identity.clone(), key, value, ttl, now);
            self.changes.note(identity.db, key, now);
        }
        Some(reply::OK.into())
    }

    /// Takes a reply from [`Self::answer`], and puts what a replica has in place of its nils.
    pub(super) async fn add_replica_values(
        &self,
        identity: &Rc<Identity>,
        command: &Command,
        answer: Vec<u8>,
    ) -> Vec<u8> {
        fn values(frame: &[u8]) -> reply::Frames<'_> {
            reply::elements(frame).unwrap_or(reply::Frames(frame))
        }
        // Only the primary can say when a key of `invalidated_by` last changed.
        let is_wanted = |key: &[u8], ours: &[u8]| {
            reply::is_nil(ours)
                && !self.changes.contains(identity.db, key)
                && self.rule_of(identity.db, key).is_some_and(|rule| rule.invalidated_by.is_empty())
        };
        if !command.keys().zip(values(&answer)).any(|(key, ours)| is_wanted(key, ours)) {
            return answer;
        }
        let Some(copy) = self.replicas.read(identity, command).await else { return answer };
        // A key may have been changed while the replica was being asked, so each is looked at again.
        let choose = |(key, (ours, theirs))| {
            if !is_wanted(key, ours) || reply::is_nil(theirs) {
                return ours;
            }
            self.upstream.counters.replica_reads.add_one();
            theirs
        };
        let merged: Vec<_> = command.keys().zip(values(&answer).zip(values(&copy))).map(choose).collect();
        if command.class == Class::MGet { encode::array_reply(&merged) } else { merged.concat() }
    }

    /// Redis has acknowledged a write, and its replicas may not have it when it goes down. To lose a
    /// stored value that way is what a failover does too, but a deleted one should not come back.
    #[inline]
    pub(super) fn note_acknowledged(&self, db: u32, command: &Command) {
        if self.upstream.breaker.get().is_some() && !matches!(command.class, Class::Set(_) | Class::MSet) {
            self.note_change(db, command);
        }
    }

    /// A write ends what was filled here and what a replica has, whether or not Redis gets it.
    pub fn evict(&self, db: u32, command: &Command) {
        self.fills.evict(db, command);
        self.note_change(db, command);
    }

    fn note_change(&self, db: u32, command: &Command) {
        if !command.writes || self.upstream.breaker.get().is_none() {
            return;
        }
        let now = Instant::now();
        if command.class == Class::Flush {
            self.changes.note_all(now);
        }
        for key in command.keys().filter(|key| self.rule_of(db, key).is_some()) {
            self.changes.note(db, key, now);
        }
    }

    /// Whether nothing that was filled here is left to tidy up.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fills.is_empty()
    }

    /// Whether Redis may hold a value for one of the keys that is older than a fill acknowledged here.
    #[inline]
    pub fn has_outdated(&self, db: u32, command: &Command) -> bool {
        self.fills.has_outdated(db, command)
    }

    pub async fn delete_outdated(&self, db: u32, command: &Command) -> Result<(), Failure> {
        self.fills.delete_outdated(db, command).await
    }

    pub(super) fn sweep(&self, now: Instant) {
        self.fills.sweep(now);
        self.replicas.sweep();
        if !self.upstream.is_any_down() {
            self.changes.forget_replicated(self.upstream.breaker.get().unwrap_or_default(), now);
        }
    }
}
