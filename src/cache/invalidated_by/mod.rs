//! `invalidated_by`: a value that was written before one of those keys last changed is a miss.
//!
//! A change leaves its time in a key of snowshed's own, which is read along with the rule's values.

use std::{rc::Rc, time::Instant};

use futures_util::future::join_all;

use crate::{
    cache::{
        guard::FollowUp,
        rules::{ActiveRule, ActiveRules},
        scripts::{self, Call},
    },
    command::{Class, Command, KeyEffect},
    protect::{
        envelope::{self, HEADER_LEN, Stored, UnixMillis},
        own_keys::change_name,
    },
    resp::reply::{self, Frames},
    upstream::{Batch, Identity, Lane, Upstream},
};

/// Sidecars read Redis's clock with different errors. A value of unclear age is taken to be outdated.
const CLOCK_MARGIN_MS: u64 = 20;
const VERSION: &str = "1:";

/// The rules whose last change must be known for this command.
#[inline]
pub fn rules_of<'a>(
    rules: &'a ActiveRules,
    db: u32,
    command: &'a Command,
) -> impl Iterator<Item = &'a Rc<ActiveRule>> {
    let is_concerned =
        rules.has_invalidators() && (command.is_read() || matches!(command.class, Class::Set(_)));
    let keys = command.keys().take(if is_concerned { usize::MAX } else { 0 });
    keys.filter_map(move |key| rules.find(db, key).filter(|rule| rule.can_outdate(key)))
}

/// Asks when the command's rules last had a change. If Redis does not say, values stay hits, as they are
/// without snowshed.
pub async fn learn_changes(
    upstream: &Rc<Upstream>,
    identity: &Identity,
    rules: &ActiveRules,
    command: &Command,
) {
    let mut concerned: Vec<_> = rules_of(rules, identity.db, command).collect();
    concerned.sort_unstable_by_key(|rule| rule.index);
    concerned.dedup_by_key(|rule| rule.index);
    let learn = async |(rule, key): (&ActiveRule, &String)| {
        let name = change_name(key.as_bytes());
        let answer =
            upstream.exchange(identity, Lane::Reads, Some(&name), &Batch::of(&[b"GET", &name])).await.ok()?;
        rule.note_change(identity.db, change_time(&answer)?);
        Some(())
    };
    join_all(
        concerned.iter().flat_map(|rule| rule.invalidated_by.iter().map(|key| (&***rule, key))).map(learn),
    )
    .await;
}

/// Removes the outdated values among those that a read has found, so that any kind of fill can replace them.
pub async fn remove_outdated(
    upstream: &Rc<Upstream>,
    identity: &Identity,
    rules: &ActiveRules,
    command: &Command,
    reply: &[u8],
) {
    let values = if command.class == Class::MGet { reply::elements(reply) } else { Some(Frames(reply)) };
    let remove = async |(key, frame): (&[u8], &[u8])| {
        let (rule, stored) = (rules.find(identity.db, key)?, reply::bulk(frame)?);
        let Stored::Wrapped(header, _) = envelope::open(stored) else { return None };
        header.lifetime.filter(|lifetime| rule.is_outdated(identity.db, key, lifetime))?;
        let batch = scripts::REMOVE.batch(Call::Whole, &[key], &[&stored[..HEADER_LEN]]);
        upstream.exchange(identity, Lane::Main, Some(key), &batch).await.ok()
    };
    join_all(command.keys().zip(values.into_iter().flatten()).map(remove)).await;
}

/// Tells the fleet of a write to such a key, before that write is acknowledged.
pub fn follow_up(
    upstream: &Rc<Upstream>,
    identity: &Identity,
    rules: &ActiveRules,
    db: u32,
    command: &Command,
    reply: &[u8],
) -> Option<FollowUp> {
    let (now, mut notices) = (Instant::now(), Vec::new());
    let has_changed = match command.effect(|| upstream.time_at(command.key(), now).0)? {
        _ if reply::is_error(reply) => false,
        KeyEffect::Lookup => false,
        KeyEffect::Add => !reply::is_nil(reply) && reply != b":0\r\n",
        KeyEffect::Store | KeyEffect::Delete | KeyEffect::Unknown => true,
    };
    for key in command.keys().filter(|_| has_changed) {
        let outdated: Vec<_> = rules.invalidated_by(db, key).cloned().collect();
        if !outdated.is_empty() {
            notices.push((change_name(key), outdated));
        }
    }
    if notices.is_empty() {
        return None;
    }
    let (upstream, identity) = (upstream.clone(), upstream.identity(&identity.account, db, false));
    Some(Box::pin(async move {
        for (name, outdated) in notices {
            announce(&upstream, &identity, &name, &outdated).await;
        }
        None
    }))
}

/// Stores a time for the change that is later than any before it. After a burst of changes the stored time is
/// ahead of the clock, and so are the dates of the values written since.
async fn announce(upstream: &Rc<Upstream>, identity: &Identity, name: &[u8], outdated: &[Rc<ActiveRule>]) {
    let ask = async |command: &[&[u8]]| {
        upstream.exchange(identity, Lane::Main, Some(name), &Batch::of(command)).await.unwrap_or_default()
    };
    let stored = change_time(&ask(&[b"GET", name]).await).unwrap_or_default();
    let last = outdated.iter().map(|rule| rule.last_change(identity.db)).fold(stored, UnixMillis::max);
    let time = upstream.time_at(name, Instant::now()).plus(CLOCK_MARGIN_MS).max(last.plus(1));
    outdated.iter().for_each(|rule| rule.note_change(identity.db, time));
    ask(&[b"SET", name, format!("{VERSION}{}", time.0).as_bytes()]).await;
}

fn change_time(frame: &[u8]) -> Option<UnixMillis> {
    str::from_utf8(reply::bulk(frame)?).ok()?.strip_prefix(VERSION)?.parse().ok().map(UnixMillis)
}
