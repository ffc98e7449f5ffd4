//! The workloads, and one run of redis-benchmark.

use std::{
    collections::BTreeSet,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use crate::{
    contender::{Contender, Cpu, Kind},
    method::Method,
    support::server::{self, Address},
};

pub const CONNECTIONS: usize = 50;
pub const KEYS: usize = 1000;
pub const SMALL: usize = 100;
pub const TTL: &str = "3600";
const LARGE: usize = 16 * 1024;
const MISSES_IN_FLIGHT: usize = 5;
const FILL_TIME: Duration = Duration::from_millis(50);

#[derive(PartialEq)]
enum Operation {
    Get,
    GetOnANewConnection,
    Set,
    /// While another client has been told nil for a few other keys, and has yet to fill them.
    SetBesideMisses,
}

pub struct Workload {
    pub title: &'static str,
    operation: Operation,
    value_bytes: usize,
    pipeline: usize,
    operations: usize,
}

pub const GET: Workload = Workload {
    title: "GET 100 B",
    operation: Operation::Get,
    value_bytes: SMALL,
    pipeline: 1,
    operations: 40_000,
};
pub const PIPELINED_GET: Workload =
    Workload { title: "GET 100 B, pipeline 16", pipeline: 16, operations: 240_000, ..GET };
pub const GET_ON_A_NEW_CONNECTION: Workload = Workload {
    title: "GET 100 B, a connection for each",
    operation: Operation::GetOnANewConnection,
    operations: 3000,
    ..GET
};

pub const WORKLOADS: [Workload; 6] = [
    GET,
    Workload { title: "SET 100 B", operation: Operation::Set, ..GET },
    PIPELINED_GET,
    Workload { title: "SET 100 B, pipeline 16", operation: Operation::Set, ..PIPELINED_GET },
    Workload { title: "The same, misses in flight", operation: Operation::SetBesideMisses, ..PIPELINED_GET },
    Workload { title: "GET 16 KiB", value_bytes: LARGE, operations: 16_000, ..GET },
];

pub struct Sample {
    pub cpu: Cpu,
    pub per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

impl Workload {
    /// Each contender's samples.
    pub fn compare(&self, contenders: &[Contender], method: &Method) -> Vec<Vec<Sample>> {
        // redis-benchmark sends whole pipelines on every connection.
        let whole = |operations: usize| operations.next_multiple_of(CONNECTIONS * self.pipeline);
        let operations = whole(method.scaled(self.operations));
        for contender in contenders {
            // Once a rule has seen a fill, every write looks up how long its shape's fills take.
            miss_and_fill_slowly(contender);
            fill(contender, self.value_bytes);
            self.run(contender, whole(operations / 4));
        }
        method.interleave(contenders, |contender| self.run(contender, operations))
    }

    fn run(&self, contender: &Contender, operations: usize) -> Sample {
        let mut benchmark = Command::new("redis-benchmark");
        match &contender.front().address {
            Address::Port(port) => benchmark.args(["-h", "127.0.0.1", "-p", &port.to_string()]),
            Address::Socket(path, _) => benchmark.arg("-s").arg(path),
        };
        let keep_alive = usize::from(self.operation != Operation::GetOnANewConnection);
        let options = [
            ("-c", CONNECTIONS),
            ("-n", operations),
            ("-P", self.pipeline),
            ("-r", KEYS),
            ("-k", keep_alive),
        ];
        benchmark.args(options.iter().flat_map(|(flag, number)| [flag.to_string(), number.to_string()]));
        let writes = matches!(self.operation, Operation::Set | Operation::SetBesideMisses);
        if writes {
            benchmark.args(["--csv", "SET", "cache:__rand_int__", &value(self.value_bytes), "EX", TTL]);
        } else {
            benchmark.args(["--csv", "GET", "cache:__rand_int__"]);
        }

        let metered = || contender.meter(operations, || server::run(&mut benchmark));
        let ((csv, cpu), hits) = thread::scope(|scope| {
            let run = scope.spawn(move || contender.redis.count("keyspace_hits", metered));
            while self.operation == Operation::SetBesideMisses && !run.is_finished() {
                miss_and_fill_slowly(contender);
            }
            run.join().expect("redis-benchmark failed")
        });
        assert!(writes || hits >= operations as f64, "every read must hit");
        let figure = |column| csv_figure(&csv, column).unwrap_or_else(|| panic!("no {column} in:\n{csv}"));
        Sample {
            cpu,
            per_second: figure("rps"),
            p50_ms: figure("p50_latency_ms"),
            p99_ms: figure("p99_latency_ms"),
        }
    }
}

fn miss_and_fill_slowly(contender: &Contender) {
    static NEXT_KEY: AtomicUsize = AtomicUsize::new(KEYS);
    let keys = [(); MISSES_IN_FLIGHT].map(|()| key(NEXT_KEY.fetch_add(1, Ordering::Relaxed)));
    let mut client = contender.front().client();
    assert!(client.call_for_each("GET", &keys, &[]).iter().all(Option::is_none), "a new key must miss");
    thread::sleep(FILL_TIME);
    client.call_for_each("SET", &keys, &[&value(SMALL), "EX", TTL]);
}

/// Spelled as redis-benchmark expands `cache:__rand_int__`.
pub fn key(number: usize) -> String {
    format!("cache:{number:012}")
}

/// Not digits, which snowshed would take for a counter and leave alone.
pub fn value(bytes: usize) -> String {
    "v".repeat(bytes)
}

/// Writes every key through the contender.
pub fn fill(contender: &Contender, value_bytes: usize) {
    let keys: Vec<String> = (0..KEYS).map(key).collect();
    contender.front().client().call_for_each("SET", &keys, &[&value(value_bytes), "EX", TTL]);
    // Jitter shows that the keys are protected. Redis itself is asked, because a sidecar does not jitter a
    // TTL that it has just reported.
    let (mut redis, mut seconds) = (contender.redis.nodes[0].client(), BTreeSet::<i64>::new());
    for key in keys.iter().filter(|key| contender.redis.node_of(key) == 0).take(50) {
        seconds.extend(redis.call(&["TTL", key]).and_then(|ttl| ttl.parse::<i64>().ok()));
    }
    let is_spread = seconds.len() > 10;
    assert_eq!(is_spread, contender.kind == Kind::Snowshed, "snowshed, and only snowshed, spreads TTLs");
}

fn csv_figure(csv: &str, column: &str) -> Option<f64> {
    let mut rows = csv.lines().rev().map(|line| line.split(',').map(|cell| cell.trim_matches('"')));
    let (figures, header) = (rows.next()?, rows.next()?);
    header.zip(figures).find(|&(name, _)| name == column)?.1.parse().ok()
}
