//! The throughput of each kind of command through snowshed, over that through a plain TCP relay.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use super::{
    route::{Route, Topology},
    row::{self, Row, WORDPRESS},
    script::{Operation, Player, Script},
    traffic,
};
use crate::{
    method::{Method, median, paired_ratio},
    support::{
        in_parallel,
        report::{self, Table, count},
    },
    workload::SMALL,
};

const CONNECTIONS: usize = 8;
const RUN_MS: usize = 120;
/// Each connection warms up with this many operations, unless they take too long.
const WARM_UP_OPERATIONS: usize = 12;
const LONGEST_WARM_UP: Duration = Duration::from_secs(3);
const MEGABYTE: usize = 1_000_000;

/// How a row's operations are spread over keys and connections.
#[derive(Clone, Copy)]
enum Load {
    /// Each connection goes round this many operations, and so uses their keys again.
    Repeated(usize),
    /// Every operation has keys that were never used before.
    NewKeys,
    /// There is only one connection, which repeats one operation.
    Alone,
}

const MANY_KEYS: Load = Load::Repeated(125);
const FEW_KEYS: Load = Load::Repeated(2);

const ROWS: [(Row, Load); 23] = [
    (Row::new("get", "`GET`", traffic::get::<SMALL>), MANY_KEYS),
    (Row::new("set", "`SET`", traffic::set::<SMALL>), MANY_KEYS),
    (Row::new("mget", "`MGET` of 100 hits", traffic::mget), FEW_KEYS),
    (Row::new("exists", "`EXISTS` of 100 keys", traffic::exists), FEW_KEYS),
    (Row::new("del", "`DEL` of 100 keys", traffic::del), Load::NewKeys),
    (Row::new("incr", "`INCR` and `EXPIRE`, pipelined", traffic::incr_and_expire), MANY_KEYS),
    (Row::new("multi-set", "`MULTI`, `SET`, `EXPIRE`, `EXEC`", traffic::set_in_transaction), MANY_KEYS),
    (Row::new("multi-hset", "`MULTI`, `HSET`, `EXPIRE`, `EXEC`", traffic::hset_in_transaction), MANY_KEYS),
    (Row::new("get-1mb", "`GET` of 1 MB", traffic::get::<MEGABYTE>), FEW_KEYS),
    (Row::new("set-1mb", "`SET` of 1 MB", traffic::set::<MEGABYTE>), FEW_KEYS),
    (Row::new("miss", "A miss with its fill", traffic::miss_and_fill), Load::NewKeys),
    (Row::new("mget-miss", "`MGET` of 100 misses, then their fills", traffic::mget_and_fills), Load::NewKeys),
    (
        Row::new("mget-absent", "`MGET` of 100 new keys, never filled", traffic::mget_of_missing_keys),
        Load::NewKeys,
    ),
    (Row::new("mget-again", "`MGET` of the same 100, never filled", traffic::mget_of_missing_keys), FEW_KEYS),
    (Row::new("page", "A cached page: `GET` of 100 kB", traffic::get::<100_000>), FEW_KEYS),
    (Row::new("django-add", "Django: `GET`, `SET NX`, `GET`", traffic::django_get_or_set), Load::NewKeys),
    (Row::new("django-many", "Django: `set_many` of 20", traffic::django_set_many), FEW_KEYS),
    (
        Row::new("fastapi", "FastAPI: `MULTI`, `TTL`, `GET`, `EXEC`", traffic::ttl_and_get_in_transaction),
        MANY_KEYS,
    ),
    (Row::new("spring", "Spring: `GETEX`", traffic::getex), MANY_KEYS),
    (Row::new("laravel", "Laravel: `add`, by a script", traffic::add_by_script), Load::NewKeys),
    (
        Row::new("drupal", "Drupal: 20 `HGETALL`s, pipelined", |script| {
            (0..20).for_each(|_| traffic::hgetall(script))
        }),
        FEW_KEYS,
    ),
    (
        Row::new("aspnet", "ASP.NET: a hash's miss and 4 kB fill", traffic::aspnet_miss_and_fill),
        Load::NewKeys,
    ),
    (WORDPRESS, Load::Alone),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|(row, _)| row.name)
}

/// One run's figures. CPU times are in microseconds, and they and the commands are for one operation.
struct Sample {
    operations: usize,
    per_second: f64,
    proxy_cpu: f64,
    redis_cpu: f64,
    redis_commands: f64,
}

pub fn run(method: &Method) {
    let rows = row::chosen(&ROWS);
    if rows.is_empty() {
        return;
    }
    let length = Duration::from_millis(method.scaled(RUN_MS) as u64);
    report::heading("Every kind of command");
    report::paragraph(&format!(
        "Throughput on protected keys over that of HAProxy as a TCP relay, and Redis's CPU for an operation \
         over the same. {CONNECTIONS} connections, all on one core. Values have 100 B unless stated. Medians \
         of {} interleaved runs of {length:?}.",
        method.repeats,
    ));
    let topologies = Topology::chosen();
    let backends: Vec<_> = topologies.iter().map(|it| [it.start(None), it.start(None)]).collect();
    let titles: Vec<&str> = topologies.iter().flat_map(|it| [it.title(), "Redis's CPU"]).collect();
    let mut table = Table::new(&["Row", "Operation"], &titles);
    for (row, load) in rows {
        let mut figures = Vec::new();
        for (topology, [ours, theirs]) in topologies.iter().zip(&backends) {
            let routes = [Route::snowshed(ours, row.settings), Route::relay(theirs)];
            let drivers = routes.map(|route| RefCell::new(Driver::warmed_up(route, row, *load, length)));
            let samples = method.interleave(&drivers, |driver| driver.borrow_mut().measure(length));
            let [ours, relay] = [&samples[0], &samples[1]];
            eprintln!(
                "{}, {}: snowshed {}; relay {}",
                row.name,
                topology.title(),
                detail(ours),
                detail(relay)
            );
            figures.push(paired_ratio(ours, relay, |it| it.per_second));
            figures.push(paired_ratio(ours, relay, |it| it.redis_cpu));
        }
        let name = format!("`{}`", row.name);
        table.row(&[&name, row.title], figures.iter().map(|figure| format!("{figure:.2}")));
    }
    table.print();
}

fn detail(samples: &[Sample]) -> String {
    format!(
        "{}/s, {:.1} µs, Redis {:.1} µs and {:.1} commands",
        count(median(samples, |it| it.per_second) as usize),
        median(samples, |it| it.proxy_cpu),
        median(samples, |it| it.redis_cpu),
        median(samples, |it| it.redis_commands),
    )
}

struct Connection {
    script: Script,
    port: u16,
    player: Player,
    operations: Vec<Operation>,
}

/// Plays one row on one route, run after run.
struct Driver<'a> {
    route: Route<'a>,
    row: &'a Row,
    load: Load,
    connections: Vec<Connection>,
    /// The operations a second of the latest run, which tell how many new keys the next one needs.
    pace: f64,
}

impl<'a> Driver<'a> {
    fn warmed_up(route: Route<'a>, row: &'a Row, load: Load, length: Duration) -> Self {
        let (connections, repeated) = match load {
            Load::Repeated(operations) => (CONNECTIONS, operations),
            Load::NewKeys => (CONNECTIONS, 0),
            Load::Alone => (1, 1),
        };
        let connect = |number| {
            let (mut script, port) = route.script(number);
            let operations = script.operations(repeated, row.write, port);
            Connection { script, port, player: Player::connect(port), operations }
        };
        let connections = (0..connections).map(connect).collect();
        let mut driver = Self { route, row, load, connections, pace: 0.0 };
        // A new sidecar holds some reads of keys that are never filled, until it has learned not to.
        let (mut runs, mut done, began) = (0, 0, Instant::now());
        while runs < 2
            || done < WARM_UP_OPERATIONS * driver.connections.len() && began.elapsed() < LONGEST_WARM_UP
        {
            (runs, done) = (runs + 1, done + driver.measure(length / 2).operations);
        }
        driver
    }

    /// A run ends when its time is up, or when it has used all the new keys that were prepared for it.
    fn measure(&mut self, length: Duration) -> Sample {
        let mut limit = usize::MAX;
        if let Load::NewKeys = self.load {
            limit = ((self.pace * length.as_secs_f64()) as usize / CONNECTIONS).max(4);
            for it in &mut self.connections {
                it.operations = it.script.operations(limit, self.row.write, it.port);
            }
        }
        let (route, connections) = (&self.route, &mut self.connections);
        let cpu_times = || [route.proxy_cpu_time(), route.redis.cpu_time()];
        let ((done, elapsed, before, after), commands) =
            route.redis.count("total_commands_processed", || {
                let (before, start) = (cpu_times(), Instant::now());
                let done = in_parallel(connections, |it| it.play_until(start + length, limit));
                (done.iter().sum::<usize>() as f64, start.elapsed(), before, cpu_times())
            });
        let [proxy_cpu, redis_cpu] = [0, 1].map(|i| (after[i] - before[i]).as_secs_f64() * 1e6 / done);
        self.pace = done / elapsed.as_secs_f64();
        Sample {
            operations: done as usize,
            per_second: self.pace,
            proxy_cpu,
            redis_cpu,
            redis_commands: commands / done,
        }
    }
}

impl Connection {
    /// Plays at least one operation and at most `limit`, and returns how many it played.
    fn play_until(&mut self, deadline: Instant, limit: usize) -> usize {
        let mut done = 0;
        while done == 0 || done < limit && Instant::now() < deadline {
            self.player.play(&self.operations[done % self.operations.len()]);
            done += 1;
        }
        done
    }
}
