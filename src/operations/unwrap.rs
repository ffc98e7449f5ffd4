//! Turns envelopes back into plain values, one atomic step per key.

use std::time::Instant;

use redis::{RedisError, RedisResult};

use super::sweep::{self, Sweep};
use crate::{cache::scripts::with_envelope_functions, upstream::ControlClient};

#[derive(Default)]
pub struct Unwrapped {
    pub unwrapped: u64,
    /// How many of the unwrapped values a sidecar wrote after the sweep began.
    pub recent: u64,
    /// Values that were past their logical expiry, and so were deleted.
    pub expired: u64,
    /// Values that start like an envelope, and must stay in one.
    pub magic: u64,
    pub failed: u64,
    pub first_failure: Option<RedisError>,
}

/// `progress` is told roughly how many keys have been looked at, and of how many.
pub async fn unwrap(
    control: &ControlClient,
    pattern: &[u8],
    progress: impl Fn(u64, u64),
) -> RedisResult<Unwrapped> {
    let script = with_envelope_functions(include_str!("unwrap.lua"));
    let (mut sweep, began) = (Sweep::begin(control, pattern).await?, Instant::now());
    let (mut tally, mut seen) = (Unwrapped::default(), 0);
    while let Some(step) = sweep.step().await? {
        let call = |key| {
            let mut call = sweep::eval(&script, Vec::as_slice(key));
            call.arg(began.elapsed().as_millis() as u64);
            (key, call)
        };
        step.run(step.keys.iter().map(call)).await?.into_iter().for_each(|outcome| tally.count(outcome));
        seen = sweep.size.min(seen + sweep::KEYS_PER_STEP);
        progress(seen, sweep.size);
    }
    Ok(tally)
}

impl Unwrapped {
    fn count(&mut self, outcome: RedisResult<String>) {
        match outcome.as_deref() {
            Ok("unwrapped") => self.unwrapped += 1,
            Ok("recent") => (self.unwrapped, self.recent) = (self.unwrapped + 1, self.recent + 1),
            Ok("expired") => self.expired += 1,
            Ok("magic") => self.magic += 1,
            Ok(_) => {}
            Err(error) => {
                self.failed += 1;
                self.first_failure.get_or_insert_with(|| error.clone());
            }
        }
    }
}
