//! Writes of strings, with the headers and TTLs that protection gives them.

use std::rc::Rc;

use crate::{
    command::{Class, Command, Condition, Set, SetForm},
    protect::envelope::{self, Header, Lifetime, UnixMillis},
    resp::{Sink, encode},
};

#[derive(Clone, Copy, Debug)]
pub enum Ttl {
    Millis(u64),
    /// The user may run `SETEX` but not `PSETEX`.
    Seconds(u64),
    Until(UnixMillis),
    Never,
}

/// A `SET` or the like that is given another TTL, and perhaps an envelope.
#[derive(Clone, Copy, Debug)]
pub struct Rewrite {
    pub ttl: Ttl,
    pub lifetime: Option<Lifetime>,
    condition: Condition,
    returns_old: bool,
}

impl Rewrite {
    #[inline]
    pub fn new(set: &Set, ttl: Ttl, lifetime: Option<Lifetime>) -> Self {
        Self { ttl, lifetime, condition: set.condition, returns_old: set.returns_old }
    }

    pub fn for_plain_store(lifetime: Lifetime) -> Self {
        let ttl = Ttl::Millis(lifetime.expire_at.since(lifetime.written_at) + lifetime.stale_ms);
        Self { ttl, lifetime: Some(lifetime), condition: Condition::Always, returns_old: false }
    }

    /// Appends the rewritten command. A `SET` stays a `SET`, and a `SETEX` one of its kind, since an ACL may
    /// allow only one of them.
    #[inline]
    pub fn write(&self, out: &mut impl Sink, command: &Command) {
        let request = &command.request;
        let (name, option, number): (&[u8], &[u8], _) = match self.ttl {
            Ttl::Millis(millis) => (b"*4\r\n$6\r\nPSETEX\r\n", b"$2\r\nPX\r\n", millis),
            Ttl::Seconds(seconds) => (b"*4\r\n$5\r\nSETEX\r\n", b"$2\r\nEX\r\n", seconds),
            Ttl::Until(deadline) => (b"", b"$4\r\nPXAT\r\n", deadline.0),
            Ttl::Never => (b"", b"", 0),
        };
        if command.class != Class::Set(SetForm::Set) {
            out.extend_from_slice(name);
            encode::bulk(out, request.arg(1));
            encode::number(out, number);
            return write_value(out, request.arg(3), self.lifetime);
        }
        encode::array(
            out,
            3 + 2 * usize::from(!option.is_empty())
                + usize::from(self.condition != Condition::Always)
                + usize::from(self.returns_old),
        );
        out.extend_from_slice(b"$3\r\nSET\r\n");
        encode::bulk(out, request.arg(1));
        write_value(out, request.arg(2), self.lifetime);
        if !option.is_empty() {
            out.extend_from_slice(option);
            encode::number(out, number);
        }
        match self.condition {
            Condition::Always => {}
            Condition::IfAbsent => encode::bulk(out, b"NX"),
            Condition::IfPresent => encode::bulk(out, b"XX"),
        }
        if self.returns_old {
            encode::bulk(out, b"GET");
        }
    }
}

/// An `MSETEX` with no condition. Its keys share Redis's TTL, and each has a header of its own.
#[derive(Clone, Debug)]
pub struct RewriteMany {
    pub real_ms: u64,
    pub lifetimes: Rc<[Option<Lifetime>]>,
}

impl RewriteMany {
    pub fn write(&self, out: &mut impl Sink, command: &Command) {
        encode::array(out, 4 + 2 * self.lifetimes.len());
        encode::bulk(out, b"MSETEX");
        encode::number(out, self.lifetimes.len() as u64);
        for ((key, value), lifetime) in command.stored_values().zip(self.lifetimes.iter()) {
            encode::bulk(out, key);
            write_value(out, value, *lifetime);
        }
        encode::bulk(out, b"PX");
        encode::number(out, self.real_ms);
    }
}

/// The command as it came, except that a value which starts with the magic is never stored bare.
#[inline]
pub fn write_storable(out: &mut impl Sink, command: &Command) {
    if !command.writes
        || !command.value_positions().any(|at| envelope::looks_wrapped(command.request.arg(at)))
    {
        return out.extend_from_slice(command.request.bytes());
    }
    let mut values = command.value_positions().peekable();
    encode::array(out, command.request.arity());
    for (at, argument) in command.request.args_from(0).enumerate() {
        if values.next_if_eq(&at).is_some() {
            write_value(out, argument, None)
        } else {
            encode::bulk(out, argument)
        }
    }
}

#[inline]
pub fn write_value(out: &mut impl Sink, value: &[u8], lifetime: Option<Lifetime>) {
    if lifetime.is_some() || envelope::looks_wrapped(value) {
        encode::prefixed_bulk(out, &Header::for_value(value, lifetime).encode(), value);
    } else {
        encode::bulk(out, value);
    }
}
