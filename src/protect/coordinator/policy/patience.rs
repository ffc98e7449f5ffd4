//! What this sidecar has seen of the timeout of one client library.

use std::time::{Duration, Instant};

use super::credit::Pause;
use crate::protect::coordinator::{settings::Settings, tuning::Tuning};

#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    /// The longest wait that a client has sat through.
    survived: Duration,
    /// The age at which a client hung up, and for how long that is taken for the timeout.
    hang_up: Option<(Duration, Pause)>,
    /// The age of the last hang-up that was taken for a cancelled request.
    cancelled: Option<Duration>,
    /// One read at a time may try a longer wait than any client has sat through. This is when it arrived.
    scout: Option<Instant>,
}

impl Patience {
    pub fn observed_timeout(&self, now: Instant) -> Option<Duration> {
        self.hang_up.filter(|(_, believed)| now < believed.until).map(|(age, _)| age)
    }

    pub fn note_survived(&mut self, waited: Duration) {
        self.survived = self.survived.max(waited);
        self.cancelled.take_if(|age| waited > *age);
    }

    /// A hang-up at an age that other reads have survived is a cancelled request, and no timeout. A second
    /// one at the same age, with no longer wait in between, means that the timeout has been shortened.
    pub fn note_hang_up(&mut self, age: Duration, now: Instant, tuning: &Tuning) {
        if self.cancelled.replace(age).is_some_and(|last| last.abs_diff(age) <= tuning.noise) {
            self.survived = Duration::ZERO;
        }
        if age > self.survived.max(tuning.noise) && self.observed_timeout(now).is_none_or(|known| age < known)
        {
            let last = self.hang_up.map(|(_, believed)| believed);
            self.hang_up = Some((age, Pause::after(last, now, tuning)));
        }
    }

    /// How much of `wanted` a read may wait. The application may have set a shorter timeout than its
    /// library's, so one read goes ahead of the others, and a burst cannot time out all at once.
    pub fn allow(&mut self, arrived: Instant, wanted: Duration, tuning: &Tuning) -> Duration {
        let proven = self.survived.div_f64(tuning.timeout_share).max(tuning.unknown_patience);
        if wanted <= proven {
            return wanted;
        }
        self.scout.take_if(|scout| arrived > *scout + proven);
        let scout = *self.scout.get_or_insert(arrived);
        if scout < arrived && arrived < scout + tuning.noise { proven } else { wanted }
    }
}

/// How long a read may wait under these settings, if its client is thought to have this timeout.
pub fn patience_under(settings: &Settings, timeout: Option<Duration>, tuning: &Tuning) -> Option<Duration> {
    let timeout = timeout.into_iter().chain(settings.client_timeout).min();
    settings.wait.or(timeout.map(|timeout| timeout.mul_f64(tuning.timeout_share).min(tuning.longest_wait)))
}
