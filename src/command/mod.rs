//! What each command is: where its keys are, and what it takes to serve it.
//!
//! This module owns the table of commands. It looks at one request at a time, and knows nothing of rules,
//! connections or what Redis holds.

mod class;
mod effect;
mod hello;
mod keys;
mod learned;
mod set;
mod table;

pub use class::{Channels, Class, Connection, HashOp, Inspect, SetForm, Spec};
pub use effect::KeyEffect;
pub use hello::Hello;
pub use keys::{KeyPositions, Keys};
pub use learned::{Learned, key_positions_from};
pub use set::{Condition, Expiry, LONGEST_TTL_MS, Set};

use crate::resp::{self, Request};

/// Commands that, sent one after another to a string that they cannot use, all fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Integer,
    Float,
    /// Expiries with the same TTL, whose order makes no difference.
    Expire(u64),
    /// The commands of one type, named by the letter that they start with.
    Type(u8),
}

/// A request, with its class and the positions of its keys.
#[derive(Clone)]
pub struct Command {
    pub request: Request,
    pub class: Class,
    pub writes: bool,
    pub positions: KeyPositions,
}

impl Command {
    #[inline(always)]
    pub fn new(request: Request) -> Self {
        let spec = table::lookup(&request);
        Self::with_spec(request, spec)
    }

    #[inline(always)]
    pub fn with_spec(request: Request, spec: Spec) -> Self {
        let positions = spec.keys.positions(&request);
        Self { request, class: spec.class, writes: spec.writes, positions }
    }

    #[inline]
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.positions.iter().map(|&position| self.request.arg(position as usize))
    }

    /// The first key.
    #[inline]
    pub fn key(&self) -> &[u8] {
        self.keys().next().unwrap_or_default()
    }

    /// The fields that a [`Class::Hash`] command names.
    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        let step = if matches!(self.class, Class::Hash(HashOp::Store | HashOp::Add)) { 2 } else { 1 };
        let first =
            if let Class::Hash(op) = self.class { table::first_field(op, &self.request) } else { None };
        (first.unwrap_or(usize::MAX)..self.request.arity()).step_by(step).map(|at| self.request.arg(at))
    }

    /// Whether the command is a read that can miss.
    #[inline]
    pub fn is_lookup(&self) -> bool {
        self.is_read() || self.class == Class::Hash(HashOp::Lookup)
    }

    /// Whether this is an `EXISTS` of one key, which much code sends before it reads or fills that key.
    #[inline]
    pub fn is_single_exists(&self) -> bool {
        self.class == Class::Inspect(Inspect::Count) && self.positions.len() == 1 && self.is("exists")
    }

    /// Whether the reply may be held back while another caller fills the key.
    #[inline]
    pub fn may_be_held(&self) -> bool {
        self.is_lookup() || self.is_single_exists()
    }

    /// Whether the command only reads the keys that it names, so that it may be run again with a lookup that
    /// has missed.
    pub fn is_plain_read(&self) -> bool {
        !self.writes
            && (self.is_lookup() || matches!(self.class, Class::Inspect(_) | Class::Typed))
            && !self.is("sort_ro")
    }

    /// Whether the command tells of one key's TTL, existence or the like.
    #[inline]
    pub fn describes_key(&self) -> bool {
        matches!(self.class, Class::Inspect(_)) && self.positions.len() == 1
    }

    /// Whether the command leaves its key's value as it is, so that an earlier read may still wait for a
    /// fill.
    #[inline]
    pub fn can_follow_a_miss(&self) -> bool {
        self.describes_key() || matches!(self.class, Class::Expire(_)) && self.sliding_ttl_ms().is_some()
    }

    /// Whether the command is a lookup of strings.
    #[inline]
    pub fn is_read(&self) -> bool {
        matches!(self.class, Class::Get | Class::MGet | Class::GetEx)
    }

    /// Whether the reply could show the bytes of an envelope, in a form that cannot be opened.
    pub fn looks_into_strings(&self) -> bool {
        matches!(self.class, Class::Bytes | Class::Script) || self.class == Class::Whole && !self.writes
    }

    /// Whether sending the command twice does no harm. A command with no key, such as `CONFIG SET`, may have
    /// an effect without being a write.
    #[inline]
    pub fn is_repeatable(&self) -> bool {
        !self.writes && (self.class != Class::Plain || self.is("ping"))
    }

    /// The TTL that an `EXPIRE`, `PEXPIRE` or `GETEX` sets, if it has no condition and deletes nothing.
    pub fn sliding_ttl_ms(&self) -> Option<u64> {
        let request = &self.request;
        let expiry = match (self.class, request.arity()) {
            (Class::Expire(unit), 3) => set::expiry(request.arg(2), unit),
            (Class::GetEx, 4) if request.arg_is(2, "ex") => set::expiry(request.arg(3), 1000),
            (Class::GetEx, 4) if request.arg_is(2, "px") => set::expiry(request.arg(3), 1),
            _ => return None,
        };
        if let Expiry::AfterMs(ms) = expiry { Some(ms) } else { None }
    }

    pub fn is(&self, name: &str) -> bool {
        self.request.arg_is(0, name)
    }

    /// A command with several keys has no family, since it may fail because of one key and leave the others
    /// untried.
    pub fn family(&self) -> Option<Family> {
        let initial = self.request.arg(0).first()?.to_ascii_lowercase();
        match (self.class, initial) {
            _ if self.positions.len() != 1 => None,
            (Class::Numeric, _) if self.is("incrbyfloat") => Some(Family::Float),
            (Class::Numeric, b'i' | b'd') => Some(Family::Integer),
            (Class::Expire(_) | Class::GetEx, _) => self.sliding_ttl_ms().map(Family::Expire),
            (Class::Typed, b'r') => Some(Family::Type(b'l')),
            (Class::Typed | Class::Hash(_) | Class::Numeric, _) => Some(Family::Type(initial)),
            _ => None,
        }
    }

    /// The database and key that a `MOVE` or a `COPY ... DB` writes.
    #[inline]
    pub fn destination(&self) -> Option<(u32, &[u8])> {
        let (request, arity) = (&self.request, self.request.arity());
        let (db, key) = match self.class {
            Class::Whole if self.is("move") && arity == 3 => (2, 1),
            Class::Whole if self.is("copy") => ((4..arity).rfind(|at| request.arg_is(at - 1, "db"))?, 2),
            _ => return None,
        };
        Some((resp::integer(request.arg(db))?.try_into().ok()?, request.arg(key)))
    }

    /// The keys and values that the command stores, if it stores strings as they are given.
    pub fn stored_values(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.keys().zip(self.value_positions().map(|at| self.request.arg(at)))
    }

    #[inline]
    pub fn value_positions(&self) -> impl Iterator<Item = usize> {
        let distance = match self.class {
            Class::Set(SetForm::SetEx | SetForm::PSetEx) => Some(2),
            Class::Set(_) | Class::MSet | Class::MSetNx | Class::MSetEx => Some(1),
            _ => None,
        };
        self.positions
            .iter()
            .map_while(move |&key| Some(key as usize + distance?).filter(|&at| at < self.request.arity()))
    }
}

#[cfg(test)]
mod tests;
