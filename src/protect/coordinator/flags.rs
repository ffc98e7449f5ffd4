//! Tells a shape of flags, such as revoked tokens, from one of cached rows.
//!
//! A flag is nearly always absent, and its nil leads to no query. So it says nothing about the database, and needs
//! no permit. A scan for missing rows looks the same, until real fills come.

use super::tuning::Tuning;

/// What has become of one shape's nils on this sidecar.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unanswered {
    pub has_been_overdue: bool,
    /// The nils that a quick database has left unanswered, less what fills have made up for.
    balance: u32,
}

impl Unanswered {
    pub fn show_flags(self, tuning: &Tuning) -> bool {
        self.balance >= tuning.samples
    }

    /// One nil is enough for a shape that has never been seen filled.
    pub fn note_lapse(&mut self, has_been_filled: bool, tuning: &Tuning) {
        let weight = if has_been_filled { 1 } else { tuning.samples };
        self.balance = (self.balance + weight).min(tuning.samples.pow(2));
    }

    /// Flags are set now and then, so it takes several fills to outweigh a long record.
    pub fn note_fill(&mut self, tuning: &Tuning) {
        self.balance = self.balance.saturating_sub(tuning.samples * 2);
    }
}
