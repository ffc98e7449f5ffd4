//! Whatever a client pipelines stays pipelined. A relay in front of each server counts the round trips.

use crate::support::{Cluster, Redis, Relay, Reply, Sidecar, until};

/// What cache libraries send. Each is repeated in one pipeline, with `#` as the number of the repetition and
/// `@` as a prefix for its keys.
const PIPELINES: &[&str] = &[
    "MULTI; SET @# row; EXPIRE @# 600; EXEC",
    "MULTI; HSET @# field row; EXPIRE @# 600; EXEC",
    "MULTI; INCR @; EXPIRE @ 600; EXEC",
    "MULTI; MSET @{#}a row @{#}b row; EXPIRE @{#}a 600; EXPIRE @{#}b 600; EXEC",
    "MULTI; SADD @{tag} #; SETEX @{tag}row 600 row; EXEC",
    "MULTI; DEL @#; HSET @# field row; EXEC",
    "SETEX @# 600 row; MULTI; TTL @#; GET @#; EXEC",
    "MULTI; PTTL @#; SMEMBERS @#; EXEC",
    "SET @# row NX; GET @#",
    "SET @# row NX EX 600; GET @#",
    "SETNX @# row; EXPIRE @# 600",
    "INCR @#; EXPIRE @# 600",
    "HMSET @# field row; EXPIRE @# 600; HGETALL @#",
    "SETEX @# 600 row; SADD @tag @#; EXPIRE @tag 600",
    "SETEX @# 600 row; GET @0; GET @#; MGET @#",
    "MSET @#a row @#b row; DEL @#c @#d; EXISTS @#e @#f",
];
/// In these, a command waits for the one before it where its key may be in an envelope.
const WITHOUT_ENVELOPES: &[&str] = &[
    "SETEX @# 600 row; EXISTS @#; GET @#; DEL @#",
    "SETEX @# 600 row; GETEX @# EX 600; GET @#",
    "EVAL \"return redis.call('incr', KEYS[1])\" 1 @#; GET @#",
    "MSET @{tag}a row @{tag}b row; MGET @{tag}a @{tag}b",
];
/// These take more round trips, for the leases of their misses.
const MISSES: &[&str] = &[
    "GET @#",
    "MGET @#a @#b",
    "SETEX @#a 600 row; GET @#a; GET @#b",
    "HGETALL @#",
    "GET @#; SETEX @# 600 row",
];
/// A rule, the family of keys to use under it, and the round trips allowed. Envelopes may cost one more, and
/// `invalidated_by` another.
const RULES: [(&str, &str, u64); 5] = [
    ("cache:*", "plain", 1),
    ("cache:*", "cache", 1),
    ("guarded:* absent=NONE", "guarded", 1),
    ("stale:* stale=60s", "stale", 2),
    ("dated:* invalidated_by=changed", "dated", 3),
];
/// More would fill a new client's window with reads.
const REPEATS: usize = 40;

/// The most round trips that the pipeline takes to any one server.
fn round_trips(sidecar: &Sidecar, relays: &[Relay], pipeline: &str, prefix: &str) -> u64 {
    let repeat =
        |n: usize| pipeline.split("; ").map(move |it| it.replace('@', prefix).replace('#', &n.to_string()));
    relays.iter().for_each(|relay| relay.count_round_trips_with(&[prefix, "MULTI"]));
    let replies = sidecar.client().pipeline((0..REPEATS).flat_map(repeat));
    assert!(!replies.iter().any(Reply::is_error), "{pipeline}: {replies:?}");
    relays.iter().map(Relay::round_trips).max().unwrap()
}

/// The best of several tries counts, since the sidecar asks now and then what its users may do, and a busy
/// machine may split a write in two. A pipeline that is not kept together takes dozens in every try.
fn check(url: &str, relays: &[Relay]) {
    for (rule, family, most) in RULES {
        let sidecar = Sidecar::to(url).rule(rule).env("RUST_LOG", "debug").start();
        let has_envelopes = most > 1;
        if !has_envelopes {
            sidecar.await_log("a sample has found no envelopes");
        }
        let hits = PIPELINES.iter().chain(WITHOUT_ENVELOPES.iter().filter(|_| !has_envelopes));
        // Leases are claimed as replies come, and an `MGET` may get its last one from any of the servers.
        // The guard looks at a miss first, so a lease may be claimed after its fill, and has to be released.
        let for_misses = most + relays.len() as u64 + if family == "guarded" { 2 } else { 0 };
        let pipelines = hits.map(|it| (it, most)).chain(MISSES.iter().map(|it| (it, for_misses)));
        for (number, (pipeline, most)) in pipelines.enumerate() {
            let mut counts = Vec::new();
            let is_kept_together = (0..10).any(|it| {
                let count = round_trips(&sidecar, relays, pipeline, &format!("{family}:{number}:{it}:"));
                counts.push(count);
                (1..=most).contains(&count)
            });
            assert!(is_kept_together, "{pipeline} on {family} keys took {counts:?} round trips");
        }
    }
}

#[test]
fn pipelines_stay_pipelined_on_one_server() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    check(&relay.url(), &[relay]);
}

#[test]
fn pipelines_stay_pipelined_on_a_cluster() {
    let cluster = Cluster::start();
    let relays: Vec<_> = cluster.nodes.iter().map(Relay::to).collect();
    for (node, relay) in cluster.nodes.iter().zip(&relays) {
        node.client().ok(format!("CONFIG SET cluster-announce-port {}", relay.port()));
    }
    for node in &cluster.nodes {
        let is_listed = |relay: &Relay| {
            node.client().call("CLUSTER NODES").text().contains(&format!(":{}@", relay.port()))
        };
        until("the relays to be announced", || relays.iter().all(is_listed));
    }
    check(&format!("redis+cluster://127.0.0.1:{}", relays[0].port()), &relays);
}

#[test]
fn a_long_pipeline_of_writes_reaches_redis_before_any_reply_is_back() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    let sidecar = Sidecar::to(relay.url()).rule("cache:*").start();
    let mut client = sidecar.client();
    assert_eq!(client.call("INCR n"), 1);
    relay.delay_replies_with(":2\r\n");
    (0..1000).for_each(|_| client.send("INCR n"));
    until("all to have run", || redis.client().call("GET n") == "1001");
    relay.release();
    assert!((2..=1001).all(|count| client.read() == count));
}
