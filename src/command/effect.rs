//! What a command does to its keys, as far as a fill under way is concerned.

use super::{Class, Command, HashOp, Set};
use crate::resp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyEffect {
    /// The command reads the value, and may miss.
    Lookup,
    /// The command writes a value, whatever the key held.
    Store,
    /// The command writes a value if there is none.
    Add,
    /// The command removes the key, or would if it were there.
    Delete,
    /// Only Redis knows whether the command leaves a value.
    Unknown,
}

impl Command {
    /// Returns what the command does to each of its keys and fields, or `None` if it only describes them or
    /// moves their expiry.
    ///
    /// `unix_ms` gives the time on Redis's clock, and is called only to judge a deadline.
    #[inline]
    pub fn effect(&self, unix_ms: impl FnOnce() -> u64) -> Option<KeyEffect> {
        let store = |set: Option<Set>| match set {
            Some(set) if set.is_plain_overwrite() => KeyEffect::Store,
            Some(set) if !set.depends_on_old_value() => KeyEffect::Add,
            _ => KeyEffect::Unknown,
        };
        let time = || resp::integer(self.request.arg(2));
        Some(match self.class {
            Class::Get | Class::MGet | Class::GetEx | Class::Hash(HashOp::Lookup) => KeyEffect::Lookup,
            Class::Set(form) => store(Set::parse(form, &self.request)),
            Class::MSetEx => store(Set::parse_msetex(&self.request)),
            Class::MSet | Class::Hash(HashOp::Store) => KeyEffect::Store,
            Class::MSetNx | Class::Hash(HashOp::Add) => KeyEffect::Add,
            Class::Delete | Class::GetDel | Class::DeleteIf | Class::Hash(HashOp::Delete) => {
                KeyEffect::Delete
            }
            Class::Expire(_) if time()? > 0 => return None,
            Class::ExpireAt(unit) if time()?.saturating_mul(unit.into()) > unix_ms() as i64 => return None,
            // A fourth argument is a condition, under which the key may stay although its time is up.
            Class::Expire(_) | Class::ExpireAt(_) if self.request.arity() == 3 => KeyEffect::Delete,
            _ if self.writes && !self.positions.is_empty() && !self.is("persist") => KeyEffect::Unknown,
            _ => return None,
        })
    }
}
