//! The way back: a reply is folded as it arrives, and goes to its entry in the client's queue.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    task,
    time::Instant,
};

use bytes::Bytes;

use super::{
    exec,
    finish::{Finished, finish, relay},
    held::HeldReads,
};
use crate::{
    cache::{Context, Folded, Group, Part, Settled, TxState},
    client::{
        connection::Client,
        replies::{
            Setback,
            pending::{FastGet, FastSet, Pending, WholeTransaction},
        },
    },
    command::Command,
    protect::coordinator::Origin,
    resp::{
        LARGE, Output, Sink,
        reply::{self, Frames},
    },
    upstream::{Failure, Recipient, Redirect},
};

/// Once a client has this many bytes of replies that it has not taken, its reads are put off.
const MAX_BUFFERED: usize = 16 << 20;

pub struct Receiver {
    client: Rc<Client>,
    /// This is made at the first miss, since many clients have none.
    held: OnceCell<Rc<HeldReads>>,
    /// A key's `TTL` or the like, kept back until the lookup just behind it has hit or missed.
    preface: Cell<Option<Box<Part>>>,
    /// Whether the reads on the wire have been recalled once already.
    pub is_retrying: Cell<bool>,
}

impl Receiver {
    pub fn new(client: Rc<Client>) -> Rc<Self> {
        Rc::new(Self {
            client,
            held: OnceCell::new(),
            preface: Cell::new(None),
            is_retrying: Cell::new(false),
        })
    }

    /// The client's held reads, if there are any.
    #[inline]
    pub fn held(&self) -> Option<&Rc<HeldReads>> {
        self.held.get().filter(|held| !held.is_empty())
    }

    pub fn hold(&self, group: Group, origin: Origin, sent: Instant) {
        if group.is_transaction {
            self.client.order.borrow_mut().note_reading_transaction();
        }
        self.held.get_or_init(|| HeldReads::new(self.client.clone())).hold(group, origin, sent);
    }

    /// Answers a plain `GET` that has hit, on the fast path. It gives false for any other command or reply.
    #[inline(always)]
    fn answer_get(&self, seq: u64, frame: &[u8], now: Instant) -> bool {
        let (client, cache) = (&self.client, self.client.cache());
        let open = |get: &FastGet, out: &mut Output| {
            let context = Context { sent: get.sent, ..client.caller.context(TxState::Alone, now) };
            cache.lookup().open_one(get.key(), frame, &context, out)
        };
        let is_answered = !reply::is_error(frame)
            && !client.features.are_sampling()
            && client.replies.borrow_mut().answer_get(seq, frame.len(), now, open);
        if is_answered {
            client.order.borrow_mut().unanswered_reads -= 1;
            client.features.note_answered(now);
        }
        is_answered
    }

    /// Answers a plain `SET` on the fast path, and says whether it could.
    #[inline(always)]
    fn acknowledge_set(&self, seq: u64, now: Instant) -> bool {
        let (client, cache) = (&self.client, self.client.cache());
        let settle = |set: &FastSet| {
            set.store.settle(cache, client.session().current().db, set.key(), client.caller.id, set.sent, now)
        };
        let is_answered =
            !client.features.are_sampling() && client.replies.borrow_mut().acknowledge_set(seq, settle);
        if is_answered {
            client.features.note_answered(now);
        }
        is_answered
    }

    /// A shared connection cannot wait for a client that is behind with its reading. So the reply is
    /// dropped, and asked for again when there is room. False if it has to be kept.
    #[cold]
    fn put_off(&self, seq: u64, size: usize) -> bool {
        let client = &self.client;
        if let Some(waker) = client.waker.get() {
            client.write(&mut task::Context::from_waker(waker));
        }
        client.note_intake(size);
        let replies = client.replies.borrow();
        let is_overfull = replies.unwritten().len()
            >= if client.shared.memory.is_tight() { LARGE } else { MAX_BUFFERED }
            || replies.parked_bytes() >= MAX_BUFFERED && seq > replies.sent();
        // A later read must not show an older value.
        let is_put_off = (is_overfull || replies.follows_a_recall(seq))
            && replies.window.can_repeat_from(seq)
            && !client.session().is_dedicated();
        drop(replies);
        if is_put_off {
            self.set_aside(seq, size);
        }
        is_put_off
    }

    fn set_aside(&self, seq: u64, reply_size: usize) {
        if let Some(pending) = self.take_off_the_wire(seq, reply_size) {
            self.client.replies.borrow_mut().set_back(pending, Setback::Recalled);
        }
    }

    #[inline(never)]
    fn receive_in_full(self: &Rc<Self>, seq: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        let client = &self.client;
        client.bytes_held.arriving.set(0);
        let Some(pending) = self.take_off_the_wire(seq, frames.map_or(0, <[u8]>::len)) else { return };
        match frames {
            Ok(frames) if pending.tx_state == TxState::Queued => {
                client.answer(seq, pending.plan.own_frame(frames))
            }
            Err(failure) if pending.tx_state == TxState::Queued => {
                client.answer(seq, &client.report_failure(seq, failure))
            }
            Ok(frames) if pending.transaction.is_some() => {
                self.take_transaction_replies(pending, frames, now)
            }
            Ok(frames) => self.take_reply(pending, frames, now),
            Err(failure) => client.replies.borrow_mut().set_back(pending, Setback::Failed(failure.clone())),
        }
    }

    fn take_off_the_wire(&self, seq: u64, reply_size: usize) -> Option<Box<Pending>> {
        let client = &self.client;
        let pending = client.replies.borrow_mut().arrived(client.caller.id, seq, reply_size)?;
        if client.order.borrow().has_tentative() {
            client.order.borrow_mut().note_answered(seq, client.key_ids(pending.keys()));
        }
        Some(pending)
    }

    fn take_reply(self: &Rc<Self>, pending: Box<Pending>, frames: &[u8], now: Instant) {
        let (client, command) = (&self.client, &pending.command);
        let context = Context { sent: pending.sent, ..client.caller.context(pending.tx_state, now) };
        let is_redirected = client.upstream().is_cluster()
            && Redirect::find(frames, pending.plan.decisive(command)).is_some();
        let folded = if is_redirected {
            None
        } else {
            Some(client.caller.commands().fold(&pending.plan, command, frames, &context))
        };
        let Some(Folded::Reply(reply)) = folded else {
            return client.replies.borrow_mut().set_back(pending, Setback::Retry);
        };
        if let Settled::Outage(answer) =
            client.caller.completion().settle(command, &reply, &context, pending.sent)
        {
            if answer.is_none() {
                client.caller.completion().count_failed_read(command);
            }
            return self.conclude(command, pending.origin, answer.as_deref().unwrap_or(&reply), &context);
        }
        client.features.note_answered(now);
        if command.is_read() {
            client.features.note_read(command, &reply, &context);
        }
        if let Some(voids) = client.caller.commands().void_found_leases(&pending.plan, command, frames) {
            let (receiver, reply) = (self.clone(), reply.into_owned());
            // Any announcement of this change begins only once the command is concluded.
            let announcement = client.features.expect_announcement();
            return drop(tokio::task::spawn_local(async move {
                voids.await;
                receiver.conclude(&pending.command, pending.origin, &reply, &context);
                drop(announcement);
                receiver.client.write_or_wake();
            }));
        }
        self.conclude(command, pending.origin, &reply, &context);
    }

    fn take_transaction_replies(&self, pending: Box<Pending>, frames: &[u8], now: Instant) {
        let (client, Some(transaction)) = (&self.client, &pending.transaction) else { return };
        let is_redirected = client.upstream().is_cluster() && Redirect::find(frames, None).is_some();
        let results = || Frames(frames).last().and_then(reply::elements).into_iter().flatten();
        let may_have_met_an_envelope =
            transaction.skips_checks && results().any(|result| reply::has_code(result, "WRONGTYPE"));
        let setback = if is_redirected && !frames.starts_with(reply::OK) {
            Setback::Failed(Failure::MaybeApplied("a transaction was both refused and redirected".into()))
        } else if is_redirected && pending.tx_state == TxState::Alone || may_have_met_an_envelope {
            Setback::Retry
        } else {
            client.features.note_answered(now);
            return self.conclude_transaction(&pending, transaction, frames, now);
        };
        client.replies.borrow_mut().set_back(pending, setback);
    }

    /// Fills both reply entries of a whole transaction, as [`Self::conclude`] does for one command.
    pub fn conclude_transaction(
        &self,
        pending: &Pending,
        transaction: &WholeTransaction,
        frames: &[u8],
        now: Instant,
    ) {
        self.client.order.borrow_mut().unanswered_reads -= usize::from(transaction.may_be_held);
        if let Some(group) = exec::conclude_whole(&self.client, pending, transaction, frames, now) {
            self.hold(group, pending.origin, pending.sent);
        }
    }

    /// Fills the command's reply entry: now, after its follow-up, or once its miss is resolved.
    pub fn conclude(&self, command: &Command, origin: Origin, reply: &[u8], context: &Context) {
        let (client, mut finished) = (&self.client, Finished::Written);
        client.order.borrow_mut().unanswered_reads -= usize::from(command.may_be_held());
        let part = || Part { command: command.clone(), seq: origin.seq, reply: reply.to_vec() };
        if self.held().is_some_and(|held| held.adopt(command, origin, part)) {
            return;
        } else if command.describes_key()
            && client.replies.borrow_mut().is_looking_up(origin.seq + 1, command.key())
            && client.cache().rules().find(context.db, command.key()).is_some()
        {
            return self.send_kept_reply(self.preface.replace(Some(part().into())));
        }
        let mut withheld = Vec::new();
        client.replies.borrow_mut().fill(origin.seq, Some(context.now), |out| {
            if client.features.can_skip_reply_to(command) {
                finished = relay(client, command, reply, context, out);
                return matches!(finished, Finished::Written);
            }
            let out = out.buffer();
            let start = out.len();
            finished = finish(client, command, reply, context, out);
            if let Finished::Pending(_) = finished {
                withheld = out.drain(start..).collect();
            }
            matches!(finished, Finished::Written)
        });
        match finished {
            Finished::Written => {}
            Finished::Missed => {
                let preface = self.preface.take();
                let (preface, other) = match preface {
                    Some(it) if it.seq + 1 == origin.seq => (Some(*it), None),
                    other => (None, other),
                };
                self.preface.set(other);
                let parts = preface.into_iter().chain([part()]).collect();
                self.hold(Group { parts, is_transaction: false }, origin, context.sent);
            }
            Finished::Pending(follow_up) => {
                let client = client.clone();
                tokio::task::spawn_local(async move {
                    let replacement = follow_up.await;
                    // The follow-up could not reach Redis, so the command counts as lost.
                    if replacement.as_ref().is_some_and(|it| it.starts_with(b"-ERR snowshed"))
                        && client.upstream().is_any_down()
                    {
                        client.report_failure(
                            origin.seq,
                            &Failure::MaybeApplied("its follow-up failed".into()),
                        );
                    }
                    client.answer(origin.seq, &replacement.unwrap_or(withheld));
                    client.write_or_wake();
                });
            }
        }
    }

    fn send_kept_reply(&self, preface: Option<Box<Part>>) {
        if let Some(part) = preface {
            self.client.answer(part.seq, &part.reply);
        }
    }

    /// Lets out the reply that was kept back for the lookup in place `seq`, which was not held after all.
    #[inline(always)]
    fn send_kept_reply_of(&self, seq: u64) {
        match self.preface.take() {
            Some(part) if part.seq + 1 != seq => self.preface.set(Some(part)),
            preface => self.send_kept_reply(preface),
        }
    }
}

impl Recipient for Receiver {
    fn receive(self: Rc<Self>, seq: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        let is_backed_up = {
            let mut replies = self.client.replies.borrow_mut();
            replies.prepare(&self.client.shared.spares);
            replies.unwritten().len() + replies.parked_bytes() >= LARGE || replies.has_unfinished()
        };
        if !frames.is_ok_and(|frames| {
            is_backed_up && self.put_off(seq, frames.len())
                || if frames == reply::OK {
                    self.acknowledge_set(seq, now)
                } else {
                    self.answer_get(seq, frames, now)
                }
        }) {
            self.receive_in_full(seq, frames, now);
        }
        self.send_kept_reply_of(seq);
        self.client.write_or_wake();
    }

    fn receive_large(self: Rc<Self>, seq: u64, frames: Bytes, now: Instant) {
        self.client.bytes_held.arriving.set(0);
        self.client.replies.borrow_mut().share_with(frames.clone());
        self.clone().receive(seq, Ok(&frames), now);
        self.client.replies.borrow_mut().share_with(Bytes::new());
    }

    fn can_take(&self, size: usize) -> bool {
        let client = &self.client;
        client.note_intake(size.saturating_sub(client.bytes_held.arriving.replace(size)));
        // Closing a shared link would disconnect other clients, so a reply that nobody wants is read if it fits.
        !client.is_evicted.get() || client.shared.memory.can_spare(size)
    }

    fn can_recall(&self) -> bool {
        !self.is_retrying.get() && self.client.replies.borrow().window.has_only_reads()
    }

    fn recall(&self, seq: u64) {
        self.set_aside(seq, 0);
        self.send_kept_reply_of(seq);
        self.client.wake();
    }
}
