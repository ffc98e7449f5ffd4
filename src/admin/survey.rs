//! What Redis holds: its memory, and from a sample of its keys, how many expire in each coming minute.
//!
//! The survey asks Redis instead of counting writes, so it also covers other sidecars, deletes and restarts.

use std::{cell::RefCell, cmp::Reverse, time::Instant};

use redis::{InfoDict, RedisResult};
use serde::Serialize;

use super::wave::{Expiry, Wave};
use crate::{
    cache::Cache,
    operations::sweep::{Step, Sweep, database_sizes},
    protect::envelope::{self, Stored},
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
            let mut sizes = Vec::from_iter(database_sizes(&text));
            sizes.sort_unstable_by_key(|(_, size)| Reverse(*size));
            databases
                .extend(sizes.into_iter().take(MAX_DATABASES).map(|(db, size)| ((node.clone(), db), size)));
        }
        self.keys = databases.iter().map(|(_, size)| size).sum();
        let (mut expiries, mut is_complete) = (Vec::new(), true);
        for (database, size) in databases.into_iter().filter(|(_, size)| *size > 0) {
            let wanted = (SAMPLE * size).div_ceil(self.keys);
            let (sample, weight) = sample(cache, Sweep::of(control, vec![database]), size, wanted).await?;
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

/// Samples one database of this `size`. Returns each sampled key's expiry, and how many keys each stands for.
async fn sample(
    cache: &Cache,
    sweep: Sweep<'_>,
    size: u64,
    wanted: u64,
) -> RedisResult<(Vec<Option<Expiry>>, f64)> {
    let (mut sweep, mut sample) = (sweep.at_most(2 * wanted.div_ceil(BATCH), wanted.min(BATCH)), Vec::new());
    while (sample.len() as u64) < wanted
        && let Some(step) = sweep.step().await?
    {
        sample.extend(expiries(cache, &step).await?);
    }
    let weight = if sweep.has_reached_end { 1.0 } else { size as f64 / sample.len().max(1) as f64 };
    Ok((sample, weight))
}

/// A value in an envelope expires at its `expire_at`, and any other at its TTL.
async fn expiries(cache: &Cache, step: &Step<'_>) -> RedisResult<Vec<Option<Expiry>>> {
    let (rules, keys) = (cache.rules().clone(), Vec::from_iter(&step.keys));
    let is_protected = |key: &[u8]| rules.find(step.db, key).is_some();
    let protected: Vec<_> = step.keys.iter().filter(|key| is_protected(key)).collect();
    let (ttls, mut headers) = (step.ttls(&keys).await?, step.headers(&protected).await?.into_iter());
    let expiry = |(key, ttl_ms): (&Vec<u8>, Option<u64>)| {
        let is_protected = is_protected(key);
        let start = if is_protected { headers.next() } else { None };
        let mut in_ms = ttl_ms?;
        if let Some(Ok(start)) = start
            && let Stored::Wrapped(header, _) = envelope::open(&start)
            && let Some(lifetime) = header.lifetime
        {
            in_ms = in_ms.min(lifetime.expire_at.since(cache.upstream.time_at(key, Instant::now())));
        }
        (in_ms > 0).then(|| Expiry { key: key.clone(), is_protected, in_ms, weight: 1.0 })
    };
    Ok(keys.into_iter().zip(ttls).map(expiry).collect())
}
