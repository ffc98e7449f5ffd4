//! Chooses each command's plan.

use std::{rc::Rc, time::Duration};

use super::{
    ActiveRule, ActiveRules, Cache, Context, Plan, Treatment, TxState,
    guard::marker,
    plan::{Expiry, Rewrite, Stamp},
    spans_slots,
};
use crate::{
    command::{self, Class, Command, Condition, Inspect, Set, SetForm},
    protect::{
        envelope::Lifetime,
        guard,
        recent::KeyId,
        rules::Stale,
        ttl::{self, Roll, Timing},
    },
    upstream::{Peek, WriteCapabilities},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send,
    /// More must be known about what the user may do.
    Probe,
    /// Its keys must be checked for envelopes before the plan is sent.
    Check(Treatment),
}

struct Planner<'a> {
    cache: &'a Cache,
    rules: &'a ActiveRules,
    command: &'a Command,
    context: &'a Context,
    plan: &'a mut Plan,
}

impl Cache {
    /// Fills in a blank plan.
    #[inline(always)]
    pub fn plan(&self, command: &Command, context: &Context, plan: &mut Plan) -> Step {
        // Redis refuses a command that spans slots, whatever its keys hold.
        if command.is_read() || spans_slots(&self.upstream, command) {
            return Step::Send;
        }
        let rules = self.rules();
        (plan.is_queued, plan.in_cluster) = (context.tx_state == TxState::Queued, self.upstream.is_cluster());
        Planner { cache: self, rules: &rules, command, context, plan }.choose().unwrap_or(Step::Probe)
    }
}

/// Methods give `None` when they need a capability that is not known yet.
impl Planner<'_> {
    #[inline(always)]
    fn choose(self) -> Option<Step> {
        let Self { command, context, rules, .. } = self;
        if let Class::Set(form) = command.class
            && let Some(rule) = rules.find(context.db, command.key())
        {
            return self.set(Set::parse(form, &command.request), Some(rule));
        }
        self.choose_by_class()
    }

    fn choose_by_class(mut self) -> Option<Step> {
        let Self { command, context, rules, .. } = self;
        if command.class == Class::Bloom {
            self.plan.only_asks_permission = self.cache.guard.addressed_by(command).is_some();
            return self.send();
        }
        if !command.keys().any(|key| rules.may_be_wrapped(context.db, key)) {
            return self.send();
        }
        match command.class {
            Class::Set(form) => self.set(Set::parse(form, &command.request), None),
            Class::MSet => {
                command
                    .stored_values()
                    .for_each(|(key, value)| self.note_written(key, value, rules.find(context.db, key)));
                self.cap_marker()?;
                self.send()
            }
            Class::MSetNx => {
                self.cap_marker()?;
                self.unless_expired(Treatment::Purge)
            }
            _ if command.deletes() => {
                self.plan.voids_leases = !self.plan.is_queued || self.capabilities()?.leases;
                // `GETDEL` replies with the envelope, which is opened on the way back.
                if command.class == Class::Take { self.send() } else { self.peek(Peek::Header) }
            }
            Class::Expire(unit) => self.expire(command::expire_ttl(&command.request, unit)),
            // A peek would reset the very idle time that is being asked for.
            Class::Inspect(Inspect::Storage) if command.is("object") => self.send(),
            Class::Inspect(_) => self.peek(Peek::Header),
            Class::GetRange if self.plan.is_queued => self.peek(Peek::Range),
            Class::GetRange => self.or_else(Treatment::Lift).peek(Peek::Header),
            Class::Take | Class::Whole => self.treat(Treatment::Unwrap),
            Class::Bytes | Class::Script => self.treat(Treatment::Lift),
            Class::Numeric if self.plan.is_queued => self.treat(Treatment::Unwrap),
            Class::Numeric => self.try_first(Treatment::Unwrap),
            Class::Typed | Class::Blocking if self.plan.is_queued => Some(Step::Check(Treatment::Purge)),
            Class::Typed | Class::Blocking => self.try_first(Treatment::Purge),
            _ => self.send(),
        }
    }

    fn capabilities(&self) -> Option<WriteCapabilities> {
        self.context.capabilities.write
    }

    fn id(&self, key: &[u8]) -> KeyId {
        self.cache.key_id(self.context.db, key)
    }

    #[inline]
    fn send(self) -> Option<Step> {
        Some(Step::Send)
    }

    fn or_else(self, treatment: Treatment) -> Self {
        self.plan.fallback = Some(treatment);
        self
    }

    /// For commands that fail on an envelope without effect.
    fn try_first(self, treatment: Treatment) -> Option<Step> {
        if self.context.avoids_retries && self.command.writes && self.capabilities()?.scripts {
            self.plan.treatment = Some(treatment);
            return self.send();
        }
        self.or_else(treatment).send()
    }

    fn peek(self, wanted: Peek) -> Option<Step> {
        self.plan.peek = self
            .context
            .capabilities
            .peek?
            .map(|allowed| if allowed == Peek::Get { allowed } else { wanted });
        self.send()
    }

    /// An expired envelope must not make the key seem to exist.
    fn unless_expired(self, treatment: Treatment) -> Option<Step> {
        if self.plan.is_queued {
            Some(Step::Check(Treatment::Purge))
        } else {
            self.or_else(treatment).peek(Peek::Header)
        }
    }

    fn treat(mut self, treatment: Treatment) -> Option<Step> {
        if !self.command.writes && !self.plan.is_queued {
            // Most often there is no envelope, and then this works on a replica and during a pause.
            return self.or_else(treatment).peek(Peek::Header);
        }
        self.cap_marker()?;
        if !self.capabilities()?.scripts || self.context.tx_state == TxState::Watching {
            return Some(Step::Check(treatment));
        }
        self.plan.treatment = Some(treatment);
        self.plan.is_atomic = !self.plan.is_queued;
        self.send()
    }

    /// A user who may not run scripts is left to the guard's follow-up.
    fn cap_marker(&mut self) -> Option<()> {
        if self.cache.guard.may_follow(self.command) {
            let caps = marker::caps(self.rules, self.context.db, self.command);
            self.plan.marker_caps = (!caps.is_empty() && self.capabilities()?.scripts).then(|| caps.into());
        }
        Some(())
    }

    #[inline(always)]
    fn set(mut self, set: Option<Set>, rule: Option<&Rc<ActiveRule>>) -> Option<Step> {
        let Some(set) = set else {
            // Only `SET` has options that we may not know. Anything else has the wrong number of arguments.
            let may_run = self.command.class == Class::Set(SetForm::Set) && self.command.request.arity() > 3;
            return if may_run { self.treat(Treatment::Lift) } else { self.send() };
        };
        match rule {
            Some(rule) if rule.is_marker(set.value) => self.shorten_marker(&set, rule)?,
            Some(rule) if !set.depends_on_old_value() && !ttl::is_counter(set.value) => {
                self.note_overwrite(set.key, rule);
                self.protect(&set, rule)?
            }
            _ => {}
        }
        if set.is_plain_overwrite() && set.expiry == command::Expiry::Never {
            self.note_written(set.key, set.value, rule);
        } else if self.cache.history.borrow().just_written.is_in_use() {
            self.note_written(set.key, set.value, None);
        }
        match set.condition {
            _ if set.depends_on_old_value() => self.treat(Treatment::Unwrap),
            Condition::IfAbsent if rule.is_some_and(|rule| self.is_nx_fill(rule)) => {
                self.unless_expired(Treatment::Vacate)
            }
            Condition::IfAbsent => self.unless_expired(Treatment::Purge),
            _ => self.send(),
        }
    }

    fn note_written(&self, key: &[u8], value: &[u8], rule: Option<&Rc<ActiveRule>>) {
        let (id, now) = (self.id(key), self.context.now);
        let just_written = &mut self.cache.history.borrow_mut().just_written;
        if rule
            .is_some_and(|rule| !ttl::is_counter(value) && !rule.is_marker(value) && !self.is_state(id, rule))
        {
            just_written.note(id, (), now);
        } else {
            just_written.take(id, now);
        }
    }

    fn shorten_marker(&mut self, set: &Set, rule: &ActiveRule) -> Option<()> {
        let longest = rule.absence.as_ref().map_or(0, |absence| absence.ttl.as_millis() as u64);
        if !guard::can_carry_ttl(self.command) {
            return self.cap_marker();
        } else if !matches!(set.expiry, command::Expiry::AfterMs(asked) if asked <= longest) {
            let whole_seconds = self.needs_whole_seconds()?;
            let real_ms = if whole_seconds { (longest - longest % 1000).max(1000) } else { longest };
            self.plan.expiry = rewritten(set, real_ms, None, whole_seconds);
        }
        Some(())
    }

    #[inline]
    fn needs_whole_seconds(&self) -> Option<bool> {
        Some(self.command.class == Class::Set(SetForm::SetEx) && !self.capabilities()?.psetex)
    }

    #[inline(always)]
    fn protect(&mut self, set: &Set, rule: &ActiveRule) -> Option<()> {
        let command::Expiry::AfterMs(asked_ms) = set.expiry else { return Some(()) };
        let (id, now) = (self.id(set.key), self.context.now);
        let is_lock = set.condition == Condition::IfAbsent && !self.is_nx_fill(rule);
        if is_lock || self.is_state(id, rule) || self.is_written_back(id, asked_ms) {
            return Some(());
        }
        let wraps = rule.stale != Stale::Off && self.capabilities()?.scripts;
        let whole_seconds = self.needs_whole_seconds()?;
        let timing = self.roll(rule, asked_ms, wraps);
        self.plan.expiry = match wraps {
            // Only Redis knows when a transaction will run.
            true if self.plan.is_queued => Expiry::Stamped(Stamp { timing, adopts: true, wraps }),
            true => {
                let lifetime = Some(timing.starting(self.cache.upstream.time_at(set.key, now)));
                rewritten(set, timing.real_ms(), lifetime, whole_seconds)
            }
            false => rewritten(set, timing.fresh_ms, None, whole_seconds),
        };
        Some(())
    }

    #[inline]
    fn is_fill(&self, id: KeyId) -> bool {
        self.cache.misses.coordinator().expects_fill(id, self.context.connection, self.context.now)
    }

    fn is_nx_fill(&self, rule: &ActiveRule) -> bool {
        rule.fill_nx && !self.plan.is_queued && self.is_fill(self.id(self.command.key()))
    }

    /// What is read, changed and written back must not be forgotten early.
    #[inline]
    fn is_state(&self, id: KeyId, rule: &ActiveRule) -> bool {
        rule.jitter.early && self.cache.hits.has(self.context.connection, id) && !self.is_fill(id)
    }

    #[inline]
    fn note_overwrite(&self, key: &[u8], rule: &ActiveRule) {
        if self.is_state(self.id(key), rule) {
            self.cache.telemetry.see_overwrite(rule, key, self.context);
        }
    }

    #[inline]
    fn is_written_back(&self, id: KeyId, asked_ms: u64) -> bool {
        let reported = self.cache.history.borrow().reported_ttl_ms.get(id, self.context.now);
        reported.is_some_and(|reported| ttl::is_written_back(asked_ms, reported)) && !self.is_fill(id)
    }

    #[inline]
    fn roll(&mut self, rule: &ActiveRule, asked_ms: u64, wraps: bool) -> Timing {
        self.plan.jittered_under = Some(rule.state.clone());
        // With no envelope there is no early refresh to make time for.
        let fill_time = if wraps {
            self.cache.misses.fill_time(rule, self.command.key(), self.context.now)
        } else {
            Duration::ZERO
        };
        Timing::new(rule, asked_ms, fill_time, Roll(rand::random()))
    }

    fn expire(mut self, asked_ms: Option<u64>) -> Option<Step> {
        let (key, now) = (self.command.key(), self.context.now);
        let (id, rule) = (self.id(key), self.rules.find(self.context.db, key));
        let scripts = self.capabilities()?.scripts;
        let adopts = self.cache.history.borrow().just_written.get(id, now).is_some();
        let Some((asked_ms, rule)) = asked_ms.zip(rule).filter(|(asked_ms, rule)| {
            scripts && (adopts || !self.is_state(id, rule)) && !self.is_written_back(id, *asked_ms)
        }) else {
            return self.treat(Treatment::Unwrap);
        };
        let wraps = rule.stale != Stale::Off;
        self.plan.expiry = Expiry::Stamped(Stamp { timing: self.roll(rule, asked_ms, wraps), adopts, wraps });
        self.cap_marker()?;
        self.send()
    }
}

#[inline]
fn rewritten(set: &Set, real_ms: u64, lifetime: Option<Lifetime>, whole_seconds: bool) -> Expiry {
    Expiry::Rewritten(Rewrite {
        real_ms,
        lifetime,
        whole_seconds,
        condition: set.condition,
        returns_old: set.returns_old,
    })
}
