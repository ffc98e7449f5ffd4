//! Probes, and the port under strain.

use std::io::{Read, Write};

use super::Watched;
use crate::support::{Port, Redis, Sidecar, Signal, snowshed, until};

#[test]
fn ready_until_shutdown_even_if_started_in_an_outage() {
    let mut redis = Redis::start();
    redis.kill();
    let watched = Watched::start(Sidecar::to(redis.url()).set("drain=60s"));
    watched.await_status("/readyz", 200);
    assert_eq!(watched.metric("upstream_up"), 0.0);
    redis.restart();

    let mut client = watched.sidecar.client();
    assert!(client.call("GET k").is_nil());
    redis.kill();
    until("the outage to show", || {
        watched.sidecar.client().is_cut_off_by("GET k") && watched.metric("upstream_up") == 0.0
    });
    assert_eq!([watched.get("/healthz").status, watched.get("/readyz").status], [200, 200]);

    watched.sidecar.signal(Signal::TERM);
    watched.await_status("/readyz", 503);
    assert_eq!(watched.get("/healthz").status, 200);
}

#[test]
fn metrics_and_the_page_do_not_wait_for_a_frozen_redis() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    watched.await_status("/readyz", 200);
    redis.freeze();
    assert_eq!(["/metrics", "/", "/api/state"].map(|path| watched.get(path).status), [200; 3]);
}

#[test]
fn unfinished_requests_shut_out_neither_probes_nor_clients() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let mut idle: Vec<_> = (0..200).map(|_| watched.connect()).collect();
    idle.last().unwrap().write_all(b"GET /metrics HTTP/1.1\r\nHo").unwrap();
    assert_eq!(watched.get("/healthz").status, 200);
    assert_eq!(watched.sidecar.client().call("PING"), "PONG");
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest is closed");
}

#[test]
fn mistaken_requests_get_the_usual_statuses() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    for (line, status) in [
        ("GET /nowhere", 404),
        ("POST /metrics", 405),
        ("GET /api/warm", 405),
        ("HEAD /healthz?x", 200),
        ("PING", 400),
    ] {
        assert_eq!(watched.request(line, &[], "").status, status, "{line}");
    }
}

#[test]
fn an_admin_address_in_use_stops_the_start() {
    let (redis, listen) = (Redis::start(), Port::reserve());
    let flags = ["--listen", &listen.address(), "--upstream", &redis.url(), "--admin", &redis.port.address()];
    let run = snowshed().args(flags).output().unwrap();
    let log = String::from_utf8_lossy(&run.stderr);
    assert!(
        !run.status.success() && log.contains(&format!("cannot listen on {}", redis.port.address())),
        "{log}"
    );
}
