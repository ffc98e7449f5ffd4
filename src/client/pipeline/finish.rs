//! The last steps of every reply off the fast path: envelopes are opened, snowshed's keys left out, its
//! `INFO` section added, and any follow-up started.

use std::time::Instant;

use crate::{
    cache::{Cache, Context, needs_read, purge},
    client::{
        connection::Client,
        features::FollowUp,
        special::{cluster, own_keys},
    },
    command::{Class, Command},
    protect::own_keys::is_own,
    resp::{Request, Sink, encode, reply},
    upstream::IS_A_CLUSTER,
};

pub enum Finished {
    Written,
    /// The reply is written, but may not go out before the follow-up, which can replace it.
    Pending(FollowUp),
    /// Nothing is written: the read has missed on a protected key.
    Missed,
}

/// Counts a script, or a read of another type, that has found nothing under a rule. No lease covers such a
/// miss.
#[inline]
fn note_unprotected_miss(cache: &Cache, command: &Command, reply: &[u8], context: &Context) {
    if (reply::is_nil(reply) || matches!(reply, b"*0\r\n" | b"%0\r\n" | b"~0\r\n"))
        && (command.class == Class::Script
            || matches!(command.class, Class::Typed | Class::Hash(_)) && !command.writes)
        && let Some(key) = command.keys().next()
        && let Some(rule) = cache.rules().find(context.db, key)
    {
        cache.misses.note_unprotected(rule, key, context.now);
    }
}

/// Appends the client's reply to `out`, which need not copy a large value.
#[inline]
pub fn relay(
    client: &Client,
    command: &Command,
    reply: &[u8],
    context: &Context,
    out: &mut impl Sink,
) -> Finished {
    let cache = client.cache();
    if needs_read(cache, command, reply, context) {
        return Finished::Missed;
    } else if !command.is_read() || reply::is_error(reply) {
        out.extend_from_slice(amend(client, command, reply, context).as_deref().unwrap_or(reply));
        note_unprotected_miss(cache, command, reply, context);
    } else if !cache.lookup().open(command, reply, context, out) {
        return Finished::Missed;
    }
    Finished::Written
}

/// Relays the reply, shows it to the samplers, and starts any follow-up.
pub fn finish(
    client: &Client,
    command: &Command,
    reply: &[u8],
    context: &Context,
    out: &mut Vec<u8>,
) -> Finished {
    let start = out.len();
    if let Finished::Missed = relay(client, command, reply, context, out) {
        return Finished::Missed;
    }
    client.features.sample(command, &out[start..], context);
    client.features.follow_up(command, reply, context).map_or(Finished::Written, Finished::Pending)
}

#[inline]
fn amend(client: &Client, command: &Command, reply: &[u8], context: &Context) -> Option<Vec<u8>> {
    let resp3 = context.resp3;
    let void_leases = |_: &Vec<u8>| purge::void_listed_leases(&client.caller, command, reply, context.db);
    match command.class {
        _ if reply::is_error(reply) => explain(client, reply),
        Class::Keys => own_keys::without_own_keys(reply).inspect(void_leases),
        Class::Scan => own_keys::scan_without_own_keys(reply).inspect(void_leases),
        Class::RandomKey => reply::bulk(reply).is_some_and(is_own).then(|| encode::nil(resp3).into()),
        Class::Info => with_own_section(client, &command.request, reply, resp3),
        Class::Plain if command.is("cluster") && client.upstream().is_cluster() => {
            cluster::as_the_only_node(client, &command.request, resp3)
        }
        Class::Plain if command.is("acl") => {
            client.cache().forget_permissions();
            None
        }
        _ => client.features.acknowledgement(command, reply),
    }
}

fn explain(client: &Client, error: &[u8]) -> Option<Vec<u8>> {
    if reply::has_code(error, "READONLY") {
        client.upstream().router.recheck_soon();
    } else if reply::has_code(error, "NOPERM") && reply::mentions(error, "'info'") {
        client.identity().account.rights.may_see_info.set(false);
    }
    // A client that followed this would bypass the sidecar.
    let is_moved = reply::has_code(error, "MOVED") && !client.upstream().is_cluster();
    if is_moved && client.shared.cluster_warning.allows(Instant::now()) {
        tracing::error!("{IS_A_CLUSTER}");
    }
    is_moved.then(|| encode::error_reply(format_args!("ERR snowshed: {IS_A_CLUSTER}")))
}

fn with_own_section(client: &Client, request: &Request, reply: &[u8], resp3: bool) -> Option<Vec<u8>> {
    client.identity().account.rights.may_see_info.set(true);
    let sections = reply::text(reply).filter(|_| {
        asks_for(request, &["snowshed", "default", "all", "everything"]) || request.arity() == 1
    })?;
    let gap = if sections.is_empty() { "" } else { "\r\n" };
    Some(encode::text_reply(
        &[sections, gap.as_bytes(), client.shared.console.info().as_bytes()].concat(),
        resp3,
    ))
}

fn asks_for(info: &Request, sections: &[&str]) -> bool {
    (1..info.arity()).any(|at| sections.iter().any(|section| info.arg_is(at, section)))
}
