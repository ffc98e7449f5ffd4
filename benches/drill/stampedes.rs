//! Three ways for many callers to miss at once, against a stand-in database.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rand::RngExt;

use crate::{
    app::{self, Outcome, Request},
    cache::{Cache, Route},
    chart,
    origin::{self, Call, Origin},
    support::{
        self, in_parallel,
        report::{self, Table, count},
    },
    traffic,
};

const CONNECTIONS: usize = 20;
const QUERY_TIME: Duration = Duration::from_millis(300);
const DEFAULT_RULE: &str = "[[rule]]\nmatch = 'post:*'\n";
const TTL: Duration = Duration::from_secs(300);
/// What is left of a primed key's TTL when the drill joins in.
const TTL_LEFT: Duration = Duration::from_secs(2);

const SIDECARS: usize = 3;
const READERS: usize = 1000;
const READS_PER_SECOND: usize = 400;
const KEYS: usize = 2000;
/// The default jitter, 15%, of the whole TTL.
const JITTER: Duration = Duration::from_secs(45);

const CHART_PATH: &str = "docs/drill.svg";

#[derive(Clone, Copy)]
enum Setup {
    Direct,
    DefaultRule,
    Stale,
}

impl Setup {
    const ALL: [Self; 3] = [Self::Direct, Self::DefaultRule, Self::Stale];

    fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::DefaultRule => "snowshed",
            Self::Stale => "snowshed with `stale`",
        }
    }

    /// Only the rule with `stale` is given `jitter`, because its posts are not primed with the whole [`TTL`].
    fn start(self, sidecars: usize, jitter: Option<Duration>) -> Cache {
        let jitter = jitter.map(|jitter| format!("jitter = '{jitter:?}'")).unwrap_or_default();
        match self {
            Self::Direct => Cache::start(Route::Direct, 0, ""),
            Self::DefaultRule => Cache::start(Route::Snowshed, sidecars, DEFAULT_RULE),
            Self::Stale => {
                Cache::start(Route::Snowshed, sidecars, &format!("{DEFAULT_RULE}stale = '60s'\n{jitter}"))
            }
        }
    }

    /// Writes the posts so that the first of them expires in [`TTL_LEFT`].
    fn prime(self, cache: &Cache, keys: usize) {
        match self {
            // An envelope carries its own expiry, which changing the TTL in Redis would not move.
            Self::Stale => cache.prime(0..keys, TTL_LEFT),
            Self::Direct | Self::DefaultRule => {
                cache.prime(0..keys, TTL);
                cache.age(0..keys, TTL_LEFT);
            }
        }
    }
}

struct Run {
    start: Instant,
    requests: Vec<Request>,
    calls: Vec<Call>,
}

struct Scenario {
    title: String,
    /// One for each of [`Setup::ALL`].
    runs: Vec<Run>,
}

pub fn run(chosen: &[&str]) {
    describe();
    let (mut scenarios, mut wake_ups) = (Vec::new(), None);
    thread::scope(|scope| {
        // This one is long and nearly idle, so the others run meanwhile.
        let avalanches =
            chosen.contains(&"avalanche").then(|| scope.spawn(|| in_parallel(Setup::ALL, avalanche)));
        if chosen.contains(&"cold") {
            let runs = Setup::ALL.map(cold_key);
            wake_ups = Some(wake_up_table(&runs[1].requests));
            scenarios
                .push(Scenario { title: format!("Cold key, {} readers", count(READERS)), runs: runs.into() });
        }
        if chosen.contains(&"hot") {
            scenarios
                .push(Scenario { title: "Hot key expires".into(), runs: in_parallel(Setup::ALL, hot_key) });
        }
        if let Some(avalanches) = avalanches {
            let runs = avalanches.join().expect("the avalanche failed");
            scenarios.push(Scenario { title: format!("{} keys, one TTL", count(KEYS)), runs });
        }
    });
    summary(&scenarios).print();
    if let Some(table) = wake_ups {
        report::paragraph("Time from sending the cold key's fill until a held reader has the value:");
        table.print();
    }
    if scenarios.len() == crate::STAMPEDES.len() {
        save_chart(&scenarios);
    }
}

fn describe() {
    report::heading("Stampedes");
    report::paragraph(&format!(
        "The origin is a stand-in database with {CONNECTIONS} connections and {QUERY_TIME:?} queries; its \
         concurrency includes calls that wait for a connection. The rule is the default one, or has \
         `stale = \"60s\"`. The cold key's readers arrive together, over {SIDECARS} sidecars. The other two \
         scenarios take {READS_PER_SECOND} reads a second, and join a TTL of {TTL:?} when the first key has \
         {TTL_LEFT:?} left, after one miss of another key. The default jitter spreads the {} keys \
         over {JITTER:?}.",
        count(KEYS),
    ));
}

fn cold_key(setup: Setup) -> Run {
    storm(&setup.start(SIDECARS, None), 1, READERS, QUERY_TIME)
}

fn storm(cache: &Cache, id: usize, readers: usize, query_time: Duration) -> Run {
    let origin = Origin::stand_in(CONNECTIONS, query_time);
    let workers = cache.workers(readers, &origin, TTL);
    // Leaves time to start a thread for each reader.
    let start = Instant::now() + Duration::from_millis(readers as u64);
    let requests = in_parallel(workers, |mut worker| worker.serve(id, start));
    Run { start, requests, calls: origin.take_calls() }
}

fn hot_key(setup: Setup) -> Run {
    expire_under_traffic(setup, &setup.start(1, None), 1, 2 * TTL_LEFT)
}

fn avalanche(setup: Setup) -> Run {
    expire_under_traffic(setup, &setup.start(1, Some(JITTER)), KEYS, 2 * TTL_LEFT + JITTER)
}

fn expire_under_traffic(setup: Setup, cache: &Cache, keys: usize, length: Duration) -> Run {
    let mut dice = support::dice();
    let reads = READS_PER_SECOND * length.as_secs() as usize;
    let ids: Vec<usize> = (0..reads).map(|_| dice.random_range(0..keys)).collect();
    let origin = Origin::stand_in(CONNECTIONS, QUERY_TIME);
    let mut workers = cache.workers(READERS, &origin, TTL);
    // A site that has run for a whole TTL has had misses, which tell its sidecar how long a query takes.
    workers[0].serve(keys, Instant::now());
    origin.take_calls();
    setup.prime(cache, keys);
    let start = traffic::shortly();
    let requests = traffic::paced(workers, &ids, READS_PER_SECOND, start);
    Run { start, requests, calls: origin.take_calls() }
}

fn summary(scenarios: &[Scenario]) -> Table {
    let figures = ["Origin calls", "Peak origin concurrency", "p99", "Reads over 100 ms"];
    let mut table = Table::new(&["Scenario", "Route"], &figures);
    for scenario in scenarios {
        for (setup, Run { requests, calls, .. }) in Setup::ALL.iter().zip(&scenario.runs) {
            assert!(requests.iter().all(|request| request.outcome != Outcome::CacheError), "a read failed");
            let slow = requests.iter().filter(|request| request.latency() > Duration::from_millis(100));
            let figures = [
                count(calls.len()),
                count(origin::peak_in_flight(calls)),
                app::latency_quantile(requests, 0.99),
                format!("{} of {}", count(slow.count()), count(requests.len())),
            ];
            table.row(&[&scenario.title, setup.name()], figures);
        }
    }
    table
}

/// In a crowd, most of the delay is the readers' own threads taking turns, so a few are timed too.
fn wake_up_table(crowd: &[Request]) -> Table {
    const ROUNDS: u32 = 20;
    const FEW: usize = 2 * SIDECARS;
    let cache = Setup::DefaultRule.start(SIDECARS, None);
    let few = (0..ROUNDS).flat_map(|round| {
        // Varied, so that fills do not keep step with any timer in the sidecars.
        let query_time = QUERY_TIME - round * Duration::from_millis(3);
        wake_ups(&storm(&cache, round as usize, FEW, query_time).requests)
    });
    let groups = [(format!("{FEW}, {ROUNDS} times"), few.collect()), (count(READERS), wake_ups(crowd))];

    let mut table = Table::new(&["Readers", "Held on"], &["p50", "Slowest"]);
    for (readers, wake_ups) in &groups {
        for (place, beside_filler) in [("the filler's sidecar", true), ("another sidecar", false)] {
            let delays = wake_ups.iter().filter(|it| it.beside_filler == beside_filler).map(|it| it.delay);
            let figures = [0.5, 1.0].map(|share| report::time(report::quantile(delays.clone(), share)));
            table.row(&[readers, place], figures);
        }
    }
    table
}

struct WakeUp {
    beside_filler: bool,
    delay: Duration,
}

fn wake_ups(requests: &[Request]) -> Vec<WakeUp> {
    let fills = requests.iter().filter_map(|request| match request.outcome {
        Outcome::Filled(sent) => Some((sent, request.endpoint)),
        _ => None,
    });
    let (sent, filler) = fills.min_by_key(|&(sent, _)| sent).expect("somebody fills a cold key");
    let held = requests.iter().filter(|request| request.outcome == Outcome::Cached);
    held.map(|request| WakeUp { beside_filler: request.endpoint == filler, delay: request.answered - sent })
        .collect()
}

fn save_chart(scenarios: &[Scenario]) {
    let curve = |run: &Run| {
        let levels = origin::load_over_time(&run.calls).into_iter();
        levels.map(|(moment, level)| ((moment - run.start).as_secs_f64(), level)).collect()
    };
    let panels = scenarios.iter().map(|Scenario { title, runs }| chart::stampedes::Panel {
        title,
        direct: curve(&runs[0]),
        snowshed: curve(&runs[1]),
    });
    chart::save(Path::new(CHART_PATH), &chart::stampedes::draw(&panels.collect::<Vec<_>>()));
}
