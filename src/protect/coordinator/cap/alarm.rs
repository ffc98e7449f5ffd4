//! Decides whether overdue fills mean a crowded database, or only missing rows and slow queries.
//!
//! A scan for missing rows looks just like a database that is too crowded to return anything. Only a fill tells
//! them apart: a quick one disproves the alarm, and slow ones confirm it. Times are milliseconds on Redis's clock.

use serde::{Deserialize, Serialize};

use crate::protect::coordinator::tuning::Tuning;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Alarm {
    /// When the newest fill that was quick began. It shows that older overdue ones were not crowded out.
    newest_quick: f64,
    run: Option<Run>,
    /// How many slow fills have come since the latest run began.
    slow_fills: u32,
    /// The greatest surprise of a run that has been disproved.
    disproved: f64,
}

/// Overdue fills that no quick one has followed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Run {
    began: f64,
    surprise: f64,
    /// How many of the overdue fills came close together, and when the last of them did.
    crowd: f64,
    last: f64,
}

impl Alarm {
    pub fn surprise(&self) -> f64 {
        self.run.map_or(0.0, |run| run.surprise)
    }

    pub fn has_quick_fill_since(&self, began: f64) -> bool {
        self.newest_quick > began
    }

    pub fn has_slow_fill(&self) -> bool {
        self.slow_fills > 0
    }

    /// Where queries vary widely, a few are slow in an idle database too.
    pub fn has_many_slow_fills(&self, tuning: &Tuning) -> bool {
        self.slow_fills >= tuning.samples
    }

    /// Takes in a fill that `began` and is overdue `at` these times, and that counts as recent for `period`.
    /// Says whether the cap should engage.
    pub fn note_overdue(&mut self, began: f64, at: f64, period: f64, surprise: f64, tuning: &Tuning) -> bool {
        if self.run.is_none() {
            self.slow_fills = 0;
        }
        let run = self.run.get_or_insert(Run { began, surprise: 0.0, crowd: 0.0, last: at });
        run.crowd = run.crowd * ((run.last - at).min(0.0) / period).exp() + surprise.min(1.0);
        (run.surprise, run.last) = (run.surprise + surprise, run.last.max(at));
        // After a scan, overdue fills count for little and the bar is high. Slow fills make up for both.
        let weight = 1.0 + f64::from(self.slow_fills);
        run.surprise >= tuning.surprise_to_engage
            && run.crowd * weight >= tuning.samples.into()
            && run.surprise * weight >= self.disproved * tuning.growth as f64
    }

    pub fn note_slow_fill(&mut self, began: f64) {
        if !self.has_quick_fill_since(began) {
            self.slow_fills = self.slow_fills.saturating_add(1);
        }
    }

    /// Takes in a quick fill, and says whether it began late enough to end the run.
    pub fn note_quick_fill(&mut self, began: f64) -> bool {
        self.newest_quick = self.newest_quick.max(began);
        self.run.is_some_and(|run| began >= run.began)
    }

    pub fn end_run(&mut self) {
        self.run = None;
    }

    /// Ends a run that was of missing or slow rows. The next must be much more surprising.
    pub fn disprove(&mut self) {
        self.disproved = self.disproved.max(self.surprise());
        self.end_run();
    }

    pub fn forget_disproved_runs(&mut self) {
        self.disproved = 0.0;
    }
}
