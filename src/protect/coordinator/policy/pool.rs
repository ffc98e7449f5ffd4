//! Notices when held reads have used up their client's pool of connections, and left none for the fill.

use std::time::{Duration, Instant};

use super::credit::Pause;
use crate::protect::{coordinator::tuning::Tuning, recent::KeyId};

/// What this sidecar has seen of one client library's pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    /// The most connections that may wait at once, and for how long that holds.
    limit: Option<(usize, Pause)>,
    /// When a miss or a fill last came, which shows that the pool had a connection to spare.
    last_used: Option<Instant>,
    stall: Option<Stall>,
}

/// A read has waited in vain on the connection that the filler had used, and meanwhile nothing else came.
#[derive(Clone, Copy, Debug)]
struct Stall {
    subject: KeyId,
    waiting: usize,
    /// Callers that queued for a connection follow each other closely once the waiters are let go. This is
    /// the time by which the next would come, and the pause that is allowed between two.
    backlog_ends: Instant,
    gap: Duration,
    /// Whether the limit was lowered for this stall although its fill may only have been slow.
    is_presumed: bool,
}

/// A read that has been let go without its value.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub subject: KeyId,
    pub waited: Duration,
    pub was_on_fillers_connection: bool,
    /// How many other connections were waiting.
    pub waiting: usize,
    pub late_after: Duration,
}

impl Pool {
    pub fn most_waiting(&self, now: Instant) -> Option<usize> {
        self.limit.filter(|(_, believed)| now < believed.until).map(|(most, _)| most)
    }

    pub fn note_use(&mut self, now: Instant) {
        self.last_used = Some(now);
        if let Some(stall) = self.stall.as_mut().filter(|stall| now <= stall.backlog_ends) {
            stall.backlog_ends = now + stall.gap;
        }
    }

    pub fn note_release(&mut self, release: Release, now: Instant, tuning: &Tuning) {
        let Release { subject, waited, waiting, late_after, .. } = release;
        let gap = tuning.noise + late_after / tuning.samples;
        let was_silent = waited * 2 >= late_after && self.last_used.is_none_or(|at| at + waited / 2 < now);
        match self.stall.as_mut().filter(|stall| stall.subject == subject && !stall.is_presumed) {
            Some(stall) => (stall.waiting, stall.backlog_ends) = (stall.waiting.max(waiting), now + gap),
            None if was_silent && release.was_on_fillers_connection => {
                self.stall =
                    Some(Stall { subject, waiting, backlog_ends: now + gap, gap, is_presumed: false });
            }
            None => {}
        }
    }

    /// A filler that had to wait for a connection writes as part of the backlog. One whose pool raises an
    /// error never writes, so the only fill is a waiter's. One that does write later was only slow.
    pub fn note_write(&mut self, subject: KeyId, is_duplicate: bool, now: Instant, tuning: &Tuning) {
        let Some(stall) = self.stall.take_if(|stall| stall.subject == subject) else { return };
        if stall.is_presumed {
            self.limit.take_if(|_| is_duplicate);
            return;
        }
        let is_in_backlog = now <= stall.backlog_ends;
        let is_lower = self.most_waiting(now).is_none_or(|most| stall.waiting > most);
        if is_lower && (is_in_backlog || stall.waiting >= tuning.samples as usize) {
            let last = self.limit.map(|(_, believed)| believed);
            self.limit = Some((stall.waiting / 2, Pause::after(last, now, tuning)));
            self.stall = (!is_in_backlog).then_some(Stall { is_presumed: true, ..stall });
        }
    }
}
