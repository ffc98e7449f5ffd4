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

#[test]
fn a_walk_through_cold_rows_leases_one_key_of_each_read_and_is_still_merged() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s");
    let (mut job, mut direct) = (sidecar.client(), redis.client());
    let keys = |batch: u32| (0..500).map(move |row| format!("cache:{}", batch * 500 + row));
    let mget = |batch| ["MGET".to_owned()].into_iter().chain(keys(batch)).collect::<Vec<_>>();
    let fill = |job: &mut Client, batch| job.pipeline(keys(batch).map(|key| format!("SETEX {key} 9000 row")));
    let mut is_sampled = |batch: &u32| {
        assert!(job.call(mget(*batch)).items().iter().all(Reply::is_nil));
        let leases = keys(*batch).map(|key| format!("{key}~snowshed~fill"));
        let is_sampled =
            direct.call(["EXISTS".to_owned()].into_iter().chain(leases).collect::<Vec<_>>()) == 1;
        if !is_sampled {
            fill(&mut job, *batch);
        }
        is_sampled
    };
    let batch = (0..200).find(&mut is_sampled).expect("every key of every read was leased");
    assert!(batch >= 20);

    let mut visitor = sidecar.client();
    visitor.send(mget(batch));
    sidecar.await_stat("reads_held", 1);
    fill(&mut job, batch);
    assert_eq!(visitor.read().items()[0], "row");
    let ttls = direct.pipeline(keys(batch).map(|key| format!("TTL {key}")));
    let (least, most) = (ttls.iter().map(Reply::int).min(), ttls.iter().map(Reply::int).max());
    assert!(most.unwrap() - least.unwrap() < 60, "one query loaded the keys, yet they expire apart");
}
