//! What clients cost Redis. The margins leave room for snowshed's own heartbeat and spare connections.

use crate::support::{Client, Redis, Reply, Sidecar};

#[test]
fn a_hit_is_one_get() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (mut client, mut direct) = (sidecar.client(), redis.client());
    client.ok("SETEX cache:k 600 row");
    direct.ok("CONFIG RESETSTAT");
    for _ in 0..100 {
        assert_eq!(client.pipeline(["GET cache:k"; 20]), ["row"; 20]);
    }
    assert_eq!(redis.calls("GET"), 2000);
    let others = direct.count("stats", "total_commands_processed") - 2000;
    assert!(others < 100, "{}", direct.call("INFO commandstats").text());
}

#[test]
fn a_connection_per_request_opens_none_upstream() {
    let redis = Redis::with("--requirepass secret");
    let sidecar = Sidecar::start(&redis, "cache:*");
    let request = |command: &str| {
        let mut client = sidecar.client();
        client.ok("AUTH secret");
        client.ok("SELECT 1");
        client.call(command)
    };
    let mut direct = redis.client();
    direct.ok("AUTH secret");
    assert_eq!(request("SETEX cache:k 600 row"), "OK");
    direct.ok("CONFIG RESETSTAT");
    for _ in 0..200 {
        assert_eq!(request("GET cache:k"), "row");
    }
    let opened = direct.count("stats", "total_connections_received");
    assert!(opened < 10, "{opened} connections were opened");
}

#[test]
fn clients_that_introduce_themselves_still_share_a_connection() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let mut clients: Vec<_> = (0..100).map(|_| sidecar.client()).collect();
    for client in &mut clients {
        client.pipeline(["HELLO 3", "CLIENT SETINFO LIB-NAME redis-py", "CLIENT SETNAME web", "INFO server"]);
        client.ok("SETEX cache:k 600 row");
    }
    let open = redis.client().count("clients", "connected_clients");
    assert!(open < 20, "{open} connections are open");
}

#[test]
fn transactions_reuse_their_connections() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    for count in 1..=100 {
        assert_eq!(sidecar.client().transact("INCR n").items(), [count]);
    }
    let opened = redis.client().count("stats", "total_connections_received");
    assert!(opened < 30, "{opened} connections were opened");
}

const BATCH: u32 = 500;

fn keys_of(batch: u32) -> Vec<String> {
    (0..BATCH).map(|row| format!("cache:{}", batch * BATCH + row)).collect()
}

fn command(name: &str, keys: &[String]) -> Vec<String> {
    [&[name.to_owned()], keys].concat()
}

fn fill(client: &mut Client, keys: &[String]) {
    client.pipeline(keys.iter().map(|key| format!("SETEX {key} 9000 row")));
}

/// Reads and fills cold rows until a read takes no lease. Gives that read's keys, not yet filled.
fn walk(job: &mut Client, direct: &mut Client) -> Option<Vec<String>> {
    for batch in 0..100 {
        let keys = keys_of(batch);
        assert!(job.call(command("MGET", &keys)).items().iter().all(Reply::is_nil));
        let leases: Vec<_> = keys.iter().map(|key| format!("{key}~snowshed~fill")).collect();
        if direct.call(command("EXISTS", &leases)) == 0 {
            assert!(batch * BATCH >= 10_000);
            return Some(keys);
        }
        fill(job, &keys);
    }
    None
}

#[test]
fn the_unleased_keys_of_a_walk_expire_together_and_are_not_taken_for_missing_rows() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s");
    let (mut job, mut direct) = (sidecar.client(), redis.client());
    let keys = walk(&mut job, &mut direct).unwrap();
    keys.chunks(50).for_each(|keys| fill(&mut job, keys));

    let ttls = direct.pipeline(keys.iter().map(|key| format!("TTL {key}")));
    assert!(ttls.iter().all(|ttl| ttl.int().abs_diff(ttls[0].int()) < 60), "the keys expire apart");
    assert_eq!(sidecar.stat("fills_awaited"), sidecar.stat("fills"));
}

#[test]
fn a_read_after_a_delete_does_not_wait_for_the_old_row_that_a_walk_is_loading() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s");
    let (keys, mut visitor) = (walk(&mut sidecar.client(), &mut redis.client()).unwrap(), sidecar.client());
    assert_eq!(visitor.call(["DEL", &keys[250]]), 0);
    assert!(visitor.call(command("MGET", &keys)).items().iter().all(Reply::is_nil));
    assert_eq!(sidecar.stat("reads_held"), 0);
}

#[test]
fn a_walk_under_a_cap_leases_every_key() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s max_fills=4");
    assert_eq!(walk(&mut sidecar.client(), &mut redis.client()), None);
}
