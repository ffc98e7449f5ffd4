//! Gives each command to the part that serves it. Most are sent at once. The rest are barrier commands,
//! which take more than one step or must wait for the ones before them.

use std::{
    rc::{Rc, Weak},
    time::Instant,
};

use futures_util::future::join;

use super::{
    connection::{Client, Outcome},
    pipeline::{LARGEST_SHARED, Sender, barrier},
    shared::unknown::{self, Knowledge},
    special::{cluster, operator, own_keys, wait},
    state::{
        login::Login,
        subscriptions::Subscriptions,
        transaction::{self, Transactions},
    },
};
use crate::{
    cache::{Treatment, TxState},
    command::{Class, Command, Connection},
    protect::coordinator::Origin,
    resp::{encode, reply},
    upstream::{Batch, Failure, Listener},
};

pub struct Dispatcher {
    pub client: Rc<Client>,
    pub sender: Rc<Sender>,
    pub login: Login,
    pub subscriptions: Subscriptions,
    pub transactions: Transactions,
}

impl Dispatcher {
    pub fn new(is_remote: bool, connect: impl FnOnce(Weak<dyn Listener>) -> Rc<Client>) -> Rc<Self> {
        Rc::new_cyclic(|this: &Weak<Self>| {
            let client = connect(this.clone());
            Self {
                sender: Rc::new(Sender::new(client.clone())),
                login: Login::new(client.clone(), is_remote),
                subscriptions: Subscriptions::new(client.clone()),
                transactions: Transactions::new(client.clone()),
                client,
            }
        })
    }

    /// Sends or queues the command at once, or gives it back if it is a barrier command.
    #[inline(always)]
    pub fn pipeline(&self, command: Command, origin: Origin, now: Instant) -> Option<Command> {
        match self.transactions.tx_state() {
            _ if !self.login.is_admitted() || self.subscriptions.is_only_listening() => Some(command),
            TxState::Queued => {
                (!self.transactions.try_queue(&self.sender, &command, origin, now)).then_some(command)
            }
            tx_state => {
                let unsent = self.sender.send(command, origin, tx_state, now)?;
                barrier::run_split(&self.sender, unsent, origin, now)
            }
        }
    }

    /// Whether a `MULTI` would open a transaction, and the client would get all of its replies.
    pub fn may_look_for_exec(&self) -> bool {
        self.transactions.tx_state() != TxState::Queued
            && !self.subscriptions.is_only_listening()
            && !self.client.replies.borrow().is_muted()
    }

    /// Lets the wire fall quiet and asks Redis all that must be known, so that the commands of a whole
    /// transaction can be sent at the next try. If that fails too, each command reports why.
    pub async fn prepare_transaction(&self, commands: &[Command]) {
        let client = &self.client;
        barrier::quiet(&self.sender).await;
        match self.login.admit().await {
            Err(refusal) if client.is_closing.get() => return client.answer_next(&refusal),
            Err(_) => return,
            Ok(()) => {}
        }
        let context = self.sender.transaction_context(commands, Instant::now());
        let permissions = async {
            for command in commands {
                client.caller.commands().plan_after_asking(command, context).await.ok()?;
            }
            Some(())
        };
        join(permissions, client.features.learn_changes(commands)).await;
    }

    /// Gives back the connection that held the watch, once the whole transaction behind it has been answered.
    pub async fn end_watch(&self) {
        barrier::quiet(&self.sender).await;
        self.transactions.end();
        self.client.session().share();
    }

    /// Runs a barrier command. Its steps are boxed, so that it takes only the memory of the one it is at.
    pub async fn run_barrier(&self, mut command: Command, origin: Origin) {
        let client = &self.client;
        if command.class == Class::Connection(Connection::Http) {
            tracing::warn!(
                "closing a connection that sent an HTTP request; a web page may be probing this port"
            );
            return client.close();
        }
        // A transaction's commands are all on one link, and none is sent twice.
        let tx_state = self.transactions.tx_state();
        if tx_state != TxState::Queued {
            barrier::quiet(&self.sender).await;
        }
        if let Err(refusal) = Box::pin(self.prepare(&mut command)).await {
            if client.upstream().is_down(command.keys().next()) {
                client.caller.completion().count_failed_read(&command);
            }
            return client.answer_next(&refusal);
        }
        if client.is_closing.get() {
            return;
        }
        let is_large = tx_state == TxState::Alone
            && command.request.bytes().len() >= LARGEST_SHARED
            && !matches!(command.class, Class::Connection(_));
        if is_large {
            client.session().dedicate();
            // Once the user's permissions are known, the command can be sent without being copied. If Redis
            // cannot be asked about them, the command will fail too.
            let context = client.caller.context(tx_state, Instant::now());
            drop(Box::pin(client.caller.commands().plan_after_asking(&command, context)).await);
        }
        let Some(command) = self.pipeline(command, origin, Instant::now()) else {
            if is_large {
                barrier::quiet(&self.sender).await;
                client.session().share();
            }
            return;
        };
        if tx_state == TxState::Queued && !transaction::ends_or_skips_queue(&command) {
            return Box::pin(self.transactions.queue_after_asking(&self.sender, command, origin)).await;
        }
        client.open_entry();
        if command.class == Class::Connection(Connection::Exec) && tx_state == TxState::Queued {
            let adopt = |command: &Command, reply: &[u8]| self.adopt(command, reply);
            Box::pin(self.transactions.exec(&self.sender, &command, origin, &adopt)).await;
        } else if matches!(command.class, Class::Connection(_)) || self.subscriptions.is_only_listening() {
            let outcome = Box::pin(self.run_connection_command(&command, origin.seq)).await;
            client.answer(
                origin.seq,
                &outcome.unwrap_or_else(|failure| client.report_failure(origin.seq, &failure)),
            );
        } else {
            let steps = Box::pin(self.run_data_command(&command, origin.seq, tx_state));
            barrier::run(&self.sender, &command, origin, tx_state, steps).await;
        }
        client.is_blocked.set(false);
        if self.transactions.tx_state() == TxState::Alone {
            client.session().share();
        }
    }

    /// Lets Redis judge a new client, and describe a command that the table lacks.
    async fn prepare(&self, command: &mut Command) -> Result<(), Vec<u8>> {
        let client = &self.client;
        match command.class {
            Class::Connection(
                Connection::Auth | Connection::Hello | Connection::Quit | Connection::Reset,
            ) => self.login.refuse_remote().await?,
            _ if operator::is_for_the_sidecar(command) => self.login.admit_operator().await?,
            _ => self.login.admit().await?,
        }
        if command.class != Class::Unknown {
            return Ok(());
        }
        match Box::pin(client.shared.unknown_commands.classify(client.session(), command)).await {
            // A command that Redis would not describe might block, or change the connection.
            Ok(Knowledge::Guessed) if self.transactions.tx_state() == TxState::Alone => self.login.pin(),
            Ok(_) => {}
            Err(failure) => {
                let might_write =
                    Command::with_spec(command.request.clone(), unknown::worst_case(client.session()));
                client.features.note_uncertain_write(&might_write, client.identity().db);
                return Err(client.report_next_failure(&failure));
            }
        }
        Ok(())
    }

    async fn run_data_command(&self, command: &Command, seq: u64, tx_state: TxState) -> Outcome {
        let client = &self.client;
        match command.class {
            Class::Snowshed => return operator::administer(client, command).await,
            _ if operator::asks_only_for_our_info(command) => return operator::info(client, command).await,
            Class::RandomKey => return own_keys::random_key(client, command).await,
            Class::Blocking => {
                barrier::drain(&self.sender, seq).await;
                client.session().dedicate();
                client.is_blocked.set(true);
            }
            _ if client.upstream().is_cluster() && cluster::fans_out(command) => {
                return cluster::fan_out(client, command).await;
            }
            _ => {}
        }
        let destination = client.cache().rules().protected_destination(command);
        if let Some((db, key)) = destination {
            // Redis says what is wrong with the database, and any other failure shows in the command too.
            drop(client.caller.envelopes().clear(db, &[key], Treatment::Purge).await);
        }
        client.caller.execute(command, tx_state).await
    }

    async fn run_connection_command(&self, command: &Command, seq: u64) -> Outcome {
        let Self { client, sender, login, subscriptions, transactions } = self;
        let (request, kind) =
            (&command.request, if let Class::Connection(kind) = command.class { Some(kind) } else { None });
        barrier::drain(sender, seq).await;
        match kind {
            Some(Connection::Quit) => {
                client.close();
                Ok(reply::OK.into())
            }
            _ if subscriptions.is_replica() => subscriptions.relay(request).await,
            Some(Connection::Subscribe(_) | Connection::Unsubscribe(_)) => {
                login.pin();
                subscriptions.change(command).await
            }
            Some(Connection::Reset) if request.arity() == 1 => {
                login.on_own_links(request).await?;
                subscriptions.reset();
                transactions.end();
                Ok(login.reset(seq))
            }
            _ if subscriptions.is_only_listening() => subscriptions.forward(command).await,
            // A redirect would lead the client past the sidecar. Valkey ignores a capability that it does not
            // know, so the client still gets the server's own reply.
            Some(Connection::Capabilities) if request.arity() > 2 => {
                client.ask(&Batch::of(&[request.arg(0), request.arg(1), b"snowshed"])).await
            }
            None
            | Some(Connection::Reset | Connection::Http | Connection::Exec | Connection::Capabilities) => {
                client.forward(command).await
            }
            Some(Connection::Auth) => login.auth(request).await,
            Some(Connection::Hello) => login.hello(request).await,
            Some(Connection::Select) => login.select(request).await,
            Some(kind @ (Connection::SetName | Connection::SetInfo | Connection::GetName)) => {
                login.label(request, kind).await
            }
            Some(Connection::Reply) => login.set_reply_mode(request, seq).await,
            Some(Connection::Tracking) => login.track(request).await,
            Some(Connection::Switch) => login.set_option(request, Connection::Switch).await,
            // Client libraries try this on every new connection, and expect this of most servers.
            Some(Connection::MaintenanceNotices) => Ok(encode::error_reply(format_args!(
                "ERR unknown subcommand '{}'. Try CLIENT HELP.",
                request.arg(1).escape_ascii()
            ))),
            Some(Connection::Multi) => transactions.multi(request).await,
            Some(Connection::Discard) => transactions.discard(command).await,
            Some(Connection::Watch) => Box::pin(transactions.watch.add(command)).await,
            Some(Connection::Unwatch) => transactions.watch.unwatch(command).await,
            Some(Connection::Wait) => {
                // A client that waits once will do so again, and then needs nobody else's connection.
                login.pin();
                wait::for_replicas(client, command).await
            }
            Some(Connection::Monitor) => {
                login.pin();
                subscriptions.monitor(command).await
            }
            Some(Connection::Sync) => {
                login.pin();
                subscriptions.become_replica(request).await
            }
            Some(Connection::ReplicaAck) => Ok(Vec::new()),
            Some(Connection::Interrupt) => interrupt(client, command).await,
            Some(Connection::Pin) if client.upstream().is_cluster() && cluster::is_about_routing(command) => {
                Ok(reply::OK.into())
            }
            Some(Connection::Pin) => {
                login.pin();
                client.forward(command).await
            }
        }
    }

    /// Takes on what a command in a transaction has done to the connection. It may give a reply to use in
    /// place of Redis's.
    fn adopt(&self, command: &Command, reply: &[u8]) -> Option<Vec<u8>> {
        let Class::Connection(kind) = command.class else { return None };
        if reply::is_error(reply) {
            return None;
        }
        self.login.adopt(&command.request, kind);
        match kind {
            Connection::GetName => return Some(self.login.name_reply()),
            Connection::Subscribe(_) | Connection::Unsubscribe(_) | Connection::Monitor => {
                self.subscriptions.adopt(kind, reply)
            }
            Connection::Tracking | Connection::Switch | Connection::Pin => {}
            _ => return None,
        }
        self.login.pin();
        None
    }
}

impl Listener for Dispatcher {
    fn intercept(&self, frame: &[u8], awaited: bool) -> bool {
        self.subscriptions.intercept(frame, awaited)
    }

    fn is_tunnel(&self) -> bool {
        self.subscriptions.is_replica()
    }

    fn has_room(&self) -> bool {
        !self.client.replies.borrow().is_congested()
    }

    fn is_patient(&self) -> bool {
        self.client.is_blocked.get() || self.subscriptions.is_only_listening() || !self.has_room()
    }

    /// The client stays, unless the connection held state that no other could take over.
    fn lost(&self, failure: &Failure) {
        if self.subscriptions.take_loss()
            || self.transactions.is_lost()
            || self.login.has_lost_tracking()
            || failure.locks_out()
        {
            self.client.close();
        }
        self.client.wake();
    }
}

/// Sends a command such as `SCRIPT KILL` on a new connection to database 0. The shared connections are stuck
/// behind the script or a paused write, and a busy Redis refuses `SELECT`.
async fn interrupt(client: &Client, command: &Command) -> Outcome {
    let (upstream, identity) = (client.upstream(), client.identity());
    let (identity, batch) =
        (upstream.identity(&identity.account, 0, identity.resp3), Batch::from(&command.request));
    let nodes = match command.is("shutdown") || !upstream.is_cluster() {
        true => vec![upstream.node_for(None).ok_or_else(|| Failure::not_sent("no primary is known"))?],
        false => upstream.routes().primaries.clone(),
    };
    let mut outcome = Err(Failure::not_sent("no primary is known"));
    for node in nodes {
        let link = identity.private_link(&node);
        outcome = link.call(&batch).await;
        if outcome.as_ref().is_ok_and(|reply| !reply::is_error(reply)) {
            break;
        }
    }
    if command.is("shutdown") && matches!(outcome, Err(Failure::MaybeApplied(_))) {
        // Hanging up is how Redis says that a `SHUTDOWN` has worked.
        client.close();
        return Ok(Vec::new());
    }
    outcome
}
