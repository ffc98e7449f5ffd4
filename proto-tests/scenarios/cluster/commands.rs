//! Commands on a Cluster that stays as it is. One takes seconds to form, so each test covers a family.

use std::collections::BTreeSet;

use super::{RULE, sidecar};
use crate::support::{Client, Cluster, Port, Redis, Reply, Sidecar, stampede, until};

fn keys(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("cache:{n}")).collect()
}

#[test]
fn keys_are_protected_on_every_node() {
    let cluster = Cluster::start();
    let fleet = [(); 2].map(|()| sidecar(&cluster));
    for key in ["cache:plain", "cache:{tag}:1", "cache:}odd{", "cache:{}empty"] {
        let fresh = [(); 2].map(|()| sidecar(&cluster));
        assert_eq!(stampede(&fresh, 10, key), 1, "{key}");
    }
    let [mut first, mut second] = fleet.each_ref().map(Sidecar::client);
    for node in 0..3 {
        let key = cluster.key_on(node, "cache:");
        first.ok(["PSETEX", &key, "20", "old"]);
        until("the expiry", || first.call(["TTL", &key]) == -2 && second.call(["TTL", &key]) == -2);
        assert!(first.call(["GET", &key]).is_nil());
        assert_eq!(second.call(["GET", &key]), "old");
        first.ok(["SETEX", &key, "1000", "new"]);
        assert_eq!(second.call(["APPEND", &key, "!"]), 4);
        assert_eq!(cluster.nodes[node].client().call(["GET", &key]), "new!");
    }
}

#[test]
fn commands_with_many_keys_are_split() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let (mut client, keys) = (sidecar.client(), keys(60));
    let all = keys.join(" ");
    client
        .ok(format!("MSET {}", keys.iter().map(|key| format!("{key} {key}")).collect::<Vec<_>>().join(" ")));
    assert!(cluster.nodes.iter().all(|node| node.client().call("DBSIZE").int() > 5));
    client.pipeline(keys.iter().step_by(2).map(|key| ["SETEX", key, "1000", key]));
    assert_eq!(client.call(format!("MGET {all}")).items(), keys);
    let mixed = client.call("MGET cache:1 absent cache:2 cache:cold cache:1");
    assert_eq!(format!("{mixed:?}"), r#"["cache:1", nil, "cache:2", nil, "cache:1"]"#);
    let counts = [format!("EXISTS {all} absent cache:1"), format!("TOUCH {all} absent")];
    assert_eq!(client.pipeline(counts), [61, 60]);

    client.pipeline(["PSETEX cache:0 20 old", "PSETEX cache:3 20 old"]);
    until("the expiry", || client.call("EXISTS cache:0 cache:3") == 0);
    assert_eq!(client.pipeline(["UNLINK cache:0 cache:1 cache:2".to_owned(), format!("DEL {all}")]), [2, 56]);
    assert!(client.call("MSET a 1 a").fails_with("ERR wrong number"));
    for unsplittable in ["MSETNX a 1 b 2", "RENAME a b", "SUNION a b", "RENAME cache:1 cache:2"] {
        assert!(client.call(unsplittable).fails_with("CROSSSLOT"), "{unsplittable}");
    }
}

#[test]
fn commands_on_the_whole_keyspace_reach_every_node() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let (mut client, keys) = (sidecar.client(), keys(200));
    client.pipeline(keys.iter().map(|key| ["SETEX", key, "1000", "row"]));
    // The sidecar's own record may appear at any moment, and `DBSIZE` counts it.
    let on_nodes = || cluster.nodes.iter().map(|node| node.client().call("DBSIZE").int()).sum::<i64>();
    let (counted, at_most) = (client.call("DBSIZE").int(), on_nodes());
    assert!((200..=at_most).contains(&counted), "{counted} of {at_most}");
    assert!(client.call("GET cache:leased").is_nil());
    let keys = BTreeSet::from_iter(keys);
    assert_eq!(client.call("KEYS *").items().iter().map(Reply::text).collect::<BTreeSet<_>>(), keys);
    assert_eq!(scan(&mut client, "COUNT 7"), keys);
    assert_eq!(scan(&mut client, "MATCH cache:19? TYPE string").len(), 10);
    assert!(client.call("SCAN soon").is_error());
    assert!(keys.contains(&client.call("RANDOMKEY").text()));

    let sha = client.call(["SCRIPT", "LOAD", "return redis.call('get', KEYS[1])"]).text();
    assert!(keys.iter().take(20).all(|key| client.call(["EVALSHA", &sha, "1", key]) == "row"));
    assert_eq!(client.call(["SCRIPT", "EXISTS", &sha]).items(), [1]);
    cluster.nodes[2].client().ok("SCRIPT FLUSH");
    assert_eq!(client.call(["SCRIPT", "EXISTS", &sha]).items(), [0]);

    client.ok("FLUSHALL");
    assert!(cluster.nodes.iter().all(|node| node.client().keys().is_empty()));
    client.ok(["SET", &cluster.key_on(2, "only"), "v"]);
    assert!((0..10).all(|_| !client.call("RANDOMKEY").is_nil()));
}

fn scan(client: &mut Client, options: &str) -> BTreeSet<String> {
    let (mut cursor, mut found) = (0_u64, BTreeSet::new());
    loop {
        let page = client.call(format!("SCAN {cursor} {options}"));
        found.extend(page.items()[1].items().iter().map(Reply::text));
        cursor = page.items()[0].text().parse().expect("a cursor that clients can parse");
        if cursor == 0 {
            return found;
        }
    }
}

#[test]
fn clusterscan_walks_every_node_and_lists_no_lease() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let mut client = sidecar.client();
    for node in 0..3 {
        client.ok(["SET", &cluster.key_on(node, "plain:"), "v"]);
        assert!(client.call(["GET", &cluster.key_on(node, "cache:")]).is_nil());
    }
    let (mut cursor, mut found) = ("0".to_owned(), BTreeSet::new());
    if cluster.nodes[0].client().call("CLUSTERSCAN 0").fails_with("ERR unknown command") {
        return assert!(client.call("CLUSTERSCAN 0").fails_with("ERR unknown command"));
    }
    loop {
        let page = client.call(["CLUSTERSCAN", &cursor, "COUNT", "1000"]);
        found.extend(page.items()[1].items().iter().map(Reply::text));
        cursor = page.items()[0].text();
        if cursor == "0" {
            break;
        }
    }
    assert_eq!(found, (0..3).map(|node| cluster.key_on(node, "plain:")).collect());
}

#[test]
fn transactions_and_scripts_work_within_a_slot() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let [mut client, mut rival] = [(); 2].map(|()| sidecar.client());
    for node in 0..3 {
        let key = format!("cache:{{{}}}", cluster.key_on(node, "tag"));
        client.ok(["SETEX", &key, "1000", "row"]);
        let body = [format!("APPEND {key} !"), format!("INCR {key}:n")];
        let transaction = ["MULTI", &body[0], &body[1], "EXEC"];
        assert_eq!(format!("{:?}", client.pipeline(transaction)), "[+OK, +QUEUED, +QUEUED, [4, 1]]");
        client.ok(["WATCH", &key]);
        rival.ok(["SETEX", &key, "1000", "theirs"]);
        assert_eq!(client.call(["GET", &key]), "theirs");
        assert!(transaction.map(|command| client.call(command))[3].is_nil());
        let script = "return redis.call('get', KEYS[1]) .. redis.call('get', KEYS[2])";
        assert_eq!(client.call(["EVAL", script, "2", &key, &format!("{key}:n")]), "theirs1");
    }

    let [here, there] = [0, 2].map(|node| cluster.key_on(node, "key"));
    assert!(client.call(["EVAL", "return 1", "2", &here, &there]).fails_with("CROSSSLOT"));
    let replies = client.pipeline(["MULTI", &format!("SET {here} v"), &format!("SET {there} v"), "EXEC"]);
    assert!(
        replies[3].is_error() && replies.iter().any(|reply| reply.fails_with("CROSSSLOT")),
        "{replies:?}"
    );
    assert_eq!(client.call(["EXISTS", &here, &there]), 0);
    assert_eq!(format!("{:?}", client.pipeline(["MULTI", "PING", "EXEC"])), "[+OK, +QUEUED, [+PONG]]");

    // Under a watch, keys of other nodes can still be read.
    rival.ok(["SET", &there, "v"]);
    client.ok(["WATCH", &here]);
    assert_eq!(client.call(["GET", &there]), "v");
}

#[test]
fn subscribers_and_blocked_clients_are_served_by_any_node() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let [mut client, mut worker, mut listener] = [(); 3].map(|()| sidecar.client());
    listener.call("SUBSCRIBE news");
    for (index, node) in cluster.nodes.iter().enumerate() {
        node.client().call(format!("PUBLISH news {index}"));
        assert_eq!(listener.read().items()[2], index.to_string());

        let name = cluster.key_on(index, "jobs");
        worker.send(["BLPOP", &name, "0"]);
        node.await_info("clients", "blocked_clients", "1");
        assert_eq!(client.call(["RPUSH", &name, "job"]), 1);
        assert_eq!(worker.read().items()[1], "job");

        let mut shard_listener = sidecar.client();
        assert_eq!(shard_listener.call(["SSUBSCRIBE", &name]).items()[0], "ssubscribe");
        assert_eq!(client.call(["SPUBLISH", &name, "hello"]), 1);
        assert_eq!(shard_listener.read().items()[2], "hello");
    }
    client.call("PUBLISH news last");
    assert_eq!(listener.read().items()[2], "last");
}

#[test]
fn sharded_channels_on_several_nodes_make_one_subscriber() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let (mut listener, [first, second]) = (sidecar.client(), [0, 1].map(|node| cluster.key_on(node, "news")));
    let replies =
        listener.pipeline([["SSUBSCRIBE", &first], ["SSUBSCRIBE", &second], ["SUNSUBSCRIBE", &first]]);
    assert_eq!(replies.iter().map(|reply| reply.items()[2].int()).collect::<Vec<_>>(), [1, 2, 1]);
    assert_eq!(listener.call("PING").items(), ["pong", ""]);
    assert!(listener.call(["GET", &first]).fails_with("ERR Can't execute"));
}

#[test]
fn cluster_aware_clients_are_told_that_the_sidecar_owns_every_slot() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let mut client = sidecar.client();
    let slots = client.call("CLUSTER SLOTS");
    let [range] = slots.items() else { panic!("{slots:?}") };
    assert_eq!(range.items()[..2], [0, 16383]);
    assert_eq!(range.items()[2].items()[0], "127.0.0.1");
    assert_eq!(range.items()[2].items()[1], i64::from(sidecar.port.number));

    let nodes = client.call("CLUSTER NODES").text();
    assert!(
        nodes.lines().count() == 1 && nodes.contains("myself,master") && nodes.contains("0-16383"),
        "{nodes}"
    );
    for answer in [nodes, format!("{:?}", client.call("CLUSTER SHARDS"))] {
        assert!(answer.contains(&sidecar.port.to_string()), "{answer}");
        assert!(cluster.nodes.iter().all(|node| !answer.contains(&format!(":{}", node.port))), "{answer}");
    }
    assert!(client.call("CLUSTER INFO").text().contains("cluster_state:ok"));
    assert_eq!(client.call("CLUSTER KEYSLOT k"), i64::from(cluster.slot("k")));
    assert_eq!(client.pipeline(["READONLY", "READWRITE", "SELECT 0"]), ["OK"; 3]);
}

#[test]
fn a_cluster_with_a_password_needs_none_in_the_url() {
    let cluster = Cluster::start();
    cluster.nodes.iter().for_each(|node| node.client().ok("CONFIG SET requirepass secret"));
    for url in [cluster.url(), cluster.url().replace("//", "//:secret@")] {
        let sidecar = Sidecar::to(url).rule(RULE).start();
        let (mut client, keys) = (sidecar.client(), keys(30));
        assert!(client.call("MGET a b c").fails_with("NOAUTH"));
        assert!(client.call("CLUSTER SLOTS").fails_with("NOAUTH"));
        client.ok("AUTH secret");
        assert_eq!(client.pipeline(keys.iter().map(|key| ["SETEX", key, "1000", key])), ["OK"; 30]);
        assert_eq!(client.call(format!("MGET {}", keys.join(" "))).items(), keys);
        assert_eq!(client.call("KEYS *").items().len(), 30);
    }
}

#[test]
fn a_user_who_may_not_ask_for_the_slots_does_not_hide_them() {
    let cluster = Cluster::start();
    for mut node in cluster.nodes.iter().map(Redis::client) {
        node.ok("ACL SETUSER reader on >secret ~* +@read");
        node.ok("CONFIG SET requirepass secret");
    }
    let sidecar = sidecar(&cluster);
    let [mut owner, mut reader] = [(); 2].map(|()| sidecar.client());
    owner.ok("AUTH secret");
    reader.ok("AUTH reader secret");
    owner.ok("MSET a 1 b 2 c 3");
    assert_eq!([owner.keys().len(), reader.keys().len()], [3, 3]);
}

#[test]
fn an_error_from_a_script_is_not_the_word_of_the_cluster() {
    let (cluster, outsider) = (Cluster::start(), Redis::start());
    let sidecar = sidecar(&cluster);
    let mut client = sidecar.client();
    let script = "redis.call('incr', KEYS[1]) return redis.error_reply(ARGV[1])";
    let errors = ["TRYAGAIN in a minute", "MOVED 301 permanently", "LOADING the catalogue"];
    for (runs, error) in (1..).zip(errors) {
        assert!(client.call(["EVAL", script, "1", "runs", error]).fails_with(error));
        assert_eq!(client.call("GET runs"), format!("{runs}"));
    }
    assert!(!sidecar.log().contains("catalogue"), "it was taken for an outage");
    for code in ["MOVED", "ASK"] {
        let error = format!("{code} {} {}", cluster.slot("runs"), outsider.port.address());
        assert!(client.call(["EVAL", script, "1", "runs", &error]).fails_with(&error));
    }
    assert_eq!(outsider.client().count("stats", "total_connections_received"), 1);
}

#[test]
fn a_command_for_every_node_waits_out_a_pause() {
    let cluster = Cluster::start();
    let sidecar = sidecar(&cluster);
    let mut client = sidecar.client();
    client.ok("SET k v");
    cluster.nodes.iter().for_each(|node| node.client().ok("CLIENT PAUSE 2500"));
    assert_eq!(client.keys().len(), 1);
}

#[test]
fn a_plain_url_to_a_cluster_node_says_so() {
    let bus = Port::reserve();
    let node = Redis::with(&format!("--cluster-enabled yes --cluster-port {bus}"));
    Sidecar::start(&node, RULE).await_log("redis+cluster://");
}
