//! A database whose running queries share its cores, and are killed at a timeout.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    env::Env,
    message::{Message, Query, ToApp, ToDatabase},
    setup::Capacity,
};

pub struct Database {
    /// How many times as long as usual its queries take.
    pub slowness: f64,
    capacity: Capacity,
    running: BTreeSet<Query>,
    /// What a query that had been running all along would have done by `updated`.
    work: Duration,
    updated: Duration,
    wakes: Option<Duration>,
}

impl Database {
    pub fn new(capacity: Capacity) -> Self {
        let (running, work, updated, wakes) = Default::default();
        Self { slowness: 1.0, capacity, running, work, updated, wakes }
    }

    /// Starts a query that usually takes `time` with a core to itself.
    pub fn begin(&mut self, request: usize, time: Duration, env: &mut Env) {
        self.advance(env.now);
        let query = Query { ends: self.work + time.mul_f64(self.slowness), request };
        self.running.insert(query);
        if self.capacity.cores.is_finite() {
            env.send(env.now + self.capacity.timeout, Message::Database(ToDatabase::Kill(query)));
        }
        self.schedule(env);
    }

    pub fn receive(&mut self, message: ToDatabase, env: &mut Env) {
        self.advance(env.now);
        let mut end = |message| env.send(env.now, Message::App(message));
        if let ToDatabase::Kill(query) = message
            && self.running.remove(&query)
        {
            end(ToApp::Killed(query.request));
        }
        while let Some(query) = self.running.first().copied().filter(|query| query.ends <= self.work) {
            self.running.remove(&query);
            end(ToApp::Loaded(query.request));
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
            env.send(wakes, Message::Database(ToDatabase::Progress));
        }
    }
}
