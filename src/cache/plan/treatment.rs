//! What must happen to an envelope before a command may run on its key.

use crate::{
    cache::scripts::{self, Script},
    protect::envelope::{Stored, UnixMillis},
};

/// Each of these is one script. The two that delete sort before the two that unwrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Treatment {
    /// Deletes the value if it is due for a refresh, to make way for a fill by `SET NX`.
    PurgeDue,
    /// Deletes the value if it has expired.
    Purge,
    /// Also turns any other envelope into the plain value, with the TTL that it has left.
    Unwrap,
    /// Also unwraps a value that is wrapped only because it starts with the magic. Such a value is wrapped
    /// again after the command.
    UnwrapAll,
}

impl Treatment {
    pub fn only_purges(self) -> bool {
        self <= Self::Purge
    }

    pub fn would_change(self, envelope: Stored, time: UnixMillis) -> bool {
        match (self, envelope) {
            (Self::PurgeDue, Stored::Wrapped(header, _)) => header.is_due(time),
            (Self::Purge, Stored::Wrapped(header, _)) => header.has_expired(time),
            (Self::Unwrap, Stored::Wrapped(header, _)) => header.lifetime.is_some(),
            _ => !self.only_purges(),
        }
    }

    /// The script that gives keys this treatment, with its arguments.
    pub fn script(self) -> (&'static Script, &'static [&'static [u8]]) {
        match self {
            Self::PurgeDue => (&scripts::PURGE, &[b""]),
            Self::Purge => (&scripts::PURGE, &[]),
            Self::Unwrap => (&scripts::UNWRAP, &[]),
            Self::UnwrapAll => (&scripts::UNWRAP, &[b""]),
        }
    }
}
