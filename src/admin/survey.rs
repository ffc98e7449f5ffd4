//! What Redis holds: its memory, and from a sample of its keys, how many expire in each coming minute.
//!
//! Asking Redis, where writes could have been counted, also covers other sidecars, deletes and restarts.

use std::time::{Duration, Instant};

use redis::{FromRedisValue, InfoDict, RedisResult, Value};
use serde::Serialize;

use crate::{
    cache::Cache,
    config::Address,
    protect::{
        envelope::{self, Stored},
        own_keys,
    },
};

const MINUTES: usize = 60;
const SAMPLE: u64 = 2000;
const BATCH: u64 = 250;
/// Redis has 16 unless told otherwise.
const MOST_DATABASES: usize = 16;

#[derive(Clone, Default, Serialize)]
pub struct Survey {
    nodes: Vec<Memory>,
    keys: u64,
    sampled: u64,
    protected: Vec<f64>,
    unprotected: Vec<f64>,
    /// Why it is incomplete.
    problem: Option<String>,
}

#[derive(Clone, Serialize)]
struct Memory {
    address: String,
    used_memory: Option<u64>,
    maxmemory: Option<u64>,
    maxmemory_policy: Option<String>,
    evicted_keys: Option<u64>,
}

struct Database<'a> {
    node: &'a Address,
    number: u32,
    keys: u64,
}

impl Survey {
    pub async fn take(cache: &Cache) -> Self {
        let mut survey =
            Self { protected: vec![0.0; MINUTES], unprotected: vec![0.0; MINUTES], ..Self::default() };
        survey.problem = survey.ask(cache).await.err().map(|error| error.to_string());
        survey
    }

    async fn ask(&mut self, cache: &Cache) -> RedisResult<()> {
        let chores = &cache.upstream.chores;
        let (layout, mut databases) = (chores.layout().await?, Vec::new());
        for node in &layout.primaries {
            let info: InfoDict = chores.query_on(node, 0, &redis::cmd("INFO")).await?;
            self.nodes.push(Memory {
                address: node.to_string(),
                used_memory: info.get("used_memory"),
                maxmemory: info.get("maxmemory"),
                maxmemory_policy: info.get("maxmemory_policy"),
                evicted_keys: info.get("evicted_keys"),
            });
            let listed = info.keys().filter_map(|field| {
                let (number, counts) = (field.strip_prefix("db")?.parse().ok()?, info.get::<String>(field)?);
                let keys = counts.strip_prefix("keys=")?.split(',').next()?.parse().ok()?;
                Some(Database { node, number, keys })
            });
            let mut listed: Vec<_> = listed.collect();
            listed.sort_unstable_by_key(|database| std::cmp::Reverse(database.keys));
            databases.extend(listed.into_iter().take(MOST_DATABASES));
        }
        self.keys = databases.iter().map(|database| database.keys).sum();
        for database in &databases {
            let share = (SAMPLE * database.keys).div_ceil(self.keys.max(1));
            self.sample(cache, database, share).await?;
        }
        Ok(())
    }

    /// `SCAN` goes by hash, so its first keys are as good as random ones, and never repeat.
    async fn sample(&mut self, cache: &Cache, database: &Database<'_>, wanted: u64) -> RedisResult<()> {
        let (mut cursor, mut lives) = (0_u64, Vec::new());
        for _ in 0..2 * wanted.div_ceil(BATCH) {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("COUNT").arg(wanted.min(BATCH));
            let keys: Vec<Vec<u8>>;
            (cursor, keys) = cache.upstream.chores.query_on(database.node, database.number, &scan).await?;
            lives.extend(lives_of(cache, database, &keys).await?);
            if cursor == 0 || lives.len() as u64 >= wanted {
                break;
            }
        }
        let weight = if cursor == 0 { 1.0 } else { database.keys as f64 / lives.len().max(1) as f64 };
        self.sampled += lives.len() as u64;
        for (is_protected, left) in lives.into_iter().flatten() {
            let minutes = if is_protected { &mut self.protected } else { &mut self.unprotected };
            if let Some(count) = minutes.get_mut((left.as_secs() / 60) as usize) {
                *count += weight;
            }
        }
        Ok(())
    }
}

/// For each key that has an expiry ahead, whether it is protected and how long it stays fresh.
async fn lives_of(
    cache: &Cache,
    database: &Database<'_>,
    keys: &[Vec<u8>],
) -> RedisResult<Vec<Option<(bool, Duration)>>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let (rules, mut questions) = (cache.rules().clone(), redis::pipe());
    let is_protected = |key: &[u8]| rules.find(database.number, key).is_some();
    // A protected key need not be a string.
    questions.ignore_errors();
    for key in keys {
        questions.cmd("PTTL").arg(key);
        if is_protected(key) {
            questions.cmd("GETRANGE").arg(key).arg(0).arg(envelope::HEADER_LEN - 1);
        }
    }
    let answers: Vec<Value> =
        cache.upstream.chores.pipeline_on(database.node, database.number, &questions).await?;
    let (mut answers, now) = (answers.iter(), Instant::now());
    let life = |key: &Vec<u8>| {
        let real_ms = answers.next().and_then(|ttl| i64::from_redis_value_ref(ttl).ok());
        let logical_ms = match is_protected(key).then(|| answers.next()).flatten() {
            Some(Value::BulkString(start)) => match envelope::open(start) {
                Stored::Wrapped(header, _) => header.lifetime,
                _ => None,
            },
            _ => None,
        }
        .map(|lifetime| lifetime.expire_at.since(cache.upstream.time_at(key, now)));
        let left_ms = u64::try_from(real_ms?).ok()?.min(logical_ms.unwrap_or(u64::MAX));
        (left_ms > 0 && !own_keys::is_own(key)).then(|| (is_protected(key), Duration::from_millis(left_ms)))
    };
    Ok(keys.iter().map(life).collect())
}
