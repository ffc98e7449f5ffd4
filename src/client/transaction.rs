//! `MULTI` and `WATCH`. Each queued command goes with its plan, and `EXEC`'s reply is folded part by part.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
    time::Instant,
};

use futures_util::future::{join, join_all};

use super::{
    cluster,
    connection::{Client, Outcome},
    finish::{Finished, finish},
    login::database_in,
    replies::Pending,
    send::{Sender, protected_destination},
};
use crate::{
    cache::{
        Context, Folded, Group, Part, Plan, SentScripts, Treatment, TxState, fold_transaction, guard,
        invalidation, spans_slots, withheld, writes,
    },
    command::{Class, Command, Connection},
    protect::coordinator::Origin,
    resp::{Request, encode, reply},
    upstream::{Batch, Failure, Lane, Link, Redirect, slot_of},
};

const CROSS_SLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";
const ABORTED: &str = "EXECABORT Transaction discarded because of previous errors.";

pub struct Transactions {
    client: Rc<Client>,
    /// Most clients have none.
    state: RefCell<Option<Box<State>>>,
}

#[derive(Default)]
struct State {
    watch: Option<Watch>,
    transaction: Option<Transaction>,
}

struct Watch {
    link: Rc<Link>,
    slot: u16,
    /// Its slot moved between two `WATCH`es.
    is_broken: bool,
}

struct Transaction {
    /// `None` in a Cluster, where it is kept here until its keys show which server it is for.
    link: Option<Rc<Link>>,
    /// Why Redis never got its `MULTI`.
    false_start: Option<Failure>,
    queued: Vec<Queued>,
    scripts: SentScripts,
    db: u32,
    is_doomed: bool,
}

struct Queued {
    command: Command,
    plan: Plan,
    db: u32,
}

pub fn ends_or_skips_queue(command: &Command) -> bool {
    match command.class {
        Class::Connection(Connection::Exec | Connection::Quit) => true,
        Class::Connection(Connection::Discard | Connection::Reset) => command.request.arity() == 1,
        _ => false,
    }
}

impl Transactions {
    pub fn new(client: Rc<Client>) -> Self {
        Self { client, state: RefCell::default() }
    }

    /// Not to be kept across an `await`.
    fn state(&self) -> RefMut<'_, State> {
        RefMut::map(self.state.borrow_mut(), |state| &mut **state.get_or_insert_default())
    }

    #[inline]
    pub fn tx_state(&self) -> TxState {
        match self.state.borrow().as_deref() {
            Some(State { transaction: Some(_), .. }) => TxState::Queued,
            Some(State { watch: Some(_), .. }) => TxState::Watching,
            _ => TxState::Alone,
        }
    }

    fn watching(&self) -> Option<Rc<Link>> {
        self.state.borrow().as_ref()?.watch.as_ref().map(|watch| watch.link.clone())
    }

    pub fn is_lost(&self) -> bool {
        let queuing = self.state().transaction.as_ref().and_then(|transaction| transaction.link.clone());
        queuing.or(self.watching()).is_some_and(|link| !link.is_open())
    }

    pub async fn multi(&self, request: &Request) -> Outcome {
        self.client.session().dedicate();
        let start = async {
            if self.client.upstream().is_cluster() && request.arity() == 1 {
                return Ok((None, reply::OK.into()));
            }
            let link = self.watched_link_or(None).await?;
            let reply = link.call(&request.into()).await?;
            // On a connection that needs no handshake, a refusal comes as the reply to this.
            if Failure::turns_away(&reply) {
                Err(Failure::Refused(reply.into()))
            } else {
                Ok((Some(link), reply))
            }
        };
        let ((link, reply), false_start) = match start.await {
            Ok(started) => (started, None),
            Err(failure) if failure.locks_out() || request.arity() > 1 => return Err(failure),
            // After an error, the commands pipelined behind it would run one by one.
            Err(failure) => ((None, reply::OK.into()), Some(failure)),
        };
        if reply == reply::OK {
            let (db, is_doomed) = (self.client.identity().db, false_start.is_some());
            let transaction = Transaction {
                link,
                false_start,
                queued: Vec::new(),
                scripts: SentScripts::default(),
                db,
                is_doomed,
            };
            self.state().transaction = Some(transaction);
        }
        Ok(reply)
    }

    async fn watched_link_or(&self, key: Option<&[u8]>) -> Result<Rc<Link>, Failure> {
        match self.watching() {
            Some(link) => Ok(link),
            None => self.client.session().link_for(key, Lane::Main).await,
        }
    }

    fn queue_context(&self, now: Instant) -> Context {
        let context = self.client.caller.context(TxState::Queued, now);
        Context {
            db: self.state().transaction.as_ref().map_or(context.db, |transaction| transaction.db),
            ..context
        }
    }

    /// False if the command needs a barrier command.
    pub fn try_queue(&self, sender: &Sender, command: &Command, origin: Origin, now: Instant) -> bool {
        if command.class == Class::Unknown || ends_or_skips_queue(command) {
            return false;
        }
        self.client.cache().outage.evict(self.queue_context(now).db, command);
        let false_start = self.state().transaction.as_ref().and_then(|it| it.false_start.clone());
        if let Some(failure) = false_start {
            self.client.answer_next(&failure.reply());
            return true;
        }
        let mut plan = Plan::default();
        let is_planned =
            self.client.caller.commands().plan(command, &self.queue_context(now), &mut plan).is_ok();
        if is_planned {
            self.queue(sender, command.clone(), plan, origin, now);
        }
        is_planned
    }

    pub async fn queue_after_probe(&self, sender: &Sender, command: Command, origin: Origin) {
        match self.client.caller.plan_after_probes(&command, self.queue_context(Instant::now())).await {
            Ok(plan) => self.queue(sender, command, plan, origin, Instant::now()),
            Err(failure) => self.refuse_to_queue(&self.client.report(&failure)),
        }
    }

    fn refuse_to_queue(&self, error: &[u8]) {
        if let Some(transaction) = &mut self.state().transaction {
            transaction.is_doomed = true;
        }
        self.client.answer_next(error);
    }

    fn queue(&self, sender: &Sender, command: Command, mut plan: Plan, origin: Origin, now: Instant) {
        let Some((link, db)) =
            self.state().transaction.as_ref().map(|transaction| (transaction.link.clone(), transaction.db))
        else {
            return;
        };
        let is_refused = matches!(command.class, Class::Connection(Connection::Multi | Connection::Watch));
        if let Some(transaction) = &mut self.state().transaction {
            transaction.scripts.supply(&command, &mut plan);
        }
        match link {
            Some(link) if !link.is_open() => {
                return self.refuse_to_queue(&Failure::not_sent("the transaction was lost").reply());
            }
            // Redis would leave replies out of `EXEC`'s, which no client could read.
            _ if command.class == Class::Connection(Connection::Reply) => {
                return self
                    .refuse_to_queue(&encode::error_reply("ERR Command not allowed inside a transaction"));
            }
            Some(link) => {
                let pending = Pending {
                    command: command.clone(),
                    plan: plan.clone(),
                    origin,
                    tx_state: TxState::Queued,
                    sent: now,
                };
                sender.queue(&link, pending);
            }
            None if command.is("multi") => {
                self.client.answer_next(&encode::error_reply("ERR MULTI calls can not be nested"))
            }
            None if is_refused => {
                self.client.answer_next(&encode::error_reply("ERR WATCH inside MULTI is not allowed"))
            }
            None if spans_slots(self.client.upstream(), &command) => {
                return self.refuse_to_queue(&encode::error_reply(CROSS_SLOT));
            }
            None if cluster::fans_out(&command) => {
                return self.refuse_to_queue(&encode::error_reply(
                    "ERR snowshed: in a Cluster, this command cannot be part of a transaction",
                ));
            }
            None => self.client.answer_next(b"+QUEUED\r\n"),
        }
        if let Some(transaction) = self.state().transaction.as_mut().filter(|_| !is_refused) {
            if command.class == Class::Connection(Connection::Select) {
                transaction.db = database_in(&command.request).unwrap_or(db);
            }
            let size = command.request.bytes().len() + size_of::<Queued>();
            self.client.holdings.transaction.update(|held| held + size);
            transaction.queued.push(Queued { command, plan, db });
        }
    }

    pub async fn discard(&self, command: &Command) -> Outcome {
        let link = self.state().transaction.as_ref().map(|transaction| transaction.link.clone());
        let reply = match link {
            None => return self.client.forward(command).await,
            Some(Some(link)) => link.call(&Batch::from(&command.request)).await?,
            Some(None) => self.drop_watch().await?,
        };
        if reply == reply::OK {
            self.end();
        }
        Ok(reply)
    }

    pub fn end(&self) {
        self.state.take();
        self.client.holdings.transaction.set(0);
    }

    /// `adopt` sees each reply first, and may replace it. Gives no reply if the transaction is held.
    pub async fn exec(
        &self,
        sender: &Sender,
        command: &Command,
        origin: Origin,
        adopt: impl Fn(&Command, &[u8]) -> Option<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let taken = self
            .state()
            .transaction
            .as_mut()
            .map(|it| (it.link.clone(), std::mem::take(&mut it.queued), it.is_doomed));
        let Some((link, queued, is_doomed)) = taken else {
            return self.client.forward(command).await.map(Some);
        };
        let (sent, is_watched) = (Instant::now(), self.watching().is_some());
        let refusal =
            if is_doomed { Err(encode::error_reply(ABORTED)) } else { self.clear_for_exec(&queued).await };
        let outcome = match (refusal, link) {
            (Ok(()), link) => join(self.void_leases(&queued), self.run(link, &queued, command)).await.1,
            (Err(refusal), link) => {
                // Whether or not this user may DISCARD, a malformed EXEC ends the transaction.
                if let Some(link) = link.or(self.watching()) {
                    link.post(&Batch::of(&[b"EXEC", b"abort"]));
                    drop(link.call(&Batch::of(&[b"UNWATCH"])).await);
                }
                Ok((refusal, None))
            }
        };
        sender.drain(origin.seq).await;
        self.end();
        let (reply, link) = outcome?;
        if let Some(link) = link {
            if queued.iter().any(|queued| matches!(queued.command.class, Class::Connection(kind) if kind != Connection::Unwatch)) {
                link.mark_dirty();
            }
            let mut writes = queued.iter().filter(|queued| queued.command.writes).peekable();
            if writes.peek().is_some() {
                self.client.session().note_own_write(&link, writes.find_map(|it| it.command.keys().next()));
            }
        }
        let Some(results) = reply::elements(&reply) else { return Ok(Some(reply)) };
        let is_repeatable = !is_watched && queued.iter().all(|queued| queued.command.is_plain_read());
        if is_repeatable
            && let Some(group) = self.as_missed_read(&queued, reply::Frames(results.0), origin.seq)
        {
            sender.receiver.hold(group, origin, sent);
            return Ok(None);
        }
        Ok(Some(self.fold_results(&queued, results, sent, is_repeatable, adopt).await))
    }

    /// A transaction that only reads can be run again, and so can wait for a fill like any read.
    fn as_missed_read(&self, queued: &[Queued], results: reply::Frames, seq: u64) -> Option<Group> {
        let (caller, now) = (&self.client.caller, Instant::now());
        let is_protected = |key| caller.cache.rules().find(self.client.identity().db, key).is_some();
        let may_miss = queued.iter().flat_map(|it| it.command.keys()).any(is_protected);
        let commands = queued.iter().map(|queued| (&queued.command, &queued.plan));
        let replies = may_miss.then(|| fold_transaction(caller, commands, results))??;
        let parts =
            queued.iter().zip(replies).map(|(it, reply)| Part { command: it.command.clone(), seq, reply });
        let group = Group { parts: parts.collect(), is_transaction: true };
        group.has_missed(&caller.cache, &caller.context(TxState::Alone, now)).then_some(group)
    }

    /// The error is the reply to give instead of running the transaction.
    async fn clear_for_exec(&self, queued: &[Queued]) -> Result<(), Vec<u8>> {
        let mut slots = queued.iter().flat_map(|queued| queued.command.keys()).map(slot_of);
        if self.client.upstream().is_cluster() {
            let first = self.state().watch.as_ref().map(|watch| watch.slot).or_else(|| slots.next());
            if slots.any(|slot| Some(slot) != first) {
                return Err(encode::error_reply(CROSS_SLOT));
            }
        }
        for Queued { command, db, .. } in queued {
            self.client
                .cache()
                .outage
                .delete_outdated(*db, command)
                .await
                .map_err(|failure| failure.reply())?;
        }
        let (identity, rules) = (self.client.identity(), self.client.cache().rules().clone());
        let reads = queued.iter().filter(|queued| rules.has_invalidators() && queued.command.is_read());
        join_all(
            reads.map(|it| {
                invalidation::learn_changes(self.client.upstream(), &identity, &rules, &it.command)
            }),
        )
        .await;
        let mut checks = BTreeMap::<_, Vec<_>>::new();
        for (queued, treatment) in queued.iter().filter_map(|queued| Some((queued, queued.plan.check()?))) {
            checks.entry((queued.db, treatment)).or_default().extend(queued.plan.keys(&queued.command));
        }
        for (db, key) in
            queued.iter().filter_map(|queued| protected_destination(self.client.cache(), &queued.command))
        {
            checks.entry((db, Treatment::Purge)).or_default().push(key);
        }
        for ((db, treatment), mut keys) in checks {
            keys.sort_unstable();
            keys.dedup();
            match self.client.caller.envelopes().clear(db, &keys, treatment).await {
                // A database that cannot be selected has no envelopes.
                Err(Failure::Refused(_)) | Ok(Ok(())) => {}
                Err(failure) => return Err(failure.reply()),
                Ok(Err(refusal)) => return Err(refusal),
            }
        }
        Ok(())
    }

    async fn void_leases(&self, queued: &[Queued]) {
        let mut deleted = BTreeMap::<_, Vec<_>>::new();
        // A fill may begin by deleting its key, and must not be fenced out by that.
        let mut filled = foldhash::HashSet::default();
        for Queued { command, plan, db } in queued.iter().rev() {
            let keys = plan.keys(command).map(|key| (*db, key));
            if plan.is_fenced() {
                filled.extend(keys);
            } else if plan.voids_before_exec() {
                deleted.entry(*db).or_default().extend(keys.filter(|it| !filled.contains(it)).map(|it| it.1));
            }
        }
        join_all(deleted.iter().map(|(db, keys)| self.client.caller.envelopes().void_leases(*db, keys)))
            .await;
    }

    async fn run(
        &self,
        link: Option<Rc<Link>>,
        queued: &[Queued],
        exec: &Command,
    ) -> Result<(Vec<u8>, Option<Rc<Link>>), Failure> {
        if let Some(link) = link {
            return Ok((link.call(&Batch::from(&exec.request)).await?, Some(link)));
        }
        // Nothing may follow a MULTI that Redis refuses: it would run at once.
        let key = queued.iter().find_map(|queued| queued.command.keys().next()).map(<[u8]>::to_vec);
        let trial = Batch::of(&[b"MULTI"]).and(&[b"EXEC"]);
        let allowed = self.client.session().ask_aside(Lane::Reads, key.as_deref(), &trial).await?;
        if !allowed.starts_with(reply::OK) {
            return Ok((reply::Frames(&allowed).take_frames(1).into(), None));
        }
        let mut batch = Batch::of(&[b"MULTI"]);
        batch.frames +=
            queued.iter().map(|queued| queued.plan.write(&queued.command, &mut batch.bytes)).sum::<u32>();
        let batch = batch.then(&exec.request);
        let watch = self.state().watch.as_ref().map(|watch| (watch.link.clone(), watch.is_broken));
        let lost_watch =
            || if self.client.identity().resp3 { b"_\r\n".to_vec() } else { b"*-1\r\n".to_vec() };
        let (frames, link) = match watch {
            Some((_, true)) => return self.drop_watch().await.map(|_| (lost_watch(), None)),
            Some((link, false)) => (link.call(&batch).await?, link),
            None => self.client.session().exchange_via(key.as_deref(), &batch, true).await?,
        };
        if let Some(redirect) = Redirect::find(&frames, None) {
            // The watched key has moved, so it may have changed.
            self.client.upstream().heed(redirect, link.node());
            return Ok((lost_watch(), None));
        }
        Ok((reply::Frames(&frames).last().unwrap_or_default().into(), Some(link)))
    }

    async fn fold_results(
        &self,
        queued: &[Queued],
        mut results: reply::Frames<'_>,
        sent: Instant,
        is_repeatable: bool,
        adopt: impl Fn(&Command, &[u8]) -> Option<Vec<u8>>,
    ) -> Vec<u8> {
        let (cache, mut out, mut follow_ups) = (self.client.cache(), Vec::new(), Vec::new());
        encode::array(&mut out, queued.len());
        let only_reads = |it: &Queued| !it.command.writes && !it.command.positions.is_empty();
        // One moment for all, or a value could expire between its `TTL` and its `GET`.
        let context = self.client.caller.context(TxState::Queued, Instant::now());
        for Queued { command, plan, db } in queued {
            let (frames, context) =
                (results.take_frames(plan.frames()), Context { db: *db, is_repeatable, ..context });
            let reply = match self.client.caller.fold(plan, command, frames, &context) {
                Folded::Reply(reply) => reply,
                Folded::Retry(_) if reply::is_error(plan.own_frame(frames)) => plan.own_frame(frames).into(),
                // As if the check had found the envelope, since nothing has been changed.
                Folded::Retry(_) if queued.iter().all(only_reads) => return withheld(),
                Folded::Retry(_) => withheld().into(),
            };
            let reply = adopt(command, &reply).map_or(reply, Into::into);
            writes::acknowledged(cache, command, &reply, &context, sent);
            let start = out.len();
            if let Finished::Pending(follow_up) = finish(&self.client, command, &reply, &context, &mut out) {
                follow_ups.push((start..out.len(), follow_up));
            }
        }
        guard::amend(out, follow_ups).await
    }

    pub async fn watch(&self, command: &Command) -> Outcome {
        let (keys, db, slot) =
            (command.keys().collect::<Vec<_>>(), self.client.identity().db, slot_of(command.key()));
        let is_elsewhere = self.state().watch.as_ref().is_some_and(|watch| watch.slot != slot);
        if spans_slots(self.client.upstream(), command) || is_elsewhere && self.client.upstream().is_cluster()
        {
            return Ok(encode::error_reply(CROSS_SLOT));
        }
        // Later, it would look like somebody else's change.
        self.client.cache().outage.delete_outdated(db, command).await?;
        if keys.iter().any(|key| self.client.cache().rules().may_be_wrapped(db, key)) {
            // If this fails, so will any command that needs it to have worked.
            drop(self.client.caller.envelopes().clear(db, &keys, Treatment::Unwrap).await?);
        }
        self.client.session().dedicate();
        let (reply, link) = self
            .client
            .session()
            .exchange_via(keys.first().copied(), &Batch::from(&command.request), false)
            .await?;
        if reply == reply::OK {
            let mut state = self.state();
            let watch = state.watch.get_or_insert(Watch { link: link.clone(), slot, is_broken: false });
            if !Rc::ptr_eq(&watch.link, &link) {
                watch.is_broken = true;
                link.post(&Batch::of(&[b"UNWATCH"]));
            }
        }
        Ok(reply)
    }

    pub async fn unwatch(&self, command: &Command) -> Outcome {
        if command.request.arity() == 1 && self.watching().is_some() {
            self.drop_watch().await
        } else {
            self.client.forward(command).await
        }
    }

    async fn drop_watch(&self) -> Outcome {
        let Some(link) = self.watching() else { return Ok(reply::OK.into()) };
        let reply = link.call(&Batch::of(&[b"UNWATCH"])).await?;
        self.state().watch.take_if(|_| reply == reply::OK);
        Ok(reply)
    }
}
