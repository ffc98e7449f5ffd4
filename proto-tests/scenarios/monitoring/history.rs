//! The history file, across restarts and faults.

use std::{fs, io::Write};

use serde_json::{Value, json};

use super::{PAGES, Watched};
use crate::support::{Origin, Redis, Sidecar, Signal, until};

/// Makes one miss and `hits` hits, and stops the sidecar as an operator would.
fn read_and_stop(sidecar: &mut Sidecar, key: &str, hits: usize) {
    let (mut client, origin) = (sidecar.client(), Origin::taking(0));
    (0..=hits).for_each(|_| drop(origin.fetch(&mut client, key)));
    sidecar.signal(Signal::INT);
    drop(client);
    assert!(sidecar.await_exit().success());
}

#[test]
fn figures_outlive_restarts_and_a_torn_line() {
    let redis = Redis::start();
    let mut sidecar = Watched::start(Sidecar::to(redis.url()).set("history=past.jsonl").rule(PAGES)).sidecar;
    let path = sidecar.path("past.jsonl");
    read_and_stop(&mut sidecar, "cache:1", 7);
    fs::File::options().append(true).open(&path).unwrap().write_all(br#"{"version":1,"ti"#).unwrap();
    sidecar.restart();
    read_and_stop(&mut sidecar, "cache:2", 30);

    let text = fs::read_to_string(&path).unwrap();
    let lines = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let hits: Vec<_> = lines.map(|line| json!([line["version"], line["rules"]["pages"]["hits"]])).collect();
    assert_eq!(hits, [json!([1, 7]), json!([1, 30])], "{text}");

    sidecar.restart();
    sidecar.await_log("skipped 1");
    let watched = Watched::adopt(sidecar);
    until("37 hits on the timeline", || {
        let state = watched.json("/api/state?span=3600");
        let points = state["timeline"]["points"].as_array().unwrap();
        points.iter().map(|point| point["hits"].as_u64().unwrap()).sum::<u64>() == 37
    });
}

#[test]
fn a_history_that_cannot_be_written_costs_one_warning() {
    let redis = Redis::start();
    // Every write to /dev/full finds the disk full.
    for path in ["no/such/folder", ".", "/dev/full"] {
        let mut sidecar = Sidecar::to(redis.url()).set(&format!("history={path}")).rule(PAGES).start();
        read_and_stop(&mut sidecar, "cache:1", 3);
        assert_eq!(sidecar.log().matches("cannot write the history").count(), 1, "{path}");
    }
}
