//! The life of one miss: who was told nil, and what their writes teach us.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{envelope::UnixMillis, rules::Rule, shape::Shape};

const MAX_NIL_GRANTS: usize = 64;
const UNTIL_A_FILL_IS_SEEN: Duration = Duration::from_secs(5);
const SHORTEST: Duration = Duration::from_secs(1);
pub const LONGEST: Duration = Duration::from_secs(30);

pub fn lease_length(rule: &Rule, shape: &Shape) -> Duration {
    let learned = || shape.slowest_fill.get().map(|slowest| (slowest * 3).clamp(SHORTEST, LONGEST));
    rule.lease.or_else(learned).unwrap_or(UNTIL_A_FILL_IS_SEEN)
}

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

/// A nil that was given.
#[derive(Clone, Copy, Debug)]
pub struct NilGrant {
    pub read: Origin,
    pub at: Instant,
    /// How many bytes the connection had sent by then. Only later ones can be a reaction.
    pub received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Redis has not yet said who won.
    Claiming,
    Won(Origin),
    /// Another sidecar's caller is filling.
    Elsewhere,
    /// The key was deleted, so the fill under way may carry an old row.
    Void,
    /// Written, or given up.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// The first answer to the miss, after this long.
    First(Duration),
    /// The same, from a filler that outlasted its waiters' patience.
    Late(Duration),
    Duplicate,
    /// No nil here accounts for it.
    Unasked,
}

#[derive(Debug)]
pub struct Lease {
    pub phase: Phase,
    pub started: Instant,
    pub lapses: Instant,
    pub is_taken_over: bool,
    pub reread_given: bool,
    pub timed_out: bool,
    nils: u32,
    fills: u32,
    told: SmallVec<[NilGrant; 1]>,
}

impl Lease {
    pub fn new(length: Duration, now: Instant) -> Self {
        Self {
            phase: Phase::Claiming,
            started: now,
            lapses: now + length,
            is_taken_over: false,
            reread_given: false,
            timed_out: false,
            nils: 0,
            fills: 0,
            told: SmallVec::new(),
        }
    }

    /// A slow filler of the lease before may still answer this one.
    pub fn inherit(&mut self, lapsed: &Self) {
        if lapsed.fills == 0 {
            self.told.extend(lapsed.told.iter().copied().take(MAX_NIL_GRANTS / 2));
            self.timed_out = lapsed.timed_out;
        }
    }

    pub fn is_live(&self, now: Instant) -> bool {
        self.phase != Phase::Ended && now < self.lapses
    }

    /// Somebody was told nil and has not written yet.
    pub fn is_owed(&self) -> bool {
        self.fills < self.nils
    }

    pub fn is_unfilled(&self) -> bool {
        self.nils > 0 && self.fills == 0
    }

    pub fn is_unanswered(&self) -> bool {
        self.is_unfilled() && matches!(self.phase, Phase::Won(_))
    }

    /// The winner is still queueing for admission, so no fill can be overdue.
    pub fn awaits_its_nil(&self) -> bool {
        matches!(self.phase, Phase::Won(_)) && self.nils == 0
    }

    /// A write now shows that the value can be recomputed.
    pub fn expects_fill(&self, connection: u64, now: Instant) -> bool {
        let is_its_slow_filler = self.fills == 0 && self.told(connection).is_some();
        is_its_slow_filler || now < self.lapses && (self.is_owed() || self.phase == Phase::Elsewhere)
    }

    pub fn told(&self, connection: u64) -> Option<NilGrant> {
        self.told.iter().find(|told| told.read.connection == connection).copied()
    }

    /// Leaves out what was inherited, and a lease that is over.
    pub fn told_during(&self, connection: u64, now: Instant) -> Option<NilGrant> {
        self.told(connection).filter(|told| self.is_live(now) && told.at >= self.started)
    }

    pub fn record_nil(&mut self, told: NilGrant) {
        if self.awaits_its_nil() {
            (self.started, self.lapses) = (told.at, told.at + (self.lapses - self.started));
        }
        self.nils = self.nils.saturating_add(1);
        // A filler that reads again is timed from its last nil: being held is not filling.
        self.told.retain(|earlier| earlier.read.connection != told.read.connection);
        if self.told.len() < MAX_NIL_GRANTS {
            self.told.push(told);
        }
    }

    /// Ends the lease with a fill, and teaches its shape.
    pub fn record_fill(&mut self, connection: u64, rule: &Rule, shape: &mut Shape, now: Instant) -> Fill {
        let told = self.told(connection);
        let expected = self.expects_fill(connection, now);
        self.phase = Phase::Ended;
        if !expected {
            return Fill::Unasked;
        }
        // Callers are anonymous: on a connection that was told nothing, assume the quickest filler.
        let last_nil = || self.told.iter().map(|told| told.at).max().filter(|_| self.timed_out);
        let took = now - told.map(|told| told.at).or_else(last_nil).unwrap_or(self.started);
        let is_timely = took <= rule.wait;
        self.fills += 1;
        if self.fills > 1 {
            shape.record_duplicate_fill(is_timely, now);
            return Fill::Duplicate;
        }
        shape.record_fill(took, now);
        shape.double_checks |= self.is_taken_over;
        if self.timed_out && !is_timely {
            shape.pause_holds(now);
            return Fill::Late(took);
        }
        Fill::First(took)
    }
}

/// What a lease's key in Redis says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseRecord {
    Taken { started: UnixMillis, length_ms: u64, is_taken_over: bool },
    Void,
}

impl LeaseRecord {
    pub const VOID: &[u8] = b"1:void";

    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Taken { started, length_ms, is_taken_over } => {
                format!("1:{}:{length_ms}:{}", started.0, 1 + u8::from(is_taken_over)).into_bytes()
            }
            Self::Void => Self::VOID.into(),
        }
    }

    /// Anything unreadable holds nobody.
    pub fn decode(bytes: &[u8]) -> Self {
        let taken = || {
            let mut fields =
                str::from_utf8(bytes).ok()?.strip_prefix("1:")?.split(':').map(|field| field.parse().ok());
            let (started, length_ms, nils): (u64, _, _) = (fields.next()??, fields.next()??, fields.next()??);
            Some(Self::Taken { started: UnixMillis(started), length_ms, is_taken_over: nils > 1 })
        };
        taken().unwrap_or(Self::Void)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const MS: Duration = Duration::from_millis(1);

    pub fn on(connection: u64) -> Origin {
        Origin { connection, ..Origin::default() }
    }

    /// Won on connection 1, whose first 100 bytes came before its nil.
    pub fn won(now: Instant) -> Lease {
        let mut lease = Lease { phase: Phase::Won(on(1)), ..Lease::new(MS * 5000, now) };
        lease.record_nil(NilGrant { read: on(1), at: now, received: 100 });
        lease
    }

    #[test]
    fn a_lease_follows_the_slowest_fill_within_bounds() {
        let length = |took: Option<u32>| {
            let mut shape = Shape::default();
            took.inspect(|&ms| shape.record_fill(MS * ms, Instant::now()));
            lease_length(&Rule::with_defaults("*"), &shape).as_millis()
        };
        assert_eq!([None, Some(10), Some(700), Some(20_000)].map(length), [5000, 1000, 2100, 30_000]);
    }

    #[test]
    fn time_held_is_not_fill_time() {
        let (now, mut shape) = (Instant::now(), Shape::default());
        let mut lease = Lease { is_taken_over: true, ..won(now) };
        lease.record_nil(NilGrant { read: on(1), at: now + MS * 400, received: 200 });
        assert_eq!(
            lease.record_fill(1, &Rule::with_defaults("*"), &mut shape, now + MS * 450),
            Fill::First(MS * 50)
        );
        assert!(shape.double_checks);
        assert_eq!(
            lease.record_fill(1, &Rule::with_defaults("*"), &mut shape, now + MS * 460),
            Fill::Duplicate
        );
        assert!(!shape.double_checks);
        assert_eq!(
            lease.record_fill(1, &Rule::with_defaults("*"), &mut shape, now + MS * 470),
            Fill::Unasked
        );
    }

    #[test]
    fn a_late_fill_stops_holds_but_a_quick_replacement_does_not() {
        for (filler, outcome, held) in [(1, Fill::Late(MS * 900), false), (2, Fill::First(MS * 100), true)] {
            let (now, mut shape) = (Instant::now(), Shape::default());
            let mut lease = Lease { timed_out: true, ..won(now) };
            lease.record_nil(NilGrant { read: on(2), at: now + MS * 800, received: 0 });
            assert_eq!(
                lease.record_fill(filler, &Rule::with_defaults("*"), &mut shape, now + MS * 900),
                outcome
            );
            assert_eq!(shape.is_held(now + MS * 900), held);
        }
    }

    #[test]
    fn after_a_lease_lapses_only_its_own_filler_is_timed() {
        for (filler, outcome) in [(1, Fill::First(MS * 6000)), (2, Fill::Unasked)] {
            let now = Instant::now();
            assert_eq!(
                won(now).record_fill(
                    filler,
                    &Rule::with_defaults("*"),
                    &mut Shape::default(),
                    now + MS * 6000
                ),
                outcome
            );
        }
    }

    #[test]
    fn notes_round_trip_and_junk_holds_nobody() {
        let note = LeaseRecord::Taken { started: UnixMillis(17), length_ms: 5000, is_taken_over: true };
        assert_eq!(note.encode(), b"1:17:5000:2");
        assert_eq!(
            [&note.encode()[..], LeaseRecord::VOID, b"2:1:1:1", b""].map(LeaseRecord::decode),
            [note, LeaseRecord::Void, LeaseRecord::Void, LeaseRecord::Void]
        );
    }
}
