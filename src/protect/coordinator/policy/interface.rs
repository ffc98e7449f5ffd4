//! What a holding policy is asked, and what it is told.

use std::time::{Duration, Instant};

use super::library::Library;
use crate::protect::{
    coordinator::{account::Reason, fill_times::FillTimes, ids::ShapeId, settings::Settings},
    recent::KeyId,
};

pub trait HoldPolicy {
    /// How long a read of this library may wait under these settings. `None` if its timeout is unknown.
    fn patience(&self, settings: &Settings, library: Library, now: Instant) -> Option<Duration>;

    /// A read has missed. It is a repeat if its connection has a nil for the same subject to answer.
    fn note_miss(&mut self, library: Library, is_repeat: bool, now: Instant);

    /// Until when the read may queue for a permit before this is asked again. `None` if the queue may be
    /// keeping fills from a connection.
    fn judge_queued(&mut self, waiter: &Waiter, times: FillTimes, now: Instant) -> Option<Instant>;

    /// Until when the read may wait for the fill, or why it gets nil now.
    fn judge(&mut self, waiter: &Waiter, fill: &Fill, now: Instant) -> Result<Instant, Reason>;

    /// How long after a nil its fill counts as late.
    fn late_after(&self, fill: &Fill, now: Instant) -> Duration;

    /// What to do about a late fill that reads are waiting for. One of them may be the filler itself.
    fn on_late(&mut self, fill: &Fill, is_filler_waiting: bool, now: Instant) -> Lateness;

    /// A read has stopped waiting. If that pauses holds, the answer says until when.
    fn note_hold(&mut self, waiter: &Waiter, fill: &Fill, end: HoldEnd, now: Instant) -> Option<Instant>;

    /// A write has answered a nil here. It is a duplicate if another caller had filled the subject already.
    fn note_write(&mut self, fill: &Fill, is_duplicate: bool, now: Instant);

    /// Whether the shape's callers are known to read a key again after a nil, before they run their query.
    fn reads_twice(&self, shape: ShapeId) -> bool;

    /// A fill is known to have taken this long.
    fn note_fill(&mut self, fill: &Fill, took: Duration, now: Instant);
}

#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    pub arrived: Instant,
    pub library: Library,
    pub situation: Situation,
    /// Whether the read is waiting already.
    pub is_held: bool,
    /// How many other connections have a read that waits. It is zero if the read's own has one too,
    /// since the read then takes no further connection out of its client's pool.
    pub waiting: usize,
    /// Since when it has kept another reply on its connection waiting.
    pub stalled_since: Option<Instant>,
}

/// Waiting pays in some of these situations and not in others, so each is judged by its own results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Situation {
    Ordinary,
    /// The nil went to the waiter's own connection. The waiter may be a pool's next caller, or the filler.
    OwnConnection,
    /// This is the first read on that connection since its nil, so it may be the filler looking once more.
    FirstRepeat,
    /// The lease was won by an `EXISTS`, whose caller may never fill.
    AfterExists,
    /// The lease's holder was given an error, and may never fill.
    AfterError,
    /// The fill is late, and so are others, which suggests a slow database.
    SlowDatabase,
}

impl Situation {
    pub fn is_on_fillers_connection(self) -> bool {
        matches!(self, Self::OwnConnection | Self::FirstRepeat)
    }
}

/// A fill that is under way.
#[derive(Clone, Copy, Debug)]
pub struct Fill<'a> {
    pub subject: KeyId,
    pub shape: ShapeId,
    pub settings: &'a Settings,
    pub times: FillTimes,
    pub started: Instant,
    /// How many nils the fleet has given under the lease.
    pub nils: u32,
    /// Whether this sidecar holds the lease.
    pub is_own: bool,
    /// Whether a connection that got a nil has read the subject again, and has been told nil again.
    pub was_repeated: bool,
    /// While the automatic cap is engaged, how long a fill may take in the crowded database.
    pub crowded_time: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lateness {
    /// The waiters keep waiting, since another query would be no quicker.
    Wait,
    /// One waiter gets nil, in case nobody is filling.
    Probe,
    /// All get nil, and the subject is not waited for until it is written.
    GiveUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldEnd {
    Value,
    /// The read got nil after it was held for this long, which leaves out any time in a queue.
    Nil(Duration),
    /// The client closed its connection after the read was held for this long.
    HungUp(Duration),
    /// The read was told nil beside a value, and its caller has not filled the key. So it is only polling.
    NeverFilled,
}
