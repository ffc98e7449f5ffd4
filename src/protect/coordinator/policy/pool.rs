//! Notices when held reads have used up their client's pool of connections, and left none for the fill.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::credit::Pause;
use crate::protect::{coordinator::tuning::Tuning, recent::KeyId};

/// What this sidecar has seen of one client library's pool.
#[derive(Debug, Default)]
pub struct Pool {
    /// The most connections that may wait at once, and for how long that holds.
    limit: Option<(usize, Pause)>,
    /// For how long the client is taken to have one connection, or to wait for itself on it.
    alone: Option<Pause>,
    /// When the last few misses and fills came. Each shows that the pool had a connection to spare.
    uses: VecDeque<Instant>,
    stall: Option<Stall>,
    /// A queued read has been let go after a silence: how many others waited, and by when a caller that
    /// was kept from a connection would use this one.
    probe: Option<(usize, Instant)>,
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
pub struct FruitlessWait {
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

    pub fn is_alone(&self, now: Instant) -> bool {
        self.alone.is_some_and(|believed| now < believed.until)
    }

    /// Whether callers who were kept from a connection by this subject's waiters are now coming through.
    pub fn is_draining(&self, subject: KeyId, now: Instant) -> bool {
        self.stall.is_some_and(|stall| stall.subject == subject && now <= stall.backlog_ends)
    }

    fn lower_limit(&mut self, waiting: usize, now: Instant, tuning: &Tuning) -> bool {
        let is_lower = self.most_waiting(now).is_none_or(|most| waiting > most);
        if is_lower {
            let last = self.limit.map(|(_, believed)| believed);
            self.limit = Some((waiting / 2, Pause::after(last, now, tuning)));
        }
        is_lower
    }

    /// Until when a read may queue although nothing arrives. Past that, it is let go to see whether
    /// somebody is waiting for its connection, and the answer is `None`.
    pub fn bear_silence(
        &mut self,
        waiting: usize,
        fill_time: Duration,
        now: Instant,
        tuning: &Tuning,
    ) -> Option<Instant> {
        // A silence means something only if it is longer than all the last few pauses together.
        let until = match (self.uses.front(), self.uses.back()) {
            (Some(&first), Some(&last)) if self.uses.len() > tuning.samples as usize => {
                let since = self.probe.map_or(last, |(_, until)| until.max(last));
                since + (last - first).max(fill_time + tuning.noise)
            }
            _ => now + tuning.longest_wait,
        };
        if now >= until {
            self.probe = Some((waiting, now + tuning.noise));
        }
        (now < until).then_some(until)
    }

    /// A miss or a fill has come. A caller that only reads its key again may have kept its connection.
    pub fn note_use(&mut self, is_repeat: bool, now: Instant, tuning: &Tuning) {
        if self.uses.len() > tuning.samples as usize {
            self.uses.pop_front();
        }
        self.uses.push_back(now);
        if let Some((waiting, _)) = self.probe.take_if(|_| !is_repeat).filter(|(_, until)| now <= *until) {
            self.lower_limit(waiting, now, tuning);
        }
        if let Some(stall) = self.stall.as_mut().filter(|stall| now <= stall.backlog_ends) {
            stall.backlog_ends = now + stall.gap;
        }
    }

    pub fn note_fruitless_wait(&mut self, wait: FruitlessWait, now: Instant, tuning: &Tuning) {
        let FruitlessWait { subject, waited, waiting, late_after, .. } = wait;
        let gap = tuning.noise + late_after / tuning.samples;
        let was_silent = waited * 2 >= late_after && self.uses.back().is_none_or(|at| *at + waited / 2 < now);
        match self.stall.as_mut().filter(|stall| stall.subject == subject && !stall.is_presumed) {
            Some(stall) => (stall.waiting, stall.backlog_ends) = (stall.waiting.max(waiting), now + gap),
            None if was_silent && wait.was_on_fillers_connection => {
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
        if is_in_backlog && stall.waiting <= 1 {
            // That says nothing about reads on other connections, which may be other processes'.
            self.alone = Some(Pause::after(self.alone, now, tuning));
            return;
        }
        if (is_in_backlog || stall.waiting >= tuning.samples as usize)
            && self.lower_limit(stall.waiting, now, tuning)
        {
            self.stall = (!is_in_backlog).then_some(Stall { is_presumed: true, ..stall });
        }
    }
}
