use super::{Deployment, on_each_deployment};
use crate::support::{Cluster, Sidecar};

on_each_deployment!(expiry_is_spread_over_the_window);
fn expiry_is_spread_over_the_window(redis: Deployment) {
    let sidecar = redis.sidecar("post:*");
    let mut client = redis.log_in(sidecar.client());
    client.pipeline((0..300).map(|id| format!("SETEX post:{id} 86400 row")));
    client.pipeline((300..600).map(|id| format!("SET post:{id} row")));
    client.ok("SETEX unprotected 86400 row");

    let counts = client.call("SNOWSHED EXPIRE * OVER 10000");
    assert_eq!([counts.items()[1].int(), counts.items()[3].int()], [600, 1]);
    let mut quarters = [0; 4];
    for ttl in client.pipeline((0..600).map(|id| format!("PTTL post:{id}"))) {
        assert_ne!(ttl, -1);
        quarters[ttl.int().max(0) as usize / 2_501_000] += 1;
    }
    // Seven standard deviations from the 150 that are expected.
    assert!(quarters.iter().all(|count| (75..225).contains(count)), "{quarters:?}");
}

#[test]
fn a_key_is_expired_while_its_slot_moves() {
    let cluster = Cluster::start();
    let sidecar = Sidecar::to(cluster.url()).rule("post:*").start();
    let (mut client, key) = (sidecar.client(), cluster.key_on(0, "post:"));
    client.ok(format!("SETEX {key} 86400 row"));
    cluster.begin_move(cluster.slot(&key), 0, 1);
    let port = cluster.nodes[1].port.to_string();
    cluster.nodes[0].client().ok(["MIGRATE", "127.0.0.1", &port, &key, "0", "10000"]);

    assert_eq!(client.call("SNOWSHED EXPIRE * OVER 10000").items()[1], 1);
    assert!(client.call(["TTL", &key]).int() <= 10_001);
}
