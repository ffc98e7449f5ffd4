//! Habits of cache libraries that snowshed has to notice by itself.

use crate::support::{Redis, Reply, Sidecar};

#[test]
fn double_checked_locking_is_not_held_until_two_fills_show_two_callers() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=4s lease=60s");
    let (mut client, mut keys) = (sidecar.client(), (0..).map(|n| format!("cache:page:{n}")));
    // Whether the second read was held, and the key.
    let mut read_twice = || {
        let (key, before) = (keys.next().unwrap(), sidecar.stat("reads_held"));
        assert_eq!([client.call(["GET", &key]), client.call(["GET", &key])], [Reply::Nil, Reply::Nil]);
        client.ok(["SETEX", &key, "600", "row"]);
        (sidecar.stat("reads_held") > before, key)
    };

    assert!(!read_twice().0 && !read_twice().0, "a filler that looks once more is held behind itself");

    // Two fills show that the reads came from two callers who share a pooled connection.
    let (_, key) = read_twice();
    sidecar.client().ok(["SETEX", &key, "600", "row"]);
    assert!(read_twice().0, "second reads still get nil");
}
