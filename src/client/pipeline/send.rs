//! The way out: a command, or a whole transaction, is planned and sent at once.

use std::{cell::Cell, rc::Rc, time::Instant};

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;

use super::{receive::Receiver, route::Route};
use crate::{
    cache::{Context, PlainStore, Plan, Queue, Queued, TxState, spans_slots, writes},
    client::{
        connection::Client,
        replies::{
            order::RetryKind,
            pending::{FastGet, FastSet, Pending, WholeTransaction},
            window::Footprint,
        },
        special::{cluster, operator::asks_only_for_our_info},
    },
    command::{Class, Command, Connection, Set},
    protect::{
        coordinator::{Cancel, Origin},
        recent::KeyId,
    },
    resp::{LARGE, plain_get},
    upstream::{Batch, Link},
};

/// A larger command would keep other clients waiting, and Redis may hang up on it.
pub const LARGEST_SHARED: usize = 512 << 10;
pub const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";

pub struct Sender {
    pub client: Rc<Client>,
    pub receiver: Rc<Receiver>,
    route: Route,
    /// Whether the next command has had to wait for a tentative one.
    has_stalled: Cell<bool>,
    /// How many bytes the client had sent when it last stalled. The commands among them are planned so that
    /// they need no second try, and so that the rest of their pipeline does not stall again.
    stalled_input: Cell<u64>,
    /// How many of the commands on the wire have been split over the slots of a Cluster.
    splits: Cell<usize>,
}

impl Sender {
    pub fn new(client: Rc<Client>) -> Self {
        Self {
            receiver: Receiver::new(client.clone()),
            client,
            route: Route::new(),
            has_stalled: Cell::new(false),
            stalled_input: Cell::new(0),
            splits: Cell::new(0),
        }
    }

    /// The fast path: sends the `GET`s at the front of `input` as they are, and says whether there were any.
    #[inline(always)]
    pub fn send_gets(&self, input: &mut BytesMut, batch: u64, now: Instant) -> bool {
        let client = &self.client;
        let next_get = |input: &[u8]| plain_get(input).filter(|key| key.end < LARGEST_SHARED);
        let link_for = |key: &[u8]| self.route.link(client, Some(key), false, now);
        let Some(mut key) = next_get(input).filter(|_| self.gets_need_no_plan()) else { return false };
        let Some(mut link) = link_for(&input[key.clone()]) else { return false };
        loop {
            let mut replies = client.replies.borrow_mut();
            let offset = client.caller.received.get() - input.len() as u64;
            let request = input.split_to(key.end + 2).freeze();
            link.send(Some(self.receiver.clone()), replies.next_seq(), now, |out| {
                out.extend_from_slice(&request);
                1
            });
            let get = FastGet { request, key_start: key.start as u32, batch, offset, sent: now };
            replies.open_get(get, &client.shared.spares);
            client.order.borrow_mut().unanswered_reads += 1;
            client.upstream().counters.commands.add_one();
            let Some(next) = next_get(input).filter(|_| replies.has_room()) else { return true };
            drop(replies);
            key = next;
            if client.upstream().is_cluster() {
                let Some(next) = link_for(&input[key.clone()]) else { return true };
                link = next;
            }
        }
    }

    /// Whether `GET`s may take the fast path. An open transaction, a watch and a subscription rule that out,
    /// and each comes with a dedicated connection.
    #[inline(always)]
    fn gets_need_no_plan(&self) -> bool {
        let client = &self.client;
        !client.session().is_dedicated()
            && !client.order.borrow().has_tentative()
            && client.features.can_skip_gets()
    }

    /// Sends the command, or gives it back if it has to be a barrier command.
    #[inline(always)]
    pub fn send(&self, command: Command, origin: Origin, tx_state: TxState, now: Instant) -> Option<Command> {
        let (client, features) = (&self.client, &self.client.features);
        if self.has_stalled.take() {
            self.stalled_input.set(client.caller.received.get());
        }
        let avoids_retries = origin.offset < self.stalled_input.get();
        let context = Context { avoids_retries, ..client.caller.context(tx_state, now) };
        // A write that brings its own treatment would succeed where the one before it failed.
        let kind = || self.retry_kind_of(&command).filter(|_| !(avoids_retries && command.writes));
        if !self.can_pipeline(&command)
            || !client.replies.borrow().window.is_open_to_writes() && !command.is_repeatable()
            || client.order.borrow().has_tentative() && self.stalls(&command, kind())
            || features.need_a_step_before(&command, origin.offset, context.db)
        {
            return Some(command);
        } else if command.is_read() && self.answer_from_copies(&command, origin, &context) {
            return None;
        }
        let Some(link) = self.route.link(client, command.keys().next(), command.writes, now) else {
            return Some(command);
        };
        let mut plan = Plan::default();
        if client.caller.commands().plan(&command, &context, &mut plan).is_err() || plan.check().is_some() {
            return Some(command);
        }
        self.note_sending(&command, origin);
        if plan.is_tentative()
            || command.positions.len() > 1 && client.upstream().is_cluster()
            || features.may_remove_values(&command, context.db)
        {
            // An envelope on one of several keys may fail this command and spare the next.
            let kind =
                self.retry_kind_of(&command).filter(|_| !plan.is_tentative() || command.family().is_some());
            client.order.borrow_mut().note_tentative(origin.seq, kind, client.key_ids(command.keys()));
        }
        if command.writes {
            client.session().note_write(&link);
        }
        self.write(&link, &command, &plan, origin.seq, now);
        let (mut replies, spares) = (client.replies.borrow_mut(), &client.shared.spares);
        if tx_state == TxState::Alone
            && command.request.bytes().len() < LARGE
            && features.can_skip_reply_to(&command)
            && let Some(store) = PlainStore::take_from(&mut plan)
        {
            let (request, key) = command.request.into_parts();
            replies.open_set(FastSet { request, key, store, sent: now }, spares);
        } else {
            replies.put_on_the_wire(Pending::new(command, plan, origin, tx_state, now), spares);
        }
        None
    }

    /// Sends the `commands` of a transaction in one piece, between a `MULTI` and this `exec`, and says whether
    /// it could. If the client has a watch, `watched` is the link that holds it.
    pub fn send_transaction(
        &self,
        commands: &[Command],
        exec: &Command,
        origin: Origin,
        watched: Option<&Rc<Link>>,
        now: Instant,
    ) -> bool {
        let (client, nothing) =
            (&self.client, Footprint { bytes: 0, is_repeatable: true, has_small_reply: true });
        let footprint = commands.iter().map(Footprint::of).fold(nothing, Footprint::and);
        let (keys, writes) =
            (|| commands.iter().flat_map(Command::keys), commands.iter().any(|it| it.writes));
        let kind = self.risk_of_being_split(keys());
        if !client.replies.borrow().window.is_open_to_writes() && !footprint.is_repeatable
            || client.order.borrow().has_tentative() && commands.iter().any(|it| self.stalls(it, kind))
        {
            return false;
        }
        let link = self.route.link(client, keys().next(), writes, now);
        let Some(link) = link.filter(|link| watched.is_none_or(|watched| Rc::ptr_eq(watched, link))) else {
            return false;
        };
        // The commands run only at their `EXEC`, so what Redis was asked before that had come is too old.
        let exec_offset = origin.offset + (MULTI.len() + footprint.bytes) as u64;
        let Some(mut queue) = self.plan_transaction(commands, exec_offset, now) else { return false };
        let skips_checks = queue.entries().iter().any(|it| it.plan.check().is_some());
        if skips_checks && !(queue.only_reads() && watched.is_none() && only_fails_on_envelopes(&queue)) {
            return false;
        }

        let origin = Origin { seq: origin.seq + 1, ..origin };
        let may_be_held = watched.is_none() && queue.may_be_held();
        if may_be_held {
            let mut order = client.order.borrow_mut();
            order.unanswered_reads += 1;
            order.note_reading_transaction();
        }
        for command in commands.iter().filter(|_| !may_be_held) {
            client.features.note_uncertain_write(command, client.session().current().db);
            self.overtake_reads(command, origin);
        }
        if kind.is_some() || skips_checks {
            let kind = kind.filter(|_| !skips_checks);
            client.order.borrow_mut().note_tentative(origin.seq, kind, client.key_ids(keys()));
        }
        if let Some(write) = commands.iter().find(|it| it.writes) {
            match watched {
                Some(_) => client.session().note_own_write(&link, write.keys().next()),
                None => client.session().note_write(&link),
            }
            queue.post_voids_and_marks(&link, client.upstream().is_cluster());
        }
        let batch = queue.write_kept(Batch::of(&[b"MULTI"])).then(&exec.request);
        let tx_state = if watched.is_some() { TxState::Watching } else { TxState::Alone };
        let mut pending = Pending::new(exec.clone(), Plan::default(), origin, tx_state, now);
        pending.footprint = footprint;
        pending.transaction =
            Some(WholeTransaction { queue, batch, link: link.clone(), may_be_held, skips_checks }.into());
        client.replies.borrow_mut().open_queued(&client.shared.spares);
        self.put_on_the_wire(&link, pending, now);
        true
    }

    fn retry_kind_of(&self, command: &Command) -> Option<RetryKind> {
        let ignores_outdated_values = match command.class {
            Class::Get | Class::MGet => true,
            Class::Set(form) => {
                Set::parse(form, &command.request).is_some_and(|set| set.is_plain_overwrite())
            }
            _ => false,
        };
        self.risk_of_being_split(command.keys())
            .or(ignores_outdated_values.then_some(RetryKind::Outdated))
            .or(command.family().map(RetryKind::Family))
    }

    /// While their slot moves, several keys may be on two servers. Whatever names them is then tentative.
    fn risk_of_being_split<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> Option<RetryKind> {
        if !self.client.upstream().is_cluster() {
            return None;
        }
        let mut ids: SmallVec<[KeyId; 4]> = self.client.key_ids(keys).collect();
        ids.sort_unstable();
        ids.dedup();
        (ids.len() > 1).then(|| RetryKind::SameKeys(ids.iter().fold(0, |hash, id| hash ^ id.0)))
    }

    /// Plans every command, unless one of them needs a round trip before it can be sent.
    fn plan_transaction(&self, commands: &[Command], exec_offset: u64, now: Instant) -> Option<Queue> {
        let (client, mut queue) = (&self.client, Queue::with_capacity(commands.len()));
        let mut context = self.transaction_context(commands, now);
        for command in commands {
            let mut plan = Plan::default();
            context.shares_scripts = queue.is_large();
            if client.features.need_a_step_before(command, exec_offset, context.db)
                || client.caller.commands().plan(command, &context, &mut plan).is_err()
            {
                return None;
            }
            queue.keep(Queued { command: command.clone(), plan, db: context.db });
        }
        Some(queue)
    }

    /// A transaction that writes may as well carry a script, which saves a look at its keys beforehand. One
    /// that only reads must work on a replica and during a pause.
    pub fn transaction_context(&self, commands: &[Command], now: Instant) -> Context {
        let avoids_retries = commands.iter().any(|command| command.writes);
        Context { avoids_retries, ..self.client.caller.context(TxState::Queued, now) }
    }

    /// Sends a recalled read again if it can, and gives it back otherwise.
    pub fn resend(&self, pending: Box<Pending>, now: Instant) -> Option<Box<Pending>> {
        let link = self.route.link(&self.client, pending.keys().next(), false, now);
        let Some(link) = link else { return Some(pending) };
        self.put_on_the_wire(&link, pending, now);
        None
    }

    /// Sends a command that is already planned, on a link that its caller has chosen.
    pub fn put_on_the_wire(&self, link: &Rc<Link>, mut pending: Box<Pending>, now: Instant) {
        match &mut pending.transaction {
            None => self.write(link, &pending.command, &pending.plan, pending.origin.seq, now),
            Some(transaction) => {
                transaction.link = link.clone();
                link.send(Some(self.receiver.clone()), pending.origin.seq, now, |out| {
                    out.extend_from_slice(&transaction.batch.bytes);
                    transaction.batch.frames
                });
            }
        }
        self.client.replies.borrow_mut().put_on_the_wire(pending, &self.client.shared.spares);
    }

    #[inline(always)]
    fn write(&self, link: &Link, command: &Command, plan: &Plan, seq: u64, now: Instant) {
        link.send(Some(self.receiver.clone()), seq, now, |out| {
            let is_large = command.request.bytes().len() >= LARGE;
            if is_large {
                out.share_with(command.request.shared_bytes());
            }
            let frames = plan.write(command, out);
            if is_large {
                out.share_with(Bytes::new());
            }
            frames
        });
    }

    /// Takes a command that is about to be sent to several slots as being on the wire, if it can run beside
    /// the commands in flight. It finds its own links, so those must all be such commands, on other keys.
    pub fn open_split(&self, command: &Command, origin: Origin, now: Instant) -> bool {
        let (client, db) = (&self.client, self.client.session().current().db);
        let may_start = spans_slots(client.upstream(), command)
            && !matches!(command.class, Class::Connection(_) | Class::Blocking)
            && command.request.bytes().len() < LARGEST_SHARED
            && !client.session().is_dedicated()
            && client.replies.borrow().on_the_wire() == self.splits.get()
            && !client.features.need_a_step_before(command, origin.offset, db)
            && !self.stalls(command, None)
            && command.keys().all(|key| self.route.link(client, Some(key), command.writes, now).is_some());
        if may_start {
            self.note_sending(command, origin);
            self.splits.update(|count| count + 1);
            client.order.borrow_mut().note_tentative(origin.seq, None, client.key_ids(command.keys()));
            client.replies.borrow_mut().window.note_sent(origin.seq, Footprint::of(command));
            client.open_entry();
        }
        may_start
    }

    /// Undoes [`Self::open_split`], once every slot has answered.
    pub fn close_split(&self, command: &Command, seq: u64, reply_size: usize) {
        self.splits.update(|count| count - 1);
        self.client.order.borrow_mut().note_answered(seq, self.client.key_ids(command.keys()));
        self.client.replies.borrow_mut().window.note_reply(Footprint::of(command), reply_size);
    }

    fn stalls(&self, command: &Command, kind: Option<RetryKind>) -> bool {
        let keys = self.client.key_ids(command.keys());
        self.has_stalled.set(self.client.order.borrow().must_wait(command.class, kind, keys));
        self.has_stalled.get()
    }

    /// Whether the command takes one step on one server, and leaves nothing behind on a shared connection.
    #[inline(always)]
    pub fn can_pipeline(&self, command: &Command) -> bool {
        let (client, is_cluster) = (&self.client, self.client.upstream().is_cluster());
        let suits_its_class = match command.class {
            // A client that tracks keys sends `CLIENT CACHING` in front of each read.
            Class::Connection(Connection::Pin) => {
                command.request.arg_is(1, "caching") && client.session().is_pinned() && !is_cluster
            }
            Class::Connection(_) | Class::Blocking | Class::Unknown | Class::Snowshed | Class::RandomKey => {
                false
            }
            _ => !asks_only_for_our_info(command),
        };
        suits_its_class
            && client.cache().rules().protected_destination(command).is_none()
            && (command.request.bytes().len() < LARGEST_SHARED || client.session().is_dedicated())
            && !(is_cluster && (spans_slots(client.upstream(), command) || cluster::fans_out(command)))
    }

    /// Answers a read from the local tier, and says whether it could. A local copy knows nothing of this
    /// client's writes in flight, and Redis would not track a read of it.
    fn answer_from_copies(&self, command: &Command, origin: Origin, context: &Context) -> bool {
        let client = &self.client;
        if client.session().is_dedicated()
            || client.order.borrow().unanswered_reads != client.replies.borrow().on_the_wire()
        {
            return false;
        }
        let Some(frames) = client.features.local_copies(command, context.now) else { return false };
        self.note_sending(command, origin);
        client.open_entry();
        self.receiver.conclude(command, origin, &frames, context);
        true
    }

    #[inline(always)]
    pub fn note_sending(&self, command: &Command, origin: Origin) {
        if command.may_be_held() {
            self.client.order.borrow_mut().unanswered_reads += 1;
        } else if !command.can_follow_a_miss()
            // An `EXPIRE` joins a held read of its key, but cannot join a transaction.
            || command.writes && self.client.order.borrow().has_reading_transaction()
        {
            self.overtake_reads(command, origin);
        }
    }

    /// A read must not see what a later command on its connection does, unless that is its fill.
    #[inline(always)]
    fn overtake_reads(&self, command: &Command, origin: Origin) {
        let (client, held, db) = (&self.client, self.receiver.held(), self.client.session().current().db);
        client.features.note_sending(command, db);
        if client.order.borrow().unanswered_reads == 0 && held.is_none() {
            return;
        } else if command.class == Class::Flush {
            self.overtake_all_reads(origin.seq);
        }
        let sent = client.replies.borrow().sent();
        for (key, id) in command.keys().zip(client.key_ids(command.keys())) {
            client.order.borrow_mut().note_write(id, origin.seq, sent);
            if let Some(held) = held {
                let is_fill = writes::is_awaited_fill(client.cache(), command, db, key, origin, sent);
                held.overtake(id, is_fill.then_some(origin.offset));
            }
        }
    }

    pub fn overtake_all_reads(&self, seq: u64) {
        self.client.order.borrow_mut().note_flush(seq);
        if let Some(held) = self.receiver.held() {
            held.cancel_all(Cancel::Overtaken);
        }
    }
}

/// Whether an envelope could only make the commands fail with `WRONGTYPE`, so that their keys need no check
/// unless that happens.
fn only_fails_on_envelopes(queue: &Queue) -> bool {
    let mut to_check = queue.entries().iter().filter(|it| it.plan.check().is_some());
    to_check.all(|it| matches!(it.command.class, Class::Hash(_) | Class::Typed))
}
