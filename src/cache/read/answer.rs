//! Writes the replies of a group that missed.

use std::time::Instant;

use smallvec::SmallVec;

use super::{
    group::{Group, HashExistence, MissedSubjects, Part},
    hashes,
    lookup::{Found, Item},
};
use crate::{
    cache::{Cache, context::Context, plan::fold::as_if_absent, rules::ActiveRules},
    command::{Class, HashOp, Inspect},
    protect::recent::{KeyId, KeyMap},
    resp::{encode, reply},
};

/// What a miss gets instead of a nil.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Substitute {
    /// The old value.
    Stale,
    Fallback,
    /// The application's "not found" marker.
    Marker,
    /// An error that gives this reason.
    Error(&'static str),
}

pub struct Answer<'a> {
    pub cache: &'a Cache,
    pub rules: &'a ActiveRules,
    pub hashes: &'a HashExistence,
    pub substitutes: &'a KeyMap<Substitute>,
    /// The subjects that are nil even if they have a value by now, sorted.
    pub nils: &'a [KeyId],
    /// The subjects whose fills will pass unnoticed, sorted.
    pub unleased: &'a [KeyId],
    pub context: &'a Context,
}

/// What the reader of a key that missed or was due is given.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Got {
    Nil,
    /// A string of this length.
    String(usize),
    Hash,
}

type Given = KeyMap<Got>;

impl Answer<'_> {
    /// A reply for each part. Those that describe a key are made to agree with what its reader got.
    pub fn replies(&self, group: &Group) -> SmallVec<[Vec<u8>; 1]> {
        let mut given = (group.parts.len() > 1).then(Given::default);
        let mut replies: SmallVec<[_; 1]> =
            group.parts.iter().map(|part| self.reply(part, &mut given)).collect();
        for (part, reply) in group.parts.iter().zip(&mut replies) {
            if let Class::Inspect(what) = part.command.class
                && let Some(given) = given.as_ref().filter(|_| part.command.positions.len() == 1)
                && let Some(&got) = given.get(&self.id(part.command.key()))
                && !reply::is_error(reply)
                && let Some(agreeing) = agree(what, reply, got, self.context.resp3)
            {
                *reply = agreeing;
            }
        }
        replies
    }

    fn id(&self, key: &[u8]) -> KeyId {
        self.cache.key_id(self.context.db, key)
    }

    fn reply(&self, part: &Part, given: &mut Option<Given>) -> Vec<u8> {
        let (&Self { cache, rules, context, .. }, Part { command, reply, .. }) = (self, part);
        if let Some(error) = self.error(part) {
            return error;
        } else if command.class == Class::Hash(HashOp::Lookup) && !reply::is_error(reply) {
            return self.reply_from_hash(part, given);
        }
        let items = match command.is_read().then(|| cache.lookup().look(rules, command, reply, context)) {
            None => return reply.clone(),
            Some(Err(error)) => return error.reply(),
            Some(Ok(items)) => items,
        };
        let mut out = Vec::with_capacity(reply.len());
        if command.class == Class::MGet {
            encode::array(&mut out, items.len());
        }
        for item in &items {
            let got = self.write_item(*item, &mut out);
            // To an `MGET`, a key of another type is nil too, so that nil does not show that the key is absent.
            let may_exist = command.class == Class::MGet && item.is_nil;
            if let Some((given, got)) = given.as_mut().zip(got.filter(|it| *it != Got::Nil || !may_exist)) {
                given.insert(self.id(item.key), got);
            }
        }
        out
    }

    /// Appends one key's value or nil. Unless that is a plain hit, it also returns what the reader got.
    #[inline]
    fn write_item(&self, mut item: Item, out: &mut Vec<u8>) -> Option<Got> {
        let &Self { cache, context, .. } = self;
        // Only the coordinator chooses the reader who is told nil for a value. A key may have fallen due since
        // it was asked, and a reader who is to load a row again may have seen it while waiting for another key.
        let is_chosen = || !self.nils.is_empty() && self.is_nil(self.id(item.key));
        let (is_withheld, mut got) = match item.found {
            Found::Plain(_) | Found::Fresh(..) | Found::Due(_) if item.rule.is_some() && is_chosen() => {
                (true, Some(Got::Nil))
            }
            Found::Plain(_) | Found::Fresh(..) => (false, None),
            Found::Due(value) => (false, Some(Got::String(value.len()))),
            // A value past its logical expiry is absent to other commands already.
            Found::Stale(_, old) => (old.ends_at_ttl(), Some(Got::Nil)),
            Found::Nothing => (false, Some(Got::Nil)),
        };
        got.take_if(|_| item.rule.is_none());
        if let Some(substitute) = got.and_then(|_| self.substitute(&item)) {
            encode::bulk(out, substitute);
            return Some(Got::String(substitute.len()));
        }
        if let Some(rule) = item.rule.filter(|_| got == Some(Got::Nil)) {
            if self.unleased.is_empty() || self.unleased.binary_search(&self.id(item.key)).is_err() {
                rule.counters().fills_awaited.add_one();
            }
            if is_withheld {
                cache.misses.refresh.withhold(self.id(item.key), Instant::now());
            }
            if !matches!(item.found, Found::Stale(..)) {
                item.found = Found::Nothing;
            }
        }
        cache.lookup().write_item(&item, context, out);
        got
    }

    fn is_nil(&self, id: KeyId) -> bool {
        self.nils.binary_search(&id).is_ok()
    }

    fn reply_from_hash(&self, Part { command, reply, .. }: &Part, given: &mut Option<Given>) -> Vec<u8> {
        let (&Self { cache, context, .. }, id) = (self, self.id(command.key()));
        let absent = hashes::as_if_absent(command, context.resp3);
        let has_value = *reply != absent;
        let is_nil = |field: &[u8]| self.is_nil(cache.history.field_id(context.db, command.key(), field));
        let reply = match self.is_nil(id) {
            true => absent,
            false => hashes::without_fields(command, reply, is_nil, context.resp3),
        };
        if has_value && self.is_nil(id) {
            cache.misses.refresh.withhold(id, Instant::now());
        }
        if let Some(given) = given.as_mut().filter(|_| has_value) {
            given.insert(id, if self.is_nil(id) { Got::Nil } else { Got::Hash });
        }
        hashes::count(cache, command, &reply, context);
        reply
    }

    fn error(&self, part: &Part) -> Option<Vec<u8>> {
        let (&Self { cache, rules, hashes, context, .. }, db) = (self, self.context.db);
        if !self.substitutes.values().any(|substitute| matches!(substitute, Substitute::Error(_))) {
            return None;
        }
        let mut missed = MissedSubjects::new();
        part.add_missed(&mut missed, cache, rules, hashes, context);
        let (rule, why) = missed.iter().find_map(|subject| match self.substitutes.get(&subject.id) {
            Some(Substitute::Error(why)) => Some((subject.rule, why)),
            _ => None,
        })?;
        part.command.keys().for_each(|key| cache.telemetry.see_failed_read(db, key, rules.find(db, key)));
        Some(encode::error_reply(format_args!("ERR snowshed: rule {:?} {why}", rule.name)))
    }

    fn substitute<'i>(&self, item: &Item<'i>) -> Option<&'i [u8]> {
        let rule = item.rule.filter(|_| !self.substitutes.is_empty())?;
        let substitute = *self.substitutes.get(&self.id(item.key))?;
        let counters = rule.counters();
        let (counter, value) = match (substitute, item.found) {
            (Substitute::Stale, Found::Stale(value, _) | Found::Due(value)) => {
                (&counters.stale_served, value)
            }
            (Substitute::Marker, _) => (&counters.refusals, rule.marker()),
            (Substitute::Fallback, _) => (&counters.fallbacks_served, rule.fallback.as_deref()?),
            _ => return None,
        };
        counter.add_one();
        counters.origin_calls_saved.add_one();
        self.cache.telemetry.see_read(
            self.context.db,
            item.key,
            item.rule,
            substitute == Substitute::Fallback,
        );
        Some(value)
    }
}

/// The reply that fits what the key's reader is given, if Redis's does not.
fn agree(what: Inspect, reply: &[u8], got: Got, resp3: bool) -> Option<Vec<u8>> {
    Some(match (what, got) {
        (_, Got::Nil) => as_if_absent(what, resp3),
        (Inspect::Count, _) => encode::integer_reply(1),
        (Inspect::Strlen, Got::String(length)) => encode::integer_reply(length as i64),
        (Inspect::Type, Got::String(_)) => "+string\r\n".into(),
        (Inspect::Type, Got::Hash) => "+hash\r\n".into(),
        // This is the shortest TTL that still says that the key exists.
        (Inspect::Ttl | Inspect::Pttl, _) if matches!(reply::integer(reply), Some(-2 | 0)) => {
            encode::integer_reply(1)
        }
        _ => return None,
    })
}
