//! `SNOWSHED INSPECT`: everything that snowshed knows about one key, except its value.

use std::time::Instant;

use super::info::as_field_value;
use crate::{
    cache::{Caller, invalidated_by},
    command::Command,
    protect::{
        coordinator::{Record, Seen},
        envelope::{self, FOR_EVER_MS, Freshness, Header, Stored, UnixMillis},
        own_keys,
        rules::Coverage,
        shape::shape_of,
    },
    resp::{Request, encode, reply},
    upstream::{Batch, Failure, Lane},
};

pub async fn describe(caller: &Caller, key: &[u8]) -> Result<Vec<u8>, Failure> {
    let (cache, identity) = (&caller.cache, caller.session.identity());
    let ask = async |question: &[&[u8]]| {
        cache.upstream.exchange(&identity, Lane::Reads, Some(key), &Batch::of(question)).await
    };
    let real_ttl = ask(&[b"PTTL", key]).await?;
    let Some(real_ms) = reply::integer(&real_ttl) else { return Ok(real_ttl) };
    let start = ask(&[b"GETRANGE", key, b"0", (envelope::HEADER_LEN - 1).to_string().as_bytes()]).await?;
    let lease = ask(&[b"GET", &own_keys::lease_name(key, cache.upstream.is_cluster())]).await?;
    let (rules, read) = (cache.rules().clone(), Command::new(Request::new(b"GET", [key])));
    invalidated_by::learn_changes(&cache.upstream, &identity, &rules, &read).await;
    let is_outdated =
        |it| rules.find(identity.db, key).is_some_and(|rule| rule.is_outdated(identity.db, key, &it));

    let now = Instant::now();
    let time = cache.upstream.time_at(key, now);
    let flight =
        cache.misses.coordinator().flight(cache.key_id(identity.db, key)).filter(|flight| flight.is_leased);
    let (state, logical_ms) = match reply::bulk(&start).map(envelope::open) {
        _ if real_ms == -2 => ("absent", real_ms),
        Some(Stored::Wrapped(header, _)) if header.lifetime.is_some_and(is_outdated) => ("outdated", -2),
        Some(Stored::Wrapped(header, _)) => age(header, real_ms, time),
        Some(Stored::Unreadable) => ("written by a later snowshed", real_ms),
        _ => ("plain", real_ms),
    };
    let lease = match reply::bulk(&lease).map(Seen::decode) {
        Some(Seen::Taken(Record { started, length_ms, .. })) => {
            format!("taken {} ms ago, for {length_ms} ms", time.since(started))
        }
        Some(Seen::Unknown) => "written by a later snowshed".into(),
        Some(Seen::Void) => "void: the key was deleted during it".into(),
        _ if flight.is_some() => "taken on this sidecar only".into(),
        _ => "none".into(),
    };
    let mut shape = Vec::new();
    shape_of(key, &mut shape);
    let lines = [
        ("rule", rule_of(cache.rules().set.coverage(identity.db, key))),
        ("shape", as_field_value(&shape).to_string()),
        ("state", state.into()),
        ("logical_ttl_ms", logical_ms.to_string()),
        ("real_ttl_ms", real_ms.to_string()),
        ("lease", lease),
        ("held_here", flight.map_or(0, |flight| flight.held).to_string()),
    ];
    let fields = lines.map(|(name, value)| (name, encode::bulk_reply(value.as_bytes())));
    Ok(encode::map_reply(&fields, identity.resp3))
}

/// Returns the state of a value in an envelope, and its logical TTL in milliseconds.
fn age(header: Header, real_ms: i64, time: UnixMillis) -> (&'static str, i64) {
    let Some(lifetime) = header.lifetime else { return ("plain", real_ms) };
    match lifetime.freshness(time) {
        Freshness::Fresh if lifetime.ttl_ms == FOR_EVER_MS => ("fresh", real_ms),
        Freshness::Fresh => ("fresh", lifetime.expire_at.since(time) as i64),
        Freshness::Stale => ("stale", -2),
        Freshness::Expired => ("expired", -2),
    }
}

fn rule_of(coverage: Coverage) -> String {
    match coverage {
        Coverage::Protected(rule) => rule.name.clone(),
        Coverage::NoMatch => "none: no rule matches".into(),
        Coverage::Excepted(rule) => format!("none: rule {} has it under `except`", rule.name),
        Coverage::SensitiveWord(rule, word) => {
            format!("none: it has the word '{word}', which the pattern of rule {} lacks", rule.name)
        }
    }
}
