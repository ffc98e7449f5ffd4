//! What the reply to an `HGET`, `HMGET`, `HGETEX` or `HGETALL` lacks. Hashes have no envelopes.

use smallvec::SmallVec;

use crate::{
    cache::{
        Cache,
        context::{Context, TxState},
    },
    command::Command,
    protect::ttl,
    resp::{
        encode,
        reply::{self, Frames},
    },
};

pub enum Absent<'a> {
    Nothing,
    Hash,
    /// These fields are absent, but others were there.
    Fields(SmallVec<[&'a [u8]; 1]>),
    /// These fields are absent, or else the whole hash is. The reply does not say which.
    AllFields(SmallVec<[&'a [u8]; 1]>),
}

pub fn absent<'a>(command: &'a Command, reply: &[u8]) -> Absent<'a> {
    if command.request.arity() == 2 {
        return if matches!(reply, b"*0\r\n" | b"%0\r\n") { Absent::Hash } else { Absent::Nothing };
    }
    let values = reply::elements(reply).unwrap_or(Frames(reply));
    let nils = command.fields().zip(values).filter(|(_, value)| reply::is_nil(value));
    let fields: SmallVec<_> = nils.map(|(field, _)| field).collect();
    match fields.len() {
        0 => Absent::Nothing,
        count if count == command.fields().count() => Absent::AllFields(fields),
        _ => Absent::Fields(fields),
    }
}

/// What Redis replies when the hash does not exist.
pub fn as_if_absent(command: &Command, resp3: bool) -> Vec<u8> {
    match command.fields().count() {
        0 => (if resp3 { b"%0\r\n" } else { b"*0\r\n" }).into(),
        _ if command.is("hget") => encode::nil(resp3).into(),
        fields => encode::array_reply(&vec![encode::nil(resp3); fields]),
    }
}

/// The reply with a nil in place of each of these fields.
pub fn without_fields(
    command: &Command,
    reply: &[u8],
    is_nil: impl Fn(&[u8]) -> bool,
    resp3: bool,
) -> Vec<u8> {
    if !command.fields().any(&is_nil) {
        return reply.into();
    }
    let Some(values) = reply::elements(reply) else { return encode::nil(resp3).into() };
    let kept = |(field, value)| if is_nil(field) { encode::nil(resp3) } else { value };
    encode::array_reply(&command.fields().zip(values).map(kept).collect::<Vec<_>>())
}

/// Whether the caller of a read that found all its fields may be chosen to refresh the hash, or has been.
pub fn is_due(cache: &Cache, command: &Command, reply: &[u8], context: &Context) -> bool {
    let (rules, key, id) = (cache.rules(), command.key(), cache.key_id(context.db, command.key()));
    let Some(rule) = rules.find(context.db, key).filter(|_| !reply::is_error(reply)) else { return false };
    cache.misses.expects_second_look(id, context.connection)
        || rule.refreshes_early()
            && !reply::bulk(reply).is_some_and(ttl::is_counter)
            && cache.lookup().is_due(rule, id, key, true, context)
            && !cache.misses.refresh.is_promised(id, context.now)
}

/// Counts the read, unless it has missed on a protected key and needs a [`super::Read`].
pub fn is_answered(cache: &Cache, command: &Command, reply: &[u8], context: &Context) -> bool {
    let needs_coordinator = context.tx_state == TxState::Alone
        && cache.rules().find(context.db, command.key()).is_some()
        && (!matches!(absent(command, reply), Absent::Nothing) || is_due(cache, command, reply, context));
    if !needs_coordinator {
        count(cache, command, reply, context);
    }
    !needs_coordinator
}

pub fn count(cache: &Cache, command: &Command, reply: &[u8], context: &Context) {
    let (rules, key, &Context { db, now, .. }) = (cache.rules(), command.key(), context);
    let (rule, absent) = (rules.find(db, key), absent(command, reply));
    let is_miss = matches!(absent, Absent::Hash | Absent::AllFields(_));
    cache.telemetry.see_read(db, key, rule, is_miss);
    let Some(counters) = rule.map(|rule| rule.counters()) else { return };
    if is_miss {
        counters.misses.add_one();
        return counters.fills_awaited.add_one();
    }
    counters.hits.add_one();
    // One field may be one of many entries, and a write of another replaces nothing.
    if command.fields().count() != 1 {
        cache.history.note_hit(cache.key_id(db, key), false, context);
    }
    // A hit would end the lease of the hash's refresh.
    if !cache.misses.refresh.is_due(cache.key_id(db, key), now) {
        cache.misses.note_hit(|| cache.key_id(db, key), now);
    }
    if matches!(absent, Absent::Nothing) {
        command
            .fields()
            .for_each(|field| cache.misses.note_hit(|| cache.history.field_id(db, key, field), now));
    }
}
