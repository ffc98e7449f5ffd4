//! Replicas that stand in for a primary, recovery from a restart, and a sidecar with nothing to do.

use std::{thread::sleep, time::Duration};

use crate::support::{Client, Cluster, Redis, Reply, Sentinel, Sidecar, until};

const MISS: &str = "cache:* on_outage=miss wait=0s";

/// A Sentinel group that fails over only when it is told to.
fn patient_group() -> Sentinel {
    let group = Sentinel::start();
    group.sentinel.client().ok(["SENTINEL", "SET", Sentinel::NAME, "quorum", "2"]);
    group
}

fn store(client: &mut Client, keys: &[&str]) {
    keys.iter().for_each(|key| client.ok(["SETEX", key, "600", "row"]));
    assert_eq!(client.call("WAIT 1 0"), 1);
}

#[test]
fn a_replica_serves_what_has_not_been_changed_while_its_primary_is_away() {
    let mut group = patient_group();
    let sidecar = Sidecar::to(group.url()).rule(MISS).start();
    let mut client = sidecar.client();
    client.ok("SELECT 2");
    store(&mut client, &["cache:kept", "cache:deleted", "cache:set", "cache:queued"]);
    group.primary.kill();
    until("the replica to serve", || client.call("GET cache:kept") == "row");

    assert!(client.call("DEL cache:deleted").is_error() && client.call("SET cache:set new").is_error());
    assert!(client.pipeline(["MULTI", "UNLINK cache:queued", "EXEC"])[2].is_error());
    let values = client.call("MGET cache:deleted cache:set cache:queued cache:absent cache:kept");
    assert!(values.items()[..4].iter().all(Reply::is_nil) && values.items()[4] == "row", "{values:?}");
    assert!(sidecar.client().call("GET cache:kept").is_nil(), "another database has no such key");

    assert!(client.call("FLUSHDB").is_error());
    assert!(client.call("GET cache:kept").is_nil());
}

#[test]
fn a_replica_serves_while_its_primary_is_frozen_and_applies_each_users_acl() {
    let group = patient_group();
    for server in [&group.primary, &group.replica] {
        server.client().ok("ACL SETUSER narrow on >pw ~cache:mine +get");
    }
    let sidecar = Sidecar::to(group.url()).rule(MISS).start();
    let [mut narrow, mut client] = [(); 2].map(|()| sidecar.client());
    narrow.ok("AUTH narrow pw");
    store(&mut client, &["cache:mine", "cache:theirs"]);
    group.primary.freeze();
    until("the replica to serve", || narrow.call("GET cache:mine") == "row");
    assert!(narrow.call("GET cache:theirs").is_nil());
}

#[test]
fn a_replica_that_had_stopped_following_is_not_read() {
    let mut group = patient_group();
    let sidecar = Sidecar::to(group.url()).rule(MISS).start();
    let mut client = sidecar.client();
    store(&mut client, &["cache:k"]);
    group.replica.client().ok("CONFIG SET masterauth wrong");
    assert_eq!(group.primary.client().call("CLIENT KILL TYPE replica"), 1);
    sleep(Duration::from_secs(4));
    client.ok("SETEX cache:k 600 newer");
    group.primary.kill();
    until("a miss", || {
        let reply = client.call("GET cache:k");
        assert!(reply != "row");
        reply.is_nil()
    });
    sidecar.await_log("no replica");
}

#[test]
fn a_cluster_replica_serves_its_primarys_slots() {
    let mut cluster = Cluster::start();
    let replica = cluster.add_replica(0);
    let sidecar = Sidecar::to(cluster.url()).rule(MISS).start();
    let (mut client, keys) = (sidecar.client(), [0, 1].map(|node| cluster.key_on(node, "cache:")));
    store(&mut client, &[&keys[0]]);
    client.ok(["SETEX", &keys[1], "600", "other"]);
    // A Cluster names a replica only once it has heard that the replica has some data.
    let port = cluster.nodes[replica].port.to_string();
    for node in &cluster.nodes[1..] {
        until("the replica to be named", || {
            format!("{:?}", node.client().call("CLUSTER SLOTS")).contains(&port)
        });
    }
    for node in &cluster.nodes[1..] {
        node.client().ok("CONFIG SET cluster-node-timeout 60000");
    }
    cluster.nodes[0].kill();
    until("the replica to serve", || client.call(["GET", &keys[0]]) == "row");
    assert_eq!(client.call(["MGET", &keys[0], &keys[1]]).items(), ["row", "other"]);
    assert!(client.call(["DEL", &keys[0]]).is_error());
    assert!(client.call(["GET", &keys[0]]).is_nil());
}

#[test]
fn the_first_command_after_a_restart_is_served() {
    let mut redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    for _ in 0..5 {
        sidecar.client().ok("SET k v");
        // A connection that Redis has accepted and never answered starts the back-off.
        redis.freeze();
        let mut caught = sidecar.client();
        caught.send("AUTH somebody new");
        assert!(caught.is_quiet());
        redis.kill();
        assert!(caught.is_closed());
        for _ in 0..40 {
            assert!(sidecar.client().is_cut_off_by("GET k"));
            sleep(Duration::from_millis(10));
        }
        redis.restart();
    }
}

#[test]
fn an_idle_sidecar_does_not_search_restricted_users_for_one_who_may_do_its_work() {
    let redis = Redis::with("--requirepass secret");
    let mut admin = redis.client();
    admin.ok("AUTH secret");
    let sidecar = Sidecar::start(&redis, "cache:*");
    for user in 0..300 {
        admin.ok(format!("ACL SETUSER u{user} on >pw ~cache:{user}:* +get +set"));
    }
    let log_in = |user| {
        let mut client = sidecar.client();
        client.ok(format!("AUTH u{user} pw"));
        client
    };
    let _clients: Vec<_> = (0..300).map(log_in).collect();
    // Each piece of background work may have one more round, for the last login.
    let mut opened = || admin.info("stats", "total_connections_received");
    let is_at_rest = (0..4).any(|_| {
        let before = opened();
        sleep(Duration::from_secs(3));
        opened() == before
    });
    assert!(is_at_rest);
}
