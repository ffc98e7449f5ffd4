//! Commands that take more than one step, or must wait for the ones before them.

use std::{rc::Rc, time::Instant};

use super::{Client, cluster, dispatch::LARGEST_SHARED};
use crate::{
    cache::{Treatment, TxState},
    command::{Class, Command, Connection},
    protect::lease::Origin,
    resp::{encode, reply},
    upstream::{Batch, Failure, Lane},
};

const ONLY_LISTENING: &str =
    "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";

pub(super) type Outcome = Result<Vec<u8>, Failure>;

impl Client {
    /// Waits until nothing is on the wire. Held reads stay held.
    pub(super) async fn quiet(self: &Rc<Self>) {
        self.until(|| self.replies.borrow().on_the_wire() == 0).await;
        let unfinished = self.replies.borrow_mut().take_unfinished();
        for (pending, failure) in unfinished {
            let key = pending.command.keys().next();
            let outcome = match failure.filter(|failure| !self.upstream().can_try_elsewhere(key, failure)) {
                Some(failure) => self.caller.recover(&pending.command, pending.tx_state, failure).await,
                None => self.caller.execute(&pending.command, pending.tx_state).await,
            };
            self.conclude_with(&pending.command, pending.origin, pending.sent, outcome);
        }
    }

    /// Waits until every command before `seq` has been answered, and holds no read for that.
    pub(super) async fn drain(self: &Rc<Self>, seq: u64) {
        self.order.borrow_mut().touch_all(seq);
        self.quiet().await;
        self.until(|| self.replies.borrow().sent() == seq).await;
    }

    fn conclude_with(self: &Rc<Self>, command: &Command, origin: Origin, sent: Instant, outcome: Outcome) {
        let reply = outcome.unwrap_or_else(|failure| {
            self.info_from_memory(command).unwrap_or_else(|| self.report(&failure))
        });
        let context = self.caller.context(self.tx_state(), Instant::now());
        self.conclude(command, origin, sent, &reply, &context);
    }

    pub(super) async fn attend(self: Rc<Self>, mut command: Command, origin: Origin) {
        if command.class == Class::Connection(Connection::Http) {
            tracing::warn!(
                "closing a connection that sent an HTTP request; a web page may be probing this port"
            );
            return self.close();
        }
        // A transaction's commands are all on one link, and none is sent twice.
        if self.tx_state() != TxState::Queued {
            self.quiet().await;
        }
        if let Err(refusal) = Box::pin(self.prepare(&mut command)).await {
            return self.answer_next(&refusal);
        }
        if self.is_closing.get() {
            return;
        }
        let Some(command) = self.pipeline(command, origin, Instant::now()) else { return };
        if self.tx_state() == TxState::Queued && !super::transaction::ends_or_skips_queue(&command) {
            return Box::pin(self.queue_after_probe(command, origin)).await;
        }
        self.open_entry();
        let (tx_state, sent) = (self.tx_state(), Instant::now());
        if matches!(command.class, Class::Connection(_)) || self.is_only_listening() {
            let outcome = Box::pin(self.attend_to_connection(&command, origin.seq)).await;
            self.answer(origin.seq, &outcome.unwrap_or_else(|failure| self.report(&failure)));
        } else {
            self.note_sending(&command, origin);
            let outcome = Box::pin(self.attend_to_data(&command, origin.seq, tx_state)).await;
            self.conclude_with(&command, origin, sent, outcome);
        }
        self.is_blocked.set(false);
        self.share();
    }

    /// Lets Redis judge a new client, and describe a command that the table lacks.
    async fn prepare(self: &Rc<Self>, command: &mut Command) -> Result<(), Vec<u8>> {
        self.refuse_remote().await?;
        let needs_no_login = matches!(
            command.class,
            Class::Connection(Connection::Auth | Connection::Hello | Connection::Quit | Connection::Reset)
        );
        if !needs_no_login {
            self.admit().await?;
        }
        if command.class == Class::Unknown
            && let Err(failure) = self.learn(command).await
        {
            let might_write = Command::with_spec(command.request.clone(), self.worst_case());
            self.cache().evict_local_fills(self.identity().db, &might_write);
            return Err(self.report(&failure));
        }
        Ok(())
    }

    async fn attend_to_data(self: &Rc<Self>, command: &Command, seq: u64, tx_state: TxState) -> Outcome {
        match command.class {
            Class::Snowshed => return self.administer(command).await,
            Class::RandomKey => return self.random_key(command).await,
            Class::Blocking => {
                self.drain(seq).await;
                self.session().dedicate();
                self.is_blocked.set(true);
            }
            _ if self.upstream().is_cluster() && cluster::fans_out(command) => {
                return self.fan_out(command).await;
            }
            _ if command.request.bytes().len() >= LARGEST_SHARED => self.session().dedicate(),
            _ => {}
        }
        if let Some((db, key)) = self.protected_destination(command) {
            // Redis says what is wrong with the database, and any other failure shows in the command too.
            drop(self.caller.clear_envelopes(db, &[key], Treatment::Purge).await);
        }
        self.caller.execute(command, tx_state).await
    }

    async fn attend_to_connection(self: &Rc<Self>, command: &Command, seq: u64) -> Outcome {
        let (request, kind) =
            (&command.request, if let Class::Connection(kind) = command.class { Some(kind) } else { None });
        if kind != Some(Connection::Exec) {
            self.drain(seq).await;
        }
        match kind {
            Some(Connection::Quit) => {
                self.close();
                Ok(reply::OK.into())
            }
            _ if self.is_replica() => self.relay(request).await,
            Some(Connection::Subscribe(channels)) => self.subscribe(command, channels, true).await,
            Some(Connection::Unsubscribe(channels)) => self.subscribe(command, channels, false).await,
            Some(Connection::Reset) if request.arity() == 1 => self.reset(request, seq).await,
            // Redis would redirect it before refusing it, perhaps to a node where it could run.
            _ if self.is_only_listening()
                && self.upstream().is_cluster()
                && !command.positions.is_empty() =>
            {
                Ok(encode::error_reply(format_args!(
                    "ERR Can't execute '{}': {ONLY_LISTENING}",
                    request.arg(0).to_ascii_lowercase().escape_ascii()
                )))
            }
            None | Some(Connection::Reset | Connection::Http) => self.forward(command).await,
            // Redis refuses all the rest to a subscriber.
            _ if self.is_only_listening() => self.forward(command).await,
            Some(Connection::Auth) => self.auth(request).await,
            Some(Connection::Hello) => self.hello(request).await,
            Some(Connection::Select) => self.select(request).await,
            Some(Connection::SetName | Connection::SetInfo | Connection::GetName) => {
                self.label(command).await
            }
            Some(Connection::Reply) => self.set_reply_mode(request, seq).await,
            Some(Connection::Tracking) => self.track(command).await,
            // Client libraries try this on every new connection, and expect this of most servers.
            Some(Connection::MaintenanceNotices) => Ok(encode::error_reply(format_args!(
                "ERR unknown subcommand '{}'. Try CLIENT HELP.",
                request.arg(1).escape_ascii()
            ))),
            Some(Connection::Multi) => self.multi(request).await,
            Some(Connection::Exec) => self.exec(command, seq).await,
            Some(Connection::Discard) => self.discard(command).await,
            Some(Connection::Watch) => self.watch(command).await,
            Some(Connection::Unwatch) => self.unwatch(command).await,
            Some(Connection::Wait) => self.wait_for_replicas(command).await,
            Some(Connection::Monitor) => self.monitor(command).await,
            Some(Connection::Sync) => self.become_replica(request).await,
            Some(Connection::ReplicaAck) => Ok(Vec::new()),
            Some(Connection::Interrupt) => self.interrupt(command).await,
            Some(Connection::Pin) if self.upstream().is_cluster() && cluster::is_about_routing(command) => {
                Ok(reply::OK.into())
            }
            Some(Connection::Pin) => {
                self.pin();
                self.forward(command).await
            }
        }
    }

    /// Sends a command as it came, with no regard to its keys.
    pub(super) async fn forward(&self, command: &Command) -> Outcome {
        let channel = self.any_sharded_channel().filter(|_| self.is_only_listening());
        self.session().exchange(channel.as_deref(), &Batch::from(&command.request), command.writes).await
    }

    /// Asks on a shared connection, whatever state the client's own is in.
    pub(super) async fn ask(&self, question: &Batch) -> Outcome {
        self.session().ask_aside(Lane::Reads, None, question).await
    }

    /// Shared connections are stuck behind the script or a paused write, and a busy Redis refuses `SELECT`.
    async fn interrupt(&self, command: &Command) -> Outcome {
        let (upstream, identity) = (self.upstream(), self.identity());
        let (identity, batch) =
            (upstream.identity(&identity.account, 0, identity.resp3), Batch::from(&command.request));
        let nodes = match command.is("shutdown") || !upstream.is_cluster() {
            true => vec![upstream.node_for(None).ok_or_else(|| Failure::not_sent("no primary is known"))?],
            false => upstream.routes().primaries.clone(),
        };
        let mut outcome = Ok(encode::error_reply("ERR snowshed: no primary is known"));
        for node in nodes {
            let link = identity.private_link(&node);
            outcome = link.call(&batch).await;
            if outcome.as_ref().is_ok_and(|reply| !reply::is_error(reply)) {
                break;
            }
        }
        if command.is("shutdown") && matches!(outcome, Err(Failure::MaybeApplied(_))) {
            // Hanging up is how Redis says that it worked.
            self.close();
            return Ok(Vec::new());
        }
        outcome
    }

    async fn administer(&self, command: &Command) -> Outcome {
        let account = self.identity().account.clone();
        match self.ask(&Batch::of(&[b"SLOWLOG", b"LEN"])).await {
            Ok(refusal) if reply::has_code(&refusal, "NOPERM") => {
                account.may_administer.set(false);
                return Ok(encode::error_reply(
                    "NOPERM SNOWSHED needs a user who may run admin commands, such as SLOWLOG LEN",
                ));
            }
            Ok(answer) if !reply::is_error(&answer) => account.may_administer.set(true),
            Err(failure) if failure.locks_out() => return Err(failure),
            // An operator needs these most while Redis is in trouble.
            _ if account.may_administer.get() => {}
            outcome => return outcome,
        }
        Ok(self.service.console.clone().command(&self.caller, &command.request).await)
    }
}
