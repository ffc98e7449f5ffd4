//! How long a protected write lives: its jitter and its stale window.

use super::{
    envelope::{Lifetime, UnixMillis},
    rules::{AUTO_WINDOW, Rule, Stale},
};

/// A throw of the dice, in `0.0..1.0`.
#[derive(Clone, Copy, Debug)]
pub struct Roll(pub f64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// The TTL that the application asked for.
    pub asked_ms: u64,
    /// The time until the logical expiry.
    pub fresh_ms: u64,
    /// How long after that the value may still be served.
    pub stale_ms: u64,
}

impl Timing {
    #[inline]
    pub fn new(rule: &Rule, asked_ms: u64, roll: Roll) -> Self {
        let jitter = rule.jitter.span.millis(asked_ms);
        let jitter = if rule.jitter.early { jitter.min(asked_ms.saturating_sub(1)) } else { jitter };
        let shift = (((jitter + 1) as f64 * roll.0) as u64).min(jitter);
        let fresh_ms = if rule.jitter.early { asked_ms - shift } else { asked_ms + shift };
        let stale_ms = match rule.stale {
            Stale::Auto | Stale::Off => 0,
            Stale::Window(span) if rule.jitter.early => span.millis(asked_ms).min(shift),
            Stale::Window(span) => span.millis(asked_ms),
        };
        Self { asked_ms, fresh_ms, stale_ms }
    }

    /// The TTL that Redis is given.
    pub fn real_ms(&self) -> u64 {
        self.fresh_ms + self.stale_ms
    }

    pub fn starting(&self, now: UnixMillis) -> Lifetime {
        Lifetime {
            expire_at: now.plus(self.fresh_ms),
            written_at: now,
            ttl_ms: self.asked_ms,
            stale_ms: self.stale_ms,
        }
    }
}

/// Returns when the rule stops serving a value. The rule may have become stricter since it was written.
pub fn served_until(rule: &Rule, lifetime: Lifetime) -> UnixMillis {
    let end = lifetime.expire_at.plus(lifetime.stale_ms.min(stale_window(rule, lifetime.ttl_ms)));
    if rule.stale == Stale::Auto { end.min(lifetime.written_at.plus(lifetime.ttl_ms)) } else { end }
}

/// The longest that the rule lets a value with this TTL be served after its expiry.
pub fn stale_window(rule: &Rule, asked_ms: u64) -> u64 {
    match rule.stale {
        Stale::Auto => AUTO_WINDOW.millis(asked_ms),
        Stale::Window(span) => span.millis(asked_ms),
        Stale::Off => 0,
    }
}

/// Whether the value is an integer. Counters and rate limits stay exact, and `INCR` must be able to read
/// them.
#[inline]
pub fn is_counter(value: &[u8]) -> bool {
    let digits = if let [b'+' | b'-', digits @ ..] = value { digits } else { value };
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// Whether a TTL seems to have been read and written back. Jitter would compound each time that happens.
pub fn is_written_back(asked_ms: u64, reported_ms: u64) -> bool {
    asked_ms + 1000 >= reported_ms
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::{
        super::rules::{Jitter, Span},
        *,
    };

    fn rule(span: Span, early: bool, stale: Stale) -> Rule {
        Rule { jitter: Jitter { span, early, chosen: true }, stale, ..Rule::with_defaults("*") }
    }

    fn spans() -> impl Strategy<Value = Span> {
        prop_oneof![
            (0.0..1.0).prop_map(Span::Share),
            (0..1_u64 << 33).prop_map(|ms| Span::Fixed(Duration::from_millis(ms)))
        ]
    }

    proptest! {
        #[test]
        fn positive_jitter_never_shortens(span in spans(), ttl in 1..1_u64 << 41, roll in 0.0..1.0) {
            let timing = Timing::new(&rule(span, false, Stale::Auto), ttl, Roll(roll));
            prop_assert!((ttl..=ttl + span.millis(ttl)).contains(&timing.fresh_ms));
            prop_assert_eq!(timing.stale_ms, 0);
        }

        #[test]
        fn by_default_a_ttl_is_at_most_15_percent_shorter(ttl in 1..1_u64 << 41, roll in 0.0..1.0) {
            let timing = Timing::new(&Rule::with_defaults("*"), ttl, Roll(roll));
            prop_assert!((ttl * 85 / 100..=ttl).contains(&timing.real_ms()) && timing.stale_ms == 0);
        }

        #[test]
        fn negative_jitter_never_outlives_the_ttl(span in spans(), window in spans(), ttl in 1..1_u64 << 41, roll in 0.0..1.0) {
            let timing = Timing::new(&rule(span, true, Stale::Window(window)), ttl, Roll(roll));
            prop_assert!(timing.fresh_ms >= 1 && timing.real_ms() <= ttl);
        }
    }

    #[test]
    fn the_roll_covers_the_whole_jitter() {
        let real = |roll| Timing::new(&Rule::with_defaults("*"), 1000, Roll(roll)).real_ms();
        assert_eq!([real(0.0), real(0.5), real(0.999_999)], [1000, 925, 850]);
    }

    #[test]
    fn counters_are_digits_with_an_optional_sign() {
        assert!(["0", "012", "-5", "+5"].iter().all(|value| is_counter(value.as_bytes())));
        assert!(!["", "-", "1.5", "1 ", "5-"].iter().any(|value| is_counter(value.as_bytes())));
    }
}
