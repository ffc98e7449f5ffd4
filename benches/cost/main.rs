//! What snowshed costs in CPU, latency and memory, beside plain Redis and other proxies.
//!
//! | Variable     | Meaning                                                    | Default |
//! |--------------|------------------------------------------------------------|---------|
//! | `REPEATS`    | interleaved runs behind each median                        | 7       |
//! | `SCALE`      | multiplies the length of every run                         | 1       |
//! | `CONTENDERS` | some of `direct,haproxy,twemproxy,predixy,snowshed`        | all     |
//! | `PREDIXY`    | predixy's binary, without which it is left out             |         |
//! | `SNOWSHED`   | the binary to measure, in place of a new release build     |         |
//! | `ROWS`       | rows of `commands` and `pipelines`, such as `get,del`      | all     |
//! | `TOPOLOGIES` | what those two run on: some of `server,cluster`            | both    |

#[path = "../support/mod.rs"]
pub mod support;

mod backend;
mod cache_aside;
mod commands;
mod contender;
mod deployments;
mod features;
mod hits;
mod local;
mod memory;
mod method;
mod redis;
mod relay;
mod workload;

use std::time::Instant;

use method::Method;
use support::machine;

type Section = fn(&Method);

const SECTIONS: [(&str, Section); 15] = [
    ("commands", |method| method::on_one_core(|| commands::throughput::run(method))),
    ("pipelines", commands::round_trips::run),
    ("cpu", |method| method::on_one_core(|| hits::pinned(method))),
    ("unpinned", hits::unpinned),
    ("latency", |method| method::on_one_core(|| hits::one_connection(method))),
    ("rules", |method| method::on_one_core(|| features::many_rules(method))),
    ("admin", |method| method::on_one_core(|| features::admin(method))),
    ("miss", |method| method::on_one_core(|| cache_aside::misses(method))),
    ("site", |method| {
        method::on_one_core(|| cache_aside::whole_site(method, "on one core"));
        cache_aside::whole_site(method, "unpinned");
    }),
    ("deployments", |method| method::on_one_core(|| deployments::run(method))),
    ("redis", |method| method::on_one_core(|| redis::commands(method))),
    ("idle", redis::idle_sidecar),
    ("local", local::run),
    ("memory", memory::idle_clients),
    ("missing-keys", memory::missing_keys),
];

fn main() {
    let chosen = support::chosen_parts(&SECTIONS.map(|(name, _)| name), &[]);
    let method = Method::from_environment();
    commands::check_row_names();
    machine::allow_many_sockets();
    machine::print_setting(&method.contenders.iter().filter_map(|kind| kind.version()).collect::<Vec<_>>());
    for (name, section) in SECTIONS.iter().filter(|(name, _)| chosen.contains(name)) {
        let began = Instant::now();
        section(&method);
        eprintln!("\n(`{name}` took {} s)", began.elapsed().as_secs());
    }
}
