//! Tells the coordinator what a write has done to each of its keys.

use std::time::Instant;

use crate::{
    cache::{Cache, context::Context, fence},
    command::{Class, Command, KeyEffect},
    protect::{
        coordinator::{Effect, Event, Origin},
        recent::KeyId,
    },
    resp::reply,
    stats::RedisEvent,
};

/// The errors with which Redis refuses a write that is sound in itself, apart from `OOM`.
const REFUSALS: [&str; 4] = ["READONLY", "MISCONF", "NOREPLICAS", "NOPERM"];

/// Takes in Redis's reply to a write that was sent at `sent`.
pub fn note_write(cache: &Cache, command: &Command, reply: &[u8], context: &Context, sent: Instant) {
    let &Context { connection, db, now, .. } = context;
    let ids = subjects(cache, command, db);
    let intended = command.effect(|| cache.upstream.time_at(command.key(), now).0);
    if matches!(intended, Some(KeyEffect::Store | KeyEffect::Add)) && reply::is_error(reply) {
        let causes =
            [("OOM", RedisEvent::Full)].into_iter().chain(REFUSALS.map(|code| (code, RedisEvent::Refusing)));
        causes
            .filter(|(code, _)| reply::has_code(reply, code))
            .for_each(|(_, it)| cache.telemetry.redis_events.note(it));
    }
    let effect = match intended {
        _ if reply::has_code(reply, "NOPERM") || reply::has_code(reply, "ERR") => return,
        // A fill that Redis has no room for is not worth waiting for.
        Some(KeyEffect::Store) if reply::is_error(reply) => Effect::Refused,
        _ if reply::is_error(reply) => return,
        _ if command.class == Class::Flush => return note_flush(cache, command, db, sent),
        None | Some(KeyEffect::Lookup) => return,
        Some(KeyEffect::Store | KeyEffect::Add) if reply == fence::DROPPED => {
            if command.positions.len() > 1 {
                return ids.for_each(|id| {
                    cache.misses.note_unknown_write(id, connection, sent, Some(Effect::Fenced))
                });
            }
            Effect::Fenced
        }
        Some(KeyEffect::Delete) => Effect::Deleted,
        Some(KeyEffect::Store) => Effect::Stored,
        Some(KeyEffect::Add) if command.positions.len() == 1 || reply == b":1\r\n" => Effect::Stored,
        Some(KeyEffect::Add | KeyEffect::Unknown) => {
            let otherwise = (command.class == Class::Script).then_some(Effect::Deleted);
            return ids.for_each(|id| cache.misses.note_unknown_write(id, connection, sent, otherwise));
        }
    };
    ids.for_each(|id| cache.misses.note_write(id, connection, sent, effect, now));
}

/// Takes in a write that got no reply. It may have been a fill, which nobody should wait for any longer.
pub fn note_lost_write(cache: &Cache, command: &Command, context: &Context) {
    for id in subjects(cache, command, context.db).filter(|_| command.writes) {
        cache.misses.note_write(id, context.connection, context.now, Effect::Deleted, context.now);
    }
}

fn subjects(cache: &Cache, command: &Command, db: u32) -> impl Iterator<Item = KeyId> {
    let fields = command.fields().map(move |field| cache.history.field_id(db, command.key(), field));
    command.keys().map(move |key| cache.key_id(db, key)).chain(fields)
}

fn note_flush(cache: &Cache, command: &Command, db: u32, sent: Instant) {
    cache.upstream.counters.flushes.add_one();
    cache.fence.note_flush(Instant::now());
    cache.telemetry.redis_events.note(RedisEvent::Flush);
    tracing::warn!(
        "a client ran {}; `SNOWSHED EXPIRE pattern OVER seconds` refreshes keys without emptying the cache",
        command.request.arg(0).to_ascii_uppercase().escape_ascii()
    );
    cache.misses.handle(Event::Flushed { db: command.is("flushdb").then_some(db), sent }, Instant::now());
}

/// Whether this write, arriving behind held reads of its key, is the fill that they wait for.
pub fn is_awaited_fill(
    cache: &Cache,
    command: &Command,
    db: u32,
    key: &[u8],
    origin: Origin,
    replies_sent: u64,
) -> bool {
    let is_fill = match command.effect(|| 0) {
        // The second half of a fill, which changes no value.
        None if matches!(command.class, Class::Expire(_)) => return true,
        Some(KeyEffect::Add) => cache.rules().find(db, key).is_some_and(|rule| rule.fill_nx),
        effect => effect == Some(KeyEffect::Store) || command.class == Class::Script,
    };
    let fields = command.fields().map(|field| cache.history.field_id(db, key, field));
    let nil_on = |subject| cache.misses.coordinator().nil_on(subject, origin.connection);
    is_fill && fields.chain([cache.key_id(db, key)]).filter_map(nil_on).any(|nil| nil.seq < replies_sent)
}
