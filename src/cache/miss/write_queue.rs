//! Gathers the writes of lease records, so that those of one turn of the event loop travel together.
//!
//! Nobody waits for a release, so those that come in quick succession are gathered for a little longer.
//! A write may take several round trips, and the next write of the same record must not overtake it.

use std::{
    collections::VecDeque,
    rc::Rc,
    time::{Duration, Instant},
};

use super::subject::Subject;
use crate::protect::{
    coordinator::{Record, Seen},
    recent::{KeyId, KeyMap},
};

/// A write under way may take a few kilobytes, and any number of reads may miss at once.
const MAX_UNDER_WAY: usize = 1024;
/// Releases are sent at most this often. Another sidecar polls a lease no more often than every 2 ms.
const RELEASE_GAP: Duration = Duration::from_millis(1);

pub struct Write {
    pub subject: Rc<Subject>,
    pub record: Record,
    /// This is `None` for a release, which deletes exactly this record.
    pub claim: Option<Claim>,
}

/// The record is written if Redis has what it is `replacing`, or has none and that `may_be_absent`.
#[derive(Clone, Copy)]
pub struct Claim {
    /// The coordinator wants this back with the outcome.
    pub version: u64,
    pub replacing: Seen,
    pub may_be_absent: bool,
}

#[derive(Default)]
pub struct WriteQueue {
    waiting: VecDeque<Write>,
    /// Each subject whose record is being written, with the writes that wait for that.
    under_way: KeyMap<Vec<Write>>,
    /// The releases that wait for `next_release`.
    gathered: KeyMap<Write>,
    next_release: Option<Instant>,
}

impl WriteQueue {
    pub fn push(&mut self, write: Write) {
        self.waiting.push_back(write);
    }

    pub fn backlog(&self) -> usize {
        self.waiting.len() + self.under_way.len()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// When [`Self::take`] has to be called even if nothing is pushed.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.next_release.filter(|_| !self.gathered.is_empty())
    }

    /// Takes the writes that may be sent now. Each that `is_awaited` must be ended with [`Self::finish`].
    pub fn take(&mut self, is_awaited: impl Fn(&Write) -> bool, now: Instant) -> Vec<Write> {
        let mut taken = Vec::with_capacity(self.waiting.len().min(MAX_UNDER_WAY));
        while let Some(write) = self.waiting.pop_front_if(|_| self.under_way.len() < MAX_UNDER_WAY) {
            let id = write.subject.id;
            if let Some(behind) = self.under_way.get_mut(&id) {
                behind.push(write);
            } else if is_awaited(&write) {
                self.under_way.insert(id, Vec::new());
                taken.extend(self.gathered.remove(&id).into_iter().chain([write]));
            } else {
                taken.extend(self.gathered.insert(id, write));
            }
        }
        if !self.gathered.is_empty() && self.next_release.is_none_or(|next| now >= next) {
            self.next_release = Some(now + RELEASE_GAP);
            taken.extend(self.gathered.drain().map(|(_, release)| release));
        }
        taken
    }

    pub fn finish(&mut self, subject: KeyId) {
        let behind = self.under_way.remove(&subject).unwrap_or_default();
        behind.into_iter().rev().for_each(|write| self.waiting.push_front(write));
    }

    /// Gives back the memory that a storm has taken.
    pub fn sweep(&mut self) {
        if self.backlog() == 0 && self.gathered.is_empty() {
            *self = Self::default();
        }
    }
}
