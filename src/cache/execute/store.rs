//! The commonest write, and nearly every fill: one value with a changed TTL or an envelope, and no other step.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use super::commands::PROMPT_MS;
use crate::{
    cache::{
        Cache,
        expiry::rewrite::Rewrite,
        plan::steps::{Form, Plan, Step},
        rules::RuleState,
    },
    command::KeyPositions,
    protect::{coordinator::Effect, envelope::Lifetime},
};

/// Its plan, in little space.
pub struct PlainStore {
    lifetime: Option<Lifetime>,
    rule: Rc<RuleState>,
}

impl PlainStore {
    /// The plan is spent if it was such a one.
    #[inline(always)]
    pub fn take_from(plan: &mut Plan) -> Option<Self> {
        let [Step::Command(Form::Set(rewrite))] = &plan.steps[..] else { return None };
        let rule = plan.rule.take_if(|_| rewrite.is_plain_store())?;
        Some(Self { lifetime: rewrite.lifetime, rule })
    }

    pub fn into_plan(self) -> Plan {
        // The write has been sent, so its form only matters if there is a header to move on.
        let step =
            Step::Command(self.lifetime.map_or(Form::AsItCame, |it| Form::Set(Rewrite::for_plain_store(it))));
        Plan { steps: [step].into(), keys: KeyPositions::from_slice(&[1]), rule: Some(self.rule) }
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
        self.rule.counters.ttls_jittered.add_one();
        if cache.misses.refresh.is_in_use() {
            cache.misses.refresh.note_write(cache.key_id(db, key), now);
        }
        if !cache.misses.coordinator().is_idle() {
            cache.misses.note_write(cache.key_id(db, key), connection, sent, Effect::Stored, now);
        }
        true
    }
}
