//! Randomness that a failing test can repeat.

use std::env;

use rand::{SeedableRng, rngs::StdRng};

/// The same rolls for the same `name` and `$SEED`.
pub fn dice(name: &str) -> StdRng {
    StdRng::seed_from_u64(from_env("SEED", 0) << 32 | u64::from(crc32fast::hash(name.as_bytes())))
}

pub fn from_env(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |text| text.parse().expect("a number"))
}
