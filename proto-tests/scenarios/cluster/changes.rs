//! Slots move and nodes die.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use super::sidecar;
use crate::support::{Cluster, Origin, Reply, Sidecar, stampede, until};

#[test]
fn resharding_under_load_gives_no_error_and_keeps_the_order() {
    let cluster = Cluster::start();
    let sidecar = Sidecar::to(cluster.url()).rule("cache:* wait=0s").start();
    let tags: Vec<_> = (0..8).map(|n| format!("{{tag{n}}}")).collect();
    let turns = AtomicUsize::new(0);
    let some_traffic = || {
        let enough = turns.load(SeqCst) + 2;
        until("more traffic", || turns.load(SeqCst) >= enough);
    };
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            for tag in &tags {
                let (slot, from) = (cluster.slot(tag), cluster.home(tag));
                cluster.begin_move(slot, from, (from + 1) % 3);
                some_traffic();
                cluster.finish_move(slot, from, (from + 1) % 3);
                some_traffic();
            }
        });
        let mut client = sidecar.client();
        while !mover.is_finished() {
            let turn = turns.load(SeqCst) + 1;
            let commands = tags.iter().flat_map(|tag| {
                [
                    format!("INCR n:{tag}"),
                    format!("SETEX cache:{tag} 600 row{turn}"),
                    format!("APPEND cache:{tag} !"),
                    format!("SETEX cache:{tag}:new 600 new{turn}"),
                    format!("GET cache:{tag}"),
                    format!("DEL cache:{tag}:new"),
                    format!("GET cache:{tag}:new"),
                ]
            });
            let length = format!("row{turn}!").len();
            let expected = format!(r#"[{turn}, +OK, {length}, +OK, "row{turn}!", 1, nil]"#);
            for replies in client.pipeline(commands).chunks(7) {
                assert_eq!(format!("{replies:?}"), expected);
            }
            turns.store(turn, SeqCst);
        }
    });
}

#[test]
fn a_slot_that_is_moving_is_still_protected() {
    let cluster = Cluster::start();
    let fleet = [(); 2].map(|()| sidecar(&cluster));
    let key = cluster.key_on(0, "cache:");
    cluster.begin_move(cluster.slot(&key), 0, 1);
    assert_eq!(stampede(&fleet, 10, &key), 1);
    let mut client = fleet[0].client();
    assert!((1..=60).contains(&client.call(["TTL", &key]).int()));

    // Neither server can answer for both of these keys until the slot has moved.
    client.send(["MGET", &key, &format!("{{{key}}}:absent")]);
    assert!(client.is_quiet());
    cluster.finish_move(cluster.slot(&key), 0, 1);
    assert_eq!(client.read().items()[0], Origin::row(&key));
    let replies = client.pipeline(["MULTI", &format!("GETRANGE {key} 0 2"), "EXEC"]);
    assert_eq!(format!("{replies:?}"), r#"[+OK, +QUEUED, ["row"]]"#);
}

#[test]
fn losing_a_primary_affects_only_its_slots_until_its_replica_takes_over() {
    let mut cluster = Cluster::start();
    // The node that the URL names.
    let replica = cluster.add_replica(0);
    let sidecar = sidecar(&cluster);
    let (mut client, keys) = (sidecar.client(), [0, 1, 2].map(|node| cluster.key_on(node, "cache:")));
    assert_eq!(client.pipeline(keys.iter().map(|key| ["SETEX", key, "600", "row"])), ["OK"; 3]);
    until("replication", || cluster.nodes[replica].client().keys().len() == 1);

    cluster.nodes[replica].client().ok("CONFIG SET cluster-replica-no-failover yes");
    cluster.nodes[0].kill();
    for mut client in [sidecar.client(), sidecar.client()] {
        assert_eq!(client.pipeline(keys[1..].iter().map(|key| ["GET", key])), ["row"; 2]);
        assert_eq!(client.call("PING"), "PONG");
        assert!(client.is_cut_off_by(["GET", &keys[0]]));
    }
    // What follows the lost command is not run, since its client would never know and might send it again.
    let (mut cut_off, counter) = (sidecar.client(), format!("{{{}}}:n", keys[1]));
    cut_off.write(format!("GET {}\r\nGET {}\r\nINCR {counter}\r\n", keys[1], keys[0]).as_bytes());
    assert!(cut_off.read() == "row" && cut_off.is_closed());
    assert!(client.call(["GET", &counter]).is_nil());
    assert!(sidecar.client().is_cut_off_by("DBSIZE"));
    cluster.nodes[replica].client().ok("CLUSTER FAILOVER TAKEOVER");
    until("the replica to serve", || {
        sidecar.client().try_call(["GET", &keys[0]]).is_ok_and(|it| it == "row")
    });
    assert_eq!(client.call(["DEL", &keys[0], &keys[1], &keys[2]]), Reply::Int(3));
}

#[test]
fn a_silent_primary_keeps_no_new_client_from_the_others() {
    let cluster = Cluster::start();
    let (sidecar, key) = (sidecar(&cluster), cluster.key_on(2, "cache:"));
    sidecar.client().ok(["SETEX", &key, "600", "row"]);
    cluster.nodes[0].freeze();
    assert_eq!(sidecar.client().pipeline([vec!["PING"], vec!["GET", &key]]), ["PONG", "row"]);
}

#[test]
fn a_lost_primary_spares_other_slots_transactions_waits_and_pings() {
    let mut cluster = Cluster::start();
    let (sidecar, [lost, kept]) = (sidecar(&cluster), [0, 2].map(|node| cluster.key_on(node, "key")));
    let [mut client, mut writer] = [(); 2].map(|()| sidecar.client());
    assert_eq!(client.keys().len(), 0);
    assert_eq!(writer.pipeline([["INCR", &lost], ["INCR", &kept]]), [1, 1]);
    assert_eq!(writer.call("WAIT 0 1"), 0);

    cluster.nodes[0].freeze();
    assert_eq!(client.pipeline(["MULTI", &format!("INCR {kept}"), "EXEC"])[2].items(), [2]);
    cluster.nodes[0].kill();
    until("WAIT to report the loss", || writer.try_call("WAIT 0 1").is_err());
    assert_eq!(client.call("PING"), "PONG");
    assert_eq!(client.pipeline([&format!("INCR {kept}"), "WAIT 0 1"]), [3, 0]);
}

#[test]
fn subscribers_and_scripts_follow_a_slot_to_a_new_node() {
    let mut cluster = Cluster::start();
    let newcomer = cluster.add_empty();
    let (sidecar, [channel, key]) = (sidecar(&cluster), [0, 1].map(|node| cluster.key_on(node, "key")));
    let [mut client, mut listener] = [(); 2].map(|()| sidecar.client());
    assert_eq!(client.keys().len(), 0);
    cluster.begin_move(cluster.slot(&key), 1, newcomer);
    assert_eq!(client.call(["EVAL", "return redis.call('incr', KEYS[1])", "1", &key]), 1);

    assert_eq!(listener.call(["SSUBSCRIBE", &channel]).items()[0], "ssubscribe");
    cluster.move_slot(&channel, 0, newcomer);
    assert_eq!(listener.read().items()[0], "sunsubscribe");
    assert_eq!(listener.call(["SSUBSCRIBE", &channel]).items()[0], "ssubscribe");
    assert_eq!(client.call(["SPUBLISH", &channel, "hello"]), 1);
    assert_eq!(listener.read().items()[2], "hello");
}

#[test]
fn a_blocked_client_follows_its_slot_however_long_it_waits() {
    let cluster = Cluster::start();
    let (sidecar, key) = (sidecar(&cluster), cluster.key_on(0, "jobs"));
    let mut worker = sidecar.client();
    worker.send(["BLPOP", &key, "0"]);
    // Longer than one command's redirects are followed.
    for (from, to, pause) in [(0, 1, Duration::ZERO), (1, 2, Duration::from_millis(10_100))] {
        cluster.nodes[from].await_info("clients", "blocked_clients", "1");
        thread::sleep(pause);
        cluster.move_slot(&key, from, to);
    }
    cluster.nodes[2].await_info("clients", "blocked_clients", "1");
    assert_eq!(sidecar.client().call(["RPUSH", &key, "job"]), 1);
    assert_eq!(worker.read().items()[1], "job");
}
