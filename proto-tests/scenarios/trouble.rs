//! Redis is full, or is a replica, or has one.

use crate::support::{Client, Redis, Reply, Sidecar, until};

const RULE: &str = "cache:* jitter=0% stale=60s wait=0s";
const POLICIES: [&str; 8] = [
    "noeviction",
    "allkeys-lru",
    "allkeys-lfu",
    "allkeys-random",
    "volatile-lru",
    "volatile-lfu",
    "volatile-random",
    "volatile-ttl",
];

#[test]
fn reads_and_deletes_work_under_every_maxmemory_policy() {
    for policy in POLICIES {
        let redis = Redis::with(&format!("--maxmemory 4mb --maxmemory-policy {policy}"));
        let sidecar = Sidecar::start(&redis, RULE);
        let (mut client, row) = (sidecar.client(), "r".repeat(20_000));
        let stored = (0..400).filter(|n| {
            let reply = client.call(["SETEX", &format!("cache:{n}"), "1000", &row]);
            assert!(reply == "OK" || reply.fails_with("OOM"), "{policy}: {reply:?}");
            reply == "OK"
        });
        let refused = 400 - stored.count() as i64;
        assert!(refused + redis.client().count("stats", "evicted_keys") > 100, "{policy}: Redis is not full");

        // Any key may be evicted between two commands.
        let mut found = 0;
        for key in (0..400).rev().map(|n| format!("cache:{n}")) {
            let ask = ["GET", "STRLEN", "EXISTS", "TYPE", "TTL", "BITCOUNT"].map(|name| [name, &key]);
            let [value, length, exists, kind, ttl, bits] = &client.pipeline(ask)[..] else { unreachable!() };
            let sound = (*value == row || value.is_nil())
                && (*length == 20_000 || *length == 0)
                && (*exists == 1 || *exists == 0)
                && (*kind == "string" || *kind == "none")
                && (*ttl == -2 || (900..=1000).contains(&ttl.int()))
                && (*bits == 80_000 || *bits == 0 || bits.is_error());
            assert!(sound, "{policy}, {key}: {value:?} {length:?} {exists:?} {kind:?} {ttl:?} {bits:?}");
            found += usize::from(*value == row);
        }
        assert!(found > 0, "{policy}: nothing was read");
        let deleted = client.pipeline((0..400).map(|n| format!("DEL cache:{n}")));
        assert!(deleted.iter().all(|count| *count == 0 || *count == 1), "{policy}: {deleted:?}");
        assert_eq!(client.call("KEYS *").items().len(), 0, "{policy}");
    }
}

#[test]
fn a_redis_with_no_room_at_all_still_reads_expires_and_deletes() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = sidecar.client();
    write_fresh_and_expired(&mut client);
    redis.client().pipeline(["SCRIPT FLUSH", "CONFIG SET maxmemory 1"]);
    assert_common_reads(&mut client);
    assert!(client.call("SETEX cache:new 1000 row").fails_with("OOM"));
    assert_eq!(client.pipeline(["EXPIRE cache:k 2000", "DEL cache:old", "UNLINK cache:k"]), [1, 0, 1]);
}

#[test]
fn a_read_only_replica_serves_values_and_never_an_envelope() {
    let primary = Redis::start();
    let replica = primary.replica();
    let [writer, reader] = [&primary, &replica].map(|redis| Sidecar::start(redis, RULE));
    write_fresh_and_expired(&mut writer.client());
    until("replication", || replica.client().call("EXISTS cache:k cache:old") == 2);

    let mut client = reader.client();
    until("the expiry", || client.call("EXISTS cache:old") == 0);
    assert_common_reads(&mut client);
    for write in ["SETEX cache:k 1000 new", "DEL cache:k", "EXPIRE cache:k 5"] {
        assert!(client.call(write).fails_with("READONLY"), "{write}");
    }
    for (command, right) in
        [("BITCOUNT cache:k", 16), ("EVAL_RO \"return #redis.call('get', KEYS[1])\" 1 cache:k", 3)]
    {
        let reply = client.call(command);
        assert!(reply == right || reply.is_error(), "{command}: {reply:?}");
    }
    primary.client().ok("SET cache:plain row");
    until("a plain value to be counted", || client.call("BITCOUNT cache:plain") == 16);
}

fn write_fresh_and_expired(client: &mut Client) {
    assert_eq!(client.pipeline(["SETEX cache:k 1000 row", "PSETEX cache:old 20 row"]), ["OK"; 2]);
    until("the expiry", || client.call("EXISTS cache:old") == 0);
}

#[track_caller]
fn assert_common_reads(client: &mut Client) {
    assert_eq!(
        client.pipeline(["GET cache:k", "GETRANGE cache:k 1 -1", "TYPE cache:k"]),
        ["row", "ow", "string"]
    );
    assert_eq!(client.pipeline(["STRLEN cache:k", "EXISTS cache:k cache:old", "TTL cache:old"]), [3, 1, -2]);
    assert!((900..=1000).contains(&client.call("TTL cache:k").int()));
    let values = client.call("MGET cache:k cache:old cache:cold");
    assert_eq!(values.items(), [Reply::Bulk("row".into()), Reply::Nil, Reply::Nil]);
}

#[test]
fn wait_counts_only_replicas_that_have_the_write() {
    let primary = Redis::start();
    let replica = primary.replica();
    let sidecar = Sidecar::start(&primary, RULE);
    let [mut writer, mut bystander] = [(); 2].map(|()| sidecar.client());
    writer.ok("SETEX cache:k 1000 first");
    assert_eq!(writer.call("WAIT 1 0"), 1);

    replica.freeze();
    writer.ok("SETEX cache:k 1000 second");
    assert_eq!(writer.call("WAIT 1 100"), 0);
    assert_eq!(writer.pipeline(["MULTI", "INCR n", "EXEC", "WAIT 1 100"])[3], 0);
    writer.ok("SETEX cache:k 1000 third");
    writer.send("WAIT 1 0");
    primary.await_info("clients", "blocked_clients", "1");
    assert_eq!(bystander.pipeline(["GET cache:k", "SET other v"]), ["third", "OK"]);
    assert!(writer.is_quiet());
    replica.thaw();
    assert_eq!(writer.read(), 1);
    assert!(replica.client().call("GET cache:k").bytes().ends_with(b"third"));
}
