//! The steps that a client's later commands wait for: letting the wire fall quiet, sending again what was set
//! back, and running a command that takes more than one round trip.

use std::{rc::Rc, time::Instant};

use futures_util::future::join;

use super::{exec, send::Sender};
use crate::{
    cache::{Context, TxState},
    client::{
        connection::Outcome,
        replies::{
            Setback,
            pending::{Pending, WholeTransaction},
        },
        special::operator::info_from_memory,
        task::start_now,
    },
    command::Command,
    protect::coordinator::Origin,
    upstream::{Failure, Node},
};

/// Waits until nothing is on the wire, and finishes what was set back. Held reads stay held.
pub async fn quiet(sender: &Sender) {
    let (client, replies) = (&sender.client, &sender.client.replies);
    loop {
        client.until(|| replies.borrow().is_quiet() && client.features.are_up_to_date()).await;
        resend_recalled(sender, Instant::now());
        sender.receiver.is_retrying.set(replies.borrow().on_the_wire() > 0);
        if sender.receiver.is_retrying.get() {
            continue;
        }
        let Some((pending, setback)) = replies.borrow_mut().take_unfinished() else { return };
        Box::pin(retry(sender, pending, setback)).await;
    }
}

/// Waits until every command before `seq` has been answered. Held reads are answered at once.
pub async fn drain(sender: &Sender, seq: u64) {
    sender.overtake_all_reads(seq);
    quiet(sender).await;
    sender.client.until(|| sender.client.replies.borrow().sent() == seq).await;
}

/// Runs the `steps` of a barrier command that has its reply entry, and goes on with its reply as with any other.
pub async fn run(
    sender: &Sender,
    command: &Command,
    origin: Origin,
    tx_state: TxState,
    steps: impl Future<Output = Outcome>,
) {
    let (sent, received) = (Instant::now(), sender.client.caller.received.get());
    sender.note_sending(command, origin);
    let outcome = steps.await;
    sender.client.features.note_changes_learned(command, received);
    conclude(sender, command, origin, tx_state, sent, outcome);
}

/// Runs a command that spans a Cluster's slots, while later commands on other keys go on. Gives the command
/// back if it has to be a barrier command.
pub fn run_split(sender: &Rc<Sender>, command: Command, origin: Origin, now: Instant) -> Option<Command> {
    if !sender.open_split(&command, origin, now) {
        return Some(command);
    }
    let sender = sender.clone();
    start_now(async move {
        let outcome = sender.client.caller.execute(&command, TxState::Alone).await;
        sender.close_split(&command, origin.seq, outcome.as_ref().map_or(0, Vec::len));
        conclude(&sender, &command, origin, TxState::Alone, now, outcome);
        sender.client.wake();
    });
    None
}

fn conclude(
    sender: &Sender,
    command: &Command,
    origin: Origin,
    tx_state: TxState,
    sent: Instant,
    outcome: Outcome,
) {
    let client = &sender.client;
    if outcome.as_ref().map_or(true, |reply| Node::is_outage_reply(reply)) {
        client.caller.completion().count_failed_read(command);
    }
    let reply = outcome.unwrap_or_else(|failure| {
        info_from_memory(client, command).unwrap_or_else(|| client.report_failure(origin.seq, &failure))
    });
    let context = Context { sent, ..client.caller.context(tx_state, Instant::now()) };
    sender.receiver.conclude(command, origin, &reply, &context);
}

/// Recalled reads go again together, or a pipeline would take a round trip for each.
fn resend_recalled(sender: &Sender, now: Instant) {
    let replies = &sender.client.replies;
    let next = || replies.borrow_mut().take_recalled();
    while let Some(pending) = next() {
        if let Some(unsent) = sender.resend(pending, now) {
            return replies.borrow_mut().set_back(unsent, Setback::Recalled);
        }
    }
}

async fn retry(sender: &Sender, mut pending: Box<Pending>, setback: Setback) {
    let (client, caller) = (&sender.client, &sender.client.caller);
    let failure = match setback {
        // The client has lost an earlier command, and may send both again on a new connection.
        _ if client.replies.borrow().is_cut_off(pending.origin.seq) => {
            Some(Failure::MaybeApplied("an earlier command was lost".into()))
        }
        // Any node of a Cluster can answer a `PING`.
        Setback::Failed(_) if client.upstream().is_cluster() && pending.command.is("ping") => None,
        Setback::Failed(failure)
            if !client.upstream().redirects.can_try_elsewhere(pending.keys().next(), &failure) =>
        {
            Some(failure)
        }
        _ => None,
    };
    if let Some(transaction) = pending.transaction.take() {
        return retry_transaction(sender, &pending, *transaction, failure).await;
    }
    let Pending { command, origin, tx_state, sent, .. } = *pending;
    let outcome = match failure {
        Some(failure) => {
            caller.completion().recover(&command, caller.context(tx_state, Instant::now()), failure).await
        }
        None => caller.execute(&command, tx_state).await,
    };
    conclude(sender, &command, origin, tx_state, sent, outcome);
}

/// Sends a whole transaction again, unless it has a `failure` to report. Without one, Redis has run none of
/// it, or it only reads.
async fn retry_transaction(
    sender: &Sender,
    pending: &Pending,
    mut transaction: WholeTransaction,
    failure: Option<Failure>,
) {
    let (client, WholeTransaction { queue, batch, .. }) = (&sender.client, &transaction);
    let outcome = match failure {
        Some(failure) => Err(failure),
        None if pending.tx_state == TxState::Watching => Err(Failure::not_sent("the watch was lost")),
        None => {
            // Any voids and marks in front of the transaction were redirected with it, or it has met an
            // envelope. If its keys cannot be readied, it gets Redis's own errors.
            drop(join(queue.void_leases(&client.caller), queue.prepare(&client.caller)).await);
            exec::follow_redirects(client, queue.keys().next(), batch, !pending.footprint.is_repeatable).await
        }
    };
    match outcome {
        Ok((frames, link)) => {
            transaction.link = link;
            sender.receiver.conclude_transaction(pending, &transaction, &frames, Instant::now());
        }
        Err(failure) => exec::fail(client, &transaction, pending.origin.seq, &failure).await,
    }
}
