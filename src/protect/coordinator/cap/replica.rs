//! This sidecar's copy of the fleet's controller.
//!
//! Redis stores a new state only if it still has the one that the sidecar last saw. Otherwise the sidecar takes on
//! Redis's state, folds its own evidence in again, and proposes the result.

use std::collections::VecDeque;

use super::{
    controller::{Controller, millis},
    evidence::{Evidence, Kind, Load},
};
use crate::protect::coordinator::tuning::Tuning;

const MAX_EVIDENCE: usize = 64;

#[derive(Default)]
pub struct Replica {
    /// The state as Redis last had it, and that state with the unshared evidence folded in.
    stored: Vec<u8>,
    controller: Controller,
    unshared: VecDeque<Evidence>,
}

/// A state for Redis to store.
pub struct Proposal {
    pub state: Vec<u8>,
    pub keep_ms: u64,
    /// How much of the unshared evidence it contains.
    evidence: usize,
}

impl Replica {
    pub fn controller(&self) -> &Controller {
        &self.controller
    }

    pub fn stored(&self) -> &[u8] {
        &self.stored
    }

    /// Folds in the evidence, and says whether the fleet should be told at once.
    pub fn note(&mut self, evidence: Evidence, load: Load, is_limited: bool, tuning: &Tuning) -> bool {
        let was_overtaken = self.controller.alarm.has_quick_fill_since(evidence.began);
        self.controller.note(evidence, load, tuning);
        let is_urgent = self.concerns_the_fleet(evidence.at, tuning) || is_limited && !self.stored.is_empty();
        if is_urgent || self.controller.alarm.surprise() > 0.0 {
            self.unshared.extend((self.unshared.len() < MAX_EVIDENCE).then_some(evidence));
        } else if matches!(evidence.kind, Kind::Filled { .. }) && !was_overtaken {
            // Only the newest fill is kept, since it may disprove an alarm that others are raising.
            self.unshared.clear();
            self.unshared.push_back(evidence);
        }
        is_urgent
    }

    /// Whether the fleet is watching the database, or should be.
    fn concerns_the_fleet(&self, now: f64, tuning: &Tuning) -> bool {
        let is_alarming = self.controller.alarm.surprise() >= tuning.surprise_to_report;
        now < self.controller.ends && (is_alarming || self.controller.has_cap() || !self.stored.is_empty())
    }

    /// The time of the oldest evidence that the fleet needs and has yet to get.
    pub fn oldest_news(&self, now: f64, tuning: &Tuning) -> Option<f64> {
        self.unshared.front().filter(|_| self.concerns_the_fleet(now, tuning)).map(|evidence| evidence.at)
    }

    /// Drops the evidence that is too old to share, and gives the state to store, if there is any need to.
    pub fn propose(&mut self, now: f64, tuning: &Tuning) -> Option<Proposal> {
        self.unshared.retain(|evidence| now < evidence.at + millis(tuning.cap_recheck));
        let is_needed = (self.controller.limit(now).is_some() || !self.unshared.is_empty())
            && (self.concerns_the_fleet(now, tuning) || !self.stored.is_empty());
        is_needed.then(|| Proposal {
            state: self.controller.encode(now),
            keep_ms: (self.controller.ends - now).max(1.0) as u64,
            evidence: self.unshared.len(),
        })
    }

    /// Takes on the `state` that Redis has after it was sent `proposal`, and folds in the evidence that it lacks.
    pub fn rebase(&mut self, state: Vec<u8>, proposal: Option<Proposal>, load: Load, tuning: &Tuning) {
        if let Some(accepted) = proposal.filter(|proposal| proposal.state == state) {
            self.unshared.drain(..accepted.evidence.min(self.unshared.len()));
        }
        if state.is_empty() && self.stored.is_empty() {
            return;
        }
        (self.controller, self.stored) = (Controller::decode(&state), state);
        self.unshared.iter().for_each(|evidence| self.controller.note(*evidence, load, tuning));
    }
}
