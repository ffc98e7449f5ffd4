//! Spaces out the attempts to connect to a server that takes connections and serves none.

use std::time::{Duration, Instant};

use super::failure::Failure;

const SHORTEST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_secs(1);

/// The pause is at most a quarter of the trouble's age, so a blip is not made much longer.
pub struct Backoff {
    since: Instant,
    next_attempt: Instant,
    pub failure: Failure,
}

impl Backoff {
    pub fn new(failure: Failure, now: Instant) -> Self {
        Self { since: now, next_attempt: now, failure }
    }

    /// `roll`, from 0 to 1, keeps a fleet's attempts apart.
    pub fn allows(&mut self, now: Instant, roll: f64) -> bool {
        let is_due = now >= self.next_attempt;
        if is_due {
            let pause = ((now - self.since) / 4).clamp(SHORTEST, LONGEST);
            self.next_attempt = now + pause.mul_f64(1.0 - roll / 2.0);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempts(roll: f64) -> Vec<u64> {
        let start = Instant::now();
        let mut backoff = Backoff::new(Failure::not_sent("it hung up"), start);
        (0..60_000).filter(|ms| backoff.allows(start + Duration::from_millis(*ms), roll)).collect()
    }

    #[test]
    fn attempts_thin_out_to_one_or_two_a_second() {
        for (roll, pause) in [(0.0, 1000), (1.0, 500)] {
            let times = attempts(roll);
            assert!(times.iter().filter(|ms| **ms < 3000).count() < 45, "{times:?}");
            assert_eq!(times[times.len() - 1] - times[times.len() - 2], pause);
        }
    }
}
