//! The few counts that trends are drawn from.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

macro_rules! tally {
    ($($name:ident),*) => {
        /// The fields are named after their counters, so that a tally can be read from a line of history.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Tally {
            $(pub $name: u64,)*
        }

        impl Tally {
            pub fn of(counters: &super::RuleCounters) -> Self {
                Self { $($name: counters.$name.get(),)* }
            }

            pub fn by_name(count: impl Fn(&str) -> u64) -> Self {
                Self { $($name: count(stringify!($name)),)* }
            }

            pub fn plus(self, other: Self) -> Self {
                Self { $($name: self.$name.saturating_add(other.$name),)* }
            }

            pub fn scaled(self, times: u64, over: u64) -> Self {
                Self { $($name: self.$name.saturating_mul(times) / over,)* }
            }

            pub fn since(self, earlier: Self) -> Self {
                Self { $($name: self.$name.saturating_sub(earlier.$name),)* }
            }
        }
    };
}

tally!(
    hits,
    misses,
    stale_served,
    refusals,
    fallbacks_served,
    reads_failed,
    reads_held,
    origin_calls_saved,
    fills,
    duplicate_fills,
    fills_awaited,
    overflows,
    degraded_reads
);

impl Tally {
    pub fn reads(&self) -> u64 {
        self.served().saturating_add(self.misses).saturating_add(self.turned_away())
    }

    /// Counts the reads that got an error or a fallback, and so neither a value nor a nil.
    pub fn turned_away(&self) -> u64 {
        self.fallbacks_served.saturating_add(self.reads_failed)
    }

    /// A stale value or a marker spares the database as much as a fresh value.
    fn served(&self) -> u64 {
        self.hits.saturating_add(self.stale_served).saturating_add(self.refusals)
    }

    pub fn hit_rate(&self) -> Option<f64> {
        (self.reads() > 0).then(|| self.served() as f64 / self.reads() as f64)
    }

    /// Whether more than a fifth of the reads missed.
    pub fn misses_often(&self) -> bool {
        self.misses > self.reads() / 5
    }

    /// Counts the writes that answered a miss, including duplicates.
    pub fn answers(&self) -> u64 {
        self.fills.saturating_add(self.duplicate_fills)
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), Self::plus)
    }
}
