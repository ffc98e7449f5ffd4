//! Hands a caller's command to the planner, and its replies to the fold, with all that each needs.

use std::time::Instant;

use futures_util::future::LocalBoxFuture;

use crate::{
    cache::{
        Cache,
        context::{Context, Question, TxState},
        expiry::{
            policy::ExpiryPolicy,
            rewrite::{Rewrite, Ttl},
        },
        miss::voids,
        plan::{
            builder::Builder,
            capabilities::PermissionChecker,
            fold::{self, Folded},
            planner::Planner,
            split::spans_slots,
            steps::{Form, Plan, Step},
        },
        scripts::{self, Call},
    },
    command::{Class, Command, Inspect},
    protect::envelope::{Header, Lifetime, UnixMillis},
    resp::{encode, reply},
    stats::RedisEvent,
    upstream::{Failure, Lane, Session},
};

/// A write whose reply comes later than this, and than a twentieth of its value's life, has its header moved on.
pub const PROMPT_MS: u64 = 20;

pub struct Commands<'c> {
    pub cache: &'c Cache,
    pub session: &'c Session,
}

impl Commands<'_> {
    /// Fills in a blank plan.
    #[inline(always)]
    pub fn plan(&self, command: &Command, context: &Context, plan: &mut Plan) -> Result<(), Question> {
        let cache = self.cache;
        // Redis refuses a command that spans slots, whatever its keys hold.
        if matches!(command.class, Class::Get | Class::MGet) || spans_slots(&cache.upstream, command) {
            return Ok(());
        } else if command.class == Class::Bloom {
            plan.steps.extend(cache.guard.stand_in_for(command).map(|it| Step::Command(Form::Replaced(it))));
            return Ok(());
        }
        let (rules, identity) = (cache.rules(), self.session.current());
        let builder = Builder {
            command,
            context,
            rules: &rules,
            upstream: &cache.upstream,
            permissions: &identity.account.permissions,
            fencer: cache.fencer(),
            has_markers: cache.guard.may_follow(command),
            may_meet_envelope: false,
            plan,
        };
        let expiry = ExpiryPolicy {
            history: &cache.history,
            refresh: &cache.misses.refresh,
            coordinator: cache.misses.shared_coordinator(),
            telemetry: &cache.telemetry,
            context,
        };
        Planner { builder, expiry }.choose()
    }

    /// Asks Redis whatever the planner needs to know.
    pub async fn plan_after_asking(&self, command: &Command, mut context: Context) -> Result<Plan, Failure> {
        let checker = PermissionChecker(self.session);
        loop {
            context.now = Instant::now();
            let mut plan = Plan::default();
            let Err(question) = self.plan(command, &context, &mut plan) else { return Ok(plan) };
            let (key, known) = (plan.keys(command).next().unwrap_or_default(), &mut context.capabilities);
            match question {
                Question::Peek => known.peek = Some(checker.peek(key).await?),
                Question::Writes => known.write = Some(checker.writes(key).await?),
                Question::Access(access, at) => {
                    checker.access(access, known.peek.flatten(), command.request.arg(at as usize)).await?
                }
            }
        }
    }

    /// Turns the replies to a plan into the command's own. The values of a lookup are still to be opened.
    #[inline(always)]
    pub fn fold<'a>(
        &self,
        plan: &Plan,
        command: &Command,
        frames: &'a [u8],
        context: &Context,
    ) -> Folded<'a> {
        let refresh = &self.cache.misses.refresh;
        if command.writes && refresh.is_in_use() {
            plan.keys(command)
                .for_each(|key| refresh.note_write(self.cache.key_id(context.db, key), context.now));
        }
        if plan.steps.is_empty() && (command.is_read() || frames == reply::OK) {
            return Folded::Reply(frames.into());
        }
        let time = self.cache.upstream.time_at(command.key(), context.now);
        if frames == reply::OK {
            fold::count_jitter(plan);
            self.make_up_for_delay(plan, command, time, context);
            return Folded::Reply(frames.into());
        }
        self.fold_steps(plan, command, frames, time, context)
    }

    /// Voids the leases that a delete of many keys has found. Its client's reply must wait for this.
    #[inline]
    pub fn void_found_leases(
        &self,
        plan: &Plan,
        command: &Command,
        frames: &[u8],
    ) -> Option<LocalBoxFuture<'static, ()>> {
        let Some(Step::FindLeases { .. }) = plan.steps.first() else { return None };
        voids::void_found(&self.cache.upstream, self.session.identity(), plan.keys(command), frames)
    }

    fn fold_steps<'a>(
        &self,
        plan: &Plan,
        command: &Command,
        frames: &'a [u8],
        time: UnixMillis,
        context: &Context,
    ) -> Folded<'a> {
        let cache = self.cache;
        // The guard will not replace the permission check's 0, which would pass for an answer.
        if command.class == Class::Bloom
            && !plan.steps.is_empty()
            && cache.guard.stand_in_for(command).is_none()
        {
            let error = "ERR snowshed: a reload removed this filter before the command ran";
            return Folded::Reply(encode::error_reply(error).into());
        }
        let folded = fold::fold(plan, command, frames, time, context.resp3);
        let Folded::Reply(answer) = &folded else { return folded };
        if reply::has_code(answer, "OOM") {
            cache.telemetry.redis_events.note(RedisEvent::Full);
        }
        if let Some(masked) = self.mask(plan, command, answer, context) {
            return Folded::Reply(masked.into());
        }
        match (command.class, reply::integer(answer)) {
            (Class::Inspect(Inspect::Count), Some(1..)) if cache.misses.refresh.is_in_use() => plan
                .keys(command)
                .for_each(|key| cache.misses.refresh.promise(cache.key_id(context.db, key), context.now)),
            (Class::Inspect(what @ (Inspect::Ttl | Inspect::Pttl)), Some(ttl @ 0..))
                if !plan.keys.is_empty() =>
            {
                let ttl_ms = (ttl as u64).saturating_mul(if what == Inspect::Ttl { 1000 } else { 1 });
                cache.history.note_reported_ttl(cache.key_id(context.db, command.key()), ttl_ms, context.now);
            }
            _ if !reply::is_error(answer) => self.make_up_for_delay(plan, command, time, context),
            _ => {}
        }
        folded
    }

    /// The reply that agrees with an early nil, if the command describes a key whose value was withheld.
    fn mask(&self, plan: &Plan, command: &Command, answer: &[u8], context: &Context) -> Option<Vec<u8>> {
        let (cache, Class::Inspect(what)) = (self.cache, command.class) else { return None };
        // Any other transaction is given the value when it reads the key.
        let may_be_told_nil = context.tx_state == TxState::Alone || context.is_repeatable;
        if !may_be_told_nil || !cache.misses.refresh.withholds_any() || reply::is_error(answer) {
            return None;
        }
        let is_withheld = |key: &&[u8]| cache.misses.is_withheld(cache.key_id(context.db, key), context.sent);
        match (what, plan.keys(command).filter(is_withheld).count() as i64) {
            (_, 0) => None,
            (Inspect::Count, absent) => {
                Some(encode::integer_reply((reply::integer(answer)? - absent).max(0)))
            }
            _ => Some(fold::as_if_absent(what, context.resp3)),
        }
    }

    /// A header is written before it is sent, but a TTL counts from when Redis applies the write.
    #[inline]
    fn make_up_for_delay(&self, plan: &Plan, command: &Command, time: UnixMillis, context: &Context) {
        let lifetimes = match plan.form() {
            Form::Set(Rewrite { ttl: Ttl::Millis(_) | Ttl::Seconds(_), lifetime, .. }) => {
                std::slice::from_ref(lifetime)
            }
            Form::SetMany(rewrite) => &rewrite.lifetimes,
            _ => return,
        };
        let is_late =
            |it: &Lifetime| time.since(it.written_at) > PROMPT_MS.max(it.expire_at.since(it.written_at) / 20);
        if lifetimes.iter().flatten().any(is_late) {
            self.restart(command, lifetimes, context);
        }
    }

    /// Moves the times in the headers on. The script goes out ahead of the write's reply, on the connection
    /// that the client's next command takes.
    #[cold]
    fn restart(&self, command: &Command, lifetimes: &[Option<Lifetime>], context: &Context) {
        let (upstream, current) = (&self.cache.upstream, self.session.identity());
        for ((key, value), lifetime) in command.stored_values().zip(lifetimes).filter(|(_, it)| it.is_some())
        {
            let Some(node) = self.session.node_for(Some(key)) else { continue };
            let header = Header::for_value(value, *lifetime).encode();
            let link = match context.tx_state {
                // The client leaves its transaction's connection with this reply.
                TxState::Queued if !self.session.is_pinned() || context.db != current.db => {
                    upstream.identity(&current.account, context.db, current.resp3).link(&node, Lane::Main)
                }
                _ => self.session.link(&node, Lane::Main),
            };
            link.post(&scripts::RESTART.batch(Call::Whole, &[key], &[&header]));
        }
    }
}
