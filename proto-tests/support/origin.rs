//! A stand-in for the database, and the application code that reads through a cache.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use super::{Client, Reply};

/// Counts its queries. Each one runs `query`, which is how a test decides when it ends.
pub struct Origin<'a> {
    query: Box<dyn Fn() + Sync + 'a>,
    calls: AtomicUsize,
    running: AtomicUsize,
    peak: AtomicUsize,
}

impl<'a> Origin<'a> {
    pub fn new(query: impl Fn() + Sync + 'a) -> Self {
        Self { query: Box::new(query), calls: 0.into(), running: 0.into(), peak: 0.into() }
    }

    pub fn taking(milliseconds: u64) -> Self {
        Self::new(move || thread::sleep(Duration::from_millis(milliseconds)))
    }

    pub fn row(key: &str) -> String {
        format!("row of {key}")
    }

    pub fn load(&self, key: &str) -> String {
        self.calls.fetch_add(1, SeqCst);
        self.peak.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        (self.query)();
        self.running.fetch_sub(1, SeqCst);
        Self::row(key)
    }

    /// Cache-aside: read, and on nil query and store for a minute.
    #[track_caller]
    pub fn fetch(&self, client: &mut Client, key: &str) -> String {
        match client.call(["GET", key]) {
            Reply::Nil => {
                let row = self.load(key);
                client.ok(["SETEX", key, "60", &row]);
                row
            }
            cached => cached.text(),
        }
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    /// The most queries that ever ran at once.
    pub fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }
}
