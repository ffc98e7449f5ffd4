//! What must be done after Redis has answered a command, and before its client hears of it.
//!
//! The client's later commands are not kept waiting, and a write that Redis refuses adds nothing.

use std::{ops::Range, rc::Rc, time::Duration};

use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, join_all, ready},
};
use tokio::{task::spawn_local, time::timeout};

use super::{
    Filter, Guard,
    marker::{self, MarkerLimit},
};
use crate::{
    cache::{context::Context, rules::ActiveRules},
    command::{Class, Command},
    protect::guard::only_moves_expiry,
    resp::{encode, reply},
    upstream::{Access, Session},
};

/// After this time the client gets its reply, and the work goes on without it.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Gives the reply to send in place of Redis's, if any.
pub type FollowUp = LocalBoxFuture<'static, Option<Vec<u8>>>;

/// The reply to a transaction, once each follow-up has had its say about its own part.
pub async fn amend(reply: Vec<u8>, follow_ups: Vec<(Range<usize>, FollowUp)>) -> Vec<u8> {
    if follow_ups.is_empty() {
        return reply;
    }
    let (mut amended, mut copied) = (Vec::new(), 0);
    for (part, follow_up) in follow_ups {
        if let Some(replacement) = follow_up.await {
            amended.extend_from_slice(&reply[copied..part.start]);
            amended.extend(replacement);
            copied = part.end;
        }
    }
    amended.extend_from_slice(&reply[copied..]);
    amended
}

/// Starts whatever the guard must do after this reply. It starts now, to keep the order of the commands.
pub fn follow_up(
    guard: &Guard,
    rules: &ActiveRules,
    session: &Session,
    command: &Command,
    reply: &[u8],
    context: &Context,
) -> Option<FollowUp> {
    if command.class == Class::Bloom {
        // The reply is to a substitute command, which asked only for permission.
        let is_permitted = !reply::is_error(reply) || reply::has_code(reply, "WRONGTYPE");
        let filter = guard.named(command.key()).filter(|_| is_permitted)?;
        return Some(answer_for(&filter, command, context.resp3));
    }
    // A script that fails keeps what it had written by then.
    if reply::is_error(reply) && !(command.class == Class::Script && reply::mentions(reply, " script: ")) {
        return None;
    }
    let mut work: Vec<_> = ids_shown_by(guard, rules, command, context)
        .iter()
        .map(|(filter, ids)| filter.add(ids).map(drop).boxed_local())
        .collect();
    let upstream = &session.upstream;
    let mut limits = Vec::new();
    let is_denied =
        |key| session.current().account.permissions.allows(Access::Script, key, context.now) == Some(false);
    if !context.capabilities.write.is_some_and(|capabilities| capabilities.scripts)
        || command.keys().any(is_denied)
    {
        limits
            .extend(marker::limits(rules, context.db, command).into_iter().map(|limit| (context.db, limit)));
    }
    // A script that goes with the command runs in the wrong database for this key.
    limits.extend(command.destination().and_then(|(db, key)| Some((db, MarkerLimit::of(rules, db, key)?))));
    for (db, limit) in limits {
        let writer = upstream.identity(&session.current().account, db, context.resp3);
        work.push(spawn_local(limit.apply(upstream.clone(), writer)).map(drop).boxed_local());
    }
    (!work.is_empty()).then(|| timeout(TIMEOUT, join_all(work)).map(|_| None).boxed_local())
}

/// The ids whose rows may exist, by filter. Counts the refusals that a value shows to be wrong.
fn ids_shown_by<'c>(
    guard: &Guard,
    rules: &ActiveRules,
    command: &'c Command,
    context: &Context,
) -> Vec<(Rc<Filter>, Vec<&'c [u8]>)> {
    let mut values = command.stored_values();
    let mut shown: Vec<(Rc<Filter>, Vec<_>)> = Vec::new();
    let keys = command.keys().map(|key| (context.db, key)).chain(command.destination());
    for (db, key) in keys.filter(|_| !only_moves_expiry(command)) {
        let value = values.next().map(|(_, value)| value);
        let Some(rule) = rules.find(db, key).filter(|rule| rule.absence.is_some()) else {
            continue;
        };
        let spared = guard.spared.borrow_mut().take(guard.key_id(db, key), context.now);
        if value.is_some_and(|value| rule.is_marker(value)) {
            continue;
        } else if let Some(times) = value.and(spared) {
            (0..times).for_each(|_| rule.counters().refusals_wrong.add_one());
        }
        let Some((filter, id)) = guard.place_of(rule, key) else { continue };
        match shown.iter_mut().find(|(known, _)| Rc::ptr_eq(known, &filter)) {
            Some((_, ids)) => ids.push(id),
            None => shown.push((filter, vec![id])),
        }
    }
    shown
}

/// Replies to `BF.ADD`, `BF.MADD`, `BF.EXISTS` and `BF.MEXISTS` as RedisBloom does.
fn answer_for(filter: &Rc<Filter>, command: &Command, resp3: bool) -> FollowUp {
    let ids: Vec<_> = command.request.args_from(2).collect();
    let takes_many = command.is("bf.madd") || command.is("bf.mexists");
    if ids.is_empty() || ids.len() > 1 && !takes_many {
        let name = command.request.arg(0).to_ascii_lowercase();
        let error = format!("ERR wrong number of arguments for '{}' command", name.escape_ascii());
        return ready(Some(encode::error_reply(error))).boxed_local();
    }
    let encode_flags = move |flags: Vec<bool>| {
        let [no, yes] = if resp3 { [b"#f\r\n", b"#t\r\n"] } else { [b":0\r\n", b":1\r\n"] };
        let frames: Vec<_> = flags.into_iter().map(|flag| if flag { yes } else { no }).collect();
        if takes_many {
            encode::array_reply(&frames)
        } else {
            frames.into_iter().flatten().copied().collect()
        }
    };
    if !command.writes {
        let exist = |lacking: Vec<bool>| lacking.into_iter().map(|lacks| !lacks).collect();
        return filter.lacks(&ids).map(exist).map(encode_flags).map(Some).boxed_local();
    }
    let adding = timeout(TIMEOUT * 5, filter.add(&ids));
    Box::pin(async move {
        Some(match adding.await {
            Ok(Ok(added)) => added.map_or_else(|refusal| refusal, encode_flags),
            _ => encode::error_reply("ERR snowshed: Redis has not confirmed the addition; send it again"),
        })
    })
}
