//! The one place where a connection meets the optional features: the local tier, the guard, the fence,
//! `invalidated_by`, `on_outage = "miss"` and the samplers. The rest of `client` asks its questions here,
//! and does not know which feature answers them.

use std::{cell::RefCell, rc::Rc, time::Instant};

use futures_util::{
    FutureExt,
    future::{join, join_all},
};

use super::task::start_now;
pub use crate::cache::guard::{FollowUp, amend};
use crate::{
    cache::{Cache, Caller, Context, RuleState, fence, guard, invalidated_by},
    command::Command,
    upstream::{Failure, Upstream},
};

/// Whether a rule has `on_outage = "miss"`, so that clients stay connected while Redis is down.
#[inline(always)]
pub fn are_outages_hidden(upstream: &Upstream) -> bool {
    upstream.breaker.get().is_some()
}

pub struct Features {
    caller: Rc<Caller>,
    known_changes: RefCell<Option<Box<KnownChanges>>>,
    /// This has one more owner for each of the client's changes to a key of `invalidated_by` that has yet to
    /// be announced to the fleet.
    announcements: Rc<()>,
}

/// The rules with `invalidated_by` whose last change Redis was asked about for this client. The answer does
/// for every command that had arrived by then, so a pipeline asks once.
struct KnownChanges {
    /// How many bytes the client had sent when Redis was asked.
    received: u64,
    db: u32,
    rules: Vec<Rc<RuleState>>,
}

impl Features {
    pub fn new(caller: Rc<Caller>) -> Self {
        Self { caller, known_changes: RefCell::default(), announcements: Rc::default() }
    }

    #[inline(always)]
    fn cache(&self) -> &Rc<Cache> {
        &self.caller.cache
    }

    /// Whether any `GET` may be sent as it is, without being shown to a feature.
    #[inline(always)]
    pub fn can_skip_gets(&self) -> bool {
        let cache = self.cache();
        cache.local().is_none() && cache.outage.is_empty() && !cache.rules().has_invalidators()
    }

    /// Whether Redis must be asked or told something before this command, which began at `offset`, is sent.
    #[inline(always)]
    pub fn need_a_step_before(&self, command: &Command, offset: u64, db: u32) -> bool {
        let is_known = |state: &Rc<RuleState>| {
            self.known_changes.borrow().as_ref().is_some_and(|known| {
                offset < known.received
                    && db == known.db
                    && known.rules.iter().any(|it| Rc::ptr_eq(it, state))
            })
        };
        self.cache().outage.has_outdated(db, command)
            || invalidated_by::rules_of(&self.cache().rules(), db, command).any(|rule| !is_known(&rule.state))
    }

    /// Asks when the keys of `invalidated_by` last changed, for commands that are then pipelined.
    pub async fn learn_changes(&self, commands: &[Command]) {
        let (rules, identity) = (self.cache().rules().clone(), self.caller.session.identity());
        let learn =
            |command| invalidated_by::learn_changes(&self.cache().upstream, &identity, &rules, command);
        let received = self.caller.received.get();
        join_all(commands.iter().map(learn)).await;
        commands.iter().for_each(|command| self.note_changes_learned(command, received));
    }

    /// Notes that Redis was asked about this command's rules when the client had sent `received` bytes.
    pub fn note_changes_learned(&self, command: &Command, received: u64) {
        let (rules, db) = (self.cache().rules(), self.caller.session.current().db);
        let mut known = self.known_changes.borrow_mut();
        for rule in invalidated_by::rules_of(&rules, db, command) {
            known.take_if(|known| (known.received, known.db) != (received, db));
            let known = known.get_or_insert_with(|| KnownChanges { received, db, rules: Vec::new() }.into());
            if !known.rules.iter().any(|it| Rc::ptr_eq(it, &rule.state)) {
                known.rules.push(rule.state.clone());
            }
        }
    }

    /// A client's own change to a key of `invalidated_by` must outdate the values that it reads next.
    #[inline(always)]
    pub fn note_sending(&self, command: &Command, db: u32) {
        if command.writes {
            let is_invalidator = |key| self.cache().rules().invalidated_by(db, key).next().is_some();
            self.known_changes.borrow_mut().take_if(|_| command.keys().any(is_invalidator));
        }
    }

    /// Whether the client's next command would see every change that its earlier ones have made.
    pub fn are_up_to_date(&self) -> bool {
        Rc::strong_count(&self.announcements) == 1
    }

    /// Whether this read may find an outdated value, which later commands on its keys must not see.
    #[inline(always)]
    pub fn may_remove_values(&self, command: &Command, db: u32) -> bool {
        command.is_read() && invalidated_by::rules_of(&self.cache().rules(), db, command).next().is_some()
    }

    /// What Redis would reply to this read, if the local tier has a copy of every key.
    #[inline(always)]
    pub fn local_copies(&self, command: &Command, now: Instant) -> Option<Rc<[u8]>> {
        self.cache().local().as_ref()?.read(&self.caller.session.current(), command, now)
    }

    /// Takes in Redis's reply to a pipelined read.
    #[inline]
    pub fn note_read(&self, command: &Command, reply: &[u8], context: &Context) {
        let (cache, session) = (self.cache(), &self.caller.session);
        if let Some(local) = cache.local().as_ref().filter(|_| !session.is_dedicated()) {
            local.keep(&session.current(), command, reply, context.sent);
        }
        if self.may_remove_values(command, context.db) {
            let (upstream, identity, rules) =
                (cache.upstream.clone(), session.identity(), cache.rules().clone());
            let (command, reply) = (command.clone(), reply.to_vec());
            start_now(async move {
                invalidated_by::remove_outdated(&upstream, &identity, &rules, &command, &reply).await;
            });
        }
    }

    /// Redis has answered this client, so its login may be honoured in an outage that begins soon.
    #[inline(always)]
    pub fn note_answered(&self, now: Instant) {
        if are_outages_hidden(&self.cache().upstream) {
            self.caller.session.current().account.note_in_use(now);
        }
    }

    /// Forgets what was filled during an outage, for a write that may or may not reach Redis.
    pub fn note_uncertain_write(&self, command: &Command, db: u32) {
        self.cache().outage.evict(db, command);
    }

    /// Does now any tidying of the keys that would otherwise break a `WATCH` of them.
    pub async fn prepare_watch(&self, command: &Command, db: u32) -> Result<(), Failure> {
        self.cache().outage.delete_outdated(db, command).await
    }

    #[inline(always)]
    pub fn are_sampling(&self) -> bool {
        self.cache().samplers.is_any_on()
    }

    /// Shows the samplers the reply that the client gets.
    #[inline]
    pub fn sample(&self, command: &Command, reply: &[u8], context: &Context) {
        if self.are_sampling() {
            let cache = self.cache();
            cache.samplers.observe(&cache.rules(), command, reply, context, self.caller.library.get());
        }
    }

    /// Whether the command's reply needs neither [`Self::sample`] nor [`Self::follow_up`].
    #[inline]
    pub fn can_skip_reply_to(&self, command: &Command) -> bool {
        !self.are_sampling() && !self.cache().guard.may_follow(command) && !self.may_announce(command)
    }

    #[inline]
    fn may_announce(&self, command: &Command) -> bool {
        command.writes && self.cache().rules().has_invalidators()
    }

    /// Starts whatever must be done before the client hears of this reply.
    pub fn follow_up(&self, command: &Command, reply: &[u8], context: &Context) -> Option<FollowUp> {
        let (cache, rules, session) = (self.cache(), self.cache().rules(), &self.caller.session);
        let notice = self.may_announce(command).then(|| {
            invalidated_by::follow_up(
                &cache.upstream,
                &session.identity(),
                &rules,
                context.db,
                command,
                reply,
            )
        });
        let notice = notice.flatten().map(|notice| self.count_until_done(notice));
        let guard = (cache.guard.may_follow(command))
            .then(|| guard::follow_up(&cache.guard, &rules, session, command, reply, context));
        match (notice, guard.flatten()) {
            (Some(notice), Some(guard)) => Some(Box::pin(async { join(notice, guard).await.1 })),
            (notice, guard) => notice.or(guard),
        }
    }

    fn count_until_done(&self, announcement: FollowUp) -> FollowUp {
        let expected = self.expect_announcement();
        Box::pin(announcement.inspect(move |_| drop(expected)))
    }

    /// Until the result is dropped, the client is not [up to date](Self::are_up_to_date).
    pub fn expect_announcement(&self) -> Rc<()> {
        self.announcements.clone()
    }

    /// The usual reply to a write, if Redis's says that the fence has dropped it.
    #[inline]
    pub fn acknowledgement(&self, command: &Command, reply: &[u8]) -> Option<Vec<u8>> {
        fence::acknowledgement(command, reply)
    }
}
