//! A read's place in the queue of a gate.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::protect::{coordinator::ids::ReadId, envelope::UnixMillis, rules::Priority};

/// What a gate says to a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateStatus {
    Granted,
    /// Redis is being asked, which takes about a round trip.
    Asking,
    /// The limit has been reached.
    Queued,
}

#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub read: ReadId,
    pub priority: Priority,
    pub arrived: Instant,
    /// The time on Redis's clock when the read missed.
    pub time: UnixMillis,
    /// How long the permit lasts if its nil is never answered.
    pub length: Duration,
    /// The automatic cap lets the read pass, because no query is expected of it.
    pub is_exempt: bool,
}

impl Ticket {
    /// Optional reads come last, and the others in order of arrival.
    pub fn place(&self) -> Place {
        (self.priority == Priority::Optional, self.read)
    }
}

pub type Place = (bool, ReadId);
pub type Queue = BTreeMap<Place, Ticket>;
