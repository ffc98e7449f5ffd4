//! What the coordinator is told, and what it asks for.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{
    account::Reason,
    cap::{BudgetCall, BudgetReply, Scope},
    ids::{Origin, ReadId, RuleId, ShapeId},
    policy::Library,
    record::{Record, Seen},
    shapes::SharedTimes,
};
use crate::protect::{envelope::UnixMillis, recent::KeyId};

#[derive(Clone, Copy, Debug)]
pub struct Reader {
    pub origin: Origin,
    pub arrived: Instant,
    pub library: Library,
    /// Set if the read was cancelled before it missed.
    pub cancelled: Option<Cancel>,
    /// Whether it has also missed keys that get no lease, and that its caller will fill.
    pub has_unleased: bool,
}

/// A *subject* that has no fresh value: a key, or one field of a hash. A read names each subject once.
#[derive(Clone, Copy, Debug)]
pub struct Miss {
    pub subject: KeyId,
    pub db: u32,
    pub shape: ShapeId,
    pub kind: MissKind,
    /// The length of the subject's name, which the driver keeps until [`Action::Forget`].
    pub name_len: usize,
    /// The time on the server that holds the subject.
    pub time: UnixMillis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissKind {
    Absent,
    /// There is an old value, which the reader may be given while somebody else refreshes it.
    Stale,
    /// An `EXISTS` has not found the key. Its caller may go on to fill it, or may only be asking.
    Exists,
    /// The rule is degraded, so the reader gets an error where it would get nil. Some applications take
    /// that for a miss, and fill the key.
    Refused,
}

pub type Misses = SmallVec<[Miss; 1]>;

#[derive(Clone, Debug)]
pub enum Event {
    /// A read has found no fresh value for these subjects.
    Missed { read: ReadId, reader: Reader, misses: Misses },
    /// Follows [`Action::Reread`], with what is still missing.
    Reread { read: ReadId, misses: Misses },
    /// The read must be answered now.
    Cancelled { read: ReadId, why: Cancel },
    /// Another reply on the read's connection has been waiting behind it.
    Stalled { read: ReadId, since: Instant },
    /// Follows [`Action::Claim`], [`Action::TakeOver`] and [`Action::Poll`], with their `version`.
    Observed { subject: KeyId, version: u64, record: Seen, value: Presence },
    /// A read has found a fresh value.
    Hit { subject: KeyId },
    /// Redis has answered a write that was sent at `sent`.
    Wrote { subject: KeyId, connection: u64, sent: Instant, effect: Effect },
    /// One database has been flushed, or all.
    Flushed { db: Option<u32>, sent: Instant },
    /// Other sidecars have shared the fill times of these shapes.
    Learned { rule: RuleId, shapes: Vec<(Vec<u8>, SharedTimes)> },
    /// Follows [`Action::Budget`].
    Budget { scope: Scope, reply: BudgetReply },
    /// The rule's loader would like to refresh the subject.
    LoadWanted { load: ReadId, miss: Miss, length: Duration },
    /// Follows [`Action::Load`], with how long the value took to fetch if there was one.
    LoadEnded { load: ReadId, subject: KeyId, record: Record, took: Option<Duration> },
    /// Rules or caps have changed, so waiting reads are judged again.
    Reconfigured,
    /// The time that the coordinator asked to be woken at has come.
    Timeout,
}

/// Why a read must be answered now, the gravest reason first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cancel {
    /// Nobody will see the answer.
    HungUp,
    /// A later command on the read's connection must not show in its reply.
    Overtaken,
    /// The connection's held reads delay more replies than they save queries.
    InTheWay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Absent,
    Present,
    /// A hash, say, which `MGET` reports as nil and no fill will replace.
    OtherType,
}

/// What a write has done to a subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Stored,
    Deleted,
    /// Redis had no room for a fill.
    Refused,
    /// The write was in doubt under `fence`, so it has left the key absent.
    Fenced,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Write `record` if Redis has exactly `replacing`, or nothing, then look at the record and the subject.
    Claim { subject: KeyId, version: u64, replacing: Seen, record: Record },
    /// Ask for one more nil under a lease that is late. It is a claim that fails if Redis has no record.
    TakeOver { subject: KeyId, version: u64, replacing: Record, record: Record },
    /// Delete exactly this record. This must not overtake a claim.
    Release { subject: KeyId, record: Record },
    /// Look at the record, and then at the subject.
    Poll { subject: KeyId, version: u64 },
    /// Ask Redis about the fleet's permits.
    Budget { scope: Scope, call: BudgetCall },
    /// Have the loader write `record`, and refresh the subject that it asked for under that lease.
    Load { record: Record },
    /// Send the read to Redis again, and report the result as [`Event::Reread`].
    Reread { read: ReadId },
    /// The read's last action, with an outcome for each subject that it gets no fresh value for.
    Answer { read: ReadId, outcomes: Outcomes },
    /// No later action names the subject, until it misses again.
    Forget { subject: KeyId },
    /// Count this for operators. No decision depends on it.
    Report(Report),
}

pub type Outcomes = SmallVec<[(KeyId, Outcome); 1]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The caller gets nil, with the lease or as a probe. Others wait for this caller's fill.
    Leased,
    /// The caller gets nil, although the subject has been filled meanwhile. The row may have changed during
    /// that fill, so this caller loads it again, as it would have on plain Redis.
    Reload,
    /// The caller gets nil, although somebody else may be filling.
    Unmerged(Reason),
    /// The caller gets the old value.
    Stale,
    /// No permit came in time, and the rule's `overflow` is not a nil.
    Overflow,
}

impl Outcome {
    pub fn is_nil(self) -> bool {
        matches!(self, Self::Leased | Self::Reload | Self::Unmerged(_))
    }
}

/// Every way in which a lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Filled,
    /// The key was deleted, so the fill under way may carry an old row.
    Deleted,
    /// Redis was flushed or has lost the record, which may also have hidden a delete.
    Flushed,
    /// Nobody is filling after all.
    Released,
    /// The lease's time has run out.
    Lapsed,
    /// The key has another type, so no fill will satisfy the read.
    WrongType,
    /// Redis had no room for the fill.
    WriteRefused,
}

/// Something that happened, for the counters and the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    /// A read has begun to wait for a fill, as one of this many.
    Held {
        subject: KeyId,
        rule: RuleId,
        waiters: usize,
    },
    HoldEnded {
        rule: RuleId,
        after: Duration,
        has_saved: bool,
    },
    TimedOut {
        rule: RuleId,
    },
    Queued {
        rule: RuleId,
    },
    Overflowed {
        rule: RuleId,
    },
    Granted {
        rule: RuleId,
    },
    /// One more nil was given under a lease that is late.
    TakenOver {
        rule: RuleId,
    },
    /// Redis has no record of a lease, so only this sidecar's callers wait for it.
    KeptLocal,
    Filled {
        subject: KeyId,
        rule: RuleId,
        took: Duration,
    },
    FilledAgain {
        rule: RuleId,
        took: Duration,
    },
    /// A caller that was given an error has filled the key anyway.
    FilledAfterError {
        rule: RuleId,
    },
    Unfilled {
        rule: RuleId,
    },
    /// Some reads of this shape are not held.
    HoldsCut {
        shape: ShapeId,
        why: Reason,
    },
    /// The rule's automatic cap has engaged, or lifted.
    Capped {
        rule: RuleId,
        is_engaged: bool,
    },
}
