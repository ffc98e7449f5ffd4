//! Early refresh when Redis's replies are slow to arrive.

use std::{thread::sleep, time::Duration};

use crate::support::{Redis, Relay, Sidecar, until};

#[test]
fn a_withheld_key_stays_absent_when_replies_arrive_after_its_deadline() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    let sidecar = Sidecar::to(relay.url()).rule("cache:* jitter=0% wait=60s lease=60s").start();
    let (mut filler, mut reader, mut direct) = (sidecar.client(), sidecar.client(), redis.client());
    // The fill takes a second, so the value is due for a quarter of its life.
    assert!(filler.call("GET cache:k").is_nil());
    sleep(Duration::from_secs(1));
    filler.ok("SETEX cache:k 4 row:1");
    until("the early nil", || filler.call("GET cache:k").is_nil());

    // Both the value and the count end in these bytes.
    relay.delay_replies_with(":1\r\n");
    reader.send("GET cache:k");
    filler.send("EXISTS cache:k");
    until("the deadline", || direct.call("EXISTS cache:k") == 0);
    sleep(Duration::from_millis(50));
    relay.release();

    assert_eq!(filler.read(), 0);
    filler.ok("SETEX cache:k 1000 row:1");
    assert_eq!(reader.read(), "row:1");
}
