//! What a sidecar does about expiry by default: it shortens TTLs, and refreshes hot keys just before they end.

use std::time::Duration;

use crate::{
    dice::Dice,
    keys::{Key, Value},
    setup::{SECOND, Setup, Storage},
};

const MOST_JITTER: f64 = 0.15;
const LONGEST_WINDOW: Duration = SECOND.saturating_mul(5);

pub struct Expiry {
    is_on: bool,
    /// When each key that is near its end was last read here.
    last_reads: foldhash::HashMap<Key, Duration>,
    /// The deadline of each value that was found due.
    due: foldhash::HashMap<Key, Duration>,
}

impl Expiry {
    pub fn new(setup: &Setup) -> Self {
        let is_on = setup.policy.is_some() && setup.spreads_expiry && setup.storage != Storage::Field;
        Self { is_on, last_reads: Default::default(), due: Default::default() }
    }

    /// The share of their TTL that the values of one call keep.
    pub fn roll(&self, dice: &mut Dice) -> f64 {
        let roll = dice.between(1.0 - MOST_JITTER, 1.0);
        if self.is_on { roll } else { 1.0 }
    }

    /// Takes in a hit. The value falls due if it is read twice within one window, and ends within another.
    pub fn note_hit(
        &mut self,
        key: Key,
        value: Value,
        now: Duration,
        fill_time: impl FnOnce() -> Option<Duration>,
    ) {
        if self.is_on && value.expires < now + LONGEST_WINDOW * 2 {
            let window = (fill_time().unwrap_or_default() * 2)
                .min(LONGEST_WINDOW)
                .min((value.expires - value.stored) / 4);
            let is_hot = self.last_reads.insert(key, now).is_some_and(|last| now < last + window);
            if is_hot && value.expires < now + window {
                self.due.insert(key, value.expires);
            }
        }
    }

    pub fn is_fresh(&self, key: Key, value: Option<Value>) -> bool {
        value.is_some_and(|value| self.due.get(&key) != Some(&value.expires))
    }
}
