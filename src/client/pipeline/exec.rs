//! Turns Redis's replies to a transaction into the client's. Each queued command went with its plan, so
//! `EXEC`'s reply is folded and finished part by part.

use std::{rc::Rc, time::Instant};

use super::finish::{Finished, finish};
use crate::{
    cache::{Context, Folded, Group, Part, Queue, Queued, TxState, withheld},
    client::{
        connection::Client,
        features,
        replies::pending::{Pending, WholeTransaction},
    },
    command::Command,
    resp::{
        encode,
        reply::{self, Frames},
    },
    upstream::{Batch, Failure, Lane, Link, Redirect},
};

/// After `EXEC` has been refused with one of these, Redis is known to have ended the transaction.
const ENDING_ERRORS: [&str; 6] = ["EXECABORT", "MOVED", "ASK", "TRYAGAIN", "CROSSSLOT", "CLUSTERDOWN"];

/// Sees each command of a transaction with its result, and may give another result in its place.
pub type Adopt<'a> = &'a dyn Fn(&Command, &[u8]) -> Option<Vec<u8>>;

/// The reply to an `EXEC` whose watched keys may have changed.
pub fn broken_watch(client: &Client) -> &'static [u8] {
    if client.session().current().resp3 { b"_\r\n" } else { b"*-1\r\n" }
}

/// Sends a transaction wherever a Cluster directs it. If Redis refused the `MULTI`, the commands would run one
/// by one, and those before a redirect twice. So an empty transaction is tried first.
pub async fn follow_redirects(
    client: &Client,
    key: Option<&[u8]>,
    batch: &Batch,
    writes: bool,
) -> Result<(Vec<u8>, Rc<Link>), Failure> {
    try_empty(client, key).await?;
    client.session().exchange_via(key, batch, writes).await
}

/// Fails with Redis's refusal if the client may not open a transaction on this key's server.
pub async fn try_empty(client: &Client, key: Option<&[u8]>) -> Result<(), Failure> {
    let replies = client
        .session()
        .ask_on_shared_link(Lane::Reads, key, &Batch::of(&[b"MULTI"]).and(&[b"EXEC"]))
        .await?;
    match Frames(&replies).take_frames(1) {
        reply::OK => Ok(()),
        refusal => Err(Failure::Refused(refusal.into())),
    }
}

/// Answers a transaction that was sent in one piece, unless it has missed. It then gives the reads to hold.
pub fn conclude_whole(
    client: &Rc<Client>,
    pending: &Pending,
    WholeTransaction { queue, batch, link, .. }: &WholeTransaction,
    frames: &[u8],
    now: Instant,
) -> Option<Group> {
    let (seq, mut rest) = (pending.origin.seq, Frames(frames));
    let (opening, queued, closing) = (rest.take_frames(1), rest.take_frames(batch.frames - 2), rest.0);
    let context = Context { sent: pending.sent, ..client.caller.context(TxState::Queued, now) };
    if opening != reply::OK {
        // Redis has run the commands one by one, as it would have for the client itself. A watch outlives that.
        link.mark_dirty();
        client.answer(seq - 1, opening);
        let results = queue.fold(&client.caller, Frames(queued), context);
        answer(client, queue, &results, (seq, Vec::new(), closing), context, &|_, _| None);
        return None;
    } else if reply::is_error(closing) && !ENDING_ERRORS.iter().any(|code| reply::has_code(closing, code)) {
        // The connection may still be in the transaction, as it is if `EXEC` has been renamed.
        client.shared.is_exec_unreliable.set(true);
        link.close("it may be stuck in a transaction");
    }
    let is_moved = pending.tx_state == TxState::Watching && Redirect::find(frames, None).is_some();
    client.replies.borrow_mut().fill(seq - 1, Some(now), |out| {
        out.extend_from_slice(opening);
        queue.visit_own_frames(Frames(queued), |own| {
            out.extend_from_slice(if is_moved { b"+QUEUED\r\n" } else { own })
        });
        true
    });
    let is_repeatable = pending.tx_state == TxState::Alone && queue.only_reads();
    let closing = if is_moved { broken_watch(client) } else { closing };
    conclude(client, queue, closing, seq, Context { is_repeatable, ..context }, &|_, _| None)
}

/// Answers a transaction that was sent in one piece and got no reply.
pub async fn fail(client: &Client, transaction: &WholeTransaction, seq: u64, failure: &Failure) {
    for command in transaction.queue.commands() {
        let context = client.caller.context(TxState::Queued, Instant::now());
        client.caller.completion().count_failed_read(command);
        drop(client.caller.completion().recover(command, context, failure.clone()).await);
    }
    client.order.borrow_mut().unanswered_reads -= usize::from(transaction.may_be_held);
    let error = client.report_failure(seq - 1, failure);
    client.answer(seq - 1, &[reply::OK, &error.repeat(transaction.queue.entries().len())].concat());
    client.answer(seq, &error);
}

/// Answers the `EXEC` in place `seq`, unless the transaction has missed. It then gives the reads to hold.
/// One `context` serves all commands, or a value could expire between its `TTL` and its `GET`.
pub fn conclude(
    client: &Rc<Client>,
    queue: &Queue,
    reply: &[u8],
    seq: u64,
    context: Context,
    adopt: Adopt,
) -> Option<Group> {
    let Some(results) = reply::elements(reply) else {
        client.answer(seq, reply);
        return None;
    };
    let results = queue.fold(&client.caller, results, context);
    if context.is_repeatable
        && let Some(group) = as_missed_read(client, queue, &results, seq)
    {
        return Some(group);
    }
    let changes_nothing = || queue.commands().all(|it| !it.writes && !it.positions.is_empty());
    if results.iter().any(|result| result.reply().is_none()) && changes_nothing() {
        // An envelope has come since the keys were checked. The reply is the one that the check would have given.
        client.answer(seq, &withheld());
    } else {
        let mut header = Vec::with_capacity(reply.len());
        encode::array(&mut header, results.len());
        answer(client, queue, &results, (seq, header, b""), context, adopt);
    }
    None
}

/// A transaction that only reads can be run again, and so can wait for a fill like any read.
fn as_missed_read(client: &Client, queue: &Queue, results: &[Folded], seq: u64) -> Option<Group> {
    let (cache, context) = (client.cache(), client.caller.context(TxState::Alone, Instant::now()));
    queue.keys().find(|key| cache.rules().find(context.db, key).is_some())?;
    let part = |(command, result): (&Command, &Folded)| {
        Some(Part { command: command.clone(), seq, reply: result.reply()?.into() })
    };
    let parts = queue.commands().zip(results).map(part).collect::<Option<_>>()?;
    Some(Group { parts, is_transaction: true }).filter(|group| group.has_missed(cache, &context))
}

/// Fills the entry `seq` with the finished results, between `out` and `tail`, once any follow-ups are done.
fn answer(
    client: &Rc<Client>,
    queue: &Queue,
    results: &[Folded],
    (seq, mut out, tail): (u64, Vec<u8>, &[u8]),
    context: Context,
    adopt: Adopt,
) {
    let mut follow_ups = Vec::new();
    for (Queued { command, db, .. }, result) in queue.entries().iter().zip(results) {
        let replaced = result.reply().map_or_else(|| Some(withheld()), |reply| adopt(command, reply));
        let reply = replaced.as_deref().or(result.reply()).unwrap_or_default();
        let (context, start) = (Context { db: *db, ..context }, out.len());
        client.caller.completion().settle(command, reply, &context, context.sent);
        if let Finished::Pending(follow_up) = finish(client, command, reply, &context, &mut out) {
            follow_ups.push((start..out.len(), follow_up));
        }
    }
    out.extend_from_slice(tail);
    if follow_ups.is_empty() {
        return client.answer(seq, &out);
    }
    let client = client.clone();
    tokio::task::spawn_local(async move {
        client.answer(seq, &features::amend(out, follow_ups).await);
        client.write_or_wake();
    });
}
