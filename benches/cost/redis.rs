//! What protection costs Redis, whose one thread the whole fleet shares.

use std::{thread, time::Duration};

use crate::{
    contender::{Contender, Kind, RULE},
    method::{Method, median, paired_ratio},
    support::report::{self, Table, count},
    workload::{self, KEYS, SMALL, TTL},
};

/// Stands for each of the benchmark's keys in turn.
const KEY: &str = "<key>";
const VALUE: &str = "<value>";
const READ: &str = "return redis.call('get', KEYS[1])";

enum Held {
    /// A value that was cached through the contender, so that it has its rule's jitter or envelope.
    CachedValue,
    Counter,
}

const OPERATIONS: [(&str, Held, &[&[&str]]); 4] = [
    ("`EXPIRE`", Held::CachedValue, &[&["EXPIRE", KEY, "86400"]]),
    ("`EVAL` that declares a counter", Held::Counter, &[&["EVAL", READ, "1", KEY]]),
    ("`EVAL` that declares a cached value", Held::CachedValue, &[&["EVAL", READ, "1", KEY]]),
    ("`SETEX` inside `MULTI`", Held::CachedValue, &[&["MULTI"], &["SETEX", KEY, TTL, VALUE], &["EXEC"]]),
];

struct Sample {
    cpu: f64,
    bytes: f64,
}

pub fn commands(method: &Method) {
    let passes = method.scaled(5);
    report::heading("Redis's CPU");
    report::paragraph(&format!(
        "One connection pipelines {} operations over {} protected keys of 100 B, all on one core. Redis's CPU, \
         and the bytes that it receives, are given over those of a direct connection. Medians of {} interleaved runs.",
        count(passes * KEYS),
        count(KEYS),
        method.repeats,
    ));
    let contenders = [
        Contender::start(Kind::Direct),
        Contender::start(Kind::Snowshed),
        Contender::snowshed_with(&format!("{RULE}stale = '60s'")),
    ];
    let figures = ["Direct, µs", "Bare rule: CPU", "Bytes", "With `stale`: CPU", "Bytes"];
    let mut table = Table::new(&["Operation"], &figures);
    let (keys, value): (Vec<String>, _) = ((0..KEYS).map(workload::key).collect(), workload::value(SMALL));
    for (title, held, templates) in OPERATIONS {
        let commands = keys.iter().flat_map(|key| templates.iter().map(|words| expand(words, key, &value)));
        let commands: Vec<Vec<&str>> = commands.collect();
        let samples = method.interleave(&contenders, |contender| {
            let mut total = Sample { cpu: 0.0, bytes: 0.0 };
            // A script takes the envelope off, so each pass needs the keys anew.
            for _ in 0..passes {
                let pass = measure(contender, &held, &keys, &commands);
                total.cpu += pass.cpu / passes as f64;
                total.bytes += pass.bytes / passes as f64;
            }
            total
        });
        let direct = &samples[0];
        let ratios = samples[1..].iter().flat_map(|ours| {
            [paired_ratio(ours, direct, |it| it.cpu), paired_ratio(ours, direct, |it| it.bytes)]
        });
        let direct_cpu = format!("{:.2}", median(direct, |it| it.cpu));
        table.row(&[title], [direct_cpu].into_iter().chain(ratios.map(|ratio| format!("{ratio:.1}x"))));
    }
    table.print();
}

fn expand<'a>(words: &[&'a str], key: &'a str, value: &'a str) -> Vec<&'a str> {
    let expand = |&word| match word {
        KEY => key,
        VALUE => value,
        word => word,
    };
    words.iter().map(expand).collect()
}

fn measure(contender: &Contender, held: &Held, keys: &[String], commands: &[Vec<&str>]) -> Sample {
    let mut client = contender.front().client();
    match held {
        Held::CachedValue => workload::fill(contender, SMALL),
        Held::Counter => drop(client.call_for_each("SET", keys, &["1", "EX", TTL])),
    }
    let metered = || contender.meter(keys.len(), || client.pipeline(commands));
    let ((replies, cpu), bytes) = contender.redis.count("total_net_input_bytes", metered);
    assert!(replies.iter().all(|reply| reply.as_ref().is_some_and(|reply| reply != "0")), "every key exists");
    Sample { cpu: cpu.redis, bytes: bytes / keys.len() as f64 }
}

pub fn idle_sidecar(method: &Method) {
    let [settling, length] = [5000, 20_000].map(|ms| Duration::from_millis(method.scaled(ms) as u64));
    report::heading("An idle sidecar");
    let contender = Contender::start(Kind::Snowshed);
    let (mut client, key) = (contender.front().client(), workload::key(0));
    client.call(&["GET", &key]);
    client.call(&["SET", &key, &workload::value(SMALL), "EX", TTL]);
    thread::sleep(settling);
    let (_, commands) = contender.redis.count("total_commands_processed", || thread::sleep(length));
    // The count includes the `INFO` that began it.
    let commands = commands - 1.0;
    report::paragraph(&format!(
        "From {settling:?} after a miss and its fill, with the client still connected, the sidecar sent Redis \
         {commands} commands in {length:?}: {:.1} in 10 s.",
        10.0 * commands / length.as_secs_f64(),
    ));
}
