//! What Redis holds: its memory, and from a sample of its keys, how many expire in each coming minute.
//!
//! The survey asks Redis instead of counting writes, so it also covers other sidecars, deletes and restarts.

use std::{cell::RefCell, cmp::Reverse, time::Instant};

use redis::{InfoDict, RedisResult, Value};
use serde::Serialize;

use super::wave::{Expiry, Wave};
use crate::{
    cache::Cache,
    config::Address,
    operations::sweep::database_sizes,
    protect::{
        envelope::{self, Stored},
        own_keys,
    },
    upstream::{BorrowedCredentials, ControlClient},
};

const MINUTES: usize = 60;
const SAMPLE: u64 = 2000;
const BATCH: u64 = 250;
/// Only the largest databases of a node are sampled. Redis has 16 by default.
const MAX_DATABASES: usize = 16;

#[derive(Clone, Default, Serialize)]
pub struct Survey {
    nodes: Vec<Memory>,
    keys: u64,
    sampled: u64,
    /// For each coming minute, the estimated number of protected keys that expire in it.
    protected: Vec<f64>,
    unprotected: Vec<f64>,
    wave: Option<Wave>,
    /// Why the survey is incomplete, if it is.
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

impl Survey {
    pub async fn take(cache: &Cache) -> Self {
        let empty =
            || Self { protected: vec![0.0; MINUTES], unprotected: vec![0.0; MINUTES], ..Self::default() };
        let latest = RefCell::new(empty());
        let attempt = async |control| {
            let mut survey = empty();
            let outcome = survey.ask(cache, &control).await;
            latest.replace(survey);
            outcome
        };
        let problem = BorrowedCredentials::default().run(&cache.upstream, attempt).await.err();
        Self { problem: problem.map(|error| error.to_string()), ..latest.into_inner() }
    }

    async fn ask(&mut self, cache: &Cache, control: &ControlClient) -> RedisResult<()> {
        let (layout, mut databases) = (control.layout().await?, Vec::new());
        for node in &layout.primaries {
            let text: String = control.query_on(node, 0, &redis::cmd("INFO")).await?;
            let info = InfoDict::new(&text);
            self.nodes.push(Memory {
                address: node.to_string(),
                used_memory: info.get("used_memory"),
                maxmemory: info.get("maxmemory"),
                maxmemory_policy: info.get("maxmemory_policy"),
                evicted_keys: info.get("evicted_keys"),
            });
            let database = |(number, keys)| Database { cache, control, node, number, keys };
            let mut listed: Vec<_> = database_sizes(&text).into_iter().map(database).collect();
            listed.sort_unstable_by_key(|database| Reverse(database.keys));
            databases.extend(listed.into_iter().take(MAX_DATABASES));
        }
        self.keys = databases.iter().map(|database| database.keys).sum();
        let (mut expiries, mut is_complete) = (Vec::new(), true);
        for database in databases.iter().filter(|database| database.keys > 0) {
            let (sample, weight) = database.sample((SAMPLE * database.keys).div_ceil(self.keys)).await?;
            self.sampled += sample.len() as u64;
            is_complete &= weight <= 1.0;
            expiries.extend(sample.into_iter().flatten().map(|expiry| Expiry { weight, ..expiry }));
        }
        if is_complete {
            // Keys may have expired since `INFO` counted them.
            self.keys = self.sampled;
        }
        for Expiry { is_protected, in_ms, weight, .. } in &expiries {
            let minutes = if *is_protected { &mut self.protected } else { &mut self.unprotected };
            if let Some(count) = minutes.get_mut((in_ms / 60_000) as usize) {
                *count += weight;
            }
        }
        self.wave = Wave::highest(&expiries);
        Ok(())
    }
}

struct Database<'a> {
    cache: &'a Cache,
    control: &'a ControlClient,
    node: &'a Address,
    number: u32,
    keys: u64,
}

impl Database<'_> {
    /// Returns a sample of the keys' expiries, and how many keys each stands for. `SCAN` goes in the order of
    /// hashes, so its first keys are a fair sample.
    async fn sample(&self, wanted: u64) -> RedisResult<(Vec<Option<Expiry>>, f64)> {
        let (mut cursor, mut sample) = (0_u64, Vec::new());
        for _ in 0..2 * wanted.div_ceil(BATCH) {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("COUNT").arg(wanted.min(BATCH));
            let keys: Vec<Vec<u8>>;
            (cursor, keys) = self.control.query_on(self.node, self.number, &scan).await?;
            if !keys.is_empty() {
                sample.extend(self.expiries(&keys).await?);
            }
            if cursor == 0 || sample.len() as u64 >= wanted {
                break;
            }
        }
        let weight = if cursor == 0 { 1.0 } else { self.keys as f64 / sample.len().max(1) as f64 };
        Ok((sample, weight))
    }

    async fn expiries(&self, keys: &[Vec<u8>]) -> RedisResult<Vec<Option<Expiry>>> {
        let (rules, mut questions) = (self.cache.rules().clone(), redis::pipe());
        let is_protected = |key: &[u8]| rules.find(self.number, key).is_some();
        // A protected key need not be a string.
        questions.ignore_errors();
        for key in keys {
            questions.cmd("PTTL").arg(key);
            if is_protected(key) {
                questions.cmd("GETRANGE").arg(key).arg(0).arg(envelope::HEADER_LEN - 1);
            }
        }
        let answers: Vec<Value> = self.control.pipeline_on(self.node, self.number, &questions).await?;
        let (mut answers, now) = (answers.iter(), Instant::now());
        let expiry = |key: &Vec<u8>| {
            let is_protected = is_protected(key);
            let (ttl, start) = (answers.next(), if is_protected { answers.next() } else { None });
            let Some(Value::Int(real_ms)) = ttl else { return None };
            let mut in_ms = u64::try_from(*real_ms).ok()?;
            if let Some(Value::BulkString(start)) = start
                && let Stored::Wrapped(header, _) = envelope::open(start)
                && let Some(lifetime) = header.lifetime
            {
                in_ms = in_ms.min(lifetime.expire_at.since(self.cache.upstream.time_at(key, now)));
            }
            (in_ms > 0 && !own_keys::is_own(key)).then(|| Expiry {
                key: key.clone(),
                is_protected,
                in_ms,
                weight: 1.0,
            })
        };
        Ok(keys.iter().map(expiry).collect())
    }
}
