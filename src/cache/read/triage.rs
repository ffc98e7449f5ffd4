//! Sorts the subjects that a read has missed. Some get a substitute at once, and the rest go to the coordinator.

use std::rc::Rc;

use super::{
    answer::Substitute,
    group::{Group, HashExistence, MissedSubject, MissedSubjects},
    lookup::Found,
};
use crate::{
    cache::{
        context::Context,
        execute::caller::Caller,
        guard,
        miss::subject::Target,
        rules::{ActiveRule, ActiveRules},
    },
    command::Class,
    protect::{
        coordinator::{Miss, MissKind, Misses, Outcome, Outcomes, ShapeId},
        recent::{KeyId, KeyMap},
        rules::Overflow,
    },
};

/// What is known of a read's subjects, apart from its replies and the coordinator's decisions.
#[derive(Default)]
pub struct Findings {
    pub substitutes: KeyMap<Substitute>,
    pub hashes: HashExistence,
    /// The subjects that the caller will fill, but that the coordinator has not been told of, sorted.
    pub unleased: Vec<KeyId>,
    /// The subjects that were left out because nobody seems to fill them.
    pub left_out: Vec<KeyId>,
    /// The subjects that an earlier look missed and did not report. They stay nil, since no lease would show
    /// that a new value is outdated.
    pub kept_nils: Vec<KeyId>,
}

impl Findings {
    pub fn is_empty(&self) -> bool {
        self.substitutes.is_empty()
            && self.hashes.is_empty()
            && [&self.unleased, &self.left_out, &self.kept_nils].iter().all(|it| it.is_empty())
    }
}

pub struct Triage<'a> {
    pub caller: &'a Caller,
    pub rules: &'a ActiveRules,
    pub group: &'a Group,
    pub context: Context,
}

impl<'a> Triage<'a> {
    fn missed(&self, hashes: &HashExistence) -> MissedSubjects<'a> {
        self.group.missed(&self.caller.cache, self.rules, hashes, &self.context)
    }

    fn missed_by_exists(&self) -> Option<MissedSubject<'a>> {
        self.group.missed_by_exists(&self.caller.cache, self.rules, &self.context)
    }

    /// Whether [`Self::ask_redis`] has anything to find out.
    pub fn needs_redis(&self) -> bool {
        let is_guarded =
            |key| self.rules.find(self.context.db, key).is_some_and(|rule| rule.absence.is_some());
        self.group.leaves_a_hash_open()
            || self.caller.cache.guard.is_on() && self.group.keys().any(is_guarded)
    }

    /// Finds out which hashes exist, and which keys the guard answers with a marker.
    pub async fn ask_redis(&self) -> Findings {
        let (cache, hashes) = (&self.caller.cache, self.group.find_hashes(self.caller).await);
        let mut missed = self.missed(&HashExistence::default());
        missed.extend(self.missed_by_exists().filter(|_| missed.is_empty()));
        // A stored value always wins over a marker, and during an outage nobody knows whether there is one.
        missed.retain(|it| {
            matches!((it.target, it.found), (Target::String, Found::Nothing))
                && it.rule.absence.is_some()
                && !cache.upstream.is_breaker_open(Some(it.key))
        });
        let keys: Vec<_> = missed.iter().map(|it| (&**it.rule, it.key)).collect();
        let verdicts = missed.iter().zip(guard::screen(&cache.guard, self.context.db, &keys).await);
        let refused = verdicts.filter(|(_, is_refused)| *is_refused);
        let substitutes = refused.map(|(it, _)| (it.id, Substitute::Marker)).collect();
        Findings { substitutes, hashes, ..Findings::default() }
    }

    /// The misses to tell the coordinator of. Each subject that is left out for good gets its substitute.
    pub fn misses(&self, findings: &mut Findings, is_first_report: bool) -> Misses {
        let (cache, now) = (&self.caller.cache, self.context.now);
        let mut missed = self.missed(&findings.hashes);
        if is_first_report && self.bring_forward(&missed) {
            missed = self.missed(&findings.hashes);
        }
        let earlier = std::mem::take(&mut findings.substitutes);
        let (mut misses, mut seen) = (Misses::new(), foldhash::HashSet::default());
        let (room, mut unfillable) = (cache.misses.room_for_subjects(), None);
        findings.kept_nils.append(&mut findings.unleased);
        findings.kept_nils.append(&mut findings.left_out);
        for subject in &missed {
            let kind = match (earlier.get(&subject.id), subject.found) {
                (Some(Substitute::Marker), Found::Nothing) => Err(Substitute::Marker),
                _ => self.kind_or_substitute(subject, is_first_report),
            };
            findings.substitutes.extend(kind.err().map(|substitute| (subject.id, substitute)));
            let kind = match kind {
                Ok(kind) => kind,
                // Some applications take an error for a miss, so errors are merged as nils are.
                Err(Substitute::Error(_)) => MissKind::Refused,
                Err(_) => continue,
            };
            if misses.len() >= room {
                findings.unleased.push(subject.id);
                continue;
            }
            let shape = cache.misses.shape_of(subject.rule, subject.key, subject.target, now);
            let may_go_unleased = kind == MissKind::Absent && !subject.rule.needs_every_nil();
            // A walk's read leases none of its keys, so that no other read waits for a part of it.
            if may_go_unleased
                && is_first_report
                && matches!(subject.target, Target::String)
                && !subject.rule.fill_nx
                && cache.misses.coordinator().may_skip_leases(shape, missed.len(), now)
            {
                findings.unleased.push(subject.id);
                continue;
            }
            // One of the keys that nobody seems to fill is enough to take a permit, and to notice a fill.
            let is_unfillable = may_go_unleased
                && (unfillable == Some(shape)
                    || cache.misses.coordinator().shape(shape).seems_unfillable(now));
            if is_unfillable && unfillable.replace(shape).is_some() {
                findings.left_out.push(subject.id);
            } else if missed.len() == 1 || seen.insert(subject.id) {
                misses.push(self.enter(subject, shape, kind));
            }
        }
        findings.unleased.sort_unstable();
        if missed.is_empty()
            && let Some(subject) = self.missed_by_exists()
            && !earlier.contains_key(&subject.id)
            && !cache.misses.is_degraded(subject.rule, now)
        {
            let shape = cache.misses.shape_of(subject.rule, subject.key, subject.target, now);
            misses.push(self.enter(&subject, shape, MissKind::Exists));
        }
        misses
    }

    /// If one key of an `MGET` is due, makes those due that nearly are, so that one query refreshes them all.
    /// Returns whether it did.
    fn bring_forward(&self, missed: &MissedSubjects) -> bool {
        let (cache, Context { db, now, .. }) = (&self.caller.cache, self.context);
        let has_due = missed.iter().any(|it| matches!(it.found, Found::Due(_)));
        let mut reads =
            self.group.parts.iter().filter(|it| has_due && it.command.class == Class::MGet).peekable();
        let has_any = reads.peek().is_some();
        for key in reads.flat_map(|part| part.command.keys()) {
            cache.misses.refresh.bring_forward(cache.key_id(db, key), now);
        }
        has_any
    }

    /// A degraded rule and a loader both answer a miss without a lease.
    fn kind_or_substitute(
        &self,
        subject: &MissedSubject,
        is_first_report: bool,
    ) -> Result<MissKind, Substitute> {
        let (cache, Context { db, now, .. }) = (&self.caller.cache, self.context);
        let MissedSubject { id, key, rule, found, .. } = *subject;
        let is_degraded = cache.misses.is_degraded(rule, now);
        if is_degraded && is_first_report {
            rule.counters().degraded_reads.add_one();
        }
        match found {
            Found::Nothing if is_degraded => Err(fallback_or_error(subject, "is degraded")),
            Found::Nothing => Ok(MissKind::Absent),
            _ if is_degraded => Err(Substitute::Stale),
            Found::Stale(_, old)
                if rule.loader.is_some() && cache.loader.refresh_stale(id, db, key, old, now) =>
            {
                Err(Substitute::Stale)
            }
            _ => Ok(MissKind::Stale),
        }
    }

    /// Makes the subject known to the driver, and describes it for the coordinator.
    fn enter(&self, subject: &MissedSubject, shape: ShapeId, kind: MissKind) -> Miss {
        let (caller, &MissedSubject { id, key, target, rule, .. }) = (self.caller, subject);
        let (misses, reader) = (&caller.cache.misses, caller.session.current());
        rule.state.note_reader(caller.library.get(), &reader.account);
        misses.register_subject(id, key, target, rule, &reader);
        let name_len = key.len() + if let Target::Field(field) = target { field.len() } else { 0 };
        let (db, time) = (self.context.db, caller.cache.upstream.time_at(key, self.context.now));
        Miss { subject: id, db, shape, kind, name_len, time }
    }

    /// Adds a substitute for each subject that the coordinator has not decided on nil for.
    pub fn add_substitutes(&self, findings: &mut Findings, outcomes: &Outcomes) {
        let others = outcomes.iter().filter(|(_, outcome)| !outcome.is_nil());
        findings.substitutes.extend(others.map(|(subject, _)| (*subject, Substitute::Stale)));
        if outcomes.iter().all(|(_, outcome)| *outcome != Outcome::Overflow) {
            return;
        }
        let why = "has too many fills in flight";
        for subject in self.missed(&findings.hashes).iter().filter(|it| matches!(it.found, Found::Nothing)) {
            if let Some(substitute @ Substitute::Stale) = findings.substitutes.get_mut(&subject.id) {
                let has_fallback = subject.rule.overflow == Overflow::Fallback;
                *substitute =
                    if has_fallback { fallback_or_error(subject, why) } else { Substitute::Error(why) };
            }
        }
    }

    /// The fenced strings that the caller will now go and fill.
    pub fn fenced_nils(&self, outcomes: &Outcomes) -> Vec<(Rc<ActiveRule>, Box<[u8]>)> {
        let (cache, db) = (&self.caller.cache, self.context.db);
        let nils = outcomes.iter().filter(|(_, outcome)| outcome.is_nil() || *outcome == Outcome::Overflow);
        let mut nils: foldhash::HashSet<_> = nils.map(|(id, _)| *id).collect();
        let reads = self.group.parts.iter().filter(|part| part.command.is_read());
        let keys =
            reads.flat_map(|part| part.command.keys()).filter(|key| nils.remove(&cache.key_id(db, key)));
        let fenced =
            |key: &[u8]| Some((self.rules.find(db, key).filter(|rule| rule.fence)?.clone(), key.into()));
        keys.filter_map(fenced).collect()
    }
}

/// A fallback is a string, so a hash's reader gets the error.
fn fallback_or_error(subject: &MissedSubject, why: &'static str) -> Substitute {
    let has_fallback = subject.rule.fallback.is_some() && matches!(subject.target, Target::String);
    if has_fallback { Substitute::Fallback } else { Substitute::Error(why) }
}
