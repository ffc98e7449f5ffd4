//! A geometric mean, which one very large sample hardly moves.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mean {
    sum_of_logs: f64,
    pub count: usize,
}

impl Mean {
    pub fn add(&mut self, sample: f64) {
        (self.sum_of_logs, self.count) = (self.sum_of_logs + sample.ln(), self.count.saturating_add(1));
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| (self.sum_of_logs / self.count as f64).exp())
    }
}
