//! Walks the keys of every database on every primary, and runs a script on some of them.

use std::collections::BTreeMap;

use redis::{Cmd, FromRedisValue, RedisResult};

use crate::{
    config::Address,
    protect::own_keys,
    upstream::{ControlClient, retry_if_dropped},
};

/// Roughly how many keys one step looks at.
pub const STEP: u64 = 100;

pub struct Sweep<'a> {
    control: &'a ControlClient,
    pattern: &'a [u8],
    /// The databases that are not finished yet, with the current one last.
    databases: Vec<(Address, u32)>,
    cursor: u64,
    /// How many steps have been taken in the current database, and how many may be.
    steps: usize,
    most_steps: usize,
    /// How many keys there were at the start, matching or not.
    pub size: u64,
}

/// Some matching keys of one database.
pub struct Step {
    node: Address,
    pub db: u32,
    pub keys: Vec<Vec<u8>>,
}

impl<'a> Sweep<'a> {
    pub async fn begin(control: &'a ControlClient, pattern: &'a [u8]) -> RedisResult<Self> {
        let mut sweep = Self {
            control,
            pattern,
            databases: Vec::new(),
            cursor: 0,
            steps: 0,
            most_steps: usize::MAX,
            size: 0,
        };
        let mut question = redis::cmd("INFO");
        question.arg("keyspace");
        for node in control.layout().await?.primaries {
            let info: String = retry_if_dropped(|| control.query_on(&node, 0, &question)).await?;
            for (db, keys) in database_sizes(&info).into_iter().rev() {
                sweep.databases.push((node.clone(), db));
                sweep.size += keys;
            }
        }
        Ok(sweep)
    }

    /// Turns the sweep into a sample, which leaves each database after this many steps.
    pub fn at_most(self, steps: usize) -> Self {
        Self { most_steps: steps, ..self }
    }

    pub async fn step(&mut self) -> RedisResult<Option<Step>> {
        let Some((node, db)) = self.databases.last().cloned() else { return Ok(None) };
        let mut scan = redis::cmd("SCAN");
        scan.arg(self.cursor).arg("MATCH").arg(self.pattern).arg("COUNT").arg(STEP);
        let (cursor, mut keys): (u64, Vec<Vec<u8>>) =
            retry_if_dropped(|| self.control.query_on(&node, db, &scan)).await?;
        (self.cursor, self.steps) = (cursor, self.steps + 1);
        if cursor == 0 || self.steps == self.most_steps {
            (self.cursor, self.steps) = (0, 0);
            self.databases.pop();
        }
        keys.retain(|key| !own_keys::is_own(key));
        Ok(Some(Step { node, db, keys }))
    }

    /// Runs a command for each of these keys of a step, and gives what each returned.
    pub async fn run<T: FromRedisValue>(
        &self,
        step: &Step,
        calls: &[(&[u8], Cmd)],
    ) -> RedisResult<Vec<RedisResult<T>>> {
        if calls.is_empty() {
            return Ok(Vec::new());
        }
        let mut pipeline = redis::pipe();
        for (_, call) in calls {
            pipeline.add_command(call.clone());
        }
        let mut outcomes: Vec<RedisResult<T>> =
            self.control.pipeline_on(&step.node, step.db, pipeline.ignore_errors()).await?;
        for (outcome, (key, call)) in outcomes.iter_mut().zip(calls) {
            // The key's slot is moving, so this command follows the redirect by itself.
            if outcome.as_ref().is_err_and(|error| error.redirect_node().is_some()) {
                *outcome = self.control.query(step.db, key, call).await;
            }
        }
        Ok(outcomes)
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
