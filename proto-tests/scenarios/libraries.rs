//! Habits of cache libraries that snowshed has to notice by itself.

use crate::support::{Redis, Reply, Sidecar, until};

#[test]
fn double_checked_locking_is_learned_and_unlearned() {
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

    assert!(read_twice().0, "nothing is known about this shape yet");
    // A busy machine can take more than the 50 ms that a second read has.
    until("a second read that is not held", || !read_twice().0);
    assert_eq!(sidecar.stat("holds_timed_out"), 0);

    // Two fills show that the reads came from two callers who share a pooled connection.
    until("a miss that draws two fills", || {
        let (held, key) = read_twice();
        sidecar.client().ok(["SETEX", &key, "600", "row"]);
        !held
    });
    assert!(read_twice().0, "second reads still get nil");
}
