//! A permit, from the request for it to the fill that frees it.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{messages::Scope, queue::Ticket};
use crate::protect::{
    coordinator::ids::{RuleId, ShapeId},
    envelope::UnixMillis,
    rules::Priority,
};

/// What a read asks for: one permit, which is counted under each of its rules.
#[derive(Clone, Debug)]
pub struct Request {
    pub rules: SmallVec<[RuleId; 1]>,
    pub priority: Priority,
    pub arrived: Instant,
    pub time: UnixMillis,
    /// How long the permit lasts at most, once its nil has been given.
    pub length: Duration,
    /// The automatic cap lets the read pass, because no further query is expected of it.
    pub is_exempt: bool,
}

#[derive(Clone, Copy)]
pub enum Gate {
    Sidecar(Scope),
    Fleet(Scope),
}

pub struct Permit {
    pub ticket: Ticket,
    pub gates: SmallVec<[Gate; 2]>,
    /// How many of the gates the read has passed. It is queued at the next one.
    pub passed: usize,
    pub awaited: Option<AwaitedFill>,
}

impl Permit {
    /// Whether the awaited fill will show how the database is doing.
    pub fn is_evidence(&self) -> bool {
        !self.ticket.is_exempt && self.awaited.is_some_and(|awaited| awaited.is_sample)
    }
}

/// The state of a permit whose nils have been given, and whose fill has yet to come.
#[derive(Clone, Copy)]
pub struct AwaitedFill {
    pub shape: ShapeId,
    pub unfilled: usize,
    /// When the nils were given, or when the last of them was answered.
    pub since: Instant,
    /// Whether its first fill is still to come, and no other nil of the same keys is open.
    pub is_sample: bool,
    pub is_overdue: bool,
    /// The longest that it has waited for one of its fills, once any has come.
    pub slowest_fill: Option<Duration>,
    pub next_check: Instant,
}
