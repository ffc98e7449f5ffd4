//! The database stays standing when many different keys miss at once, or Redis is gone.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Instant,
};

use crate::support::{Client, Origin, Redis, Reply, Sidecar, together, until};

#[test]
fn max_fills_caps_queries_and_every_caller_gets_its_turn() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* max_fills=5 wait=60s lease=60s overflow=error");
    let origin = Origin::taking(10);
    together(0..40, |caller| {
        let mut client = sidecar.client();
        for key in (0..5).map(|n| format!("cache:{caller}:{n}")) {
            assert_eq!(origin.fetch(&mut client, &key), Origin::row(&key));
        }
    });
    assert_eq!(origin.calls(), 200);
    assert!((2..=5).contains(&origin.peak()), "{} queries ran at once", origin.peak());
}

#[test]
fn max_miss_rate_allows_a_burst_and_then_its_rate() {
    let redis = Redis::start();
    let sidecar =
        Sidecar::start(&redis, "cache:* max_miss_rate=20/s wait=0s overflow=fallback fallback=busy");
    let (mut client, start) = (sidecar.client(), Instant::now());
    let replies: Vec<_> = (0..300).map(|n| client.call(format!("GET cache:{n}"))).collect();
    let allowed = 21.0 + 20.0 * start.elapsed().as_secs_f64();
    let nils = replies.iter().filter(|reply| reply.is_nil()).count();
    assert!(nils >= 20 && nils as f64 <= allowed, "{nils} nils where {allowed} were allowed");
    assert!(replies.iter().all(|reply| reply.is_nil() || *reply == "busy"));
    until("a permit to return", || client.call("GET cache:later").is_nil());
}

#[test]
fn a_flush_is_real_and_logged() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    assert_eq!(sidecar.client().pipeline(["SETEX cache:k 600 row", "FLUSHALL"]), ["OK"; 2]);
    assert_eq!(redis.client().keys().len(), 0);
    until("the flush in the log", || sidecar.log().to_lowercase().contains("flush"));
    sidecar.await_stat("flushes", 1);
}

#[test]
fn reads_see_no_error_while_redis_dies_and_returns() {
    let mut redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* on_outage=miss max_fills=4 wait=60s lease=2s");
    let (origin, done) = (Origin::taking(5), AtomicBool::new(false));
    let clients: Vec<_> = (0..12).map(|_| sidecar.client()).collect();
    let read = |(caller, mut client): (usize, Client)| {
        let mut keys = (0..).map(|n| format!("cache:{}:{n}", caller % 6));
        until("the outage to end", || {
            let key = keys.next().unwrap();
            match client.call(["GET", &key]) {
                // A fill that was on its way when Redis died may fail.
                Reply::Nil => drop(client.call(["SETEX", &key, "600", &origin.load(&key)])),
                value => assert_eq!(value, Origin::row(&key)),
            }
            done.load(SeqCst)
        });
    };
    let traffic_flows = || {
        let enough = origin.calls() + 30;
        until("more queries", || origin.calls() >= enough);
    };
    thread::scope(|scope| {
        scope.spawn(|| together(clients.into_iter().enumerate(), read));
        traffic_flows();
        redis.kill();
        traffic_flows();
        redis.restart();
        until("fills to reach Redis", || redis.client().call("DBSIZE").int() > 20);
        done.store(true, SeqCst);
    });
    assert!(origin.peak() <= 4, "{} queries ran at once", origin.peak());
}

#[test]
fn a_redis_that_is_loading_counts_as_down() {
    let redis = Redis::with("--enable-debug-command yes --loading-process-events-interval-bytes 1024");
    let sidecar = Sidecar::start(&redis, "cache:* on_outage=miss wait=0s");
    let (mut client, mut direct, mut loader) = (sidecar.client(), redis.client(), redis.client());
    client.ok("SETEX cache:k 600 row");
    direct.ok("DEBUG POPULATE 20000");
    direct.ok("CONFIG SET key-load-delay 1000");
    loader.send("DEBUG RELOAD");
    until("Redis to be loading", || direct.call("GET k").fails_with("LOADING"));
    assert_eq!(client.call("GET cache:k"), Reply::Nil);
    assert!(client.call("GET other").is_error());
    direct.ok("CONFIG SET key-load-delay 0");
    assert_eq!(loader.read(), "OK");
    until("the value to return", || client.call("GET cache:k") == "row");
}
