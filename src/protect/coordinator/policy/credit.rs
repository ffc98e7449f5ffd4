//! The credit for holding: waiting that saves queries earns credit, and waiting in vain spends it.

use std::time::{Duration, Instant};

use crate::protect::coordinator::tuning::Tuning;

/// A time of caution, which lasts twice as long if it is soon needed again.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub until: Instant,
    length: Duration,
}

impl Pause {
    pub fn after(last: Option<Self>, now: Instant, tuning: &Tuning) -> Self {
        let length = match last {
            Some(last) if now < last.until => last.length,
            Some(last) if now < last.until + tuning.memory => (last.length * 2).min(tuning.memory),
            _ => tuning.first_pause,
        };
        Self { until: now + length, length }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Credit {
    balance: f64,
    pause: Option<Pause>,
}

impl Credit {
    pub fn new(tuning: &Tuning) -> Self {
        Self { balance: tuning.first_credit, pause: None }
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.pause.is_some_and(|pause| now < pause.until)
    }

    pub fn earn(&mut self, tuning: &Tuning) {
        self.balance = (self.balance + 1.0).min(tuning.most_credit);
        if self.balance >= tuning.first_credit * 3.0 {
            self.pause = None;
        }
    }

    /// A fill has come in time, so the shape can afford a missing row now and then. This earns
    /// nothing during a pause.
    pub fn accrue(&mut self, now: Instant, tuning: &Tuning) {
        if !self.is_paused(now) && self.balance < tuning.most_credit / 2.0 {
            self.balance += 1.0 / f64::from(tuning.samples);
        }
    }

    /// If the credit runs out, holds pause, and the answer says until when.
    pub fn spend(&mut self, cost: f64, now: Instant, tuning: &Tuning) -> Option<Instant> {
        if self.is_paused(now) {
            return None;
        }
        self.balance -= cost;
        (self.balance <= 0.0).then(|| {
            self.balance = tuning.first_credit;
            self.pause.insert(Pause::after(self.pause, now, tuning)).until
        })
    }
}
