//! How long a protected write lives: its jitter and its stale window.

use std::time::Duration;

use super::{
    envelope::{Lifetime, UnixMillis},
    rules::{AUTO_WINDOW, Rule, Span, Stale},
};

/// Keeps a huge share of a huge TTL within what Redis and the header can hold.
const LONGEST_EXTRA_MS: u64 = 1 << 42;

/// A throw of the dice, in `0.0..1.0`.
#[derive(Clone, Copy, Debug)]
pub struct Roll(pub f64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    pub asked_ms: u64,
    /// Until the logical expiry.
    pub fresh_ms: u64,
    pub stale_ms: u64,
}

impl Timing {
    /// `fill_time` is how long such a value takes to recompute.
    #[inline]
    pub fn new(rule: &Rule, asked_ms: u64, fill_time: Duration, roll: Roll) -> Self {
        let jitter = millis(rule.jitter.span, asked_ms);
        let jitter = if rule.jitter.early { jitter.min(asked_ms.saturating_sub(1)) } else { jitter };
        let shift = (((jitter + 1) as f64 * roll.0) as u64).min(jitter);
        let fresh_ms = match rule.stale {
            _ if !rule.jitter.early => asked_ms + shift,
            // The refresh should be over by the time that the value is gone.
            Stale::Auto if !rule.jitter.chosen => {
                let lead = millis(Span::Fixed(fill_time), asked_ms) * 2;
                (asked_ms - shift).saturating_sub(lead).max(asked_ms.div_ceil(2))
            }
            _ => asked_ms - shift,
        };
        let until_ttl = asked_ms.saturating_sub(fresh_ms);
        let stale_ms = match rule.stale {
            Stale::Auto => until_ttl,
            _ if rule.jitter.early => stale_window(rule, asked_ms).min(until_ttl),
            _ => stale_window(rule, asked_ms),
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

/// When the rule, which may have become stricter since the value was written, stops serving it.
pub fn served_until(rule: &Rule, lifetime: Lifetime) -> UnixMillis {
    let end = lifetime.expire_at.plus(lifetime.stale_ms.min(stale_window(rule, lifetime.ttl_ms)));
    if rule.stale == Stale::Auto { end.min(lifetime.written_at.plus(lifetime.ttl_ms)) } else { end }
}

/// The longest that the rule lets a value with this TTL be served after its expiry.
pub fn stale_window(rule: &Rule, asked_ms: u64) -> u64 {
    match rule.stale {
        Stale::Auto => millis(AUTO_WINDOW, asked_ms),
        Stale::Window(span) => millis(span, asked_ms),
        Stale::Off => 0,
    }
}

#[inline]
fn millis(span: Span, ttl_ms: u64) -> u64 {
    let whole_millis = |length: Duration| {
        length.as_secs().saturating_mul(1000).saturating_add(length.subsec_millis().into())
    };
    let millis = match span {
        Span::Share(share) => (ttl_ms as f64 * share) as u64,
        Span::Fixed(length) => whole_millis(length),
        Span::TtlUpTo(limit) => whole_millis(limit).min(ttl_ms),
    };
    millis.min(LONGEST_EXTRA_MS)
}

/// Counters and rate limits stay exact, and `INCR` must be able to read them.
#[inline]
pub fn is_counter(value: &[u8]) -> bool {
    let digits = if let [b'+' | b'-', digits @ ..] = value { digits } else { value };
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// Jitter would compound on a TTL that is read and written back again and again.
pub fn is_written_back(asked_ms: u64, reported_ms: u64) -> bool {
    asked_ms + 1000 >= reported_ms
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{super::rules::Jitter, *};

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
            let timing = Timing::new(&rule(span, false, Stale::Auto), ttl, Duration::MAX, Roll(roll));
            prop_assert!((ttl..=ttl + millis(span, ttl)).contains(&timing.fresh_ms));
            prop_assert_eq!(timing.stale_ms, 0);
        }

        #[test]
        fn by_default_a_value_ends_at_its_ttl(ttl in 1..1_u64 << 41, fill_ms: u32, roll in 0.0..1.0) {
            let timing = Timing::new(&Rule::with_defaults("*"), ttl, Duration::from_millis(fill_ms.into()), Roll(roll));
            prop_assert!(timing.fresh_ms * 2 >= ttl && timing.real_ms() == ttl);
            prop_assert!(timing.starting(UnixMillis(7)).ends_at_ttl());
        }

        #[test]
        fn negative_jitter_never_outlives_the_ttl(span in spans(), window in spans(), ttl in 1..1_u64 << 41, roll in 0.0..1.0) {
            let timing = Timing::new(&rule(span, true, Stale::Window(window)), ttl, Duration::ZERO, Roll(roll));
            prop_assert!(timing.fresh_ms >= 1 && timing.real_ms() <= ttl);
        }
    }

    #[test]
    fn the_refresh_comes_two_fills_before_the_jittered_ttl() {
        let rule = Rule::with_defaults("*");
        let fresh = |ms, roll| Timing::new(&rule, 1000, Duration::from_millis(ms), Roll(roll)).fresh_ms;
        assert_eq!([fresh(0, 0.0), fresh(0, 0.5), fresh(0, 0.999_999)], [1000, 925, 850]);
        assert_eq!([fresh(100, 0.5), fresh(400, 0.5)], [725, 500]);
    }

    #[test]
    fn counters_are_digits_with_an_optional_sign() {
        assert!(["0", "012", "-5", "+5"].iter().all(|value| is_counter(value.as_bytes())));
        assert!(!["", "-", "1.5", "1 ", "5-"].iter().any(|value| is_counter(value.as_bytes())));
    }
}
