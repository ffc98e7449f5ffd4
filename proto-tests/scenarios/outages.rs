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
    assert_eq!(sidecar.stat("replica_reads"), 2);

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

/// Does to a replica what Sentinel does, some time before it names the new primary.
fn promote(replica: &Redis) {
    let replies = replica.client().pipeline(["MULTI", "REPLICAOF NO ONE", "CLIENT KILL TYPE normal", "EXEC"]);
    assert_eq!(replies[3].items()[0], "OK");
}

#[test]
fn no_read_misses_while_the_replica_is_promoted() {
    let mut group = patient_group();
    let sidecar = Sidecar::to(group.url()).set("outage_timeout=5s").rule(MISS).start();
    let mut client = sidecar.client();
    store(&mut client, &["cache:k"]);
    group.primary.kill();
    until("the replica to serve", || client.call("GET cache:k") == "row");

    // The replica holds a read back, so that its connection is cut while it is under way.
    let mut admin = group.replica.client();
    admin.ok("CLIENT PAUSE 300 ALL");
    admin.send("CLIENT KILL TYPE normal");
    assert_eq!(client.call("GET cache:k"), "row");

    promote(&group.replica);
    assert_eq!(client.call("GET cache:k"), "row");
    assert_eq!(sidecar.stat("replica_reads"), 3);
}

#[test]
fn a_replica_that_is_promoted_before_the_first_read_is_read() {
    let mut group = patient_group();
    let sidecar = Sidecar::to(group.url()).rule(MISS).start();
    let (mut client, mut replica) = (sidecar.client(), group.replica.client());
    store(&mut client, &["cache:k"]);
    group.primary.kill();
    until("the sidecar to ask the replica about itself", || {
        let clients = format!("{:?}", replica.call("CLIENT LIST"));
        clients.split("id=").any(|it| it.contains("name=snowshed") && it.contains("cmd=info"))
    });
    promote(&group.replica);
    assert_eq!(client.call("GET cache:k"), "row");
}

#[test]
fn a_replica_that_restarts_with_old_data_is_not_read() {
    let mut group = patient_group();
    let sidecar = Sidecar::to(group.url()).rule(MISS).start();
    let mut client = sidecar.client();
    store(&mut client, &["cache:deleted", "cache:k"]);
    group.replica.client().ok("SAVE");
    assert_eq!(group.primary.client().pipeline(["DEL cache:deleted", "WAIT 1 0"]), [1, 1]);
    group.primary.kill();
    until("the replica to serve", || client.call("GET cache:k") == "row");
    group.replica.kill();
    group.replica.restart();
    assert_eq!(group.replica.client().call("GET cache:deleted"), "row");
    assert!(client.call("GET cache:deleted").is_nil());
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
fn a_cluster_replica_serves_its_primarys_slots_until_it_has_taken_them_over() {
    let mut cluster = Cluster::start();
    let replica = cluster.add_replica(0);
    let sidecar = Sidecar::to(cluster.url()).rule(MISS).start();
    let (mut client, keys) = (sidecar.client(), [0, 1].map(|node| cluster.key_on(node, "cache:")));
    let kept = cluster.key_on(0, "cache:kept:");
    store(&mut client, &[&kept, &keys[0]]);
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

    let mut admin = cluster.nodes[replica].client();
    admin.pipeline(["CLUSTER FAILOVER TAKEOVER", "CLIENT KILL TYPE normal"]);
    until("the new primary to take writes", || {
        assert_eq!(client.call(["GET", &kept]), "row");
        !client.call(["DEL", &keys[0]]).is_error()
    });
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
