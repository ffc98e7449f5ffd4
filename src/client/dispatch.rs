//! The pipelined path: a command is planned and sent at once, and its reply is folded as it arrives.

use std::{rc::Rc, time::Instant};

use super::{
    Client,
    pump::Errand,
    replies::{Pending, Progress},
};
use crate::{
    cache::{Context, Folded, Plan, Read, Setting, Step, guard::FollowUp},
    command::{Class, Command},
    protect::{lease::Origin, recent::KeyId},
    resp::{Request, reply},
    upstream::{Failure, Lane, Link, Node, Recipient, Redirect},
};

/// A larger command would keep other clients waiting, and Redis may hang up on it.
pub(super) const LARGEST_SHARED: usize = 512 << 10;
/// Across all clients. Beyond it, a miss is not held.
const MOST_HELD_READS: usize = 100_000;

impl Client {
    #[inline]
    pub(super) fn dispatch(
        self: &Rc<Self>,
        request: Request,
        origin: Origin,
        now: Instant,
    ) -> Option<Errand> {
        self.upstream().counters.commands.add_one();
        let command = self.pipeline(Command::new(request), origin, now)?;
        Some(Box::pin(self.clone().attend(command, origin)))
    }

    /// Gives the command back if it needs an errand.
    #[inline]
    pub(super) fn pipeline(
        self: &Rc<Self>,
        command: Command,
        origin: Origin,
        now: Instant,
    ) -> Option<Command> {
        let setting = self.setting();
        if !self.is_admitted.get() || self.is_only_listening() {
            return Some(command);
        } else if setting == Setting::Queued {
            return self.try_queue(command, origin, now);
        } else if !self.is_ordinary(&command) {
            return Some(command);
        }
        let context = Context {
            avoids_retries: self.stalled_batch.get() == origin.batch,
            ..self.caller.context(setting, now)
        };
        // A write that brings its own treatment would succeed where the one before it failed.
        let family = || command.family().filter(|_| !(context.avoids_retries && command.writes));
        if self.order.borrow().has_tentative()
            && self.order.borrow().must_wait(command.class, family(), self.key_ids(&command))
        {
            self.stalled_batch.set(origin.batch);
            return Some(command);
        }
        if let Some(frames) = self.local_copies(&command, now) {
            self.note_sending(&command, origin);
            self.open_slot(Progress::InHand);
            self.conclude(
                Pending { command, plan: Plan::default(), origin, setting, sent: now },
                &frames,
                &context,
            );
            return None;
        }
        let Some(link) = self.choose_link(&command, &context) else { return Some(command) };
        let Step::Send(plan) = self.cache().plan(&command, &context) else { return Some(command) };
        self.note_sending(&command, origin);
        if plan.is_tentative() || command.positions.len() > 1 && self.upstream().is_cluster() {
            self.order.borrow_mut().note_tentative(origin.seq, command.family(), self.key_ids(&command));
        }
        self.send(&link, Pending { command, plan, origin, setting, sent: now });
        None
    }

    #[inline]
    fn is_ordinary(&self, command: &Command) -> bool {
        let has_own_errand = matches!(
            command.class,
            Class::Connection(_) | Class::Blocking | Class::Unknown | Class::Snowshed | Class::RandomKey
        );
        !has_own_errand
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
    #[inline]
    fn local_copies(&self, command: &Command, now: Instant) -> Option<Rc<[u8]>> {
        let only_reads_are_in_flight =
            || self.order.borrow().unanswered_reads == self.replies.borrow().on_the_wire();
        (command.is_read()
            && self.cache().has_local_tier()
            && !self.session().is_dedicated()
            && only_reads_are_in_flight())
        .then(|| self.cache().read_copies(&self.session().current(), command, now))?
    }

    /// Commands in flight together must take one route, or they could overtake each other.
    #[inline]
    fn choose_link(&self, command: &Command, context: &Context) -> Option<Rc<Link>> {
        let (upstream, session) = (self.upstream(), self.session());
        let node = session.node_for(command.keys().next())?;
        if upstream.breaker.get().is_some() && node.is_down()
            || self.cache().has_outdated(context.db, command)
        {
            return None;
        }
        if self.replies.borrow().on_the_wire() == 0 {
            let lane = if command.writes {
                Lane::Main
            } else {
                session.current().lane_for_reads(&node, context.now)
            };
            self.route.set((upstream.epoch(), lane));
        }
        let (epoch, lane) = self.route.get();
        (epoch == upstream.epoch() && (lane == Lane::Main || !command.writes))
            .then(|| session.link(&node, lane))
    }

    #[inline]
    pub(super) fn send(self: &Rc<Self>, link: &Rc<Link>, mut pending: Pending) {
        link.send(Some(self.clone()), pending.origin.seq, pending.sent, |out| {
            pending.plan.write(&pending.command, out)
        });
        if pending.command.writes {
            self.session().note_write(link);
        }
        self.open_slot(Progress::OnTheWire(pending));
    }

    #[inline]
    pub(super) fn open_slot(&self, progress: Progress) {
        self.replies.borrow_mut().open(progress, self.take_muting(), &self.service.spares);
    }

    pub(super) fn answer(&self, seq: u64, reply: &[u8]) {
        self.replies.borrow_mut().fill(seq, Some(Instant::now()), |out| {
            out.extend_from_slice(reply);
            true
        });
    }

    /// For a command that has no slot yet.
    pub(super) fn answer_next(&self, reply: &[u8]) {
        let seq = self.replies.borrow().next_seq();
        self.open_slot(Progress::InHand);
        self.answer(seq, reply);
    }

    #[inline]
    pub(super) fn key_ids(&self, command: &Command) -> impl Iterator<Item = KeyId> {
        let db = self.session().current().db;
        command.keys().map(move |key| self.cache().key_id(db, key))
    }

    /// A read must not see what a later command on its connection does, unless that is its fill.
    #[inline]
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

    #[inline]
    fn take_off_the_wire(&self, seq: u64, reply_size: usize) -> Option<Pending> {
        let pending = self.replies.borrow_mut().arrived(seq, reply_size)?;
        if self.order.borrow().has_tentative() {
            self.order.borrow_mut().note_answered(seq, self.key_ids(&pending.command));
        }
        Some(pending)
    }

    #[inline]
    fn take_reply(self: &Rc<Self>, pending: Pending, frames: &[u8], now: Instant) {
        let (cache, upstream, command) = (self.cache(), self.upstream(), &pending.command);
        let context = self.caller.context(pending.setting, now);
        let is_redirected =
            upstream.is_cluster() && Redirect::find(frames, pending.plan.decisive(command)).is_some();
        let folded =
            if is_redirected { None } else { Some(cache.fold(&pending.plan, command, frames, &context)) };
        let Some(Folded::Reply(reply)) = folded else {
            return self.replies.borrow_mut().leave_unfinished(pending, None);
        };
        if reply::is_error(&reply) && Node::is_outage_reply(&reply) {
            let reply = self.caller.note_outage_reply(command, pending.setting, reply.into_owned());
            return self.conclude(pending, &reply, &context);
        }
        if upstream.breaker.get().is_some() {
            self.session().current().account.note_in_use(now);
        }
        if command.is_read() && cache.has_local_tier() && !self.session().is_dedicated() {
            cache.keep_copies(&self.session().current(), command, &reply, pending.sent);
        }
        cache.acknowledged(command, &reply, &context, pending.sent);
        self.conclude(pending, &reply, &context);
    }

    /// Fills the command's slot, or hands a miss over to a task of its own.
    #[inline]
    pub(super) fn conclude(self: &Rc<Self>, pending: Pending, reply: &[u8], context: &Context) {
        let command = &pending.command;
        if command.is_read() {
            self.order.borrow_mut().unanswered_reads -= 1;
        } else if self.cache().guard.may_follow(command)
            && let Some(follow_up) = self.caller.follow_up(command, reply, context)
        {
            return self.answer_after(follow_up, pending, reply, context);
        }
        let is_answered = self
            .replies
            .borrow_mut()
            .fill(pending.origin.seq, Some(context.now), |out| self.finish(command, reply, context, out));
        if !is_answered {
            self.resolve_miss(pending, reply.to_vec());
        }
    }

    fn answer_after(self: &Rc<Self>, follow_up: FollowUp, pending: Pending, reply: &[u8], context: &Context) {
        let (client, seq, mut finished) = (self.clone(), pending.origin.seq, Vec::new());
        self.finish(&pending.command, reply, context, &mut finished);
        tokio::task::spawn_local(async move {
            client.answer(seq, &follow_up.await.unwrap_or(finished));
            client.wake();
        });
    }

    fn resolve_miss(self: &Rc<Self>, pending: Pending, frames: Vec<u8>) {
        let (Pending { command, origin, sent, .. }, client) = (pending, self.clone());
        let (mut order, held_reads) = (self.order.borrow_mut(), &self.service.held_reads);
        let read = Read::new(self.caller.clone(), command, origin, sent, order.company(origin.batch));
        order.hold(&read, self.key_ids(&read.command));
        if self.caller.has_left.get() || held_reads.get() >= MOST_HELD_READS {
            read.settle(crate::cache::Settled::Overtaken);
        }
        held_reads.update(|count| count + 1);
        tokio::task::spawn_local(async move {
            let reply = read.clone().resolve(frames).await;
            let context = client.caller.context(Setting::Alone, Instant::now());
            client.cache().sample(&read.command, || &reply, &context);
            let has_peers = client.order.borrow_mut().release(origin.seq, client.key_ids(&read.command));
            client.replies.borrow_mut().fill(origin.seq, (!has_peers).then(Instant::now), |out| {
                out.extend_from_slice(&reply);
                true
            });
            client.service.held_reads.update(|count| count - 1);
            client.wake();
        });
    }

    /// The reply to a command that Redis did not answer.
    pub(super) fn report(&self, failure: &Failure) -> Vec<u8> {
        if failure.locks_out() {
            self.identity().account.note_refused();
            self.close();
        }
        failure.reply()
    }
}

impl Recipient for Client {
    fn receive(self: Rc<Self>, seq: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        let Some(pending) = self.take_off_the_wire(seq, frames.map_or(0, <[u8]>::len)) else { return };
        match frames {
            Ok(frames) if pending.setting == Setting::Queued => {
                self.answer(seq, pending.plan.own_frame(frames))
            }
            Err(failure) if pending.setting == Setting::Queued => self.answer(seq, &self.report(failure)),
            Ok(frames) => self.take_reply(pending, frames, now),
            Err(failure) => self.replies.borrow_mut().leave_unfinished(pending, Some(failure.clone())),
        }
        self.wake();
    }

    fn can_recall(&self) -> bool {
        self.replies.borrow().only_reads_are_on_the_wire()
    }

    fn recall(&self, seq: u64) {
        if let Some(pending) = self.take_off_the_wire(seq, 0) {
            self.replies.borrow_mut().leave_unfinished(pending, None);
            self.wake();
        }
    }
}
