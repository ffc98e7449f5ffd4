//! A database whose running queries share its cores, and are killed at a timeout.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    app,
    env::{self, Env, Key},
};

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub cores: f64,
    pub timeout: Duration,
}

impl Capacity {
    pub const AMPLE: Self = Self { cores: f64::INFINITY, timeout: Duration::from_secs(600) };
}

#[derive(Debug)]
pub enum Message {
    Progress,
    Kill(Query),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    /// In the database's `work`.
    ends: Duration,
    request: usize,
    row: u32,
}

pub struct Database {
    /// What a query of each shape takes, with a core to itself.
    pub query_times: [Duration; 3],
    capacity: Capacity,
    rows: foldhash::HashMap<Key, u32>,
    running: BTreeSet<Query>,
    /// What a query that had been running all along would have done by `updated`.
    work: Duration,
    updated: Duration,
    wakes: Option<Duration>,
}

impl Database {
    pub fn new(query_times: [Duration; 3], capacity: Capacity) -> Self {
        let (rows, running, work, updated, wakes) = Default::default();
        Self { query_times, capacity, rows, running, work, updated, wakes }
    }

    pub fn edit(&mut self, key: Key) -> u32 {
        *self.rows.entry(key).and_modify(|row| *row += 1).or_insert(1)
    }

    pub fn begin(&mut self, request: usize, key: Key, cost: f64, env: &mut Env) {
        self.advance(env.now);
        let ends = self.work + self.query_times[usize::from(key.shape)].mul_f64(cost);
        let query = Query { ends, request, row: self.rows.get(&key).copied().unwrap_or(0) };
        self.running.insert(query);
        if self.capacity.cores.is_finite() {
            env.send(env.now + self.capacity.timeout, env::Message::Database(Message::Kill(query)));
        }
        self.schedule(env);
    }

    pub fn receive(&mut self, message: Message, env: &mut Env) {
        self.advance(env.now);
        let mut end = |request, row| env.send(env.now, env::Message::App(app::Message::Loaded(request, row)));
        if let Message::Kill(query) = message
            && self.running.remove(&query)
        {
            end(query.request, None);
        }
        while let Some(query) = self.running.first().copied().filter(|query| query.ends <= self.work) {
            self.running.remove(&query);
            end(query.request, Some(query.row));
        }
        self.wakes.take_if(|wakes| *wakes <= env.now);
        self.schedule(env);
    }

    fn speed(&self) -> f64 {
        (self.capacity.cores / self.running.len() as f64).min(1.0)
    }

    fn advance(&mut self, now: Duration) {
        self.work += (now - self.updated).mul_f64(self.speed());
        self.updated = now;
    }

    fn schedule(&mut self, env: &mut Env) {
        let Some(first) = self.running.first() else { return };
        let left = first.ends.saturating_sub(self.work).div_f64(self.speed());
        let wakes = env.now + left + Duration::from_micros(1);
        if self.wakes.is_none_or(|known| wakes < known) {
            self.wakes = Some(wakes);
            env.send(wakes, env::Message::Database(Message::Progress));
        }
    }
}
