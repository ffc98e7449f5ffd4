//! `--log-format` and `RUST_LOG`.

use serde_json::Value;

use super::{PAGES, Watched};
use crate::support::{Redis, Sidecar};

#[test]
fn json_logs_are_one_object_a_line() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule(PAGES).flags("--log-format json").env("RUST_LOG", "info");
    let sidecar = Watched::start(launch).sidecar;
    sidecar.client().ok("FLUSHALL");
    sidecar.await_log("FLUSHALL");
    let lines: Vec<Value> =
        sidecar.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().all(|line| line["timestamp"].is_string() && line["message"].is_string()));
    assert!(["INFO", "WARN"].iter().all(|level| lines.iter().any(|line| line["level"] == *level)));
}

#[test]
fn rust_log_hides_lesser_lines_but_not_a_random_token() {
    let redis = Redis::start();
    let watched = Watched::start(Sidecar::to(redis.url()).env("RUST_LOG", "warn"));
    watched.sidecar.client().ok("FLUSHALL");
    watched.sidecar.await_log("FLUSHALL");
    assert!(!watched.sidecar.log().contains("is listening"));
    assert_eq!(watched.json("/api/state")["is_unlocked"], true);
}
