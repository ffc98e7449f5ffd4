//! The way out: a command is planned and sent at once, and sent again if it has to be.

use std::{cell::Cell, rc::Rc, time::Instant};

use bytes::{Bytes, BytesMut};

use super::{finish::is_only_relayed, receive::Receiver};
use crate::{
    cache::{Context, PlainStore, Plan, TxState, invalidation, spans_slots, writes},
    client::{
        connection::{Client, Outcome},
        replies::{
            Setback,
            pending::{FastGet, FastSet, Pending},
        },
        special::{
            cluster,
            operator::{asks_only_for_our_info, info_from_memory},
        },
    },
    command::{Class, Command},
    config::Topology,
    protect::coordinator::{Cancel, Origin},
    resp::{LARGE, plain_get},
    upstream::{Failure, Lane, Link, Node},
};

/// A larger command would keep other clients waiting, and Redis may hang up on it.
pub const LARGEST_SHARED: usize = 512 << 10;

pub struct Sender {
    client: Rc<Client>,
    pub receiver: Rc<Receiver>,
    /// Which connections the commands in flight are on.
    route: Cell<(u64, Lane)>,
    /// The batch in which a command had to wait for one that might need a second try.
    stalled_batch: Cell<u64>,
}

impl Sender {
    pub fn new(client: Rc<Client>) -> Self {
        let receiver = Receiver::new(client.clone());
        Self { client, receiver, route: Cell::new((0, Lane::Main)), stalled_batch: Cell::new(0) }
    }

    /// The fast path: sends the `GET`s at the front of `input` as they are, and says whether there were any.
    #[inline(always)]
    pub fn send_gets(&self, input: &mut BytesMut, batch: u64, now: Instant) -> bool {
        let client = &self.client;
        let next_get = |input: &[u8]| plain_get(input).filter(|key| key.end < LARGEST_SHARED);
        let Some(mut key) = next_get(input).filter(|_| self.gets_need_no_plan()) else { return false };
        let Some(mut link) = self.choose_link(Some(&input[key.clone()]), false, now) else { return false };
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
                let Some(next) = self.choose_link(Some(&input[key.clone()]), false, now) else { return true };
                link = next;
            }
        }
    }

    /// A transaction, a watch and a subscription all come with a dedicated connection.
    #[inline(always)]
    fn gets_need_no_plan(&self) -> bool {
        let client = &self.client;
        !client.session().is_dedicated()
            && !client.order.borrow().has_tentative()
            && client.cache().local().is_none()
            && client.cache().outage.is_empty()
            && !client.cache().rules().has_invalidators()
    }

    /// Gives the command back if it has to be a barrier command.
    #[inline(always)]
    pub fn send(&self, command: Command, origin: Origin, tx_state: TxState, now: Instant) -> Option<Command> {
        let (client, cache) = (&self.client, self.client.cache());
        let context = Context {
            avoids_retries: self.stalled_batch.get() == origin.batch,
            ..client.caller.context(tx_state, now)
        };
        if !self.is_ordinary(&command)
            || !client.replies.borrow().window.is_open_to_writes() && !command.is_repeatable()
            || client.order.borrow().has_tentative() && self.must_wait(&command, origin, &context)
            || cache.outage.has_outdated(context.db, &command)
            || invalidation::rules_of(&cache.rules(), context.db, &command).next().is_some()
        {
            return Some(command);
        } else if command.is_read()
            && cache.local().is_some()
            && self.answer_from_copies(&command, origin, &context)
        {
            return None;
        }
        let Some(link) = self.choose_link(command.keys().next(), command.writes, now) else {
            return Some(command);
        };
        let mut plan = Plan::default();
        if client.caller.commands().plan(&command, &context, &mut plan).is_err() || plan.check().is_some() {
            return Some(command);
        }
        self.note_sending(&command, origin);
        if plan.is_tentative() || command.positions.len() > 1 && client.upstream().is_cluster() {
            client.order.borrow_mut().note_tentative(origin.seq, command.family(), client.key_ids(&command));
        }
        if command.writes {
            client.session().note_write(&link);
        }
        self.write(&link, &command, &plan, origin.seq, now);
        let (mut replies, spares) = (client.replies.borrow_mut(), &client.shared.spares);
        if tx_state == TxState::Alone
            && command.request.bytes().len() < LARGE
            && is_only_relayed(cache, &command)
            && let Some(store) = PlainStore::take_from(&mut plan)
        {
            let (request, key) = command.request.into_parts();
            replies.open_set(FastSet { request, key, store, sent: now }, spares);
        } else {
            replies.put_on_the_wire(Pending { command, plan, origin, tx_state, sent: now }.into(), spares);
        }
        None
    }

    /// Sends a command of a transaction.
    pub fn queue(&self, link: &Link, pending: Pending) {
        let sent = pending.sent;
        self.put_on_the_wire(link, pending.into(), sent);
    }

    #[inline(always)]
    fn put_on_the_wire(&self, link: &Link, pending: Box<Pending>, now: Instant) {
        self.write(link, &pending.command, &pending.plan, pending.origin.seq, now);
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

    /// Whether an earlier command on one of its keys may yet have to be sent again.
    fn must_wait(&self, command: &Command, origin: Origin, context: &Context) -> bool {
        // A write that brings its own treatment would succeed where the one before it failed.
        let family = command.family().filter(|_| !(context.avoids_retries && command.writes));
        let must_wait =
            self.client.order.borrow().must_wait(command.class, family, self.client.key_ids(command));
        if must_wait {
            self.stalled_batch.set(origin.batch);
        }
        must_wait
    }

    #[inline(always)]
    fn is_ordinary(&self, command: &Command) -> bool {
        let client = &self.client;
        let is_always_a_barrier = matches!(
            command.class,
            Class::Connection(_) | Class::Blocking | Class::Unknown | Class::Snowshed | Class::RandomKey
        );
        !is_always_a_barrier
            && !asks_only_for_our_info(command)
            && client.cache().rules().protected_destination(command).is_none()
            && (command.request.bytes().len() < LARGEST_SHARED || client.session().is_dedicated())
            && !(client.upstream().is_cluster()
                && (spans_slots(client.upstream(), command) || cluster::fans_out(command)))
    }

    /// A copy knows nothing of this client's writes in flight, and Redis would not track a read of it.
    fn answer_from_copies(&self, command: &Command, origin: Origin, context: &Context) -> bool {
        let client = &self.client;
        if client.session().is_dedicated()
            || client.order.borrow().unanswered_reads != client.replies.borrow().on_the_wire()
        {
            return false;
        }
        let copies = client
            .cache()
            .local()
            .as_ref()
            .and_then(|local| local.read(&client.session().current(), command, context.now));
        let Some(frames) = copies else { return false };
        self.note_sending(command, origin);
        client.open_entry();
        self.receiver.conclude(command, origin, context.now, &frames, context);
        true
    }

    /// Commands in flight together must take one route, or they could overtake each other.
    #[inline(always)]
    fn choose_link(&self, key: Option<&[u8]>, writes: bool, now: Instant) -> Option<Rc<Link>> {
        let (upstream, session) = (self.client.upstream(), self.client.session());
        // A server that is down may have been replaced, which the slow path finds out. In a Cluster, that
        // also keeps the other nodes from running what follows a command that cuts its client off.
        let is_worth_trying = |node: &Rc<Node>| {
            !node.is_down()
                || upstream.breaker.get().is_none() && matches!(upstream.topology, Topology::Single(_))
        };
        let node = session.node_for(key).filter(is_worth_trying)?;
        let best_lane = || session.current().lane_for(&node, writes, now);
        if self.client.replies.borrow().on_the_wire() == 0 {
            self.route.set((upstream.epoch(), best_lane()));
        }
        let (epoch, lane) = self.route.get();
        let is_usable = epoch == upstream.epoch() && (lane == Lane::Main || !writes || lane == best_lane());
        is_usable.then(|| session.link(&node, lane))
    }

    /// A read must not see what a later command on its connection does, unless that is its fill.
    #[inline(always)]
    fn note_sending(&self, command: &Command, origin: Origin) {
        let (client, held) = (&self.client, self.receiver.held());
        if command.may_be_held() {
            client.order.borrow_mut().unanswered_reads += 1;
        } else if (client.order.borrow().unanswered_reads > 0 || held.is_some())
            && !command.can_follow_a_miss()
        {
            let sent = client.replies.borrow().sent();
            if command.class == Class::Flush {
                self.overtake_all(origin.seq);
            }
            let (cache, db) = (client.cache(), client.session().current().db);
            for (key, id) in command.keys().zip(client.key_ids(command)) {
                client.order.borrow_mut().touch(id, origin.seq, sent);
                if let Some(held) = held {
                    let is_fill = writes::is_awaited_fill(cache, command, db, key, origin, sent);
                    held.overtake(id, is_fill.then_some(origin.offset));
                }
            }
        }
    }

    fn overtake_all(&self, seq: u64) {
        if self.client.order.borrow().unanswered_reads > 0 {
            self.client.order.borrow_mut().touch_all(seq);
        }
        if let Some(held) = self.receiver.held() {
            held.cancel_all(Cancel::Overtaken);
        }
    }

    /// Runs a barrier command that has its reply entry, and goes on with its reply as with any other.
    pub async fn run(
        &self,
        command: &Command,
        origin: Origin,
        tx_state: TxState,
        steps: impl Future<Output = Outcome>,
    ) {
        let sent = Instant::now();
        self.note_sending(command, origin);
        self.conclude(command, origin, tx_state, sent, steps.await);
    }

    fn conclude(
        &self,
        command: &Command,
        origin: Origin,
        tx_state: TxState,
        sent: Instant,
        outcome: Outcome,
    ) {
        let client = &self.client;
        if outcome.as_ref().map_or(true, |reply| Node::is_outage_reply(reply)) {
            client.caller.completion().count_failed_read(command);
        }
        let reply = outcome.unwrap_or_else(|failure| {
            info_from_memory(client, command).unwrap_or_else(|| client.report(origin.seq, &failure))
        });
        let context = Context { sent, ..client.caller.context(tx_state, Instant::now()) };
        self.receiver.conclude(command, origin, sent, &reply, &context);
    }

    /// Waits until nothing is on the wire, and finishes what was set back. Held reads stay held.
    pub async fn quiet(&self) {
        let (client, replies) = (&self.client, &self.client.replies);
        loop {
            client.until(|| replies.borrow().is_quiet()).await;
            self.resend_recalled(Instant::now());
            self.receiver.is_retrying.set(replies.borrow().on_the_wire() > 0);
            if self.receiver.is_retrying.get() {
                continue;
            }
            let Some((pending, setback)) = replies.borrow_mut().take_unfinished() else { return };
            Box::pin(self.retry(&pending, setback)).await;
        }
    }

    /// Reads go again together, or a pipeline would take a round trip for each.
    fn resend_recalled(&self, now: Instant) {
        let replies = &self.client.replies;
        let next_link = || self.choose_link(replies.borrow().next_recalled()?.keys().next(), false, now);
        while let Some(link) = next_link() {
            let Some((pending, _)) = replies.borrow_mut().take_unfinished() else { return };
            self.put_on_the_wire(&link, pending, now);
        }
    }

    async fn retry(&self, pending: &Pending, setback: Setback) {
        let (caller, &Pending { ref command, origin, tx_state, sent, .. }) = (&self.client.caller, pending);
        // Its client has lost an earlier command, and may send both again on a new connection.
        let setback = match self.client.replies.borrow().is_cut_off(origin.seq) {
            true => Setback::Failed(Failure::MaybeApplied("an earlier command was lost".into())),
            false => setback,
        };
        let outcome = match setback {
            Setback::Failed(_) if self.client.upstream().is_cluster() && command.is("ping") => {
                caller.execute(command, tx_state).await
            }
            Setback::Failed(failure)
                if !self.client.upstream().can_try_elsewhere(command.keys().next(), &failure) =>
            {
                caller.completion().recover(command, caller.context(tx_state, Instant::now()), failure).await
            }
            _ => caller.execute(command, tx_state).await,
        };
        self.conclude(command, origin, tx_state, sent, outcome);
    }

    /// Waits until every command before `seq` has been answered, and holds no read for that.
    pub async fn drain(&self, seq: u64) {
        self.overtake_all(seq);
        self.quiet().await;
        self.client.until(|| self.client.replies.borrow().sent() == seq).await;
    }
}
