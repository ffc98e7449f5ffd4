//! The keys that applications read, and the values that they cache.

use std::{fmt, time::Duration};

use smallvec::SmallVec;
use snowshed::protect::recent::KeyId;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub shape: u8,
    pub has_row: bool,
    pub id: u32,
}

pub type Keys = SmallVec<[Key; 1]>;

impl Key {
    /// The status of a background job, which is polled until the job writes it.
    pub const fn job(id: u32) -> Self {
        Self { shape: 3, has_row: true, id }
    }

    /// A flag or a cooldown, whose absence is the answer.
    pub const fn flag(id: u32) -> Self {
        Self { shape: 4, has_row: false, id }
    }

    pub const fn post(id: u32) -> Self {
        Self { shape: 0, has_row: true, id }
    }

    pub const fn missing(id: u32) -> Self {
        Self { shape: 0, has_row: false, id }
    }

    pub fn shape_name(self) -> &'static str {
        ["post", "user", "report", "job", "flag", "page"][usize::from(self.shape)]
    }

    pub fn subject(self) -> KeyId {
        KeyId(u64::from(self.shape) << 33 | u64::from(!self.has_row) << 32 | u64::from(self.id))
    }

    pub fn of(KeyId(subject): KeyId) -> Self {
        Self { shape: (subject >> 33) as u8, has_row: subject >> 32 & 1 == 0, id: subject as u32 }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}{}", self.shape_name(), self.id, if self.has_row { "" } else { "(no row)" })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Value {
    /// How often the row had been edited when it was read.
    pub row: u32,
    /// When Redis stored the value.
    pub stored: Duration,
    pub expires: Duration,
}

pub type Values = SmallVec<[Option<Value>; 1]>;
