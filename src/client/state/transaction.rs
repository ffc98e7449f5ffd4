//! `MULTI` to `EXEC`. A transaction that has arrived whole is pipelined like one command. Any other stays
//! open here while its commands arrive, and has a connection of its own.

use std::{cell::RefCell, rc::Rc, time::Instant};

use futures_util::future::join;

use super::{login::database_in, watch::Watch};
use crate::{
    cache::{CROSS_SLOT, Context, Plan, Queue, Queued, TxState, spans_slots},
    client::{
        connection::{Client, Outcome},
        pipeline::{
            Sender, barrier,
            exec::{self, Adopt},
        },
        replies::pending::Pending,
        special::cluster,
    },
    command::{Class, Command, Connection},
    protect::coordinator::Origin,
    resp::{Request, encode, reply},
    upstream::{Batch, Failure, Lane, Link, Redirect, slot_of},
};

const ABORTED: &str = "EXECABORT Transaction discarded because of previous errors.";

pub struct Transactions {
    client: Rc<Client>,
    pub watch: Watch,
    /// The transaction whose commands are still arriving, if there is one.
    open: RefCell<Option<Box<Transaction>>>,
}

struct Transaction {
    /// There is no link in a Cluster, where the transaction is kept here until its keys show which server it
    /// is for.
    link: Option<Rc<Link>>,
    /// Why Redis never got its `MULTI`.
    start_failure: Option<Failure>,
    queue: Queue,
    db: u32,
    is_aborted: bool,
}

pub fn ends_or_skips_queue(command: &Command) -> bool {
    match command.class {
        Class::Connection(Connection::Exec | Connection::Quit) => true,
        Class::Connection(Connection::Discard | Connection::Reset) => command.request.arity() == 1,
        _ => false,
    }
}

impl Transaction {
    /// The error with which this command aborts the transaction, in the cases that Redis cannot judge.
    fn refusal(&self, client: &Client, command: &Command) -> Option<Vec<u8>> {
        let why = match &self.link {
            Some(link) if !link.is_open() => {
                return Some(client.report_next_failure(&Failure::not_sent("the transaction was lost")));
            }
            // Redis would leave replies out of `EXEC`'s, which no client could read, or learn to redirect.
            _ if matches!(command.class, Class::Connection(Connection::Reply | Connection::Capabilities)) => {
                "ERR Command not allowed inside a transaction"
            }
            None if command.class == Class::Connection(Connection::Watch) => return None,
            None if spans_slots(client.upstream(), command) => CROSS_SLOT,
            None if cluster::fans_out(command) => {
                "ERR snowshed: in a Cluster, this command cannot be part of a transaction"
            }
            _ => return None,
        };
        Some(encode::error_reply(why))
    }
}

impl Transactions {
    pub fn new(client: Rc<Client>) -> Self {
        Self { watch: Watch::new(client.clone()), client, open: RefCell::default() }
    }

    fn with<T>(&self, action: impl FnOnce(&mut Transaction) -> T) -> Option<T> {
        self.open.borrow_mut().as_deref_mut().map(action)
    }

    #[inline]
    pub fn tx_state(&self) -> TxState {
        if self.open.borrow().is_some() {
            TxState::Queued
        } else if self.watch.get().is_some() {
            TxState::Watching
        } else {
            TxState::Alone
        }
    }

    pub fn is_lost(&self) -> bool {
        self.with(|it| it.link.clone()).flatten().or(self.watch.link()).is_some_and(|link| !link.is_open())
    }

    /// Whether these commands, between a `MULTI` and an `EXEC`, can be sent in one piece on any connection.
    pub fn can_go_whole(&self, sender: &Sender, commands: &[Command]) -> bool {
        let is_plain = |it: &Command| sender.can_pipeline(it) && !matches!(it.class, Class::Connection(_));
        commands.iter().all(is_plain)
            && !self.spans_slots(commands.iter().flat_map(Command::keys))
            && self.watch.get().is_none_or(|watched| !watched.is_broken)
            && !self.client.shared.is_exec_unreliable.get()
    }

    pub async fn multi(&self, request: &Request) -> Outcome {
        self.client.session().dedicate();
        let start = async {
            let link = match self.watch.link() {
                _ if self.client.upstream().is_cluster() && request.arity() == 1 => {
                    return Ok((None, reply::OK.into()));
                }
                Some(link) => link,
                None => self.client.session().link_for(None, Lane::Main).await?,
            };
            let reply = link.call(&request.into()).await?;
            // On a connection that needs no handshake, a refusal comes as the reply to this.
            if Failure::turns_away(&reply) {
                Err(Failure::Refused(reply.into()))
            } else {
                Ok((Some(link), reply))
            }
        };
        let ((link, reply), start_failure) = match start.await {
            Ok(started) => (started, None),
            Err(failure) if self.client.is_disconnected_by(&failure) || request.arity() > 1 => {
                return Err(failure);
            }
            // After an error, the commands pipelined behind it would run one by one.
            Err(failure) => ((None, reply::OK.into()), Some(failure)),
        };
        if reply == reply::OK {
            let (db, is_aborted, queue) =
                (self.client.identity().db, start_failure.is_some(), Queue::default());
            self.open.replace(Some(Box::new(Transaction { link, start_failure, queue, db, is_aborted })));
        }
        Ok(reply)
    }

    fn queue_context(&self, now: Instant) -> Context {
        let context = self.client.caller.context(TxState::Queued, now);
        self.with(|it| Context { db: it.db, shares_scripts: it.queue.is_large(), ..context })
            .unwrap_or(context)
    }

    /// Adds the command to the open transaction, unless it has to be a barrier command, and says whether it
    /// did.
    pub fn try_queue(&self, sender: &Sender, command: &Command, origin: Origin, now: Instant) -> bool {
        if command.class == Class::Unknown || ends_or_skips_queue(command) {
            return false;
        }
        let (context, mut plan) = (self.queue_context(now), Plan::default());
        self.client.features.note_uncertain_write(command, context.db);
        self.client.features.note_sending(command, context.db);
        if let Some(failure) = self.with(|it| it.start_failure.clone()).flatten() {
            self.client.answer_next(&failure.reply());
            return true;
        }
        let is_planned = self.client.caller.commands().plan(command, &context, &mut plan).is_ok();
        if is_planned {
            self.queue(sender, Queued { command: command.clone(), plan, db: context.db }, origin, now);
        }
        is_planned
    }

    pub async fn queue_after_asking(&self, sender: &Sender, command: Command, origin: Origin) {
        let context = self.queue_context(Instant::now());
        match self.client.caller.commands().plan_after_asking(&command, context).await {
            Ok(plan) => self.queue(sender, Queued { command, plan, db: context.db }, origin, Instant::now()),
            Err(failure) => self.refuse_to_queue(&self.client.report_next_failure(&failure)),
        }
    }

    fn refuse_to_queue(&self, error: &[u8]) {
        self.with(|it| it.is_aborted = true);
        self.client.answer_next(error);
    }

    fn queue(&self, sender: &Sender, queued: Queued, origin: Origin, now: Instant) {
        let (client, command) = (&self.client, queued.command.clone());
        if let Some(refusal) = self.with(|it| it.refusal(client, &command)).flatten() {
            return self.refuse_to_queue(&refusal);
        }
        let is_refused = matches!(command.class, Class::Connection(Connection::Multi | Connection::Watch));
        let to_send = self.with(|it| {
            if is_refused {
                return it.link.clone().map(|link| (link, queued.plan));
            } else if command.class == Class::Connection(Connection::Select) {
                it.db = database_in(&command.request).unwrap_or(it.db);
            }
            client
                .bytes_held
                .transaction
                .update(|held| held + command.request.bytes().len() + size_of::<Queued>());
            let Some(link) = it.link.clone().filter(|_| !it.queue.is_large()) else {
                it.queue.keep(queued);
                return None;
            };
            Some((link, it.queue.send(queued)))
        });
        match to_send.flatten() {
            Some((link, plan)) => {
                sender.put_on_the_wire(&link, Pending::new(command, plan, origin, TxState::Queued, now), now)
            }
            None if command.is("multi") => client.answer_next(b"-ERR MULTI calls can not be nested\r\n"),
            None if is_refused => client.answer_next(b"-ERR WATCH inside MULTI is not allowed\r\n"),
            None => client.answer_next(b"+QUEUED\r\n"),
        }
    }

    pub async fn discard(&self, command: &Command) -> Outcome {
        let reply = match self.with(|it| it.link.clone()) {
            None => return self.client.forward(command).await,
            Some(Some(link)) => link.call(&Batch::from(&command.request)).await?,
            Some(None) => self.watch.cancel().await?,
        };
        if reply == reply::OK {
            self.end();
        }
        Ok(reply)
    }

    pub fn end(&self) {
        self.open.take();
        self.watch.forget();
        self.client.bytes_held.transaction.set(0);
    }

    /// Runs the open transaction, and fills the reply entry of its `EXEC`: now, or once its miss is resolved.
    pub async fn exec(&self, sender: &Sender, command: &Command, origin: Origin, adopt: Adopt<'_>) {
        let taken = self.with(|it| (it.link.clone(), std::mem::take(&mut it.queue), it.is_aborted));
        let Some((link, mut queue, is_aborted)) = taken else { return };
        let (client, caller, sent) = (&self.client, &self.client.caller, Instant::now());
        let is_repeatable = self.watch.get().is_none() && queue.only_reads();
        let readiness = if is_aborted {
            Err(encode::error_reply(ABORTED))
        } else if self.spans_slots(queue.keys()) {
            Err(encode::error_reply(CROSS_SLOT))
        } else {
            let readiness = queue.prepare(caller).await;
            readiness.unwrap_or_else(|failure| Err(self.client.report_failure(origin.seq, &failure)))
        };
        let outcome = match readiness {
            Ok(()) => {
                let start = if link.is_some() { Batch::default() } else { Batch::of(&[b"MULTI"]) };
                let batch = queue.write_kept(start).then(&command.request);
                join(queue.void_leases(caller), self.run(link, queue.keys().next(), &batch)).await.1
            }
            Err(refusal) => {
                // Whether or not this user may DISCARD, a malformed EXEC ends the transaction.
                if let Some(link) = link.or(self.watch.link()) {
                    link.post(&Batch::of(&[b"EXEC", b"abort"]));
                    drop(link.call(&Batch::of(&[b"UNWATCH"])).await);
                }
                Ok((refusal, None))
            }
        };
        barrier::drain(sender, origin.seq).await;
        self.end();
        let (frames, link) = match outcome {
            Ok(outcome) => outcome,
            Err(failure) => {
                queue.commands().for_each(|command| caller.completion().count_failed_read(command));
                return client.answer(origin.seq, &client.report_failure(origin.seq, &failure));
            }
        };
        if let Some(link) = link {
            self.note_effects_on(&link, &queue);
        }
        let reply = reply::Frames(&frames).last().unwrap_or_default();
        let context = Context { is_repeatable, sent, ..caller.context(TxState::Queued, Instant::now()) };
        if let Some(group) = exec::conclude(client, &queue, reply, origin.seq, context, adopt) {
            sender.receiver.hold(group, origin, sent);
        }
    }

    fn spans_slots<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> bool {
        let mut slots = self.watch.get().map(|it| it.slot).into_iter().chain(keys.map(slot_of));
        self.client.upstream().is_cluster() && slots.next().is_some_and(|first| slots.any(|it| it != first))
    }

    /// The batch's replies, of which the last is `EXEC`'s, and the link that it ran on.
    async fn run(
        &self,
        link: Option<Rc<Link>>,
        key: Option<&[u8]>,
        batch: &Batch,
    ) -> Result<(Vec<u8>, Option<Rc<Link>>), Failure> {
        if let Some(link) = link {
            return Ok((link.call(batch).await?, Some(link)));
        }
        // The client has been told that its commands are queued, so they must not run one by one.
        if let Err(failure) = exec::try_empty(&self.client, key).await {
            // The watch is still in force, so its connection must not go back to the pool.
            self.watch.link().inspect(|link| link.mark_dirty());
            return Err(failure);
        }
        let lost_watch = exec::broken_watch(&self.client).to_vec();
        let (frames, link) = match self.watch.get() {
            Some(watched) if watched.is_broken => {
                return self.watch.cancel().await.map(|_| (lost_watch, None));
            }
            Some(watched) => (watched.link.call(batch).await?, watched.link),
            None => self.client.session().exchange_via(key, batch, true).await?,
        };
        if let Some(redirect) = Redirect::find(&frames, None) {
            // The watched key has moved, so it may have changed.
            self.client.upstream().redirects.apply(redirect, link.node());
            return Ok((lost_watch, None));
        }
        Ok((frames, Some(link)))
    }

    fn note_effects_on(&self, link: &Rc<Link>, queue: &Queue) {
        if queue
            .commands()
            .any(|it| matches!(it.class, Class::Connection(kind) if kind != Connection::Unwatch))
        {
            link.mark_dirty();
        }
        let mut writes = queue.commands().filter(|command| command.writes).peekable();
        if writes.peek().is_some() {
            self.client.session().note_own_write(link, writes.find_map(|it| it.keys().next()));
        }
    }
}
