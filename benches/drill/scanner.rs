//! A scanner asks for posts that do not exist, and a Bloom filter of the real ids answers it.

use std::{
    fmt::Write,
    fs,
    time::{Duration, Instant},
};

use crate::{
    app::{self, NOT_FOUND, Outcome},
    cache::{Cache, Route},
    postgres::{POSTS, Postgres},
    support::{
        self,
        machine::{self, MIB},
        report::{self, Table, count},
        server::{self, Server, wait_until},
    },
    traffic,
};

const FILTER: &str = "post-ids";
const LOOKUPS: usize = 100_000;
const WORKERS: usize = 20;
/// Missing ids are drawn from the range above the real ones, up to this.
const HIGHEST_ID: usize = 1_000_000_000;
const BIG_FILTER_IDS: usize = 10_000_000;

pub fn run(postgres: &Postgres) {
    report::heading("Scanner");
    report::paragraph(&format!(
        "{WORKERS} workers ask for {} different random ids that have no row in {}, and cache a \"not \
         found\" marker for each miss. The rule sets `absent` and `bloom`, loaded with the table's {} ids. \
         Then every real id is read, uncached.",
        count(LOOKUPS),
        Postgres::version(),
        count(POSTS),
    ));
    let sample = rand::seq::index::sample(&mut support::dice(), HIGHEST_ID - POSTS, LOOKUPS);
    let missing_ids: Vec<usize> = sample.into_iter().map(|offset| POSTS + 1 + offset).collect();
    let real_keys: Vec<String> = (1..=POSTS).map(app::key).collect();
    let origin = postgres.origin(WORKERS, Duration::ZERO);

    let mut table = Table::new(&["Route"], &["Origin calls", "Share of lookups", "Real ids refused"]);
    for route in Route::BOTH {
        let cache = Cache::start(route, 1, &settings());
        if let Some(sidecar) = cache.sidecars.first() {
            load_filter(sidecar, &postgres.query("SELECT id FROM posts"));
        }
        let requests = traffic::flood(cache.workers(WORKERS, &origin, Duration::from_secs(60)), &missing_ids);
        assert!(requests.iter().all(|request| request.outcome != Outcome::CacheError), "a read failed");
        let calls = origin.take_calls().len();
        let refused = cache.client().call_for_each("GET", &real_keys, &[]).into_iter().flatten().count();
        table.row(
            &[route.name()],
            [count(calls), report::percent(calls as f64, LOOKUPS as f64), count(refused)],
        );
    }
    table.print();
}

pub fn load_big_filter() {
    report::heading("A large filter");
    report::paragraph(
        "The time runs from the start of `snowshed bloom load` until the sidecar refuses a missing id. \
         Meanwhile one client reads a cached key through that sidecar every millisecond.",
    );
    let ids = (1..=BIG_FILTER_IDS).fold(String::new(), |mut ids, id| {
        writeln!(ids, "{id}").expect("a string takes any text");
        ids
    });
    let cache = Cache::start(Route::Snowshed, 1, &settings());
    cache.prime(1..=1, Duration::from_secs(3600));
    let (sidecar, mut client) = (&cache.sidecars[0], cache.client());
    let memory_before = machine::resident_bytes(sidecar);

    let mut slowest_read = Duration::ZERO;
    let load_time = std::thread::scope(|scope| {
        let load = scope.spawn(|| load_filter(sidecar, &ids));
        while !load.is_finished() {
            let sent = Instant::now();
            client.call(&["GET", &app::key(1)]).expect("the key stays cached");
            slowest_read = slowest_read.max(sent.elapsed());
            app::sleep_until(sent + Duration::from_millis(1));
        }
        load.join().expect("the load failed")
    });

    let added = |bytes: f64| format!("{:.1} MiB", (bytes - memory_before) / MIB);
    let mut table =
        Table::new(&["Ids"], &["Load time", "Sidecar memory added", "At the peak", "Slowest read"]);
    let figures = [
        report::time(Some(load_time)),
        added(machine::resident_bytes(sidecar)),
        added(machine::peak_resident_bytes(sidecar)),
        report::time(Some(slowest_read)),
    ];
    table.row(&[&count(BIG_FILTER_IDS)], figures);
    table.print();
}

fn settings() -> String {
    format!("[[rule]]\nmatch = 'post:*'\nabsent = '{NOT_FOUND}'\nbloom = '{FILTER}'")
}

/// Returns how long it took until the sidecar was using the filter.
fn load_filter(sidecar: &Server, ids: &str) -> Duration {
    let export = tempfile::NamedTempFile::new().expect("a temporary file");
    fs::write(&export, ids).expect("room for the ids");
    let start = Instant::now();
    let mut load = server::snowshed_command();
    server::run(
        load.args(["bloom", "load", FILTER]).arg(export.path()).arg("--config").arg(sidecar.settings_path()),
    );

    // A new id each time, because a second read of a miss would be held.
    let (mut client, mut id) = (sidecar.client(), HIGHEST_ID);
    wait_until("the sidecar uses the filter", || {
        id += 1;
        client.call(&["GET", &app::key(id)]).is_some()
    });
    start.elapsed()
}
