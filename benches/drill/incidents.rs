//! The whole cache is lost or distrusted at once, in front of a real PostgreSQL.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{
    app::{self, Outcome, PLACEHOLDER, Request},
    cache::{Cache, DOWN_AFTER, Route},
    origin::{self, Call, Origin},
    postgres::{POSTS, Postgres},
    support::{
        self,
        report::{self, Table, count},
    },
    traffic,
};

const CONNECTIONS: usize = 50;
const QUERY_TIME: Duration = Duration::from_millis(100);
const KEYS: usize = 20_000;
const TTL: Duration = Duration::from_secs(3600);
const WORKERS: usize = 500;
const READS_PER_SECOND: usize = 2000;
/// No real cache hits every time: one read in this many is of a post that nobody has read before.
const NEW_POST_EVERY: usize = 50;
const CALM: Duration = Duration::from_secs(3);
const MAX_FILLS: usize = 20;
const WAIT: Duration = Duration::from_millis(200);

struct Incident {
    name: &'static str,
    title: &'static str,
    routes: &'static [Route],
    start: fn(Route, usize, &str) -> Cache,
    /// How long the traffic goes on from the moment it strikes.
    length: Duration,
    strike: fn(&mut Cache),
}

const INCIDENTS: [Incident; 4] = [
    Incident {
        name: "flush",
        title: "`FLUSHALL`",
        routes: &Route::BOTH,
        start: Cache::start,
        length: Duration::from_secs(10),
        strike: |cache| drop(cache.client().call(&["FLUSHALL"])),
    },
    Incident {
        name: "expire",
        title: "`SNOWSHED EXPIRE * OVER 10`",
        routes: &[Route::Snowshed],
        start: Cache::start,
        length: Duration::from_secs(14),
        strike: |cache| drop(cache.client().call(&["SNOWSHED", "EXPIRE", "*", "OVER", "10"])),
    },
    Incident {
        name: "outage",
        title: "Redis killed for 10 s",
        routes: &Route::BOTH,
        start: Cache::start,
        length: Duration::from_secs(12),
        strike: |cache| {
            cache.redis.kill();
            thread::sleep(Duration::from_secs(10));
            cache.redis.restart();
        },
    },
    Incident {
        name: "failover",
        title: "Sentinel fails over",
        routes: &Route::BOTH,
        start: Cache::start_under_sentinel,
        length: Duration::from_secs(12),
        strike: |cache| {
            let killed = Instant::now();
            cache.redis.kill();
            cache.await_failover();
            eprintln!("Sentinel named the new primary after {}", report::time(Some(killed.elapsed())));
        },
    },
];

pub fn run(chosen: &[&str], postgres: &Postgres) {
    describe();
    let origin = postgres.origin(CONNECTIONS, QUERY_TIME);
    let figures =
        ["Origin calls", "Peak running", "Peak with queued", "p99 before", "p99", "Fallbacks", "Read errors"];
    let mut table = Table::new(&["Incident", "Route"], &figures);
    for incident in INCIDENTS.iter().filter(|incident| chosen.contains(&incident.name)) {
        for &route in incident.routes {
            table.row(&[incident.title, route.name()], live_through(incident, route, &origin));
        }
    }
    table.print();
}

fn describe() {
    report::heading("Flush, soft expiry, outage and failover");
    report::paragraph(&format!(
        "The origin is {} behind a pool of {CONNECTIONS} connections, with `pg_sleep` making each query \
         {QUERY_TIME:?}. {WORKERS} workers serve {} reads a second, Zipf over {} cached keys, and one read \
         in {NEW_POST_EVERY} is of a post not yet cached. A read that fails goes to the origin. One sidecar \
         has `stale = \"60s\"`, `max_fills = {MAX_FILLS}`, `wait = \"{WAIT:?}\"`, `overflow = \"fallback\"` \
         and `on_outage = \"miss\"`. In the failover, the primary is killed, and one Sentinel promotes its \
         replica after {DOWN_AFTER:?} of silence; the direct application asks that Sentinel for the primary \
         whenever it reconnects. Figures cover the {} s from the start of each incident, and \
         \"before\" the {} s ahead of it.",
        Postgres::version(),
        count(READS_PER_SECOND),
        count(KEYS),
        INCIDENTS.map(|incident| incident.length.as_secs().to_string()).join(", "),
        CALM.as_secs(),
    ));
}

fn settings() -> String {
    format!(
        "[[rule]]
         match = 'post:*'
         stale = '60s'
         max_fills = {MAX_FILLS}
         wait = '{WAIT:?}'
         overflow = 'fallback'
         fallback = '{PLACEHOLDER}'
         on_outage = 'miss'"
    )
}

fn live_through(incident: &Incident, route: Route, origin: &Origin) -> [String; 7] {
    let mut cache = (incident.start)(route, 1, &settings());
    cache.prime(1..=KEYS, TTL);
    let ids = requested_ids(CALM + incident.length);
    let workers = cache.workers(WORKERS, origin, TTL);
    let start = traffic::shortly();
    let struck = start + CALM;
    let requests = thread::scope(|scope| {
        let traffic = scope.spawn(|| traffic::paced(workers, &ids, READS_PER_SECOND, start));
        app::sleep_until(struck);
        (incident.strike)(&mut cache);
        traffic.join().expect("the traffic failed")
    });

    let (before, after): (Vec<Request>, _) = requests.into_iter().partition(|request| request.due < struck);
    let calls: Vec<Call> = origin.take_calls().into_iter().filter(|call| call.ended >= struck).collect();
    let ending_in = |outcome| after.iter().filter(|request| request.outcome == outcome).count();
    [
        count(calls.len()),
        count(origin::peak_running(&calls)),
        count(origin::peak_in_flight(&calls)),
        app::latency_quantile(&before, 0.99),
        app::latency_quantile(&after, 0.99),
        report::percent(ending_in(Outcome::Placeholder) as f64, after.len() as f64),
        count(ending_in(Outcome::CacheError)),
    ]
}

fn requested_ids(length: Duration) -> Vec<usize> {
    let reads = support::zipf(KEYS).take(READS_PER_SECOND * length.as_secs() as usize).enumerate();
    reads
        .map(|(turn, id)| if turn % NEW_POST_EVERY == 0 { POSTS - turn / NEW_POST_EVERY } else { id })
        .collect()
}
