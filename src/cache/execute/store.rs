//! The commonest write, and nearly every fill: one value is overwritten, and its plan has no other step.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use super::commands::PROMPT_MS;
use crate::{
    cache::{
        Cache,
        expiry::rewrite::{Rewrite, Ttl},
        plan::steps::{Form, Plan, Step},
        rules::RuleState,
    },
    command::KeyPositions,
    protect::{coordinator::Effect, envelope::Lifetime},
};

/// All that is needed of such a write's plan while Redis has it.
pub struct PlainStore {
    lifetime: Option<Lifetime>,
    /// The rule that counts the jitter, unless the write was sent as it came.
    rule: Option<Rc<RuleState>>,
}

impl PlainStore {
    /// Takes the place of the plan, if that is a plain store's. The plan must not be used after that.
    #[inline(always)]
    pub fn take_from(plan: &mut Plan) -> Option<Self> {
        let lifetime = match &plan.steps[..] {
            _ if !plan.is_plain_store => return None,
            [Step::Command(Form::AsItCame)] => None,
            [Step::Command(Form::Set(Rewrite { ttl: Ttl::Millis(_), lifetime, .. }))] => *lifetime,
            _ => return None,
        };
        Some(Self { lifetime, rule: plan.rule.take() })
    }

    pub fn into_plan(self) -> Plan {
        // The write has been sent, so its form only matters if there is a header to move on.
        let form = self.lifetime.map_or(Form::AsItCame, |it| Form::Set(Rewrite::for_plain_store(it)));
        let (steps, keys) = ([Step::Command(form)].into(), KeyPositions::from_slice(&[1]));
        Plan { steps, keys, rule: self.rule, ..Plan::default() }
    }

    /// Takes in Redis's `OK`, unless more may follow from it than the end of a lease.
    #[inline(always)]
    pub fn settle(
        &self,
        cache: &Cache,
        db: u32,
        key: &[u8],
        connection: u64,
        sent: Instant,
        now: Instant,
    ) -> bool {
        if now > sent + Duration::from_millis(PROMPT_MS)
            || cache.local().is_some()
            || cache.rules().has_fence()
        {
            return false;
        }
        self.rule.iter().for_each(|rule| rule.counters.ttls_jittered.add_one());
        if cache.misses.refresh.is_in_use() {
            cache.misses.refresh.note_write(cache.key_id(db, key), now);
        }
        if !cache.misses.coordinator().is_idle() {
            cache.misses.note_write(cache.key_id(db, key), connection, sent, Effect::Stored, now);
        }
        true
    }
}
