//! The primary moves, and clients keep their connections.

use std::{fs, slice};

use crate::support::{Port, Redis, Sentinel, Sidecar, stampede, until};

const RULE: &str = "cache:* wait=60s lease=60s";

#[test]
fn a_dead_primary_is_replaced() {
    let mut group = Sentinel::start();
    let sidecar = Sidecar::to(group.url()).rule(RULE).start();
    let mut client = sidecar.client();
    assert_eq!(client.pipeline(["SELECT 2", "SETEX cache:k 600 row"]), ["OK"; 2]);
    assert_eq!(client.call("WAIT 1 0"), 1);
    group.primary.kill();
    until("a write after the failover", || sidecar.client().try_call("SET k v").is_ok_and(|it| it == "OK"));
    assert_eq!(client.pipeline(["SET after v", "GET cache:k"]), ["OK", "row"]);
    assert_eq!(group.replica.client().pipeline(["SELECT 2", "GET after"])[1], "v");
    assert_eq!(stampede(slice::from_ref(&sidecar), 10, "cache:cold"), 1);
}

#[test]
fn a_planned_failover_is_followed() {
    let group = Sentinel::start();
    let sidecar = Sidecar::to(group.url()).rule(RULE).start();
    let [mut client, mut subscriber] = [(); 2].map(|()| sidecar.client());
    assert_eq!(client.info("server", "tcp_port"), Some(group.primary.port.to_string()));
    subscriber.call("SUBSCRIBE news");
    until("the failover", || group.sentinel.client().call(["SENTINEL", "FAILOVER", Sentinel::NAME]) == "OK");
    group.sentinel.await_log("+switch-master");
    sidecar.await_log(&format!("the primary is {}", group.replica.port.address()));
    client.ok("SET after v");
    assert_eq!(group.replica.client().call("GET after"), "v");
    assert!(subscriber.is_closed(), "it would hear nothing more");
}

#[test]
fn a_primary_that_answers_readonly_is_left() {
    let (old, new) = (Redis::start(), Redis::start());
    let group = Sentinel::watching(&old);
    let sidecar = Sidecar::to(Sentinel::url_of(&group)).rule(RULE).start();
    let mut client = sidecar.client();
    client.ok("SET before v");
    // The Sentinel learns of the new primary without announcing a switch.
    let monitor = format!("SENTINEL MONITOR {} 127.0.0.1 {} 1", Sentinel::NAME, new.port);
    assert_eq!(group.client().pipeline([format!("SENTINEL REMOVE {}", Sentinel::NAME), monitor]), ["OK"; 2]);
    old.client().ok(format!("REPLICAOF 127.0.0.1 {}", new.port));
    until("a write to the new primary", || client.call("SET after v") == "OK");
    assert_eq!(new.client().call("GET after"), "v");
}

#[test]
fn any_sentinel_that_answers_will_do() {
    let (primary, absent) = (Redis::start(), Port::reserve());
    let mut sentinel = Sentinel::watching(&primary);
    let url = Sentinel::url_of(&sentinel).replace("//", &format!("//{},", absent.address()));
    let sidecar = Sidecar::to(url).start();
    sidecar.client().ok("SET k v");
    sentinel.kill();
    assert_eq!(sidecar.client().transact("GET k").items(), ["v"]);
}

#[test]
fn sentinels_may_have_a_password_of_their_own() {
    let primary = Redis::start();
    let sentinel = Sentinel::watching(&primary);
    sentinel.client().ok("ACL SETUSER default resetpass >watchword");
    let launch = Sidecar::to(Sentinel::url_of(&sentinel));
    assert!(launch.start().client().is_cut_off_by("SET k v"));
    let file = sentinel.path("password");
    fs::write(&file, "watchword\n").unwrap();
    launch.set(&format!("sentinel_password_file={}", file.display())).start().client().ok("SET k v");
}

#[test]
fn an_unknown_name_is_logged() {
    let primary = Redis::start();
    let sentinel = Sentinel::watching(&primary);
    let sidecar = Sidecar::to(format!("redis+sentinel://{}/mistyped", sentinel.port.address())).start();
    assert!(sidecar.client().is_cut_off_by("GET k"));
    sidecar.await_log("mistyped");
}

#[test]
fn of_two_primaries_that_are_named_the_one_that_is_a_replica_loses() {
    let servers = [Redis::start(), Redis::start()];
    let sentinels = servers.each_ref().map(Sentinel::watching);
    let url = Sentinel::url_of(&sentinels[0]).replace("//", &format!("//{},", sentinels[1].port.address()));
    let sidecar = Sidecar::to(url).start();
    let mut client = sidecar.client();
    for [old, new] in [[0, 1], [1, 0]].map(|pair| pair.map(|at| &servers[at])) {
        new.client().ok("REPLICAOF NO ONE");
        old.client().ok(format!("REPLICAOF 127.0.0.1 {}", new.port));
        until("a write to the primary", || client.call("SET k v") == "OK");
    }
}
