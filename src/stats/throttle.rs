//! Keeps a recurring warning from flooding the log.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

const PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Throttle(Cell<Option<Instant>>);

impl Throttle {
    /// Returns true at most once a minute.
    pub fn allows(&self, now: Instant) -> bool {
        let is_due = self.0.get().is_none_or(|last| now >= last + PAUSE);
        if is_due {
            self.0.set(Some(now));
        }
        is_due
    }
}
