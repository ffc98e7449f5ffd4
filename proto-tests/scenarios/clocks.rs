//! The sidecar's host has the wrong time.
#![cfg(target_os = "linux")]

use std::{fs, process::Command, thread::sleep, time::Duration};

use crate::support::{Cluster, Launch, Redis, Sidecar, until};

const RULE: &str = "cache:* jitter=0% stale=600s wait=0s";
const WRONG_CLOCK: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
int clock_gettime(clockid_t which, struct timespec *reading) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int status = real(which, reading);
    reading->tv_sec += which == CLOCK_REALTIME ? OFFSET : 0;
    return status;
}
"#;

fn start_off_by(seconds: i32, launch: Launch) -> Sidecar {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("clock.c"), WRONG_CLOCK).unwrap();
    let options = ["-shared", "-fPIC", &format!("-DOFFSET={seconds}"), "clock.c", "-o", "clock.so", "-ldl"];
    assert!(Command::new("cc").args(options).current_dir(&folder).status().unwrap().success());
    let sidecar = launch.env("LD_PRELOAD", &folder.path().join("clock.so").to_string_lossy()).start();
    assert!(!sidecar.log().contains("cannot be preloaded"));
    sidecar
}

#[test]
fn first_write_to_each_cluster_node_goes_by_the_clock_of_redis() {
    let cluster = Cluster::start();
    let sidecar = start_off_by(-120, Sidecar::to(cluster.url()).rule(RULE));
    let mut client = sidecar.client();
    client.call("DBSIZE");
    for key in (0..3).map(|node| cluster.key_on(node, "cache:")) {
        client.ok(["SETEX", &key, "60", "row"]);
        assert_eq!(client.call(["GET", &key]), "row");
    }
}

#[test]
fn client_with_its_own_connection_goes_by_the_clock_of_redis() {
    let redis = Redis::with("--requirepass pw");
    let writer = Sidecar::start(&redis, RULE);
    writer.client().pipeline(["AUTH pw", "SETEX cache:k 60 row"]);
    let sidecar = start_off_by(120, Sidecar::to(redis.url()).rule(RULE));
    assert_eq!(sidecar.client().pipeline(["AUTH pw", "CLIENT ID", "GET cache:k"])[2], "row");
}

#[test]
fn user_who_may_not_ask_the_time_still_tells_fresh_from_expired() {
    let redis = Redis::with("--requirepass pw --user reader on >pw ~* +@read");
    let writer = Sidecar::start(&redis, RULE);
    writer.client().pipeline(["AUTH pw", "SETEX cache:fresh 60 row", "PSETEX cache:old 1 row"]);
    sleep(Duration::from_millis(5));
    for seconds in [-120, 120] {
        let sidecar = start_off_by(seconds, Sidecar::to(redis.url()).rule(RULE));
        let mut client = sidecar.client();
        client.ok("AUTH reader pw");
        assert_eq!(client.call("GET cache:fresh"), "row");
        until("the old value has expired", || client.call("EXISTS cache:old") == 0);
        assert!((30..=60).contains(&client.call("TTL cache:fresh").int()));
    }
}
