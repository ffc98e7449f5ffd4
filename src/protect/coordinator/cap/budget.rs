//! The gate for a limit that the whole fleet shares.
//!
//! While there is a limit, permits come from Redis. While there is none, they cost nothing, and the sidecar
//! only looks now and then whether another has engaged the cap.

use std::time::{Duration, Instant};

use super::{
    controller::millis,
    evidence::{AdmittedBy, Evidence, Kind, Load, UsualTime},
    messages::{BudgetCall, BudgetReply, BudgetSync, BudgetSynced, WantedPermit},
    queue::{GateStatus, Place, Queue, Ticket},
    replica::{Proposal, Replica},
};
use crate::protect::{
    coordinator::{ids::ReadId, tuning::Tuning},
    envelope::UnixMillis,
    rules::Priority,
};

/// While there is no limit, a read waits no longer than this for Redis to confirm that.
const PROMPT: Duration = Duration::from_millis(100);
/// A queued ticket is asked about within these bounds. Redis keeps its place for much longer.
const POLL: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// A sidecar that holds permits under a limit calls at least this often, to notice a flush, a failover, or that
/// the fleet's queries are being killed.
const CHECK_IN: Duration = Duration::from_millis(250);
const MAX_TICKETS_IN_A_CALL: usize = 256;
/// While Redis does not answer, at most this many tickets are kept for it to forget. Others expire there.
const MAX_UNRETURNED: usize = 4096;

/// What an operator sees of a budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct BudgetView {
    /// The limit for the fleet, if there is one now.
    pub limit: Option<usize>,
    /// The fleet's figures while there is a limit, and otherwise this sidecar's.
    pub in_use: usize,
    pub queued: usize,
    /// Set while Redis cannot keep the permits, to the share of the limit that this sidecar keeps to.
    pub share: Option<usize>,
}

struct Holder {
    ends: Instant,
    is_in_redis: bool,
    admitted_by: AdmittedBy,
}

/// A call that Redis has yet to answer.
struct Outstanding {
    sent: Instant,
    wanted: Vec<Place>,
    returned: Vec<u64>,
    proposal: Option<Proposal>,
}

#[derive(Default)]
pub struct Budget {
    tuning: Tuning,
    pub fixed_limit: Option<usize>,
    pub is_automatic: bool,
    replica: Replica,
    queue: Queue,
    holders: foldhash::HashMap<ReadId, Holder>,
    /// The reads whose tickets Redis may have. Even a call that failed may have been carried out.
    sent: foldhash::HashSet<ReadId>,
    /// Tickets that Redis has and should forget, and permits in use that it does not know of.
    returned: Vec<u64>,
    unregistered: Vec<ReadId>,
    /// Reads whose [`GateStatus`] has changed, and whether they have passed.
    news: Vec<(ReadId, bool)>,
    /// Whether the last ticket that was asked for is still queued, so that a new one would be too.
    is_full: bool,
    call: Option<Outstanding>,
    next_call: Option<Instant>,
    /// When Redis last answered, and how many permits this sidecar had in use then.
    heard: Option<Instant>,
    held_when_heard: usize,
    failed: Option<Instant>,
    /// The permits and the queue of the other sidecars, and the size of the fleet.
    others: Load,
    sidecars: usize,
    /// One moment on both this sidecar's clock and Redis's, to convert between them.
    clock: Option<(Instant, UnixMillis)>,
    fill_time: Duration,
}

impl Budget {
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, ..Self::default() }
    }

    fn time(&self, at: Instant) -> f64 {
        let since = |(base, time): (Instant, UnixMillis)| {
            time.0 as f64 + millis(at.saturating_duration_since(base))
                - millis(base.saturating_duration_since(at))
        };
        self.clock.map_or(0.0, since)
    }

    pub fn automatic_limit(&self, now: Instant) -> Option<usize> {
        // This is asked several times for each miss, and there is seldom a cap whose end needs the time.
        (self.is_automatic && self.replica.controller().has_cap())
            .then(|| self.replica.controller().limit(self.time(now)))?
    }

    fn limit(&self, now: Instant) -> Option<usize> {
        self.fixed_limit.into_iter().chain(self.automatic_limit(now)).min()
    }

    pub fn is_confirmed(&self, now: Instant) -> bool {
        self.automatic_limit(now).is_some()
            && self.replica.controller().is_confirmed(self.time(now), &self.tuning)
    }

    pub fn are_fills_dying(&self, now: Instant) -> bool {
        self.replica.controller().are_fills_dying(self.time(now), &self.tuning)
    }

    /// Whether the automatic cap has found a limit that holds nobody back.
    pub fn has_room_to_spare(&self, now: Instant) -> bool {
        let Load { in_use, queued } = self.load();
        queued == 0 && self.automatic_limit(now).is_some_and(|limit| in_use * 2 <= limit)
    }

    /// Whether the read has a permit under a limit that has been seen to keep the database going.
    pub fn is_within_proven_limit(&self, read: ReadId) -> bool {
        self.admitted_by(read) == AdmittedBy::Permit && !self.replica.controller().is_draining()
    }

    pub fn has_quick_fill_since(&self, began: Instant) -> bool {
        self.replica.controller().alarm.has_quick_fill_since(self.time(began))
    }

    /// While the automatic cap is engaged, how long a fill is expected to take.
    pub fn crowded_time(&self, usual: UsualTime, now: Instant) -> Option<Duration> {
        let millis = self.replica.controller().crowded_time(usual, self.time(now), &self.tuning)?;
        let time = Duration::try_from_secs_f64(millis / 1000.0).ok().filter(|_| self.is_automatic)?;
        Some(time.min(self.tuning.memory))
    }

    fn load(&self) -> Load {
        Load {
            in_use: self.holders.len() + self.others.in_use,
            queued: self.queue.len() + self.others.queued,
        }
    }

    pub fn view(&self, now: Instant) -> BudgetView {
        let (limit, Load { in_use, queued }) = (self.limit(now), self.load());
        match limit.filter(|_| self.heard.is_some_and(|at| now < at + self.tuning.cap_recheck)) {
            Some(_) => BudgetView { limit, in_use, queued, share: self.share(now) },
            None => BudgetView {
                limit,
                in_use: self.holders.len(),
                queued: self.queue.len(),
                share: self.share(now),
            },
        }
    }

    fn share(&self, now: Instant) -> Option<usize> {
        self.failed.and(self.limit(now)).map(|limit| (limit / self.sidecars.max(1)).max(1))
    }

    /// Whether a nil may be given without asking Redis.
    fn is_open(&self, now: Instant) -> bool {
        if self.failed.is_some() {
            return self.share(now).is_none_or(|share| self.holders.len() < share);
        }
        // Others may have engaged the cap already if a fill is overdue here, or if unanswered nils are piling up.
        // A sidecar that has only seen a crowded database takes its pace for usual, and has only the second sign.
        let is_uneasy = self.replica.controller().alarm.surprise() > 0.0
            || self.holders.len() >= self.held_when_heard + self.tuning.samples as usize;
        let trusted = if is_uneasy { PROMPT / 2 } else { self.tuning.cap_recheck };
        self.limit(now).is_none() && (!self.is_automatic || self.heard.is_some_and(|at| now < at + trusted))
    }

    fn admission_without_redis(&self, now: Instant) -> AdmittedBy {
        if self.share(now).is_some() { AdmittedBy::Permit } else { AdmittedBy::NoLimit }
    }

    /// How the read passed this gate. One that has no permit here counts as having passed an open gate.
    pub fn admitted_by(&self, read: ReadId) -> AdmittedBy {
        self.holders.get(&read).map_or(AdmittedBy::NoLimit, |holder| holder.admitted_by)
    }

    pub fn enter(&mut self, ticket: Ticket, now: Instant) -> GateStatus {
        self.clock.get_or_insert((ticket.arrived, ticket.time));
        if ticket.is_exempt && self.fixed_limit.is_none() {
            return GateStatus::Granted;
        } else if self.queue.is_empty() && self.is_open(now) {
            self.hold(&ticket, self.admission_without_redis(now), now);
            return GateStatus::Granted;
        }
        self.queue.insert(ticket.place(), ticket);
        if self.queue.len() <= self.tickets_in_a_call(now) {
            self.next_call = Some(now);
        }
        if self.is_full || self.failed.is_some() { GateStatus::Queued } else { GateStatus::Asking }
    }

    /// Counts the read's permit as in use, whether or not there was room for it.
    pub fn hold(&mut self, ticket: &Ticket, admitted_by: AdmittedBy, now: Instant) {
        let is_in_redis = admitted_by == AdmittedBy::Permit && self.failed.is_none();
        let was_queued = self.queue.remove(&ticket.place()).is_some();
        self.holders.insert(ticket.read, Holder { ends: now + ticket.length, is_in_redis, admitted_by });
        if !is_in_redis && self.limit(now).is_some() {
            self.unregistered.push(ticket.read);
            self.next_call = Some(now);
        }
        self.is_full &= !was_queued || !self.queue.is_empty();
    }

    pub fn leave(&mut self, ticket: &Ticket, now: Instant) {
        self.queue.remove(&ticket.place());
        self.holders.remove(&ticket.read);
        if self.sent.remove(&ticket.read) {
            self.returned.push(ticket.read.0);
            self.next_call = Some(now);
        }
        self.is_full &= !self.queue.is_empty();
    }

    pub fn note(&mut self, read: ReadId, began: Instant, kind: Kind, now: Instant) {
        if !self.is_automatic {
            return;
        } else if let Kind::Filled { .. } = kind {
            self.fill_time = now - began;
        }
        let was_limited = self.limit(now).is_some();
        let evidence = Evidence {
            began: self.time(began),
            at: self.time(now),
            kind,
            admitted_by: self.admitted_by(read),
        };
        if self.replica.note(evidence, self.load(), was_limited, &self.tuning) {
            self.next_call = Some(now);
        }
        if !was_limited {
            self.register_holders(now);
        }
    }

    /// Once there is a limit, the nils that were given before count against it.
    fn register_holders(&mut self, now: Instant) {
        if self.limit(now).is_some() {
            self.unregistered = self.holders.iter().filter(|it| !it.1.is_in_redis).map(|it| *it.0).collect();
            self.unregistered.sort_unstable();
            self.next_call = self.next_call.or((!self.unregistered.is_empty()).then_some(now));
        }
    }

    /// A sidecar that dies blocks the fleet's queue with its tickets, so it puts in no more than it could use.
    fn tickets_in_a_call(&self, now: Instant) -> usize {
        self.limit(now).unwrap_or(usize::MAX).min(MAX_TICKETS_IN_A_CALL)
    }

    /// The next read whose entry has changed, and whether it has passed the gate.
    pub fn next_news(&mut self, now: Instant) -> Option<(ReadId, bool)> {
        if self.call.as_ref().is_some_and(|call| now >= call.sent + PROMPT) && !self.is_full {
            match self.limit(now) {
                Some(_) => self.note_full(),
                None => self.heard = Some(now),
            }
        }
        self.news.pop().or_else(|| {
            let ticket = *self.queue.values().next().filter(|_| self.is_open(now))?;
            self.hold(&ticket, self.admission_without_redis(now), now);
            Some((ticket.read, true))
        })
    }

    fn note_full(&mut self) {
        if !self.is_full {
            self.news.extend(self.queue.values().map(|ticket| (ticket.read, false)));
        }
        self.is_full = !self.queue.is_empty();
    }

    pub fn is_full(&self) -> bool {
        self.is_full || self.failed.is_some()
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let retry = self.failed.map(|at| at + self.tuning.cap_recheck);
        match &self.call {
            Some(call) => Some(call.sent + PROMPT).filter(|_| !self.queue.is_empty() && !self.is_full()),
            None => {
                // How long a permit from before the cap lasts depends on the fleet's latest fills.
                let pause = if self.replica.controller().is_draining() { PROMPT } else { CHECK_IN };
                let is_limited = self.fixed_limit.is_some() || self.replica.controller().has_cap();
                let has_permits = is_limited && !self.holders.is_empty();
                let check_in = self.heard.or(self.failed).filter(|_| has_permits).map(|at| at + pause);
                let next = self.next_call.into_iter().chain(check_in).min();
                next.map(|at| retry.map_or(at, |retry| retry.max(at)))
            }
        }
    }

    pub fn next_call(&mut self, sidecar: u64, now: Instant) -> Option<BudgetCall> {
        if self.call.is_some() || self.next_timeout().is_none_or(|at| now < at) {
            return None;
        }
        self.next_call = None;
        let limit = self.limit(now);
        let proposal = self.replica.propose(self.time(now), &self.tuning).filter(|_| self.is_automatic);
        let mut call = Outstanding { sent: now, wanted: Vec::new(), returned: Vec::new(), proposal };
        if limit.is_none() && call.proposal.is_none() && self.returned.is_empty() {
            self.call = Some(call);
            return Some(BudgetCall::Look);
        }
        call.returned = std::mem::take(&mut self.returned);
        let mut sync = BudgetSync {
            sidecar,
            fixed_limit: self.fixed_limit,
            expected: self.replica.stored().to_vec(),
            proposed: call.proposal.as_ref().map(|it| (it.state.clone(), it.keep_ms)),
            returned: call.returned.clone(),
            ..BudgetSync::default()
        };
        if let Some(heard) = self.heard.filter(|_| limit.is_some()) {
            let left = (heard + self.tuning.shortest_lease).saturating_duration_since(now);
            let absence = if self.fixed_limit.is_some() { CHECK_IN } else { self.fill_time.max(PROMPT) };
            sync.others = (self.others.in_use, left.min(absence * 2).as_millis() as u64);
        }
        let unregistered = self.unregistered.len().min(MAX_TICKETS_IN_A_CALL);
        for read in std::mem::take(&mut self.unregistered).into_iter().rev().take(unregistered) {
            if let Some(holder) = self.holders.get_mut(&read) {
                holder.is_in_redis = true;
                self.sent.insert(read);
                sync.taken.push((read.0, holder.ends.saturating_duration_since(now).as_millis() as u64));
            }
        }
        for ticket in self.queue.values().take(limit.map_or(0, |_| self.tickets_in_a_call(now))) {
            let handicap =
                if ticket.priority == Priority::Optional { self.tuning.longest_wait } else { Duration::ZERO };
            let waited_ms = (millis(now - ticket.arrived) - millis(handicap)) as i64;
            sync.wanted.push(WantedPermit {
                ticket: ticket.read.0,
                waited_ms,
                length_ms: ticket.length.as_millis() as u64,
            });
            call.wanted.push(ticket.place());
            self.sent.insert(ticket.read);
        }
        self.call = Some(call);
        Some(BudgetCall::Sync(sync.into()))
    }

    pub fn take_reply(&mut self, reply: BudgetReply, now: Instant) {
        let Some(call) = self.call.take() else { return };
        let (was_limited, had_failed) = (self.limit(now).is_some(), self.failed.take().is_some());
        let mut was_unknown = had_failed;
        match reply {
            BudgetReply::Failed => {
                (self.failed, self.others) = (Some(now), Load::default());
                self.returned.splice(..0, call.returned);
                self.returned.truncate(if was_limited { MAX_UNRETURNED } else { 0 });
                let has_news = !self.queue.is_empty() || !self.returned.is_empty();
                self.next_call = Some(now).filter(|_| was_limited && has_news);
                if was_limited {
                    self.note_full();
                }
                return;
            }
            BudgetReply::Looked(state) => self.replica.rebase(state, None, self.load(), &self.tuning),
            BudgetReply::Synced(synced) => {
                was_unknown |= synced.was_unknown;
                self.take_synced(call, synced, now);
            }
        }
        (self.heard, self.held_when_heard) = (Some(now), self.holders.len());
        if was_unknown {
            self.holders.values_mut().for_each(|holder| holder.is_in_redis &= holder.ends < now);
        }
        if was_unknown || !was_limited {
            self.register_holders(now);
        }
        let has_unasked = !self.queue.is_empty() && !self.is_full && self.limit(now).is_some();
        let oldest_news = self.replica.oldest_news(self.time(now), &self.tuning);
        if has_unasked || oldest_news.is_some() {
            let is_contended = oldest_news.is_some_and(|at| at + millis(POLL[0]) < self.time(now));
            let at = if is_contended && !has_unasked { now + POLL[0] * 4 } else { now };
            self.next_call = Some(self.next_call.map_or(at, |next| next.min(at)));
        }
    }

    fn take_synced(&mut self, call: Outstanding, synced: BudgetSynced, now: Instant) {
        (self.clock, self.sidecars) = (Some((now, synced.time)), synced.sidecars);
        let (mut first_place, mut own_queued) = (None, 0);
        for (place, ahead) in call.wanted.iter().zip(synced.places) {
            match (self.queue.get(place).copied(), ahead) {
                (Some(ticket), None) => {
                    self.hold(&ticket, AdmittedBy::Permit, now);
                    self.news.push((ticket.read, true));
                }
                (_, Some(ahead)) => (first_place, own_queued) = (first_place.or(Some(ahead)), own_queued + 1),
                (None, None) => {}
            }
        }
        self.news.reverse();
        let own_in_use = self.holders.values().filter(|holder| holder.is_in_redis).count();
        self.others = Load {
            in_use: synced.in_use.saturating_sub(own_in_use + self.returned.len()),
            queued: synced.queued.saturating_sub(own_queued),
        };
        self.replica.rebase(synced.state, call.proposal, self.load(), &self.tuning);
        if let Some((ahead, limit)) = first_place.zip(self.limit(now)) {
            self.note_full();
            // Half the time that the queue should take to reach this sidecar's first ticket.
            let pause = self.fill_time.max(PROMPT / 4).mul_f64((ahead + 1) as f64 / limit as f64 / 2.0);
            self.next_call = self.next_call.or(Some(now + pause.clamp(POLL[0], POLL[1])));
        } else if !self.queue.is_empty() {
            self.next_call = Some(now);
        }
    }
}
