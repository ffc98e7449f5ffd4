//! What each command is: where its keys are, and what it takes to serve it.

mod effect;
mod hello;
mod keys;
mod learned;
mod set;
mod table;

pub use effect::KeyEffect;
pub use hello::Hello;
pub use keys::{KeyPositions, Keys};
pub use learned::{Learned, key_positions_from};
pub use set::{Condition, Expiry, LONGEST_TTL_MS, Set};

use crate::resp::{self, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    pub class: Class,
    pub keys: Keys,
    /// Redis may replicate it, and so pauses it during a failover.
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Get,
    MGet,
    /// A read that also sets the TTL.
    GetEx,
    /// Writes of one string; [`Set`] tells the forms apart.
    Set(SetForm),
    MSet,
    MSetNx,
    MSetEx,
    /// Also an `EXPIRE` whose time is up at once.
    Delete,
    GetDel,
    /// Compares the value first.
    DeleteIf,
    /// `EXPIRE` or `PEXPIRE`, with the milliseconds in its unit.
    Expire(u16),
    ExpireAt(u16),
    /// Answered from an envelope's header.
    Inspect(Inspect),
    GetRange,
    /// Handles a value without looking into it.
    Whole,
    /// Looks into strings, or might.
    Bytes,
    Script,
    /// Fails harmlessly on an envelope, but might work on the value inside.
    Numeric,
    /// The hash commands that caches use. They fail on any string.
    Hash(HashOp),
    /// For lists and the other types, and the rest of the hash commands: fails on any string.
    Typed,
    Blocking,
    /// Touches neither a value nor the connection.
    Plain,
    Flush,
    Keys,
    Scan,
    RandomKey,
    Info,
    Bloom,
    Snowshed,
    Connection(Connection),
    /// Not in the table: ask Redis.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashOp {
    Lookup,
    Store,
    Add,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetForm {
    Set,
    SetEx,
    PSetEx,
    SetNx,
    GetSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inspect {
    Count,
    Ttl,
    Pttl,
    ExpireTime,
    PExpireTime,
    Strlen,
    Type,
    /// Describes storage, not the value: nil once the key has expired.
    Storage,
}

/// Commands that read or change the connection itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Auth,
    Hello,
    Select,
    Reset,
    Quit,
    SetName,
    GetName,
    SetInfo,
    Reply,
    Tracking,
    /// Turns a flag of the connection on or off.
    Switch,
    /// Valkey's `CLIENT CAPA`, with which a client offers to follow `-REDIRECT`.
    Capabilities,
    /// Needs a connection of its own from here on.
    Pin,
    /// Asks to be told when the server will move, which is the sidecar's concern and not its client's.
    MaintenanceNotices,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Wait,
    Subscribe(Channels),
    Unsubscribe(Channels),
    Monitor,
    Sync,
    /// Gets no reply.
    ReplicaAck,
    /// Must get past the script or the pause that it ends.
    Interrupt,
    /// An HTTP request, which a web page may have aimed at this port.
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channels {
    Named,
    Patterns,
    Sharded,
}

/// Commands that, sent one after another to a string that they cannot use, all fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Integer,
    Float,
    /// With the same TTL, so that their order makes no difference.
    Expire(u64),
    /// By the letter that the names of the type's commands start with.
    Type(u8),
}

/// A request, classified.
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

    /// A read that can miss.
    #[inline]
    pub fn is_lookup(&self) -> bool {
        self.is_read() || self.class == Class::Hash(HashOp::Lookup)
    }

    /// Much code asks whether a key exists before it reads or fills it.
    #[inline]
    pub fn is_single_exists(&self) -> bool {
        self.class == Class::Inspect(Inspect::Count) && self.positions.len() == 1 && self.is("exists")
    }

    /// Its reply may be held back while another caller fills its key.
    #[inline]
    pub fn may_be_held(&self) -> bool {
        self.is_lookup() || self.is_single_exists()
    }

    /// It reads keys and does nothing else, so it may be run again with a lookup that has missed.
    pub fn is_plain_read(&self) -> bool {
        !self.writes && (self.is_lookup() || matches!(self.class, Class::Inspect(_) | Class::Typed))
    }

    /// It tells of one key's TTL, existence or the like.
    #[inline]
    pub fn describes_key(&self) -> bool {
        matches!(self.class, Class::Inspect(_)) && self.positions.len() == 1
    }

    /// It leaves its key's value as it is, so an earlier read of that key may still wait for a fill.
    #[inline]
    pub fn can_follow_a_miss(&self) -> bool {
        self.describes_key() || matches!(self.class, Class::Expire(_)) && self.sliding_ttl_ms().is_some()
    }

    /// A lookup of strings.
    #[inline]
    pub fn is_read(&self) -> bool {
        matches!(self.class, Class::Get | Class::MGet | Class::GetEx)
    }

    /// Its reply could show the bytes of an envelope, in a form that cannot be opened.
    pub fn looks_into_strings(&self) -> bool {
        matches!(self.class, Class::Bytes | Class::Script) || self.class == Class::Whole && !self.writes
    }

    /// Sending it twice does no harm. Keyless commands such as `CONFIG SET` are not writes, yet have effects.
    #[inline]
    pub fn is_repeatable(&self) -> bool {
        !self.writes && (self.class != Class::Plain || self.is("ping"))
    }

    pub fn is(&self, name: &str) -> bool {
        self.request.arg_is(0, name)
    }

    /// A command with several keys has none: it may fail because of one and leave the others to the next.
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

    /// The keys and values that it stores, if it stores strings as given.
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
