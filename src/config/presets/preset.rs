//! How a framework's keys are described. `catalogue.rs` has the descriptions.

use std::time::Duration;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Preset {
    pub name: &'static str,
    pub prefix: Prefix,
    pub db: Option<u32>,
    pub(super) expiry: Expiry,
    /// The framework's default read timeout, where its client may not name itself.
    pub(super) client_timeout: Option<Duration>,
    pub(super) parts: &'static [Part],
}

/// How a library makes its values expire.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Expiry {
    Ttl,
    /// The library also keeps a deadline inside each value, so jitter stays negative under `--stale`.
    InValue,
    /// The library also gives Redis that deadline, which only a negative jitter moves.
    Deadline,
}

/// What an application's keys start with.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Prefix {
    /// Globs for the usual prefixes. If there is none, no guess is safe and the user must give the prefix.
    pub(super) defaults: &'static [&'static str],
    /// The name of the framework's setting for the prefix.
    pub(super) setting: &'static str,
    /// These characters are trimmed from the end of a given prefix, and the last of them is put there.
    pub(super) separator: &'static str,
    /// A regular expression for the start of a key that may be the framework's. It captures the prefix.
    pub telltale: Option<&'static str>,
    /// Why the default may well select nothing.
    pub(super) note: Option<&'static str>,
}

/// One rule of a preset.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Part {
    /// What follows the preset's name in the name of the rule.
    pub(super) name: &'static str,
    pub(super) patterns: &'static [&'static str],
    pub(super) except: &'static [&'static str],
    /// The keys for `invalidated_by`, without the prefix. They need envelopes, so they apply only under a
    /// `--stale` span.
    pub(super) invalidated_by: &'static [&'static str],
    pub(super) fill_nx: bool,
    pub(super) holds: Holds,
}

/// What the names of a rule's keys prove about their values. Only a copy has its TTL shortened by default.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Holds {
    Copies,
    /// Whatever the application chooses, which may be a revoked token, a replay record or a cooldown.
    Anything,
    /// Stamps that outdate other keys. `--fence` does not apply to them.
    Versions,
}

impl Preset {
    /// Whether the preset selects whatever the application caches, and so keeps every TTL exact.
    pub fn takes_anything(&self) -> bool {
        self.parts.iter().any(|part| part.holds == Holds::Anything)
    }

    /// Whether its library writes deadlines, which only a jitter that is set explicitly moves.
    pub fn writes_deadlines(&self) -> bool {
        self.expiry == Expiry::Deadline
    }
}
