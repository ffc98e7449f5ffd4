//! The reads that have missed and are not yet answered.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{
    account::Reason,
    event::{Cancel, Miss, Outcome, Reader},
    ids::{Origin, ReadId},
    policy::Situation,
};
use crate::protect::recent::{KeyId, Recent};

/// How far a read has got with one of its subjects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The miss has not been judged yet, or it waits for another read's permit or claim.
    Joined,
    /// The read is waiting for a permit.
    Queued,
    /// Redis is being asked to give this read the lease.
    Claiming,
    /// The read is waiting for another caller's fill.
    Held,
    /// The subject may have a value now, so the read must look again.
    Changed,
    Decided(Outcome),
    /// The caller gets a nil that should lead to no query, since it has had one already or is only asking.
    Passed(Reason),
}

impl Stage {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Joined | Self::Queued | Self::Claiming | Self::Held)
    }

    pub fn is_nil(self) -> bool {
        matches!(self, Self::Decided(outcome) if outcome.is_nil())
    }
}

/// One subject that a read has missed.
#[derive(Clone, Copy, Debug)]
pub struct PendingMiss {
    pub miss: Miss,
    pub stage: Stage,
    pub held_since: Option<Instant>,
    /// The situation that its hold was judged in.
    pub situation: Situation,
    /// How often the read has asked Redis for the lease.
    pub claims: u8,
}

/// How many of a read's misses are at the stages that matter, so that no fill has to look at them all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub open: usize,
    pub needing_permit: usize,
    pub changed: usize,
}

impl Counts {
    fn adjust(&mut self, stage: Stage, by: isize) {
        let needs_permit = stage.is_nil() || matches!(stage, Stage::Queued | Stage::Claiming);
        for (count, applies) in [
            (&mut self.open, stage.is_open()),
            (&mut self.needing_permit, needs_permit),
            (&mut self.changed, stage == Stage::Changed),
        ] {
            *count = count.wrapping_add_signed(by * isize::from(applies));
        }
    }
}

pub struct Read {
    pub reader: Reader,
    misses: SmallVec<[PendingMiss; 1]>,
    counts: Counts,
    /// How often the read has looked at its keys.
    pub rounds: u8,
    pub is_rereading: bool,
    pub cancelled: Option<Cancel>,
    pub stalled_since: Option<Instant>,
    pub has_queued: bool,
    /// Whether the read has queued in vain, so that its rule's `overflow` applies.
    pub has_overflowed: bool,
    is_waiting: bool,
    deadline: Option<Instant>,
    is_touched: bool,
}

impl Read {
    pub fn misses(&self) -> &[PendingMiss] {
        &self.misses
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn add(&mut self, pending: PendingMiss) -> usize {
        self.counts.adjust(pending.stage, 1);
        self.misses.push(pending);
        self.misses.len() - 1
    }

    pub fn take_misses(&mut self) -> SmallVec<[PendingMiss; 1]> {
        self.counts = Counts::default();
        std::mem::take(&mut self.misses)
    }

    pub fn set_situation(&mut self, index: usize, situation: Situation) {
        self.misses[index].situation = situation;
    }

    /// Moves one miss to another stage, and returns it as it was before.
    pub fn set_stage(&mut self, index: usize, stage: Stage, now: Instant) -> PendingMiss {
        let before = self.misses[index];
        self.counts.adjust(before.stage, -1);
        self.counts.adjust(stage, 1);
        let held_since = before.held_since.or((stage == Stage::Held).then_some(now));
        let claims = before.claims.saturating_add(u8::from(stage == Stage::Claiming));
        self.misses[index] = PendingMiss { stage, held_since, claims, ..before };
        before
    }
}

/// The most that a connection's latest pipeline has been granted. Its caller runs no query until it has
/// every reply, so a permit or a lease that one of its reads gets affects the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BatchGrant {
    Nothing,
    Permit,
    Lease,
}

pub struct Reads {
    table: foldhash::HashMap<ReadId, Read>,
    deadlines: BTreeSet<(Instant, ReadId)>,
    /// The waiting reads of each connection and batch.
    waiting: BTreeSet<(u64, u64, ReadId)>,
    waiting_connections: usize,
    batches: Recent<(u64, BatchGrant)>,
    touched: Vec<ReadId>,
}

impl Default for Reads {
    fn default() -> Self {
        Self {
            table: Default::default(),
            deadlines: BTreeSet::new(),
            waiting: BTreeSet::new(),
            waiting_connections: 0,
            batches: Recent::new(Duration::from_secs(10)),
            touched: Vec::new(),
        }
    }
}

impl Reads {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Lists the reads in order of arrival.
    pub fn ids(&self) -> Vec<ReadId> {
        let mut ids: Vec<_> = self.table.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    pub fn get(&self, id: ReadId) -> Option<&Read> {
        self.table.get(&id)
    }

    /// Lends a read to be changed, and marks it to be looked at again before the event is over.
    pub fn touch(&mut self, id: ReadId) -> Option<&mut Read> {
        let read = self.table.get_mut(&id)?;
        if !std::mem::replace(&mut read.is_touched, true) {
            self.touched.push(id);
        }
        Some(read)
    }

    pub fn next_touched(&mut self) -> Option<(ReadId, &mut Read)> {
        let id = std::iter::from_fn(|| self.touched.pop()).find(|id| self.table.contains_key(id))?;
        let read = self.table.get_mut(&id)?;
        read.is_touched = false;
        Some((id, read))
    }

    pub fn begin(&mut self, id: ReadId, reader: Reader) {
        let read = Read {
            reader,
            misses: SmallVec::new(),
            counts: Counts::default(),
            rounds: 0,
            is_rereading: false,
            cancelled: reader.cancelled,
            stalled_since: None,
            is_waiting: false,
            has_queued: false,
            has_overflowed: false,
            deadline: None,
            is_touched: false,
        };
        self.table.insert(id, read);
    }

    pub fn remove(&mut self, id: ReadId) -> Option<Read> {
        self.stop_waiting(id);
        let read = self.table.remove(&id);
        if self.table.is_empty() {
            self.table.shrink_to(64);
        }
        read
    }

    /// The read is judged again at `deadline`, if not sooner.
    pub fn wait_until(&mut self, id: ReadId, deadline: Instant) {
        let Some(read) = self.table.get_mut(&id) else { return };
        if read.deadline.is_none_or(|known| deadline < known) {
            if let Some(known) = read.deadline.replace(deadline) {
                self.deadlines.remove(&(known, id));
            }
            self.deadlines.insert((deadline, id));
        }
        if !std::mem::replace(&mut read.is_waiting, true) {
            let Origin { connection, batch, .. } = read.reader.origin;
            self.waiting_connections += usize::from(!self.is_waiting_on(connection));
            self.waiting.insert((connection, batch, id));
        }
    }

    pub fn stop_waiting(&mut self, id: ReadId) {
        let Some(read) = self.table.get_mut(&id).filter(|read| read.is_waiting) else { return };
        read.is_waiting = false;
        let Origin { connection, batch, .. } = read.reader.origin;
        if let Some(deadline) = read.deadline.take() {
            self.deadlines.remove(&(deadline, id));
        }
        self.waiting.remove(&(connection, batch, id));
        self.waiting_connections -= usize::from(!self.is_waiting_on(connection));
    }

    fn is_waiting_on(&self, connection: u64) -> bool {
        self.waiting
            .range((connection, 0, ReadId(0))..)
            .next()
            .is_some_and(|(first, ..)| *first == connection)
    }

    /// How many connections have a read that waits.
    pub fn waiting_connections(&self) -> usize {
        self.waiting_connections
    }

    /// How many other connections have a read that waits, or zero if this connection already has one.
    pub fn waiting_beside(&self, origin: Origin) -> usize {
        if self.is_waiting_on(origin.connection) { 0 } else { self.waiting_connections }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<ReadId> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        let (_, id) = self.deadlines.pop_first()?;
        self.table.get_mut(&id)?.deadline = None;
        Some(id)
    }

    pub fn batch_grant(&self, origin: Origin, now: Instant) -> BatchGrant {
        let known = self.batches.get(KeyId(origin.connection), now);
        known.filter(|(batch, _)| *batch == origin.batch).map_or(BatchGrant::Nothing, |(_, has)| has)
    }

    /// Records what a batch has been granted. If that is new, returns its waiting reads, to be judged again.
    pub fn note_batch(&mut self, origin: Origin, has: BatchGrant, now: Instant) -> Vec<ReadId> {
        if self.batch_grant(origin, now) >= has {
            return Vec::new();
        }
        let Origin { connection, batch, .. } = origin;
        self.batches.note(KeyId(connection), (batch, has), now);
        let peers =
            self.waiting.range((connection, batch, ReadId(0))..=(connection, batch, ReadId(u64::MAX)));
        peers.map(|(.., id)| *id).collect()
    }

    pub fn sweep(&mut self, now: Instant) {
        self.batches.sweep(now);
    }
}
