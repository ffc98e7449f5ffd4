use std::sync::{Arc, RwLock};

use super::{Deployment, await_watch, on_each_deployment};
use crate::support::{Client, Gateway, Profile, Redis, Sidecar, Site, rule, until};

/// An endpoint that answers only while nobody holds the lock.
fn endpoint(status: u16, body: &str) -> (Site, Arc<RwLock<()>>) {
    let (gate, body) = (Arc::new(RwLock::new(())), body.to_owned());
    let passage = Arc::clone(&gate);
    let site = Site::start(move |_| {
        drop(passage.read());
        (status, body.clone())
    });
    (site, gate)
}

fn loading_from(site: &Site) -> String {
    format!("post:* jitter=0% stale=1h wait=60s lease=60s loader={}/load?key={{key}}", site.url())
}

/// Leaves a stale "old" whose TTL was 1000 s.
fn make_stale(client: &mut Client, keys: &[&str]) {
    keys.iter().for_each(|key| client.ok(["SETEX", key, "1000", "old"]));
    assert!(!client.call("SNOWSHED EXPIRE post:* OVER 1").is_error());
    until("the keys to expire", || keys.iter().all(|key| client.call(["EXISTS", key]) == 0));
}

fn await_requests(site: &Site, count: usize) {
    until("requests to the loader", || site.paths().len() >= count);
}

on_each_deployment!(one_request_refreshes_for_the_whole_fleet);
fn one_request_refreshes_for_the_whole_fleet(redis: Deployment) {
    let (site, gate) = endpoint(200, "new");
    let sidecars = [(); 2].map(|()| redis.sidecar(&loading_from(&site)));
    let mut clients = sidecars.each_ref().map(|sidecar| redis.log_in(sidecar.client()));
    make_stale(&mut clients[0], &["post:a&b"]);
    let closed = gate.write();
    for client in &mut clients {
        assert!(client.pipeline(["GET post:a&b"; 20]).iter().all(|value| *value == "old"));
        await_requests(&site, 1);
    }
    drop(closed);
    until("the loaded value", || clients[1].call("GET post:a&b") == "new");
    assert_eq!(site.paths(), ["/load?key=post%3Aa%26b"]);
    assert!((950..=1001).contains(&clients[0].call("TTL post:a&b").int()));
}

#[test]
fn a_value_is_refreshed_behind_one_sharded_address() {
    let (redis, (site, _gate)) = (Redis::start(), endpoint(200, "new"));
    let gateway = Gateway::new(&redis, Profile::Enterprise);
    let sidecar = Sidecar::to(gateway.url()).rule(&loading_from(&site)).start();
    let mut client = sidecar.client();
    client.ok("PSETEX post:1 1000 old");
    until("the expiry", || client.call("EXISTS post:1") == 0);
    assert_eq!(client.call("GET post:1"), "old");
    until("the loaded value", || client.call("GET post:1") == "new");
}

on_each_deployment!(hot_keys_are_reloaded_after_a_restart);
fn hot_keys_are_reloaded_after_a_restart(mut redis: Deployment) {
    let (site, _) = endpoint(200, "new");
    let sidecar = redis.sidecar(&loading_from(&site));
    let mut client = redis.log_in(sidecar.client());
    client.pipeline(["SETEX post:hot 1000 old", "SETEX post:cold 1000 old", "GET post:cold"]);
    client.pipeline(["GET post:hot"; 20]);
    await_watch(&sidecar);
    redis.restart();
    until("the reload", || client.call("EXISTS post:hot") == 1);
    assert_eq!(client.call("GET post:hot"), "new");
    assert_eq!(site.paths(), ["/load?key=post%3Ahot"]);
}

#[test]
fn a_write_during_a_reload_wins() {
    let (mut redis, (site, gate)) = (Redis::start(), endpoint(200, "new"));
    let [sidecar, other] = [(); 2].map(|()| Sidecar::start(&redis, &loading_from(&site)));
    sidecar.client().pipeline(["SETEX post:1 1000 old", "SETEX post:2 1000 old"]);
    sidecar.client().pipeline(["MGET post:1 post:2"; 20]);
    await_watch(&sidecar);
    let closed = gate.write();
    redis.restart();
    await_requests(&site, 2);
    until("the other sidecar to reconnect", || other.client().call("DEL post:1") == 0);
    other.client().ok("SET post:2 mine");
    drop(closed);
    sidecar.await_stat("loads_discarded", 2);
    assert_eq!(redis.client().call("EXISTS post:1"), 0);
    assert_eq!(redis.client().call("GET post:2"), "mine");
}

#[test]
fn any_kind_of_delete_during_a_reload_wins() {
    let (mut redis, (site, gate)) = (Redis::start(), endpoint(200, "new"));
    let [sidecar, other] = [(); 2].map(|()| Sidecar::start(&redis, &loading_from(&site)));
    sidecar.client().pipeline(["SETEX post:1 1000 old", "SETEX post:2 1000 old"]);
    sidecar.client().pipeline(["MGET post:1 post:2"; 20]);
    await_watch(&sidecar);
    let closed = gate.write();
    redis.restart();
    await_requests(&site, 2);
    until("the other sidecar to reconnect", || other.client().call("GETDEL post:1").is_nil());
    assert_eq!(other.client().call("EXPIRE post:2 0"), 0);
    drop(closed);
    sidecar.await_stat("loads_discarded", 2);
    assert_eq!(redis.client().call("EXISTS post:1 post:2"), 0);
}

#[test]
fn a_write_during_a_refresh_wins() {
    let (redis, (site, gate)) = (Redis::start(), endpoint(200, "new"));
    let sidecar = Sidecar::start(&redis, &loading_from(&site));
    let mut client = sidecar.client();
    make_stale(&mut client, &["post:1", "post:2", "post:3"]);
    let closed = gate.write();
    client.call("MGET post:1 post:2 post:3");
    await_requests(&site, 3);
    client.pipeline(["DEL post:1", "SETEX post:2 1000 old"]);
    redis.client().call("DEL post:3");
    drop(closed);
    sidecar.await_stat("loads_discarded", 3);
    assert_eq!(client.call("EXISTS post:1 post:3"), 0);
    assert_eq!(client.call("GET post:2"), "old");
}

#[test]
fn a_hot_key_is_refreshed_with_no_read_after_its_expiry() {
    let (redis, (site, _)) = (Redis::start(), endpoint(200, "new"));
    let sidecar = Sidecar::start(&redis, &loading_from(&site));
    let mut client = sidecar.client();
    client
        .pipeline(["SETEX post:cold 3 old", "SETEX post:hot 3 old"].into_iter().chain(["GET post:hot"; 20]));
    sidecar.await_stat("loads", 1);
    assert_eq!(site.paths(), ["/load?key=post%3Ahot"]);
}

#[test]
fn a_failed_load_leaves_the_lease_to_a_caller() {
    let redis = Redis::start();
    let elsewhere = endpoint(200, "new").0;
    let moved = format!("HTTP/1.1 302 -\r\nLocation: {}/\r\n\r\n", elsewhere.url());
    for site in [
        endpoint(500, "oops").0,
        endpoint(200, &"x".repeat(9 << 20)).0,
        Site::raw(move |_| moved.clone()),
        Site::raw(|_| "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut".into()),
    ] {
        let sidecar = Sidecar::start(&redis, &loading_from(&site));
        let (mut first, mut second) = (sidecar.client(), sidecar.client());
        make_stale(&mut first, &["post:1"]);
        assert_eq!(first.call("GET post:1"), "old");
        sidecar.await_stat("loads_failed", 1);
        assert!(first.call("GET post:1").is_nil());
        assert_eq!(second.call("GET post:1"), "old");
        first.ok("SETEX post:1 1000 filled");
        until("the lease to go", || redis.client().call("KEYS post:*").items().len() == 1);
        assert_eq!(site.paths().len(), 1);
    }
    assert!(elsewhere.paths().is_empty());
}

#[test]
fn a_loader_that_hangs_is_given_one_lease() {
    let (redis, (site, gate)) = (Redis::start(), endpoint(200, "new"));
    let sidecar = Sidecar::start(&redis, &loading_from(&site).replace("lease=60s", "lease=200ms"));
    let (mut client, _closed) = (sidecar.client(), gate.write());
    make_stale(&mut client, &["post:1"]);
    assert_eq!(client.call("GET post:1"), "old");
    sidecar.await_log("no answer within 200ms");
    assert!(client.call("GET post:1").is_nil());
}

#[test]
fn loads_are_bounded_and_take_fill_slots() {
    for (cap, most) in [("", 16), ("max_fills=3", 3)] {
        let (redis, (site, gate)) = (Redis::start(), endpoint(200, "new"));
        let sidecar = Sidecar::start(&redis, &format!("{} {cap}", loading_from(&site)));
        let (mut client, keys) =
            (sidecar.client(), (0..30).map(|id| format!("post:{id}")).collect::<Vec<_>>());
        make_stale(&mut client, &keys.iter().map(String::as_str).collect::<Vec<_>>());
        let mut read_all = || client.pipeline(keys.iter().map(|key| ["GET", key]));
        let closed = gate.write();
        assert!(read_all().iter().all(|value| *value == "old"));
        await_requests(&site, most);
        assert_eq!(redis.client().keys().len(), 30 + most, "one lease for each load");
        drop(closed);
        until("every key to be refreshed", || read_all().iter().all(|value| *value == "new"));
        assert_eq!(site.paths().len(), 30);
    }
}

#[test]
fn a_reload_adds_a_loader_and_a_value_with_no_ttl_comes_back_with_none() {
    let (redis, (site, _)) = (Redis::start(), endpoint(200, "new"));
    let sidecar = Sidecar::start(&redis, "post:* stale=1h");
    let mut client = sidecar.client();
    sidecar.rewrite_config(&rule(&loading_from(&site)));
    client.pipeline(["SNOWSHED RELOAD", "SET post:1 old", "SNOWSHED EXPIRE * OVER 1"]);
    until("the loaded value", || client.call("GET post:1") == "new");
    assert_eq!(redis.client().call("GET post:1"), "new");
    assert_eq!(client.call("TTL post:1"), -1);
    assert!(client.call("GET post:absent").is_nil());
    assert_eq!(site.paths().len(), 1);
}

#[test]
fn a_connection_from_before_a_restart_does_not_fail_the_reload() {
    let (mut redis, (site, _)) = (Redis::start(), endpoint(200, "new"));
    let sidecar = Sidecar::start(&redis, &loading_from(&site));
    let mut client = sidecar.client();
    // Nothing else uses the loader's connection to this database, so nothing finds it dead first.
    client.ok("SELECT 3");
    make_stale(&mut client, &["post:1"]);
    until("the loaded value", || client.call("GET post:1") == "new");
    client.pipeline(["GET post:1"; 20]);
    await_watch(&sidecar);
    redis.restart();
    until("the reload", || client.call("EXISTS post:1") == 1);
}
