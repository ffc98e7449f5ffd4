//! One flush of one site's cache, under one load.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use crate::{
    app::{self, OnMiss, Request, Worker},
    cache::{Cache, Route},
    origin::{self, Origin},
    postgres::POSTS,
    support::{
        self,
        report::{self, count},
        server::Server,
    },
    traffic,
};

pub const KEYS: usize = 2000;
const TTL: Duration = Duration::from_secs(3600);
/// Every read could take this many seconds before one had to wait for a worker.
const WORKERS_PER_READ: usize = 4;

pub const SECONDS_BEFORE: usize = 3;
pub const SECONDS_AFTER: usize = 15;
pub const MISSES_A_SECOND_BEFORE: usize = 20;
/// A site survives if no more of its reads than this fail after the flush.
pub const TOLERATED_PERCENT: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Application {
    Plain,
    Singleflight,
    Lock,
    Snowshed,
}

impl Application {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Singleflight, Self::Lock, Self::Snowshed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Singleflight => "singleflight",
            Self::Lock => "lock",
            Self::Snowshed => "snowshed",
        }
    }

    fn route(self) -> Route {
        if self == Self::Snowshed { Route::Snowshed } else { Route::Direct }
    }

    fn new_instance(self) -> OnMiss {
        match self {
            Self::Plain | Self::Snowshed => OnMiss::Query,
            Self::Singleflight => OnMiss::Singleflight(Default::default()),
            Self::Lock => OnMiss::Lock,
        }
    }
}

/// When a run ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    TheEnd,
    /// It ends as soon as more reads have failed than the whole run may have, which changes no verdict.
    Collapse,
}

#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub application: Application,
    pub instances: usize,
    pub origin: &'a Origin,
}

impl Site<'_> {
    /// `load` is in reads a second.
    pub fn flush(self, load: usize, until: Until) -> Run {
        let sidecar = |redis| Server::snowshed_protecting(redis, "post:*");
        let cache = Cache::start_with(self.application.route(), self.instances, sidecar);
        cache.prime(1..=KEYS, TTL);
        let workers = self.workers(&cache, WORKERS_PER_READ * load);
        let ids = requested_ids(load);
        let start = traffic::shortly();
        let flushed = start + Duration::from_secs(SECONDS_BEFORE as u64);

        let failures = AtomicUsize::new(0);
        let has_collapsed = |request: &Request| {
            until == Until::Collapse
                && request.due >= flushed
                && request.has_failed()
                && failures.fetch_add(1, Ordering::Relaxed) >= tolerated_failures(load)
        };
        let mut requests = thread::scope(|scope| {
            let traffic = scope.spawn(|| traffic::paced_until(workers, &ids, load, start, has_collapsed));
            app::sleep_until(flushed);
            cache.client().call(&["FLUSHALL"]);
            traffic.join().expect("the traffic failed")
        });
        requests.retain(|request| request.due >= flushed);
        requests.sort_by_key(|request| request.due);
        let mut calls = self.origin.take_calls();
        calls.retain(|call| call.asked >= flushed);

        let run = Run { load, requests, queries: calls.len(), peak_running: origin::peak_running(&calls) };
        eprintln!("{}, {} instances, {run}", self.application.name(), self.instances);
        run
    }

    fn workers(&self, cache: &Cache, count: usize) -> Vec<Worker<'_>> {
        let instance = |number| (cache.endpoint(number), self.application.new_instance());
        let instances: Vec<_> = (0..self.instances).map(instance).collect();
        let in_turn = instances.into_iter().cycle().take(count);
        in_turn.map(|(endpoint, on_miss)| Worker::new(endpoint, self.origin, TTL, on_miss)).collect()
    }
}

/// What happened after the flush.
pub struct Run {
    pub load: usize,
    requests: Vec<Request>,
    queries: usize,
    peak_running: usize,
}

impl Run {
    pub const FIGURES: [&str; 5] = ["Failed", "In the last 3 s", "Queries", "Peak running", "p99"];

    pub fn has_survived(&self) -> bool {
        failures(&self.requests) <= tolerated_failures(self.load)
    }

    pub fn figures(&self) -> [String; 5] {
        // These reads tell a site that recovered from one that stayed down.
        let last = &self.requests[self.requests.len().saturating_sub(3 * self.load)..];
        [
            failed_share(&self.requests),
            failed_share(last),
            count(self.queries),
            count(self.peak_running),
            app::latency_quantile(&self.requests, 0.99),
        ]
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.has_survived() { "survived" } else { "collapsed" };
        let seconds = self.requests.len() as f64 / self.load as f64;
        let [failed, .., p99] = self.figures();
        write!(f, "{} reads a second: {verdict}; {failed} failed in {seconds:.1} s, p99 {p99}", self.load)
    }
}

fn failures(requests: &[Request]) -> usize {
    requests.iter().filter(|request| request.has_failed()).count()
}

fn failed_share(requests: &[Request]) -> String {
    report::percent(failures(requests) as f64, requests.len() as f64)
}

fn tolerated_failures(load: usize) -> usize {
    load * SECONDS_AFTER * TOLERATED_PERCENT / 100
}

fn requested_ids(load: usize) -> Vec<usize> {
    let reads = support::zipf(KEYS).take(load * (SECONDS_BEFORE + SECONDS_AFTER)).enumerate();
    let is_new =
        |turn| turn < SECONDS_BEFORE * load && turn * MISSES_A_SECOND_BEFORE % load < MISSES_A_SECOND_BEFORE;
    reads.map(|(turn, id)| if is_new(turn) { POSTS - turn } else { id }).collect()
}
