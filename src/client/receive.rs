//! The pipelined path back: a reply is folded as it arrives, and a miss gets a task of its own.

use std::{rc::Rc, time::Instant};

use super::{Client, replies::Pending};
use crate::{
    cache::{Context, Folded, Read, Settled, TxState, guard::FollowUp},
    command::Command,
    protect::lease::Origin,
    resp::reply,
    upstream::{Failure, Node, Recipient, Redirect},
};

/// Across all clients. Beyond it, a miss is not held.
const MAX_HELD_READS: usize = 100_000;

impl Client {
    #[inline(never)]
    fn receive_in_full(self: &Rc<Self>, seq: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        let Some(pending) = self.take_off_the_wire(seq, frames.map_or(0, <[u8]>::len)) else { return };
        match frames {
            Ok(frames) if pending.tx_state == TxState::Queued => {
                self.answer(seq, pending.plan.own_frame(frames))
            }
            Err(failure) if pending.tx_state == TxState::Queued => self.answer(seq, &self.report(failure)),
            Ok(frames) => self.take_reply(pending, frames, now),
            Err(failure) => self.replies.borrow_mut().leave_unfinished(pending, Some(failure.clone())),
        }
    }

    fn take_off_the_wire(&self, seq: u64, reply_size: usize) -> Option<Box<Pending>> {
        let pending = self.replies.borrow_mut().arrived(self.caller.id, seq, reply_size)?;
        if self.order.borrow().has_tentative() {
            self.order.borrow_mut().note_answered(seq, self.key_ids(&pending.command));
        }
        Some(pending)
    }

    fn take_reply(self: &Rc<Self>, pending: Box<Pending>, frames: &[u8], now: Instant) {
        let (cache, upstream, command) = (self.cache(), self.upstream(), &pending.command);
        let context = self.caller.context(pending.tx_state, now);
        let is_redirected =
            upstream.is_cluster() && Redirect::find(frames, pending.plan.decisive(command)).is_some();
        let folded =
            if is_redirected { None } else { Some(cache.fold(&pending.plan, command, frames, &context)) };
        let Some(Folded::Reply(reply)) = folded else {
            return self.replies.borrow_mut().leave_unfinished(pending, None);
        };
        if reply::is_error(&reply) && Node::is_outage_reply(&reply) {
            let reply = self.caller.note_outage_reply(command, pending.tx_state, reply.into_owned());
            return self.conclude(command, pending.origin, pending.sent, &reply, &context);
        }
        self.note_accepted_credentials(now);
        if command.is_read() && cache.has_local_tier() && !self.session().is_dedicated() {
            cache.keep_copies(&self.session().current(), command, &reply, pending.sent);
        }
        cache.acknowledged(command, &reply, &context, pending.sent);
        self.conclude(command, pending.origin, pending.sent, &reply, &context);
    }

    #[inline]
    pub(super) fn note_accepted_credentials(&self, now: Instant) {
        if self.upstream().breaker.get().is_some() {
            self.session().current().account.note_in_use(now);
        }
    }

    /// Fills the command's reply entry, or hands a miss over to a task of its own.
    pub(super) fn conclude(
        self: &Rc<Self>,
        command: &Command,
        origin: Origin,
        sent: Instant,
        reply: &[u8],
        context: &Context,
    ) {
        if command.is_read() {
            self.order.borrow_mut().unanswered_reads -= 1;
        } else if self.cache().guard.may_follow(command)
            && let Some(follow_up) = self.caller.follow_up(command, reply, context)
        {
            let mut finished = Vec::new();
            self.finish(command, reply, context, &mut finished);
            return self.answer_after(follow_up, origin.seq, finished);
        }
        let is_answered = self
            .replies
            .borrow_mut()
            .fill(origin.seq, Some(context.now), |out| self.finish(command, reply, context, out));
        if !is_answered {
            self.resolve_miss(command.clone(), origin, sent, reply.to_vec());
        }
    }

    fn answer_after(self: &Rc<Self>, follow_up: FollowUp, seq: u64, finished: Vec<u8>) {
        let client = self.clone();
        tokio::task::spawn_local(async move {
            client.answer(seq, &follow_up.await.unwrap_or(finished));
            client.write_or_wake();
        });
    }

    fn resolve_miss(self: &Rc<Self>, command: Command, origin: Origin, sent: Instant, frames: Vec<u8>) {
        let client = self.clone();
        let (mut order, held_reads) = (self.order.borrow_mut(), &self.service.held_reads);
        let read = Read::new(self.caller.clone(), command, origin, sent, order.pipeline_batch(origin.batch));
        order.hold(&read, self.key_ids(&read.command));
        if self.caller.has_left.get() || held_reads.get() >= MAX_HELD_READS {
            read.settle(Settled::Overtaken);
        }
        held_reads.update(|count| count + 1);
        tokio::task::spawn_local(async move {
            let reply = read.clone().resolve(frames).await;
            let context = client.caller.context(TxState::Alone, Instant::now());
            client.cache().sample(&read.command, || &reply, &context);
            let has_peers = client.order.borrow_mut().release(origin.seq, client.key_ids(&read.command));
            client.replies.borrow_mut().fill(origin.seq, (!has_peers).then(Instant::now), |out| {
                out.extend_from_slice(&reply);
                true
            });
            client.service.held_reads.update(|count| count - 1);
            client.write_or_wake();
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
        self.replies.borrow_mut().prepare(&self.service.spares);
        if !frames.is_ok_and(|frame| self.answer_fast(seq, frame, now)) {
            self.receive_in_full(seq, frames, now);
        }
        self.write_or_wake();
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
