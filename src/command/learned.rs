//! Commands that the table lacks, as Redis describes them.

use super::{Class, Connection, KeyPositions, Keys, Spec};
use crate::resp::{Request, reply};

const OTHER_TYPES: [&[u8]; 6] = [b"@hash", b"@list", b"@set", b"@sortedset", b"@stream", b"@geo"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Learned {
    pub spec: Spec,
    /// Whether only `COMMAND GETKEYS` can find the command's keys.
    pub movable_keys: bool,
}

impl Learned {
    /// Redis has no such command, and will say so.
    pub const ABSENT: Self =
        Self { spec: Spec { class: Class::Plain, keys: Keys::None, writes: false }, movable_keys: false };

    /// `MSETEX` is not in the table, since a server that lacks it would quote the envelopes in its error.
    pub(super) const MSETEX: Self = Self {
        spec: Spec { class: Class::MSetEx, keys: Keys::CountedPairs, writes: true },
        movable_keys: false,
    };

    /// Reads one entry of a reply to `COMMAND INFO`.
    pub fn from_info(entry: &[u8]) -> Option<Self> {
        let fields: Vec<_> = reply::elements(entry)?.collect();
        let [name, _arity, flags, first, last, step, categories, rest @ ..] = fields.as_slice() else {
            return None;
        };
        if reply::text(name) == Some(b"msetex") {
            return Some(Self::MSETEX);
        }
        let has = |list, word: &[u8]| {
            reply::elements(list).is_some_and(|mut words| words.any(|each| reply::text(each) == Some(word)))
        };
        let (first, last, step) = (reply::integer(first)?, reply::integer(last)?, reply::integer(step)?);
        let range = || {
            Some(Keys::Range {
                first: first.try_into().ok()?,
                last: last.try_into().ok()?,
                step: step.try_into().ok()?,
            })
        };
        let keys = if first == 0 { Some(Keys::None) } else { range() };
        let has_subcommands = rest.get(2).and_then(|list| reply::elements(list)?.next()).is_some();
        let movable_keys = has(flags, b"movablekeys") || has_subcommands || keys.is_none();
        let class = if has(flags, b"blocking") || has(categories, b"@blocking") {
            Class::Blocking
        } else if first == 0 && !movable_keys {
            // A command with no key to act on may well act on the connection.
            Class::Connection(Connection::Pin)
        } else if OTHER_TYPES.iter().any(|category| has(categories, category)) {
            Class::Typed
        } else {
            Class::Bytes
        };
        let spec = Spec { class, keys: keys.unwrap_or(Keys::None), writes: !has(flags, b"readonly") };
        Some(Self { spec, movable_keys })
    }
}

/// Finds the keys in a reply to `COMMAND GETKEYS` among the request's arguments.
pub fn key_positions_from(getkeys: &[u8], request: &Request) -> KeyPositions {
    let keys: foldhash::HashSet<_> =
        reply::elements(getkeys).into_iter().flatten().filter_map(reply::bulk).collect();
    (1..request.arity() as u32).filter(|&at| keys.contains(request.arg(at as usize))).collect()
}
