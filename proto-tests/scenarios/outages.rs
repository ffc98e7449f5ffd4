//! What the sidecar does by itself while Redis is away or has nothing to do.

use std::{thread::sleep, time::Duration};

use crate::support::{Redis, Sidecar};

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
