//! What the coordinator is told, and what it asks for.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{
    lessons::{Figures, Topic},
    library::Library,
    record::{Record, Seen},
    shapes::{RuleId, ShapeId},
};
use crate::protect::{envelope::UnixMillis, recent::KeyId};

/// Chosen by the driver. Later reads have higher ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ReadId(pub u64);

/// Where on its connection a command stood.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub connection: u64,
    /// The same for commands that were received together.
    pub batch: u64,
    /// How many bytes the connection had sent before it.
    pub offset: u64,
    /// Its place in the connection's replies.
    pub seq: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Reader {
    pub origin: Origin,
    pub arrived: Instant,
    pub library: Library,
    /// It was, before it missed.
    pub cancelled: Option<Cancel>,
}

/// A key, or a field of one, that has no fresh value. A read names each subject once.
#[derive(Clone, Copy, Debug)]
pub struct Miss {
    pub subject: KeyId,
    pub db: u32,
    pub shape: ShapeId,
    pub has_stale: bool,
    pub is_field: bool,
    /// The length of its name, which the driver keeps until [`Action::Forget`].
    pub name_len: usize,
    /// On the server that holds it.
    pub time: UnixMillis,
}

pub type Misses = SmallVec<[Miss; 1]>;

#[derive(Clone, Debug)]
pub enum Event {
    Missed {
        read: ReadId,
        reader: Reader,
        misses: Misses,
    },
    /// Follows [`Action::Reread`], with what is still missing.
    Reread {
        read: ReadId,
        misses: Misses,
    },
    /// The read must be answered now.
    Cancelled {
        read: ReadId,
        why: Cancel,
    },
    /// Another reply on its connection has been waiting behind the read.
    Stalled {
        read: ReadId,
        since: Instant,
    },
    /// Follows [`Action::Claim`], [`Action::TakeOver`] and [`Action::Poll`], with their `version`.
    Observed {
        subject: KeyId,
        version: u64,
        record: Seen,
        value: Presence,
    },
    /// A read has found a fresh value.
    Hit {
        subject: KeyId,
    },
    /// Redis has answered a write that was sent at `sent`.
    Wrote {
        subject: KeyId,
        connection: u64,
        sent: Instant,
        effect: Effect,
    },
    /// One database, or all.
    Flushed {
        db: Option<u32>,
        sent: Instant,
    },
    /// From other sidecars.
    Learned {
        rule: RuleId,
        lessons: Vec<(Topic, Figures)>,
    },
    /// The rule's loader would like to refresh the subject.
    LoadWanted {
        load: ReadId,
        miss: Miss,
        length: Duration,
    },
    /// Follows [`Action::Load`], with how long the value took to fetch if there was one.
    LoadEnded {
        load: ReadId,
        subject: KeyId,
        record: Record,
        took: Option<Duration>,
    },
    Timeout,
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cancel {
    /// Nobody will see the answer.
    HungUp,
    /// The answer will be an error.
    Failed,
    /// A later command on its connection must not show in its reply.
    Overtaken,
    /// Its connection's held reads delay more replies than they save queries.
    InTheWay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Absent,
    Present,
    /// A hash, say, which `MGET` reports as nil and no fill will replace.
    OtherType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Stored,
    /// It has a value now, by a write that replaces none: `SET NX`.
    Added,
    Deleted,
    /// Redis had no room for a fill.
    Refused,
    /// A fill was acknowledged and not stored.
    Fenced,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Write `record` if Redis has exactly `replacing`, or nothing, then look at the record and the subject.
    Claim {
        subject: KeyId,
        version: u64,
        replacing: Seen,
        record: Record,
    },
    /// The same, but not in place of nothing: for one more nil under a lease that is late or has lapsed.
    TakeOver {
        subject: KeyId,
        version: u64,
        replacing: Record,
        record: Record,
    },
    /// Delete exactly this record. It must not overtake a claim.
    Release {
        subject: KeyId,
        record: Record,
    },
    /// Look at the record, and then at the subject.
    Poll {
        subject: KeyId,
        version: u64,
    },
    /// Have the loader write `record`, and refresh the subject under it.
    Load {
        load: ReadId,
        subject: KeyId,
        record: Record,
    },
    Reread {
        read: ReadId,
    },
    /// The read's last action, with an outcome for each subject that it last missed.
    Answer {
        read: ReadId,
        outcomes: Outcomes,
    },
    /// No later action names the subject, until it misses again.
    Forget {
        subject: KeyId,
    },
    /// For operators only.
    Report(Report),
}

pub type Outcomes = SmallVec<[(KeyId, Outcome); 1]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nil, with the lease or a share in it: others wait for this caller's fill.
    Leased,
    /// Nil, though somebody else may be filling.
    Unmerged(Reason),
    Stale,
    /// No permit came in time, and the rule's `overflow` is not a nil.
    Overflow,
}

impl Outcome {
    pub fn is_nil(self) -> bool {
        matches!(self, Self::Leased | Self::Unmerged(_))
    }
}

/// Why a miss was not merged with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reason {
    /// Nobody fills this key, or this shape.
    NoFill,
    /// Held reads had used up the client's pool, or `max_held`.
    PoolFull,
    SharedConnection,
    /// The fill takes longer than the client, or `wait`, allows.
    ClientTimeout,
    /// The caller, or its batch, is itself the one that has to fill.
    OwnFill,
    /// A kind of read that takes no lease, such as a script's.
    UnprotectedRead,
    /// It was cancelled, or `wait` is zero.
    Other,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::NoFill,
        Self::PoolFull,
        Self::SharedConnection,
        Self::ClientTimeout,
        Self::OwnFill,
        Self::UnprotectedRead,
        Self::Other,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::NoFill => "no_fill",
            Self::PoolFull => "pool_full",
            Self::SharedConnection => "shared_connection",
            Self::ClientTimeout => "client_timeout",
            Self::OwnFill => "own_fill",
            Self::UnprotectedRead => "unprotected_read",
            Self::Other => "other",
        }
    }
}

/// Every way in which a lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Filled,
    /// The fill under way may carry an old row.
    Deleted,
    /// So may this one: Redis was flushed, or no longer has the record.
    Flushed,
    /// Its nil was never given.
    Released,
    Lapsed,
    WrongType,
    WriteRefused,
}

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
    KeptLocal,
    Filled {
        subject: KeyId,
        rule: RuleId,
        took: Duration,
    },
    FilledAgain {
        rule: RuleId,
    },
    Unfilled {
        rule: RuleId,
    },
    Ended {
        subject: KeyId,
        ending: Ending,
    },
    /// Reads of this shape are not held, or fewer are.
    HoldsCut {
        shape: ShapeId,
        why: Reason,
    },
    /// The automatic cap has engaged, or lifted.
    Capped {
        at: Option<usize>,
    },
}
