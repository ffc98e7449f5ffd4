//! What is sent to Redis for one command: the command, perhaps rewritten, among a few of our own.

use std::rc::Rc;

use super::{
    RuleState,
    guard::marker::Cap,
    scripts::{self, KeysAre},
};
use crate::{
    command::{Class, Command, Condition, SetForm},
    protect::{
        coordinator::VOID,
        envelope::{self, Header, Lifetime, Stored, UnixMillis},
        own_keys,
        ttl::Timing,
    },
    resp::{Sink, encode},
    upstream::{Batch, Peek},
};

/// What must happen to an envelope before a command may run on its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Treatment {
    /// Delete it if it is due for a refresh, to make way for a fill by `SET NX`.
    Vacate,
    /// Delete it if it has expired.
    Purge,
    /// Also turn it into the plain value, with the TTL that it has left.
    Unwrap,
    /// Also bare a value that starts with the magic, and wrap it again afterwards.
    Lift,
}

impl Treatment {
    pub(super) fn would_change(self, envelope: Stored, time: UnixMillis) -> bool {
        match (self, envelope) {
            (Self::Vacate, Stored::Wrapped(header, _)) => header.is_due(time),
            (Self::Purge, Stored::Wrapped(header, _)) => header.has_expired(time),
            (Self::Unwrap, Stored::Wrapped(header, _)) => header.lifetime.is_some(),
            _ => self > Self::Purge,
        }
    }

    pub(super) fn write<'k>(
        self,
        out: &mut Vec<u8>,
        keys: impl ExactSizeIterator<Item = &'k [u8]>,
        keys_are: KeysAre,
    ) {
        let name = match self {
            Self::Vacate => "vacate",
            Self::Purge => "purge",
            Self::Unwrap => "unwrap",
            Self::Lift => "lift",
        };
        scripts::TREAT.write(out, keys, keys_are, &[name.as_bytes()]);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Expiry {
    #[default]
    AsAsked,
    /// A `SET` with another TTL, and perhaps an envelope.
    Rewritten(Rewrite),
    /// A script follows the command.
    Stamped(Stamp),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rewrite {
    pub real_ms: u64,
    pub lifetime: Option<Lifetime>,
    /// The user may run `SETEX` but not `PSETEX`.
    pub whole_seconds: bool,
    pub condition: Condition,
    pub returns_old: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp {
    pub timing: Timing,
    /// A plain string becomes protected too.
    pub adopts: bool,
    pub wraps: bool,
}

/// The default sends the command as it came.
#[derive(Clone, Default)]
pub struct Plan {
    /// Reads each key's header before the command and, if that only reads, after it too.
    pub(super) peek: Option<Peek>,
    /// Tells the fleet that any fill under way may carry an old row.
    pub(super) voids_leases: bool,
    pub(super) treatment: Option<Treatment>,
    pub(super) expiry: Expiry,
    /// Where the jitter is counted, if the command takes effect.
    pub jittered_under: Option<Rc<RuleState>>,
    /// The command may leave a "not found" marker with too long a TTL.
    pub(super) marker_caps: Option<Rc<[Cap]>>,
    /// The guard answers this `BF.*` command. Redis only says whether the caller may read or write that name.
    pub(super) only_asks_permission: bool,
    pub(super) is_atomic: bool,
    /// It may fail without effect because of an envelope, and is then tried again with this.
    pub(super) fallback: Option<Treatment>,
    pub(super) is_queued: bool,
    pub(super) in_cluster: bool,
    /// How many frames come before and after the command's own. Known once it is written.
    pub(super) around: (u32, u32),
}

impl Plan {
    /// Until it is answered, it may turn out that it has to be sent again.
    #[inline]
    pub fn is_tentative(&self) -> bool {
        self.is_atomic || self.fallback.is_some()
    }

    /// The position of the command's own frame.
    pub fn position(&self) -> u32 {
        self.around.0
    }

    pub fn frames(&self) -> u32 {
        self.around.0 + 1 + self.around.1
    }

    pub fn own_frame<'a>(&self, frames: &'a [u8]) -> &'a [u8] {
        crate::resp::reply::Frames(frames).nth(self.position() as usize).unwrap_or_default()
    }

    /// Which frame, if redirected, shows that the plan must be repeated elsewhere.
    pub fn decisive(&self, command: &Command) -> Option<u32> {
        let can_repeat = self.is_atomic || !command.writes || matches!(command.class, Class::Expire(_));
        (!can_repeat).then(|| self.position())
    }

    pub(super) fn batch(&mut self, command: &Command) -> Batch {
        let mut bytes = Vec::new();
        let frames = self.write(command, &mut bytes);
        Batch { bytes, frames, decisive: self.decisive(command) }
    }

    /// Says how many frames it appended.
    #[inline(always)]
    pub fn write(&mut self, command: &Command, out: &mut impl Sink) -> u32 {
        if command.is_read() {
            out.extend_from_slice(command.request.bytes());
            return 1;
        }
        self.write_in_full(command, out)
    }

    fn write_in_full(&mut self, command: &Command, out: &mut impl Sink) -> u32 {
        let before = self.write_before(command, out.buffer());
        match (&self.expiry, command.class) {
            (Expiry::Rewritten(rewrite), _) => rewrite.write(out, command),
            (_, Class::Bloom) if self.only_asks_permission => write_harmless_twin(out.buffer(), command),
            _ => self.write_as_it_came(command, out),
        }
        self.around = (before, self.write_after(command, out.buffer()));
        self.frames()
    }

    fn keys_are(&self) -> KeysAre {
        if self.is_queued && !self.in_cluster { KeysAre::LastArguments } else { KeysAre::Declared }
    }

    #[inline]
    fn write_before(&self, command: &Command, out: &mut Vec<u8>) -> u32 {
        let mut frames = 0;
        if self.is_atomic {
            encode::command(out, &[b"MULTI"]);
            frames += 1;
        }
        if let Some(peek) = self.peek {
            frames += write_peeks(out, command.keys(), peek);
        }
        if self.voids_leases {
            // Ahead of the delete, or it could void the lease of the first reader after it.
            for key in command.keys() {
                encode::command(
                    out,
                    &[b"SET", &own_keys::lease_name(key, self.in_cluster), VOID, b"XX", b"KEEPTTL"],
                );
                frames += 1;
            }
        }
        if let Some(treatment) = self.treatment {
            treatment.write(out, command.keys(), self.keys_are());
            frames += 1;
        }
        frames
    }

    #[inline]
    fn write_as_it_came(&self, command: &Command, out: &mut impl Sink) {
        let needs_wrapping =
            |value: &[u8]| envelope::looks_wrapped(value) && self.treatment != Some(Treatment::Lift);
        if !command.writes || !command.value_positions().any(|at| needs_wrapping(command.request.arg(at))) {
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
    fn write_after(&self, command: &Command, out: &mut Vec<u8>) -> u32 {
        let mut frames = 0;
        if let Some(peek) = self.peek.filter(|_| !command.writes && !self.is_queued) {
            frames += write_peeks(out, command.keys(), peek);
        }
        if let Expiry::Stamped(stamp) = self.expiry {
            stamp.write(out, command, self.keys_are());
            frames += 1;
        }
        if self.treatment == Some(Treatment::Lift) {
            scripts::REWRAP.write(out, command.keys(), self.keys_are(), &[]);
            frames += 1;
        }
        for cap in self.marker_caps.as_deref().unwrap_or_default() {
            cap.write(out, self.keys_are());
            frames += 1;
        }
        if self.is_atomic {
            encode::command(out, &[b"EXEC"]);
            frames += 1;
        }
        frames
    }
}

impl Stamp {
    fn write(self, out: &mut Vec<u8>, command: &Command, keys_are: KeysAre) {
        let name = if matches!(command.class, Class::Expire(_)) { command.request.arg(0) } else { b"set" };
        let Timing { asked_ms, fresh_ms, stale_ms } = self.timing;
        let numbers = [self.adopts.into(), self.wraps.into(), asked_ms, fresh_ms, stale_ms];
        let numbers = numbers.map(|number| number.to_string());
        let arguments: Vec<_> = [name].into_iter().chain(numbers.iter().map(String::as_bytes)).collect();
        scripts::STAMP.write(out, command.keys(), keys_are, &arguments);
    }
}

/// No set has this member, and a full Redis allows either command.
fn write_harmless_twin(out: &mut Vec<u8>, command: &Command) {
    let name: &[u8] = if command.writes { b"SREM" } else { b"SISMEMBER" };
    encode::command(out, &[name, command.key(), own_keys::MARK.as_bytes()]);
}

pub(super) fn write_peeks<'k>(
    out: &mut Vec<u8>,
    keys: impl ExactSizeIterator<Item = &'k [u8]>,
    peek: Peek,
) -> u32 {
    const LAST_OF_HEADER: &[u8] = b"37";
    const { assert!(envelope::HEADER_LEN == 38) };
    let frames = keys.len() as u32;
    for key in keys {
        match peek {
            Peek::Header => encode::command(out, &[b"GETRANGE", key, b"0", LAST_OF_HEADER]),
            Peek::Range => encode::command(out, &[b"GETRANGE", key, b"0", b"-1"]),
            Peek::Get => encode::command(out, &[b"GET", key]),
        }
    }
    frames
}

#[inline]
pub(super) fn write_value(out: &mut impl Sink, value: &[u8], lifetime: Option<Lifetime>) {
    if lifetime.is_some() || envelope::looks_wrapped(value) {
        encode::prefixed_bulk(out, &Header::for_value(value, lifetime).encode(), value);
    } else {
        encode::bulk(out, value);
    }
}

impl Rewrite {
    /// Stays with the kind of command that came, since an ACL may allow one kind and not the other.
    #[inline]
    fn write(&self, out: &mut impl Sink, command: &Command) {
        let request = &command.request;
        if command.class != Class::Set(SetForm::Set) {
            let (name, ttl): (&[u8], _) = match self.whole_seconds {
                true => (b"*4\r\n$5\r\nSETEX\r\n", self.real_ms.div_ceil(1000)),
                false => (b"*4\r\n$6\r\nPSETEX\r\n", self.real_ms),
            };
            out.extend_from_slice(name);
            encode::bulk(out, request.arg(1));
            encode::number(out, ttl);
            return write_value(out, request.arg(3), self.lifetime);
        }
        encode::array(
            out,
            5 + usize::from(self.condition != Condition::Always) + usize::from(self.returns_old),
        );
        out.extend_from_slice(b"$3\r\nSET\r\n");
        encode::bulk(out, request.arg(1));
        write_value(out, request.arg(2), self.lifetime);
        out.extend_from_slice(b"$2\r\nPX\r\n");
        encode::number(out, self.real_ms);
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
