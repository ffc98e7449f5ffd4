//! What `SNOWSHED SAMPLE` replies, as JSON. It holds shapes and counts, and no value.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub const LONGEST_SAMPLE: Duration = Duration::from_secs(3600);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub version: u32,
    pub length_ms: u64,
    /// The busiest first.
    pub shapes: Vec<Shape>,
    /// Commands on shapes that the table had no room for.
    pub unlisted: u64,
    pub rules: Vec<RuleNote>,
}

impl Sample {
    pub const VERSION: u32 = 1;
}

/// A rule that the sidecar has in force.
#[derive(Debug, Serialize, Deserialize)]
pub struct RuleNote {
    pub name: String,
    /// Of late, and not only during the sample.
    pub slowest_fill_ms: Option<u64>,
    /// Those that it could protect, since the sidecar started. Version 0.1 does not tell.
    pub reads: Option<u64>,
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
    /// The shortest and the longest that were asked for.
    pub ttl_ms: Option<(u64, u64)>,
    /// The most keys that were given the same second to expire in.
    pub expiring_together: u64,
}

impl Shape {
    pub fn may_be_from(&self, framework: &str) -> bool {
        self.preset.as_ref().is_some_and(|preset| preset.split(':').next() == Some(framework))
    }

    pub fn note_ttl(&mut self, ms: u64) {
        let (shortest, longest) = self.ttl_ms.unwrap_or((ms, ms));
        self.ttl_ms = Some((shortest.min(ms), longest.max(ms)));
    }

    pub fn absorb(&mut self, other: Self) {
        self.counts.absorb(&other.counts);
        self.slowest_fill_ms = self.slowest_fill_ms.max(other.slowest_fill_ms);
        other.ttl_ms.into_iter().flat_map(<[u64; 2]>::from).for_each(|ms| self.note_ttl(ms));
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
    /// Those whose commands were followed one by one.
    keys,
    /// Commands on its other keys, which tell nothing about fills.
    unfollowed,
    reads,
    hits,
    mget_reads,
    /// Of strings, whatever came before them.
    writes,
    /// First writes after a miss.
    fills,
    /// What the fills took together.
    fill_us,
    /// Writes by further callers who had missed too.
    duplicate_fills,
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
    /// `GETDEL` and `GETSET`.
    takes,
    script_calls,
    queue_commands,
    /// Commands for hashes, sets and bits, and others that do more than store a string.
    structure_commands,
}

fn encode_name<S: Serializer>(name: &[u8], to: S) -> Result<S::Ok, S::Error> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    to.collect_str(&percent_encode(name, ESCAPED))
}

fn decode_name<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
    Ok(percent_decode_str(&String::deserialize(from)?).collect())
}
