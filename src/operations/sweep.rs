//! Walks Redis's keys with `SCAN`, and runs a command for some of the keys of each step.

use std::collections::BTreeMap;

use redis::{Cmd, FromRedisValue, RedisResult};

use crate::{
    config::Address,
    protect::{envelope::HEADER_LEN, own_keys},
    upstream::{ControlClient, retry_if_dropped},
};

/// Roughly how many keys one step looks at, unless the caller chooses.
pub const KEYS_PER_STEP: u64 = 100;

pub struct Sweep<'a> {
    control: &'a ControlClient,
    pattern: &'a [u8],
    /// The databases that are not finished yet, with the current one last.
    databases: Vec<(Address, u32)>,
    cursor: u64,
    /// How many steps have been taken in the current database, and how many may be.
    steps: u64,
    most_steps: u64,
    keys_per_step: u64,
    /// How many keys there were at the start, matching or not. Only [`Self::begin`] counts them.
    pub size: u64,
    /// Whether the latest step reached the end of its database.
    pub has_reached_end: bool,
}

/// Some matching keys of one database. snowshed's own keys are left out.
pub struct Step<'a> {
    control: &'a ControlClient,
    node: Address,
    pub db: u32,
    pub keys: Vec<Vec<u8>>,
}

impl<'a> Sweep<'a> {
    /// Walks every database on every primary.
    pub async fn begin(control: &'a ControlClient, pattern: &'a [u8]) -> RedisResult<Self> {
        let (mut databases, mut size, mut question) = (Vec::new(), 0, redis::cmd("INFO"));
        question.arg("keyspace");
        for node in control.layout().await?.primaries {
            let info: String = retry_if_dropped(|| control.query_on(&node, 0, &question)).await?;
            for (db, keys) in database_sizes(&info).into_iter().rev() {
                databases.push((node.clone(), db));
                size += keys;
            }
        }
        Ok(Self { pattern, size, ..Self::of(control, databases) })
    }

    /// Walks all the keys of these databases, starting with the last.
    pub fn of(control: &'a ControlClient, databases: Vec<(Address, u32)>) -> Self {
        Self {
            control,
            pattern: b"*",
            databases,
            cursor: 0,
            steps: 0,
            most_steps: u64::MAX,
            keys_per_step: KEYS_PER_STEP,
            size: 0,
            has_reached_end: false,
        }
    }

    /// Turns the sweep into a sample, which leaves each database after this many steps. `SCAN` goes in the
    /// order of hashes, so its first keys are a fair sample.
    pub fn at_most(self, steps: u64, keys_per_step: u64) -> Self {
        Self { most_steps: steps, keys_per_step, ..self }
    }

    pub async fn step(&mut self) -> RedisResult<Option<Step<'a>>> {
        let Some((node, db)) = self.databases.last().cloned() else { return Ok(None) };
        let mut scan = redis::cmd("SCAN");
        scan.arg(self.cursor).arg("MATCH").arg(self.pattern).arg("COUNT").arg(self.keys_per_step);
        let (cursor, mut keys): (u64, Vec<Vec<u8>>) =
            retry_if_dropped(|| self.control.query_on(&node, db, &scan)).await?;
        (self.cursor, self.steps, self.has_reached_end) = (cursor, self.steps + 1, cursor == 0);
        if cursor == 0 || self.steps == self.most_steps {
            (self.cursor, self.steps) = (0, 0);
            self.databases.pop();
        }
        keys.retain(|key| !own_keys::is_own(key));
        Ok(Some(Step { control: self.control, node, db, keys }))
    }
}

impl Step<'_> {
    /// Runs a command for each of some of the step's keys, and gives what each returned.
    pub async fn run<'k, T: FromRedisValue>(
        &self,
        calls: impl Iterator<Item = (&'k Vec<u8>, Cmd)>,
    ) -> RedisResult<Vec<RedisResult<T>>> {
        let (mut pipeline, mut keys) = (redis::pipe(), Vec::new());
        for (key, call) in calls {
            keys.push(key);
            pipeline.add_command(call);
        }
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut outcomes: Vec<RedisResult<T>> =
            self.control.pipeline_on(&self.node, self.db, pipeline.ignore_errors()).await?;
        for ((outcome, key), call) in outcomes.iter_mut().zip(keys).zip(pipeline.cmd_iter()) {
            // The key's slot is moving, so this command follows the redirect by itself.
            if outcome.as_ref().is_err_and(|error| error.redirect_node().is_some()) {
                *outcome = self.control.query(self.db, key, call).await;
            }
        }
        Ok(outcomes)
    }

    /// Each key's TTL in milliseconds, or `None` if it has none or the user may not ask.
    pub async fn ttls(&self, keys: &[&Vec<u8>]) -> RedisResult<Vec<Option<u64>>> {
        let ttls = self.run::<i64>(keys.iter().map(|&key| (key, Cmd::pttl(key)))).await?;
        Ok(ttls.into_iter().map(|ms| ms.ok()?.try_into().ok()).collect())
    }

    /// As much of the start of each key's value as an envelope's header takes.
    pub async fn headers(&self, keys: &[&Vec<u8>]) -> RedisResult<Vec<RedisResult<Vec<u8>>>> {
        self.run(keys.iter().map(|&key| (key, Cmd::getrange(key, 0, HEADER_LEN as isize - 1)))).await
    }
}

pub fn eval(script: &str, key: &[u8]) -> Cmd {
    let mut call = redis::cmd("EVAL");
    call.arg(script).arg(1).arg(key);
    call
}

/// Returns the number of keys in each database, from lines such as `db3:keys=12,expires=0`.
pub fn database_sizes(keyspace: &str) -> BTreeMap<u32, u64> {
    let size = |line: &str| {
        let (db, figures) = line.strip_prefix("db")?.split_once(":keys=")?;
        Some((db.parse().ok()?, figures.split(',').next()?.parse().ok()?))
    };
    keyspace.lines().filter_map(size).collect()
}
