//! The five workloads, and one run of redis-benchmark.

use std::process::Command;

use crate::{
    contender::{Contender, Cpu, Kind},
    method::Method,
    support::server,
};

pub const CONNECTIONS: usize = 50;
pub const KEYS: usize = 1000;
pub const SMALL: usize = 100;
pub const TTL: &str = "3600";
const LARGE: usize = 16 * 1024;

pub struct Workload {
    pub title: &'static str,
    writes: bool,
    value_bytes: usize,
    pipeline: usize,
    operations: usize,
}

pub const WORKLOADS: [Workload; 5] = [
    Workload { title: "GET 100 B", writes: false, value_bytes: SMALL, pipeline: 1, operations: 40_000 },
    Workload { title: "SET 100 B", writes: true, value_bytes: SMALL, pipeline: 1, operations: 40_000 },
    Workload {
        title: "GET 100 B, pipeline 16",
        writes: false,
        value_bytes: SMALL,
        pipeline: 16,
        operations: 240_000,
    },
    Workload {
        title: "SET 100 B, pipeline 16",
        writes: true,
        value_bytes: SMALL,
        pipeline: 16,
        operations: 240_000,
    },
    Workload { title: "GET 16 KiB", writes: false, value_bytes: LARGE, pipeline: 1, operations: 16_000 },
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
            fill(contender, self.value_bytes);
            self.run(contender, whole(operations / 4));
        }
        method.interleave(contenders, |contender| self.run(contender, operations))
    }

    fn run(&self, contender: &Contender, operations: usize) -> Sample {
        let mut benchmark = Command::new("redis-benchmark");
        let port = contender.front().port.into();
        let options =
            [("-p", port), ("-c", CONNECTIONS), ("-n", operations), ("-P", self.pipeline), ("-r", KEYS)];
        benchmark.args(options.iter().flat_map(|(flag, number)| [flag.to_string(), number.to_string()]));
        benchmark.args(["-h", "127.0.0.1", "--csv"]);
        if self.writes {
            benchmark.args(["SET", "cache:__rand_int__", &value(self.value_bytes), "EX", TTL]);
        } else {
            benchmark.args(["GET", "cache:__rand_int__"]);
        }

        let mut redis = contender.redis.client();
        let hits_before = redis.info("keyspace_hits");
        let (csv, cpu) = contender.meter(operations, || server::run(&mut benchmark));
        let hits = redis.info("keyspace_hits") - hits_before;
        assert!(self.writes || hits >= operations as f64, "every read must hit");
        let figure = |column| csv_figure(&csv, column).unwrap_or_else(|| panic!("no {column} in:\n{csv}"));
        Sample {
            cpu,
            per_second: figure("rps"),
            p50_ms: figure("p50_latency_ms"),
            p99_ms: figure("p99_latency_ms"),
        }
    }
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
    let stored_bytes = contender.redis.client().call(&["STRLEN", &keys[0]]);
    let in_envelope = stored_bytes != Some(value_bytes.to_string());
    assert_eq!(
        in_envelope,
        contender.kind == Kind::Snowshed,
        "snowshed, and only snowshed, writes envelopes"
    );
}

fn csv_figure(csv: &str, column: &str) -> Option<f64> {
    let mut rows = csv.lines().rev().map(|line| line.split(',').map(|cell| cell.trim_matches('"')));
    let (figures, header) = (rows.next()?, rows.next()?);
    header.zip(figures).find(|&(name, _)| name == column)?.1.parse().ok()
}
