//! Finds a moment at which many keys expire together.

use serde::Serialize;

use crate::protect::glob;

const SLOT_MS: u64 = 10_000;
const SLOTS: usize = 360;
/// A wave is 30 s long, and is compared with the 2 minutes on each side.
const WAVE_SLOTS: usize = 3;
const SIDE_SLOTS: usize = 12;
const LEAST_KEYS: f64 = 100.0;
/// A few keys of a sample may stand for many, and fall together by chance.
const LEAST_SAMPLED: usize = 20;
const TIMES_ITS_SIDES: f64 = 4.0;

/// A sampled key that has a TTL.
pub struct Expiry {
    pub key: Vec<u8>,
    pub in_ms: u64,
    pub is_protected: bool,
    /// How many of Redis's keys this one stands for.
    pub weight: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Wave {
    in_seconds: u64,
    keys: f64,
    is_protected: bool,
    /// A glob that matches most of the wave's keys.
    pattern: String,
}

impl Wave {
    /// Keys that are written at a steady pace expire at a pace that never rises with distance, whatever
    /// their TTLs. So only a rise, followed by a fall, is a wave.
    pub fn highest(sample: &[Expiry]) -> Option<Self> {
        let slot_of = |expiry: &Expiry| (expiry.in_ms / SLOT_MS) as usize;
        let mut slots = [0.0; SLOTS + WAVE_SLOTS + SIDE_SLOTS];
        for expiry in sample {
            slots.get_mut(slot_of(expiry)).into_iter().for_each(|keys| *keys += expiry.weight);
        }
        let sum = |slots: &[f64]| slots.iter().sum::<f64>();
        let mean = |slots: &[f64]| sum(slots) / slots.len() as f64;
        let candidates = (1..SLOTS).filter_map(|start| {
            let (before, rest) = slots.split_at(start);
            let (wave, after) = rest.split_at(WAVE_SLOTS);
            let sides = mean(&before[start.saturating_sub(SIDE_SLOTS)..]).max(mean(&after[..SIDE_SLOTS]));
            (sum(wave) >= LEAST_KEYS && mean(wave) > TIMES_ITS_SIDES * sides).then(|| (start, sum(wave)))
        });
        let (start, keys) = candidates.max_by(|a, b| a.1.total_cmp(&b.1))?;
        let members: Vec<_> =
            sample.iter().filter(|it| (start..start + WAVE_SLOTS).contains(&slot_of(it))).collect();
        (members.len() >= LEAST_SAMPLED).then(|| Self {
            in_seconds: members.iter().map(|it| it.in_ms / 1000).min().unwrap_or(0),
            keys: keys.round(),
            is_protected: members.iter().filter(|it| it.is_protected).count() * 2 >= members.len(),
            pattern: pattern(members.iter().map(|it| &it.key[..]).collect()),
        })
    }
}

/// Returns a glob of the longest prefix that over half of the keys share and that ends between two words.
fn pattern(mut keys: Vec<&[u8]>) -> String {
    keys.sort_unstable();
    let shared = keys.iter().zip(&keys[keys.len() / 2..]).map(|(first, last)| {
        let common = &first[..first.iter().zip(*last).take_while(|(a, b)| a == b).count()];
        let text = common.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        text.trim_end_matches(char::is_alphanumeric)
    });
    let prefix = shared.max_by_key(|prefix| prefix.len()).unwrap_or_default();
    glob::escape(prefix) + "*"
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `count` keys whose expiries are spread evenly over that range of seconds.
    fn keys(prefix: &str, count: u64, from: u64, to: u64) -> Vec<Expiry> {
        let expiry = |n| Expiry {
            key: format!("{prefix}{n}").into(),
            in_ms: from * 1000 + (to - from) * 1000 * n / count,
            is_protected: true,
            weight: 1.0,
        };
        (0..count).map(expiry).collect()
    }

    #[test]
    fn steady_writes_and_a_soft_expiry_are_no_wave() {
        for ttl in [15, 40, 60, 120, 300, 3600] {
            for each_second in [4, 400] {
                assert!(Wave::highest(&keys("page:", each_second * ttl / 4, 0, ttl)).is_none(), "{ttl}");
            }
        }
    }

    #[test]
    fn a_wave_is_found_among_steady_keys_and_named_by_its_own() {
        for at in [25, 90, 2750] {
            let mut sample = keys("page:", 480, 0, 120);
            sample.extend(keys("shop[1]:product:", 2000, at, at + 2));
            let wave = Wave::highest(&sample).unwrap();
            assert_eq!(wave.pattern, r"shop\[1\]:product:*");
            assert!(wave.keys >= 2000.0 && (at.saturating_sub(30)..=at).contains(&wave.in_seconds));
        }
    }
}
