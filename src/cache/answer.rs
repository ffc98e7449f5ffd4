//! Writes the replies of a group that missed.

use smallvec::SmallVec;

use super::{
    ActiveRules, Cache, Context,
    group::{Group, Hashes, Part},
    hashes,
    lookup::{Found, Item},
};
use crate::{
    command::{Class, HashOp, Inspect},
    protect::recent::{KeyId, KeyMap},
    resp::{encode, reply},
};

/// What a miss gets instead of a nil.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Substitute {
    Stale,
    Fallback,
    /// The application's "not found" marker.
    Marker,
    Error(&'static str),
}

pub(super) struct Answer<'a> {
    pub cache: &'a Cache,
    pub rules: &'a ActiveRules,
    pub hashes: &'a Hashes,
    pub substitutes: &'a KeyMap<Substitute>,
    pub context: &'a Context,
}

/// The length of the value that a missed key's reader is given, if it is given one.
type Given = KeyMap<Option<usize>>;

impl Answer<'_> {
    /// One for each part.
    pub fn replies(&self, group: &Group) -> SmallVec<[Vec<u8>; 1]> {
        let mut given = (group.parts.len() > 1).then(Given::default);
        let mut replies: SmallVec<[_; 1]> =
            group.parts.iter().map(|part| self.reply(part, &mut given)).collect();
        for (part, reply) in group.parts.iter().zip(&mut replies) {
            if let Class::Inspect(what) = part.command.class
                && let Some(given) = given.as_ref().filter(|_| part.command.positions.len() == 1)
                && let Some(&length) = given.get(&self.id(part.command.key()))
                && !reply::is_error(reply)
                && let Some(agreeing) = agree(what, reply, length, self.context.resp3)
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
            hashes::count(cache, command, reply, context);
        }
        let items = match command.is_read().then(|| cache.lookup().look(rules, command, reply, context)) {
            None => return reply.clone(),
            Some(Err(refusal)) => return refusal.reply(),
            Some(Ok(items)) => items,
        };
        let mut out = Vec::new();
        if command.class == Class::MGet {
            encode::array(&mut out, items.len());
        }
        // To an `MGET`, a key of another type is nil too.
        let mut elements = reply::elements(reply).into_iter().flatten();
        for item in &items {
            let may_exist = elements.next().is_some_and(reply::is_nil);
            let Some(rule) = item.missed_under() else {
                cache.lookup().write_item(item, context, &mut out);
                continue;
            };
            let value = self.substitute(item);
            if let Some(given) = given.as_mut().filter(|_| value.is_some() || !may_exist) {
                given.insert(self.id(item.key), value.map(<[u8]>::len));
            }
            if let Some(value) = value {
                encode::bulk(&mut out, value);
            } else {
                rule.counters().fills_awaited.add_one();
                cache.lookup().write_item(item, context, &mut out);
            }
        }
        out
    }

    fn error(&self, part: &Part) -> Option<Vec<u8>> {
        let (&Self { cache, rules, hashes, context, .. }, db) = (self, self.context.db);
        if !self.substitutes.values().any(|substitute| matches!(substitute, Substitute::Error(_))) {
            return None;
        }
        let (rule, why) = part.lacks(cache, rules, hashes, context).iter().find_map(|lack| {
            match self.substitutes.get(&lack.id) {
                Some(Substitute::Error(why)) => Some((lack.rule, why)),
                _ => None,
            }
        })?;
        part.command.keys().for_each(|key| cache.telemetry.see_failed_read(db, key, rules.find(db, key)));
        Some(encode::error_reply(format_args!("ERR snowshed: rule {:?} {why}", rule.name)))
    }

    fn substitute<'i>(&self, item: &Item<'i>) -> Option<&'i [u8]> {
        let (rule, substitute) = (item.rule?, *self.substitutes.get(&self.id(item.key))?);
        let counters = rule.counters();
        let (counter, value) = match (substitute, item.found) {
            (Substitute::Stale, Found::Stale(value, _)) => (&counters.stale_served, value),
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
fn agree(what: Inspect, reply: &[u8], length: Option<usize>, resp3: bool) -> Option<Vec<u8>> {
    let is_present = length.is_some();
    Some(match what {
        Inspect::Count => encode::integer_reply(is_present.into()),
        Inspect::Strlen => encode::integer_reply(length.unwrap_or(0) as i64),
        Inspect::Type => (if is_present { "+string\r\n" } else { "+none\r\n" }).into(),
        Inspect::Storage => (!is_present).then(|| encode::nil(resp3).into())?,
        _ if !is_present => encode::integer_reply(-2),
        // The least that says "it is there, and about to go".
        Inspect::Ttl | Inspect::Pttl if matches!(reply::integer(reply), Some(-2 | 0)) => {
            encode::integer_reply(1)
        }
        _ => return None,
    })
}
