//! What a sidecar tells the fleet about itself, and where Redis keeps it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{protect::own_keys, stats::Periods};

/// Records go into a new hash this often, and the old hash expires. So nobody has to clear away the
/// records of sidecars that have died, and writing one costs the same in a fleet of any size.
pub const GENERATION_SECONDS: u64 = 300;
const VERSION: &[u8] = b"1:";

/// A later release may add fields, and an earlier one may lack some.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub name: String,
    /// When the record was written, in Unix seconds on Redis's clock.
    pub time: u64,
    pub version: String,
    /// A hash of the rules.
    pub config: String,
    /// Why the last reload failed, or `ok`, or `none` before the first.
    pub reload: String,
    pub diagnosis: String,
    /// The rule that the diagnosis is about.
    pub troubled_rule: Option<String>,
    pub uptime_seconds: u64,
    pub clients: u64,
    /// The counters, summed over the rules. Those that are zero are left out.
    pub counters: BTreeMap<String, u64>,
    /// The on and off figures of the busiest rules, by name.
    pub periods: BTreeMap<String, Periods>,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        [VERSION, &serde_json::to_vec(self).unwrap_or_default()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes.strip_prefix(VERSION)?).ok()
    }

    pub fn has_failed_to_reload(&self) -> bool {
        !matches!(self.reload.as_str(), "ok" | "none")
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }
}

/// Returns the names of the hash that is written at that time, and of the one before it. Each field of a hash
/// is a sidecar's name.
pub fn keys(time: u64) -> [String; 2] {
    let generation = time / GENERATION_SECONDS;
    [generation, generation.saturating_sub(1)].map(|it| own_keys::fleet_name(&format!("fleet:{it}")))
}
