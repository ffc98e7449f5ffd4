//! A flush in front of a database that kills slow queries. A killed query caches nothing, so past some
//! load the overload keeps itself going. The load is raised until neither route recovers.

use std::{env, path::Path, thread, time::Duration};

use crate::{
    app::{self, Cache, Outcome, Request, Route},
    chart::{self, collapse::Run},
    origin::Origin,
    postgres::{DISK_READ, DISKS, POSTS, Postgres},
    support::{
        self, in_parallel,
        report::{self, Table, count},
        server::Server,
    },
};

/// Reads a second.
const LOADS: [usize; 10] = [100, 150, 200, 250, 300, 400, 500, 600, 800, 1000];
const KEYS: usize = 2000;
const TTL: Duration = Duration::from_secs(3600);
const SIDECARS: usize = 3;
const CONNECTIONS: usize = 200;
/// For a query, and for the wait for a connection before it.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(1);
/// Every read could take this many seconds before one had to wait for a worker.
const WORKERS_PER_READ: usize = 4;

const SECONDS_BEFORE: usize = 3;
const SECONDS_AFTER: usize = 15;
const MISSES_A_SECOND_BEFORE: usize = 20;
/// A site has recovered if it fails no more than this share of reads in its last seconds.
const TOLERATED: f64 = 0.02;
const LAST_SECONDS: usize = 3;

pub fn run() {
    let chosen = env::var("LOADS").ok().filter(|loads| !loads.is_empty()).map(|loads| parse_loads(&loads));
    // One each, so that both routes can run at once.
    let databases = in_parallel(Route::BOTH, |_| Postgres::start());
    let origins = in_parallel(&databases, |postgres| postgres.origin_on_disks(CONNECTIONS, DATABASE_TIMEOUT));
    describe(&databases[0]);

    let figures = ["Failed", "Failed at the end", "Queries", "Peak running", "p99", "Recovers"];
    let mut table = Table::new(&["Reads a second", "Route"], &figures);
    let mut runs = Route::BOTH.map(|_| Vec::new());
    for &load in chosen.as_deref().unwrap_or(&LOADS) {
        eprintln!("Flushing at {load} reads a second");
        let results = in_parallel(Route::BOTH.into_iter().zip(&origins), |(route, origin)| {
            flush_under(load, route, origin)
        });
        for ((route, runs), (run, figures)) in Route::BOTH.iter().zip(&mut runs).zip(results) {
            table.row(&[&count(load), route.name()], figures);
            runs.push(run);
        }
        if runs.iter().flat_map(|runs| runs.last()).all(|run| !run.recovered) {
            break;
        }
    }
    table.print();

    // A trial run must not replace the README's picture.
    let folder = if chosen.is_some() { env!("CARGO_TARGET_TMPDIR") } else { "docs" };
    chart::save(&Path::new(folder).join("collapse.svg"), &chart::collapse::draw(&runs));
}

fn parse_loads(text: &str) -> Vec<usize> {
    let load =
        |word: &str| word.trim().parse().ok().filter(|load| (MISSES_A_SECOND_BEFORE..=1500).contains(load));
    let loads: Option<Vec<usize>> = text.split(',').map(load).collect();
    loads.filter(|loads| loads.is_sorted()).unwrap_or_else(|| {
        panic!("LOADS must be rising numbers from {MISSES_A_SECOND_BEFORE} to 1500 with commas between, not `{text}`")
    })
}

fn describe(postgres: &Postgres) {
    report::heading("Collapse after a flush");
    report::paragraph(&format!(
        "The origin is {} behind a pool of {CONNECTIONS} connections. A query takes its turn at each of \
         {DISKS} disks, which are advisory locks held for {DISK_READ:?}, so one that is killed has wasted \
         the turns that it had. `statement_timeout` and the pool's timeout are {DATABASE_TIMEOUT:?}. Reads \
         are Zipf over {} cached keys, and fail if the database or the cache times out. {SIDECARS} sidecars \
         have `--protect 'post:*'` and nothing else. For {SECONDS_BEFORE} s, {MISSES_A_SECOND_BEFORE} reads \
         a second miss; then comes `FLUSHALL`, and the figures cover the next {SECONDS_AFTER} s. A site \
         recovers if at most {:.0}% of reads fail in the last {LAST_SECONDS} s.",
        postgres.version(),
        count(KEYS),
        100.0 * TOLERATED,
    ));
}

fn flush_under(load: usize, route: Route, origin: &Origin) -> (Run, [String; 6]) {
    let cache = Cache::start_with(route, SIDECARS, |redis| Server::snowshed_protecting(redis, "post:*"));
    cache.prime(1..=KEYS, TTL);
    let workers = cache.workers(WORKERS_PER_READ * load, origin, TTL);
    let ids = requested_ids(load);
    let start = app::shortly();
    let flushed = start + Duration::from_secs(SECONDS_BEFORE as u64);
    let mut requests = thread::scope(|scope| {
        let traffic = scope.spawn(|| app::traffic(workers, &ids, load, start));
        app::sleep_until(flushed);
        cache.client().call(&["FLUSHALL"]);
        traffic.join().expect("the traffic failed")
    });
    requests.sort_by_key(|request| request.due);

    let after = &requests[SECONDS_BEFORE * load..];
    let failed_at_the_end = failed_share(&requests[requests.len() - LAST_SECONDS * load..]);
    let run = Run {
        load,
        failed: failed_share(after),
        recovered: failed_at_the_end <= TOLERATED,
        failed_by_second: (-(SECONDS_BEFORE as isize)..)
            .zip(requests.chunks(load).map(failed_share))
            .collect(),
    };
    let calls: Vec<_> = origin.take_calls().into_iter().filter(|call| call.asked >= flushed).collect();
    let figures = [
        report::percent(run.failed, 1.0),
        report::percent(failed_at_the_end, 1.0),
        count(calls.len()),
        count(crate::origin::peak_running(&calls)),
        app::latency_quantile(after, 0.99),
        if run.recovered { "yes" } else { "no" }.to_owned(),
    ];
    (run, figures)
}

fn requested_ids(load: usize) -> Vec<usize> {
    let reads = support::zipf(KEYS).take(load * (SECONDS_BEFORE + SECONDS_AFTER)).enumerate();
    let is_new =
        |turn| turn < SECONDS_BEFORE * load && turn * MISSES_A_SECOND_BEFORE % load < MISSES_A_SECOND_BEFORE;
    reads.map(|(turn, id)| if is_new(turn) { POSTS - turn } else { id }).collect()
}

fn failed_share(requests: &[Request]) -> f64 {
    let failed = |request: &&Request| matches!(request.outcome, Outcome::CacheError | Outcome::OriginTimeout);
    requests.iter().filter(failed).count() as f64 / requests.len() as f64
}
