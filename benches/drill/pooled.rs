//! Stampedes through bb8-redis, a real pooled client. Reads that a sidecar holds keep their connections
//! meanwhile, so they can use up the pool and leave none for the fill that they are waiting for.

use std::{
    future::pending,
    thread,
    time::{Duration, Instant},
};

use tokio::runtime::{Builder, Handle};

use crate::{
    app::{self, OnMiss, Worker},
    cache::{Cache, Route},
    connection::{Connection, Pool},
    origin::Origin,
    support::{
        in_parallel,
        report::{self, Table, count},
    },
};

const CONNECTIONS: usize = 20;
const QUERY_TIME: Duration = Duration::from_millis(100);
const TTL: Duration = Duration::from_secs(300);
const INSTANCES: usize = 3;
const READERS_PER_INSTANCE: usize = 100;
/// One pool has a connection for every reader. The other has bb8's default size.
const POOL_SIZES: [u32; 2] = [100, 10];
/// A sidecar learns from each stampede, so several follow one another.
const ROUNDS: usize = 3;

pub fn run() {
    report::heading("A pooled client");
    report::paragraph(&format!(
        "{INSTANCES} instances each have {READERS_PER_INSTANCE} readers, a bb8-redis pool and a sidecar with \
         the default rule. All readers ask for one cold key together, {ROUNDS} times with different keys. \
         The origin is a stand-in database with {CONNECTIONS} connections and {QUERY_TIME:?} queries.",
    ));
    let runtime = start_runtime();
    let mut table = Table::new(&["Pool", "Route"], &["Origin calls, by round", "p99", "Read errors"]);
    for size in POOL_SIZES {
        for route in Route::BOTH {
            table.row(&[&size.to_string(), route.name()], stampedes(route, size, &runtime));
        }
    }
    table.print();
}

/// The workers are threads, and this runtime drives their pools' sockets from a thread of its own.
fn start_runtime() -> Handle {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime starts");
    let handle = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(pending::<()>()));
    handle
}

fn stampedes(route: Route, size: u32, runtime: &Handle) -> [String; 3] {
    let cache = Cache::start(route, INSTANCES, "[[rule]]\nmatch = 'post:*'\n");
    let origin = Origin::stand_in(CONNECTIONS, QUERY_TIME);
    let open = |instance| Pool::open(cache.endpoint(instance), size, runtime.clone());
    let pools: Vec<_> = (0..INSTANCES).map(open).collect();
    let (mut calls, mut requests) = (Vec::new(), Vec::new());
    for id in 0..ROUNDS {
        let connections = pools.iter().cycle().take(INSTANCES * READERS_PER_INSTANCE).cloned();
        let worker = |pool| Worker::with(Connection::Pooled(pool), &origin, TTL, OnMiss::Query);
        let workers: Vec<_> = connections.map(worker).collect();
        // This leaves time to start a thread for each reader.
        let start = Instant::now() + Duration::from_millis(workers.len() as u64);
        requests.extend(in_parallel(workers, |mut worker| worker.serve(id, start)));
        calls.push(count(origin.take_calls().len()));
    }
    let failed = requests.iter().filter(|request| request.has_failed()).count();
    [calls.join(", "), app::latency_quantile(&requests, 0.99), count(failed)]
}
