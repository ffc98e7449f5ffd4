//! What `SNOWSHED SAMPLE` replies, as JSON. It holds shapes and counts, and no value.

use std::{collections::BTreeMap, time::Duration};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::stats::Periods;

pub const LONGEST_SAMPLE: Duration = Duration::from_secs(3600);
/// These libraries send all of a process's commands down one connection.
const MULTIPLEXING: [&str; 6] = ["ioredis", "node-redis", "lettuce", "se.redis", "rueidis", "glide"];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub version: u32,
    pub length_ms: u64,
    /// The shapes that were seen, with the busiest first.
    pub shapes: Vec<Shape>,
    /// Commands on shapes that the table had no room for.
    pub unlisted: u64,
    /// The number of `KEYS` commands, and of `SCAN` commands with `MATCH`.
    pub pattern_searches: u64,
    pub rules: Vec<RuleNote>,
}

impl Sample {
    pub const VERSION: u32 = 3;

    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1000.0 / self.length_ms.max(1) as f64
    }
}

/// A rule that the sidecar has in force.
#[derive(Debug, Serialize, Deserialize)]
pub struct RuleNote {
    pub name: String,
    /// The slowest recent fill, which may have come before the sample.
    pub slowest_fill_ms: Option<u64>,
    /// The reads that the rule could protect, since the sidecar started.
    pub reads: u64,
    /// The longest hold for each library that has missed.
    pub patience_ms: Vec<(String, u64)>,
    /// The rule's diagnosis, with the evidence and the cure.
    pub trouble: Option<String>,
    /// Whether the rule is on, in the words of `SNOWSHED RULES`.
    pub protection: String,
    /// The rule's figures while on and off. These and the counts below are since the sidecar started.
    pub periods: Periods,
    pub saved: u64,
    pub misses: u64,
    pub held_in_vain_ms: u64,
    /// The misses that were not merged, by the name of the reason.
    pub unmerged: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shape {
    pub db: u32,
    #[serde(serialize_with = "encode_name", deserialize_with = "decode_name")]
    pub name: Vec<u8>,
    /// A word in its keys for which every rule skips them.
    pub word: Option<String>,
    /// A preset that selects some of its keys, as `--preset` takes it.
    pub preset: Option<String>,
    /// A rule in force that protects some of its keys.
    pub rule: Option<String>,
    pub counts: Counts,
    pub slowest_fill_ms: u64,
    /// The shortest and the longest TTL that were asked for.
    pub ttl_ms: Option<(u64, u64)>,
    /// The most keys that were given the same second to expire in.
    pub expiring_together: u64,
    pub hottest_key_hits: u64,
    /// The library of the latest reader that missed.
    pub library: String,
    pub queries: Vec<Query>,
}

/// A miss that a rule could have acted on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "PackedQuery", into = "PackedQuery")]
pub struct Query {
    /// When the miss came, counted from the start of the sample.
    pub at: Duration,
    /// How long it was until the caller wrote the key, if it did.
    pub took: Option<Duration>,
    /// Keys are numbered as they are met.
    pub key: u64,
    pub connection: u64,
    /// The key was being read until it expired, so a rule would have had an old value to serve.
    pub is_refresh: bool,
}

/// A [`Query`] as it is sent, with its times in microseconds.
type PackedQuery = (u64, Option<u64>, u64, u64, bool);

impl From<PackedQuery> for Query {
    fn from((at, took, key, connection, is_refresh): PackedQuery) -> Self {
        Self {
            at: Duration::from_micros(at),
            took: took.map(Duration::from_micros),
            key,
            connection,
            is_refresh,
        }
    }
}

impl From<Query> for PackedQuery {
    fn from(Query { at, took, key, connection, is_refresh }: Query) -> Self {
        (at.as_micros() as u64, took.map(|took| took.as_micros() as u64), key, connection, is_refresh)
    }
}

impl Shape {
    pub fn may_be_from(&self, framework: &str) -> bool {
        self.preset.as_ref().is_some_and(|preset| preset.split(':').next() == Some(framework))
    }

    /// Whether a preset selects the shape despite a sensitive word. It does so only by spelling the word out,
    /// as Drupal's does with `[session.exists]`.
    pub fn has_a_harmless_word(&self) -> bool {
        self.word.is_some() && self.preset.is_some()
    }

    /// Whether its values have been seen to be computed again, by a second caller or after they had gone.
    /// A list of revoked tokens is written after misses too, but most of its misses stay unfilled.
    pub fn is_recomputed(&self) -> bool {
        let Counts { fills, duplicate_fills, refills, unfilled, .. } = self.counts;
        duplicate_fills + refills > 0 && unfilled <= fills
    }

    /// How old a miss must be to count as unfilled. A younger one may yet be filled.
    pub fn grace(&self) -> Duration {
        Duration::from_millis(self.slowest_fill_ms.saturating_mul(2).max(1000))
    }

    pub fn is_on_shared_connections(&self) -> bool {
        self.counts.twin_reads > 0 || MULTIPLEXING.contains(&self.library.as_str())
    }

    pub fn note_ttl(&mut self, ms: u64) {
        let (shortest, longest) = self.ttl_ms.unwrap_or((ms, ms));
        self.ttl_ms = Some((shortest.min(ms), longest.max(ms)));
    }

    pub fn absorb(&mut self, other: Self) {
        self.counts.absorb(&other.counts);
        self.slowest_fill_ms = self.slowest_fill_ms.max(other.slowest_fill_ms);
        other.ttl_ms.into_iter().flat_map(<[u64; 2]>::from).for_each(|ms| self.note_ttl(ms));
        self.queries.extend(other.queries);
        self.preset = self.preset.take().or(other.preset);
        self.rule = self.rule.take().or(other.rule);
    }
}

macro_rules! counts {
    ($($(#[$meaning:meta])* $name:ident,)*) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        pub struct Counts {
            $($(#[$meaning])* pub $name: u64,)*
        }

        impl Counts {
            fn absorb(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counts! {
    commands,
    /// The keys whose commands were followed one by one.
    keys,
    /// Commands on the shape's other keys, which tell nothing about fills.
    unfollowed,
    reads,
    hits,
    mget_reads,
    /// Misses of a kind that no rule protects.
    unprotected_misses,
    /// Misses that there was no room to list as queries.
    unlisted_misses,
    /// Misses of a key that the same connection missed at the same moment.
    twin_reads,
    deletes,
    /// Additions to a set that lists cached keys.
    taggings,
    /// Writes of strings and hashes, whatever came before them.
    writes,
    /// First writes after a miss.
    fills,
    /// The time that the fills took in all.
    fill_us,
    /// Writes by further callers who had missed too.
    duplicate_fills,
    /// Fills of a key that had been written and then read earlier in the sample.
    refills,
    /// Misses that no write followed.
    unfilled,
    /// Fills by `SET NX`.
    nx_fills,
    /// Writes that followed no read.
    unasked_writes,
    /// Writes that followed a hit.
    rewrites,
    /// `SET NX` that followed no miss.
    claims,
    /// Deletes that ended a claim, or undid the same connection's write.
    releases,
    /// Writes of a number or a boolean.
    numbers,
    /// Writes of a Python pickle.
    pickles,
    increments,
    /// New TTLs for old values.
    renewals,
    /// `GETEX` that hit, and that missed.
    sliding_hits,
    sliding_misses,
    /// `GETDEL` and `GETSET`.
    takes,
    script_calls,
    queue_commands,
    /// Commands for sets and bits, and others that do more than read or store a string or a hash.
    structure_commands,
}

fn encode_name<S: Serializer>(name: &[u8], to: S) -> Result<S::Ok, S::Error> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    to.collect_str(&percent_encode(name, ESCAPED))
}

fn decode_name<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
    Ok(percent_decode_str(&String::deserialize(from)?).collect())
}
