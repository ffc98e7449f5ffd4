//! `fence`: a write that may hold an outdated row deletes its key.
//!
//! Every change of a fenced key leaves a *mark* in Redis for one lease, with a random number in it. A
//! sidecar reads that number before it gives a nil. If the mark has another number when the fill comes, the
//! key has changed meanwhile. Callers are anonymous, so writes are matched with nils only by counting.

use std::time::{Duration, Instant};

use super::recent::{KeyId, Recent};

/// How long a nil is remembered if no write answers it.
const MEMORY: Duration = Duration::from_secs(300);

/// What is to be done about a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The write answers no nil, so it is stored, and it puts every fill under way in doubt.
    Change,
    /// The write answers a nil, and is in doubt if the key has a mark other than this. Zero is no mark.
    Fill { mark: u64 },
    /// There are more writes than there were nils. Of this write and an earlier one, one is an update and the
    /// other a fill, and nothing tells which. So the key is deleted.
    Surplus,
}

/// The nils that this sidecar has given for one key.
#[derive(Clone, Copy)]
struct Nils {
    /// How many nils no write has answered yet.
    unanswered: u32,
    /// How many of those had gone unanswered for a whole lease when another nil was given.
    overdue: u32,
    /// The mark that the key had at the oldest unanswered nil.
    mark: u64,
    oldest: Instant,
    newest: Instant,
    /// Until this time, a write that answers no nil is a [`Check::Surplus`].
    surplus_until: Instant,
    lease: Duration,
}

pub struct Fence {
    keys: Recent<Nils>,
    flushed: Option<Instant>,
}

impl Default for Fence {
    fn default() -> Self {
        Self { keys: Recent::new(MEMORY), flushed: None }
    }
}

impl Fence {
    /// A reader is told nil while the key has this `mark`.
    pub fn note_nil(&mut self, key: KeyId, mark: u64, lease: Duration, now: Instant) {
        let new =
            Nils { unanswered: 0, overdue: 0, mark, oldest: now, newest: now, surplus_until: now, lease };
        let known = self.keys.get(key, now).filter(|nils| nils.unanswered > 0).unwrap_or(new);
        let overdue = if now >= known.newest + known.lease { known.unanswered } else { known.overdue };
        let unanswered = known.unanswered.saturating_add(1);
        self.keys.note(key, Nils { unanswered, overdue, newest: now, lease, ..known }, now);
    }

    pub fn check(&self, key: KeyId, now: Instant) -> Check {
        match self.keys.get(key, now) {
            Some(Nils { unanswered: 1.., mark, .. }) => Check::Fill { mark },
            Some(Nils { surplus_until, .. }) if now < surplus_until => Check::Surplus,
            _ => Check::Change,
        }
    }

    /// A flush deletes every key, and erases the marks as well.
    pub fn note_flush(&mut self, now: Instant) {
        self.flushed = Some(now);
    }

    /// Whether a flush has put the key's fills in doubt.
    pub fn is_flushed(&self, key: KeyId, now: Instant) -> bool {
        let nils_and_flush = self.keys.get(key, now).zip(self.flushed);
        nils_and_flush.is_some_and(|(nils, flushed)| nils.oldest <= flushed && now < flushed + nils.lease)
    }

    /// Whether the key's newest nil was given more than a lease ago.
    pub fn is_late(&self, key: KeyId, now: Instant) -> bool {
        self.keys.get(key, now).is_some_and(|nils| now >= nils.newest + nils.lease)
    }

    /// Redis has acknowledged a write. Says whether the key must be deleted after all, because two writes
    /// were on their way together and only one of them had a nil.
    pub fn note_write(&mut self, key: KeyId, was_stored: bool, now: Instant) -> bool {
        let check = self.check(key, now);
        if let Some(nils) = self.keys.get(key, now).filter(|nils| nils.unanswered > 0) {
            // Once a fill has been stored, nothing is in doubt, and the overdue nils are forgotten.
            let unanswered = (nils.unanswered - 1).saturating_sub(if was_stored { nils.overdue } else { 0 });
            let overdue = if was_stored { 0 } else { nils.overdue.min(unanswered) };
            self.keys.note(key, Nils { unanswered, overdue, surplus_until: now + nils.lease, ..nils }, now);
        }
        was_stored && check == Check::Surplus
    }

    pub fn sweep(&mut self, now: Instant) {
        self.keys.sweep(now);
    }
}
