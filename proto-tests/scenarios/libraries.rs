//! Habits of cache libraries that snowshed has to notice by itself.

use std::{thread, time::Duration};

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

#[test]
fn a_library_with_its_own_expiry_gets_exact_ttls_and_holds() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s wait=60s lease=60s");
    reject_stale_values(&sidecar);
    sidecar.await_log("jitter");

    let [mut first, mut second] = [(); 2].map(|()| sidecar.client());
    first.pipeline((0..20).map(|n| format!("SETEX cache:page:{n} 100000 row")));
    let ttls = first.pipeline((0..20).map(|n| format!("TTL cache:page:{n}")));
    assert!(ttls.iter().all(|ttl| (99_900..=100_000).contains(&ttl.int())), "{ttls:?}");

    first.ok("PSETEX cache:page:99 20 old");
    until("the expiry", || first.call("EXISTS cache:page:99") == 0);
    assert!(first.call("GET cache:page:99").is_nil());
    second.write(b"GET cache:page:99\r\nGET cache:page:99\r\n");
    sidecar.await_stat("reads_held", 2);
    first.ok("SETEX cache:page:99 600 new");
    assert_eq!([second.read(), second.read()], ["new", "new"]);

    first.pipeline((0..20).map(|n| format!("SETEX cache:user:{n} 100000 row")));
    let ttls = first.pipeline((0..20).map(|n| format!("TTL cache:user:{n}")));
    assert!(ttls.iter().any(|ttl| ttl.int() > 100_000), "another shape lost its jitter");
}

#[test]
fn a_rule_that_sets_its_jitter_keeps_it() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* jitter=15% stale=60s wait=60s lease=60s");
    reject_stale_values(&sidecar);
    let mut client = sidecar.client();
    client.pipeline((0..20).map(|n| format!("SETEX cache:page:{n} 100000 row")));
    let ttls = client.pipeline((0..20).map(|n| format!("TTL cache:page:{n}")));
    assert!(ttls.iter().any(|ttl| ttl.int() > 100_000), "{ttls:?}");
}

/// Twice, a caller is given a value past its TTL, rejects it and writes its own.
fn reject_stale_values(sidecar: &Sidecar) {
    let [mut winner, mut other] = [(); 2].map(|()| sidecar.client());
    for key in ["cache:page:1", "cache:page:2"] {
        winner.ok(["PSETEX", key, "20", "old"]);
        until("the expiry", || winner.call(["EXISTS", key]) == 0);
        assert!(winner.call(["GET", key]).is_nil());
        assert_eq!(other.call(["GET", key]), "old");
        thread::sleep(Duration::from_millis(50));
        winner.ok(["SETEX", key, "600", "new"]);
        other.ok(["SETEX", key, "600", "new"]);
    }
}
