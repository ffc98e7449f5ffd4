//! Chooses the TTL and the header that a `SET` or an `MSETEX` is rewritten with.

use std::rc::Rc;

use super::{
    policy::ExpiryPolicy,
    rewrite::{Rewrite, RewriteMany, Ttl},
};
use crate::{
    cache::{
        context::{Context, Planned},
        rules::{ActiveRule, ActiveRules},
    },
    command::{self, Class, Command, Expiry, Set, SetForm},
    protect::{
        envelope::{FOR_EVER_MS, UnixMillis},
        guard,
        ttl::{self, Timing},
    },
    upstream::Upstream,
};

pub struct SetPolicy<'a> {
    pub command: &'a Command,
    pub context: &'a Context,
    pub upstream: &'a Upstream,
    pub expiry: ExpiryPolicy<'a>,
}

impl SetPolicy<'_> {
    #[inline]
    fn time(&self) -> UnixMillis {
        self.upstream.time_at(self.command.key(), self.context.now)
    }

    /// Gives the value a header which says that it was written after the last known change of `invalidated_by`.
    pub fn date(&self, set: &Set, rule: &ActiveRule, rewrite: Option<Rewrite>) -> Planned<Option<Rewrite>> {
        let exact =
            |ttl, ms| Some((ttl, Timing { asked_ms: ms, fresh_ms: ms, stale_ms: 0 }.starting(self.time())));
        let dated = match (rewrite, set.expiry) {
            _ if !self.wraps(rule)? || ttl::is_counter(set.value) => None,
            (Some(Rewrite { ttl, lifetime, .. }), _) => lifetime.map(|lifetime| (ttl, lifetime)),
            (None, Expiry::AfterMs(ms)) if self.needs_whole_seconds()? => exact(Ttl::Seconds(ms / 1000), ms),
            (None, Expiry::AfterMs(ms)) => exact(Ttl::Millis(ms), ms),
            (None, Expiry::Never) if self.command.class == Class::Set(SetForm::Set) => {
                exact(Ttl::Never, FOR_EVER_MS)
            }
            _ => None,
        };
        let earliest = rule.last_change(self.context.db).plus(1);
        Ok(dated
            .map(|(ttl, lifetime)| Rewrite::new(set, ttl, Some(lifetime.not_before(earliest))))
            .or(rewrite))
    }

    pub fn shorten_marker(&self, set: &Set, rule: &ActiveRule) -> Planned<Option<Rewrite>> {
        let longest = rule.absence.as_ref().map_or(0, |absence| absence.ttl.as_millis() as u64);
        if rule.observe
            || !guard::can_carry_ttl(self.command)
            || matches!(set.expiry, Expiry::AfterMs(asked) if asked <= longest)
        {
            return Ok(None);
        }
        let ttl = if self.needs_whole_seconds()? {
            Ttl::Seconds((longest / 1000).max(1))
        } else {
            Ttl::Millis(longest)
        };
        Ok(Some(Rewrite::new(set, ttl, None)))
    }

    #[inline]
    fn needs_whole_seconds(&self) -> Planned<bool> {
        Ok(self.command.class == Class::Set(SetForm::SetEx) && !self.context.write_capabilities()?.psetex)
    }

    #[inline]
    fn wraps(&self, rule: &ActiveRule) -> Planned<bool> {
        Ok(rule.wraps() && self.context.write_capabilities()?.scripts)
    }

    #[inline(always)]
    pub fn protect(&self, set: &Set, rule: &ActiveRule) -> Planned<Option<Rewrite>> {
        let asked_ms = match set.expiry {
            Expiry::AfterMs(asked_ms) => Some(asked_ms),
            // A deadline is moved only earlier, and only where a rule asks for that.
            Expiry::AtMs(deadline) if rule.jitter.early && rule.jitter.chosen => {
                // The check of the user's permissions also sets the clock.
                self.context.write_capabilities()?;
                let time = Some(self.time().0).filter(|&time| time > 0);
                time.and_then(|time| deadline.checked_sub(time))
                    .filter(|ms| (1..=command::LONGEST_TTL_MS).contains(ms))
            }
            _ => None,
        };
        let Some(asked_ms) = asked_ms.filter(|&ms| self.expiry.protects(rule, set.key, set.value, ms)) else {
            return Ok(None);
        };
        let wraps = self.wraps(rule)?;
        let timing = self.expiry.timing(rule, set.key, asked_ms, wraps);
        if !wraps && timing.real_ms() == asked_ms {
            return Ok(None);
        }
        let ttl = match set.expiry {
            Expiry::AtMs(deadline) => Ttl::Until(UnixMillis(deadline - asked_ms + timing.real_ms())),
            _ if self.needs_whole_seconds()? => Ttl::Seconds(timing.real_ms().div_ceil(1000)),
            _ => Ttl::Millis(timing.real_ms()),
        };
        Ok(Some(Rewrite::new(set, ttl, wraps.then(|| timing.starting(self.time())))))
    }

    /// Rewrites an `MSETEX`, if it needs that. The first rule that protects one of its keys counts the jitter.
    pub fn protect_many<'r>(
        &self,
        rules: &'r ActiveRules,
        asked_ms: u64,
    ) -> Planned<Option<(&'r Rc<ActiveRule>, RewriteMany)>> {
        let Self { command, context, expiry, .. } = *self;
        let mut timings = Vec::new();
        for (key, value) in command.stored_values() {
            timings.push(
                match rules.find(context.db, key).filter(|rule| expiry.protects(rule, key, value, asked_ms)) {
                    Some(rule) => Some((rule, expiry.timing(rule, key, asked_ms, self.wraps(rule)?))),
                    None => None,
                },
            );
        }
        let Some(&(rule, first)) = timings.iter().flatten().next() else { return Ok(None) };
        // Redis's one TTL may differ from the one that was asked for only if that suits every key.
        let is_uniform = timings.iter().all(|it| it.is_some_and(|(other, _)| Rc::ptr_eq(rule, other)));
        let real_ms = match is_uniform {
            true if self.wraps(rule)? => {
                timings.iter().flatten().map(|(_, it)| it.real_ms()).fold(0, u64::max)
            }
            true => first.real_ms(),
            false => asked_ms,
        };
        let lifetimes = timings.iter().map(|it| {
            let (rule, timing) = it.filter(|(_, timing)| is_uniform || timing.real_ms() == asked_ms)?;
            (self.wraps(rule) == Ok(true)).then(|| timing.starting(self.time()))
        });
        let rewrite = RewriteMany { real_ms, lifetimes: lifetimes.collect() };
        let is_changed = real_ms != asked_ms || rewrite.lifetimes.iter().any(Option::is_some);
        Ok(is_changed.then_some((rule, rewrite)))
    }
}
