//! The arguments of commands that write a string or its TTL.

use super::SetForm;
use crate::resp::{Request, integer};

/// A longer TTL is left alone: it is no cache entry, and it nears Redis's own overflow check.
pub const LONGEST_TTL_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Set<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub expiry: Expiry,
    pub condition: Condition,
    pub returns_old: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Never,
    AfterMs(u64),
    /// A deadline, in Unix time.
    AtMs(u64),
    /// A time that is invalid or too long, and is passed to Redis as it is.
    Verbatim,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    IfAbsent,
    IfPresent,
}

impl<'a> Set<'a> {
    /// Returns `None` for anything unusual, which Redis then judges on the plain value.
    #[inline(always)]
    pub fn parse(form: SetForm, request: &'a Request) -> Option<Self> {
        let (key, value) = (request.arg(1), request.arg(2));
        let set =
            Self { key, value, expiry: Expiry::Never, condition: Condition::Always, returns_old: false };
        let with_ttl = |unit| Self { value: request.arg(3), expiry: expiry(value, unit), ..set };
        match (form, request.arity()) {
            (SetForm::Set, 5) if let [unit @ (b'E' | b'e' | b'P' | b'p'), b'X' | b'x'] = request.arg(3) => {
                Some(Self {
                    expiry: expiry(request.arg(4), if matches!(unit, b'E' | b'e') { 1000 } else { 1 }),
                    ..set
                })
            }
            (SetForm::Set, 3..) => set.with_options(request, 3),
            (SetForm::SetEx, 4) => Some(with_ttl(1000)),
            (SetForm::PSetEx, 4) => Some(with_ttl(1)),
            (SetForm::SetNx, 3) => Some(Self { condition: Condition::IfAbsent, ..set }),
            (SetForm::GetSet, 3) => Some(Self { returns_old: true, ..set }),
            _ => None,
        }
    }

    /// The options of an `MSETEX`, with its first key and value.
    pub fn parse_msetex(request: &'a Request) -> Option<Self> {
        let pairs = usize::try_from(integer(request.arg(1))?).ok()?;
        let options =
            pairs.checked_mul(2)?.checked_add(2).filter(|&at| pairs > 0 && at <= request.arity())?;
        let (key, value) = (request.arg(2), request.arg(3));
        let set =
            Self { key, value, expiry: Expiry::Never, condition: Condition::Always, returns_old: false };
        set.with_options(request, options).filter(|set| !set.returns_old)
    }

    fn with_options(mut self, request: &Request, first: usize) -> Option<Self> {
        let mut options = request.args_from(first);
        while let Some(option) = options.next() {
            let is = |word: &str| option.eq_ignore_ascii_case(word.as_bytes());
            let (no_expiry, no_condition) =
                (self.expiry == Expiry::Never, self.condition == Condition::Always);
            if no_expiry && (is("ex") || is("px")) {
                self.expiry = expiry(options.next()?, if is("ex") { 1000 } else { 1 });
            } else if no_expiry && (is("exat") || is("pxat")) {
                self.expiry = millis(options.next()?, if is("exat") { 1000 } else { 1 })
                    .map_or(Expiry::Verbatim, Expiry::AtMs);
            } else if no_expiry && is("keepttl") {
                self.expiry = Expiry::Keep;
            } else if no_condition && (is("nx") || is("xx")) {
                self.condition = if is("nx") { Condition::IfAbsent } else { Condition::IfPresent };
            } else if is("get") {
                self.returns_old = true;
            } else {
                return None;
            }
        }
        Some(self)
    }

    /// Whether nothing about the write depends on what the key held.
    pub fn is_plain_overwrite(&self) -> bool {
        self.condition == Condition::Always && !self.depends_on_old_value()
    }

    pub fn depends_on_old_value(&self) -> bool {
        self.returns_old || self.expiry == Expiry::Keep || self.condition == Condition::IfPresent
    }
}

#[inline(always)]
fn millis(time: &[u8], unit: u16) -> Option<u64> {
    u64::try_from(integer(time)?).ok()?.checked_mul(unit.into())
}

#[inline(always)]
pub(super) fn expiry(ttl: &[u8], unit: u16) -> Expiry {
    millis(ttl, unit).filter(|ms| (1..=LONGEST_TTL_MS).contains(ms)).map_or(Expiry::Verbatim, Expiry::AfterMs)
}
