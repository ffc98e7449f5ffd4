//! Keeps one connection's held reads in order, and finds those that must not be held any longer.
//!
//! Redis answers a connection's commands in order, so a held read *stalls* every later reply. It is
//! *overtaken* if its connection goes on to write its key, since the read must not see that write. A command
//! is named by its `seq`, which is its place in that order.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use super::recent::{KeyId, KeyMap};

/// [`LaterWrites`] looks for entries to drop once it has this many.
const MAX_WRITES: usize = 4096;

/// The held reads of one connection. `R` is the caller's handle on a read.
pub struct HeldQueue<R> {
    by_seq: BTreeMap<u64, Held<R>>,
    by_key: BTreeSet<(KeyId, u64)>,
    /// The reads before this `seq` have been told that they keep a reply waiting.
    stalling: u64,
    /// The first command that was sent after a read was held, and so by another caller.
    others: Option<u64>,
}

struct Held<R> {
    read: R,
    /// How many bytes the connection had sent when the read missed.
    received: u64,
    /// How many bytes it had sent before it first wrote to one of the read's keys.
    written_at: u64,
}

/// The held reads that keep finished replies waiting.
pub struct Blockers<R> {
    /// The reads that have just begun to stall a reply, each with the time since which that reply has waited.
    pub stalling: Vec<(R, Instant)>,
    /// The reads to answer now, because they delay more replies than they can save queries.
    pub in_the_way: Vec<R>,
}

impl<R> Default for HeldQueue<R> {
    fn default() -> Self {
        Self { by_seq: BTreeMap::new(), by_key: BTreeSet::new(), stalling: 0, others: None }
    }
}

impl<R: Clone> HeldQueue<R> {
    pub fn len(&self) -> usize {
        self.by_seq.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_seq.is_empty()
    }

    pub fn reads(&self) -> impl Iterator<Item = &R> {
        self.by_seq.values().map(|held| &held.read)
    }

    /// Adds a read that missed when its connection had sent `received` bytes.
    pub fn insert(&mut self, seq: u64, keys: &[KeyId], received: u64, read: R) {
        let entries = keys.iter().map(|key| (*key, seq));
        if self.is_empty() {
            // Most connections hold one read at a time, and a whole tree is much quicker to build and to drop.
            (self.others, self.by_key) = (None, entries.collect());
        } else {
            self.by_key.extend(entries);
        }
        self.by_seq.insert(seq, Held { read, received, written_at: u64::MAX });
        self.stalling = self.stalling.min(seq);
    }

    /// Removes an answered read, and says whether an earlier read of one of its keys is still held. Its
    /// reply does not count as stalled in that case, since both wait for the same fill.
    pub fn remove(&mut self, seq: u64, keys: &[KeyId]) -> bool {
        self.by_seq.remove(&seq);
        if self.is_empty() {
            self.by_key.clear();
            return false;
        }
        for key in keys {
            self.by_key.remove(&(*key, seq));
        }
        keys.iter().any(|key| self.latest(*key, seq).is_some())
    }

    fn latest(&self, key: KeyId, before: u64) -> Option<&Held<R>> {
        self.by_seq.get(&self.by_key.range((key, 0)..(key, before)).next_back()?.1)
    }

    /// The last read of `key` before the command at `seq` and `offset`, unless a write came between them.
    pub fn read_before(&self, key: KeyId, seq: u64, offset: u64) -> Option<&R> {
        self.latest(key, seq).filter(|held| offset < held.written_at).map(|held| &held.read)
    }

    /// Gives the reads that must not see a write of `key` that is being sent. If the write is the fill that
    /// they wait for, `fill_at` is its offset, and only those that missed after it had arrived are given.
    pub fn overtake(&mut self, key: KeyId, fill_at: Option<u64>) -> Vec<R> {
        let mut overtaken = Vec::new();
        let is_overtaken = |(_, seq): &(KeyId, u64)| {
            let Some(held) = self.by_seq.get_mut(seq) else { return false };
            held.written_at = held.written_at.min(fill_at.unwrap_or(0));
            let is_overtaken = fill_at.is_none_or(|offset| offset < held.received);
            overtaken.extend(is_overtaken.then(|| held.read.clone()));
            is_overtaken
        };
        self.by_key.extract_if((key, 0)..=(key, u64::MAX), is_overtaken).for_each(drop);
        overtaken
    }

    /// `blocked` lists the finished replies that cannot be sent yet, in order, each with when it finished.
    /// `next_seq` is given once every command that the connection has sent has been taken in.
    pub fn blockers(&mut self, blocked: &VecDeque<(u64, Instant)>, next_seq: Option<u64>) -> Blockers<R> {
        self.others = self.others.or(next_seq);
        let from = |first: u64| blocked.range(blocked.partition_point(|(seq, _)| *seq < first)..);
        let mut blockers = Blockers { stalling: Vec::new(), in_the_way: Vec::new() };
        for &(seq, since) in from(self.stalling + 1) {
            let reads = self.by_seq.range(std::mem::replace(&mut self.stalling, seq)..seq);
            blockers.stalling.extend(reads.map(|(_, held)| (held.read.clone(), since)));
        }
        if self.others.is_some_and(|others| from(others).len() > self.len()) {
            blockers.in_the_way.extend(self.by_seq.range(..self.stalling).map(|(_, held)| held.read.clone()));
        }
        blockers
    }
}

/// The writes that a connection sent while earlier reads were still on their way to Redis. Such a read
/// cannot be held if it misses, because a second look would show it the write.
#[derive(Default)]
pub struct LaterWrites {
    last_by_key: KeyMap<u64>,
    last_flush: u64,
    prune_at: usize,
}

impl LaterWrites {
    /// Every command before `first_open` has been answered.
    pub fn note_write(&mut self, key: KeyId, seq: u64, first_open: u64) {
        if self.last_by_key.len() >= self.prune_at.max(MAX_WRITES) {
            self.last_by_key.retain(|_, seq| *seq > first_open);
            self.prune_at = self.last_by_key.len() * 2;
        }
        self.last_by_key.insert(key, seq);
    }

    pub fn note_flush(&mut self, seq: u64) {
        self.last_flush = seq;
    }

    pub fn overtake(&self, read: u64, keys: &[KeyId]) -> bool {
        self.last_flush > read
            || keys.iter().any(|key| self.last_by_key.get(key).is_some_and(|seq| *seq > read))
    }
}
