//! The pipelined path out: a command is planned and sent at once.

use std::{rc::Rc, time::Instant};

use super::{Client, fast_path::FastCommand, replies::Pending};
use crate::{
    cache::{Context, Plan, Step, TxState},
    command::{Class, Command},
    protect::{lease::Origin, recent::KeyId},
    upstream::{Lane, Link},
};

/// A larger command would keep other clients waiting, and Redis may hang up on it.
pub(super) const LARGEST_SHARED: usize = 512 << 10;

enum Attempt {
    Sent,
    /// It has its reply entry already.
    SeenTo,
    NeedsBarrier,
}

impl Client {
    /// Gives the command back if it needs a barrier command.
    #[inline(always)]
    pub(super) fn pipeline(
        self: &Rc<Self>,
        command: Command,
        origin: Origin,
        now: Instant,
    ) -> Option<Command> {
        let (mut plan, tx_state, spares) = (Plan::default(), self.tx_state(), &self.service.spares);
        match self.try_to_send(&command, &mut plan, origin, tx_state, now) {
            Attempt::Sent
                if tx_state == TxState::Alone && plan.is_lone_set(&command) && command.request.is_short() =>
            {
                self.replies.borrow_mut().open_fast(
                    FastCommand::of_set(command, plan, origin, now),
                    self.take_muting(),
                    spares,
                );
            }
            Attempt::Sent => {
                let pending = Box::new(Pending { command, plan, origin, tx_state, sent: now });
                self.replies.borrow_mut().open_on_the_wire(pending, self.take_muting(), spares);
            }
            Attempt::SeenTo => {}
            Attempt::NeedsBarrier => return Some(command),
        }
        None
    }

    fn try_to_send(
        self: &Rc<Self>,
        command: &Command,
        plan: &mut Plan,
        origin: Origin,
        tx_state: TxState,
        now: Instant,
    ) -> Attempt {
        if !self.is_admitted.get() || self.is_only_listening() {
            return Attempt::NeedsBarrier;
        } else if tx_state == TxState::Queued {
            return if self.try_queue(command, origin, now) {
                Attempt::SeenTo
            } else {
                Attempt::NeedsBarrier
            };
        }
        let cache = self.cache();
        let context = Context {
            avoids_retries: self.stalled_batch.get() == origin.batch,
            ..self.caller.context(tx_state, now)
        };
        if !self.is_ordinary(command)
            || self.order.borrow().has_tentative() && self.must_wait(command, origin, &context)
            || cache.has_any_outdated() && cache.has_outdated(context.db, command)
        {
            return Attempt::NeedsBarrier;
        } else if command.is_read()
            && cache.has_local_tier()
            && self.answer_from_copies(command, origin, &context)
        {
            return Attempt::SeenTo;
        }
        let Some(link) = self.choose_link(command.keys().next(), command.writes, now) else {
            return Attempt::NeedsBarrier;
        };
        if cache.plan(command, &context, plan) != Step::Send {
            return Attempt::NeedsBarrier;
        }
        self.note_sending(command, origin);
        if plan.is_tentative() || command.positions.len() > 1 && self.upstream().is_cluster() {
            self.order.borrow_mut().note_tentative(origin.seq, command.family(), self.key_ids(command));
        }
        link.send(Some(self.clone()), origin.seq, now, |out| plan.write(command, out));
        if command.writes {
            self.session().note_write(&link);
        }
        Attempt::Sent
    }

    /// Whether an earlier command on one of its keys may yet have to be sent again.
    fn must_wait(&self, command: &Command, origin: Origin, context: &Context) -> bool {
        // A write that brings its own treatment would succeed where the one before it failed.
        let family = command.family().filter(|_| !(context.avoids_retries && command.writes));
        let must_wait = self.order.borrow().must_wait(command.class, family, self.key_ids(command));
        if must_wait {
            self.stalled_batch.set(origin.batch);
        }
        must_wait
    }

    #[inline(always)]
    fn is_ordinary(&self, command: &Command) -> bool {
        let has_own_barrier = matches!(
            command.class,
            Class::Connection(_) | Class::Blocking | Class::Unknown | Class::Snowshed | Class::RandomKey
        );
        !has_own_barrier
            && self.protected_destination(command).is_none()
            && (command.request.bytes().len() < LARGEST_SHARED || self.session().is_dedicated())
            && !(self.upstream().is_cluster()
                && (self.cache().spans_slots(command) || super::cluster::fans_out(command)))
    }

    /// An expired envelope there must not make the key seem to exist.
    #[inline]
    pub(super) fn protected_destination<'c>(&self, command: &'c Command) -> Option<(u32, &'c [u8])> {
        command.destination().filter(|(db, key)| self.cache().rules().may_be_wrapped(*db, key))
    }

    /// A copy knows nothing of this client's writes in flight, and Redis would not track a read of it.
    fn answer_from_copies(self: &Rc<Self>, command: &Command, origin: Origin, context: &Context) -> bool {
        if self.session().is_dedicated()
            || self.order.borrow().unanswered_reads != self.replies.borrow().on_the_wire()
        {
            return false;
        }
        let copies = self.cache().read_copies(&self.session().current(), command, context.now);
        let Some(frames) = copies else { return false };
        self.note_sending(command, origin);
        self.open_entry();
        self.conclude(command, origin, context.now, &frames, context);
        true
    }

    /// Commands in flight together must take one route, or they could overtake each other.
    #[inline(always)]
    pub(super) fn choose_link(&self, key: Option<&[u8]>, writes: bool, now: Instant) -> Option<Rc<Link>> {
        let (upstream, session) = (self.upstream(), self.session());
        let node =
            session.node_for(key).filter(|node| !node.is_down() || upstream.breaker.get().is_none())?;
        if self.replies.borrow().on_the_wire() == 0 {
            let lane = if writes { Lane::Main } else { session.current().lane_for_reads(&node, now) };
            self.route.set((upstream.epoch(), lane));
        }
        let (epoch, lane) = self.route.get();
        (epoch == upstream.epoch() && (lane == Lane::Main || !writes)).then(|| session.link(&node, lane))
    }

    pub(super) fn open_entry(&self) {
        self.replies.borrow_mut().open(self.take_muting(), &self.service.spares);
    }

    pub(super) fn answer(&self, seq: u64, reply: &[u8]) {
        self.replies.borrow_mut().fill(seq, Some(Instant::now()), |out| {
            out.extend_from_slice(reply);
            true
        });
    }

    /// For a command that has no reply entry yet.
    pub(super) fn answer_next(&self, reply: &[u8]) {
        let seq = self.replies.borrow().next_seq();
        self.open_entry();
        self.answer(seq, reply);
    }

    #[inline]
    pub(super) fn key_ids(&self, command: &Command) -> impl Iterator<Item = KeyId> {
        let db = self.session().current().db;
        command.keys().map(move |key| self.cache().key_id(db, key))
    }

    /// A read must not see what a later command on its connection does, unless that is its fill.
    #[inline(always)]
    pub(super) fn note_sending(&self, command: &Command, origin: Origin) {
        let mut order = self.order.borrow_mut();
        if command.is_read() {
            order.unanswered_reads += 1;
        } else if order.unanswered_reads > 0 || order.has_held_reads() {
            let sent = self.replies.borrow().sent();
            if command.class == Class::Flush {
                order.touch_all(origin.seq);
            }
            for key in
                self.key_ids(command).filter(|key| !self.cache().is_awaited_fill(command, *key, origin, sent))
            {
                order.touch(key, origin.seq, sent);
            }
        }
    }
}
