use std::{
    process::Output,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use super::{Deployment, on_each_deployment};
use crate::support::{Redis, Sidecar, snowshed, until};

fn unwrap(url: &str, flags: &[&str]) -> Output {
    snowshed().args(["unwrap", "--upstream", url]).args(flags).output().unwrap()
}

#[track_caller]
fn report(run: Output) -> String {
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    String::from_utf8(run.stdout).unwrap()
}

on_each_deployment!(every_value_is_left_plain_with_its_logical_ttl);
fn every_value_is_left_plain_with_its_logical_ttl(redis: Deployment) {
    let sidecar = redis.sidecar("post:* jitter=0% stale=1h");
    redis.log_in(sidecar.client()).pipeline((0..500).map(|id| format!("SETEX post:{id} 1000 post:{id}")));
    let url = redis.url().replace("redis://", "redis://:secret@");
    assert!(report(unwrap(&url, &[])).starts_with("unwrapped 500 keys"));

    let mut checked = 0;
    for mut node in redis.primaries() {
        for key in node.keys() {
            assert_eq!(node.call(["GET", &key]), key);
            assert!((900..=1001).contains(&node.call(["TTL", &key]).int()));
            checked += 1;
        }
    }
    assert_eq!(checked, 500);
}

#[test]
fn match_narrows_it_in_every_database_even_when_redis_is_full() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "* stale=1h");
    let (mut client, mut direct) = (sidecar.client(), redis.client());
    let magic = r#""\xf5\x00shed\xc1\x9e and more""#;
    client.pipeline([
        "SETEX a:1 99 one",
        "SELECT 9",
        "SETEX a:2 99 two",
        "SETEX b:1 99 other",
        "PSETEX a:old 1 x",
    ]);
    client.pipeline([&format!("SETEX a:magic 99 {magic}"), "HSET a:hash f v"]);
    until("a:old to expire", || client.call("EXISTS a:old") == 0);
    direct.ok("CONFIG SET maxmemory 1");

    assert_eq!(
        report(unwrap(&redis.url(), &["--match", "a:*"])),
        "unwrapped 2 keys, and deleted 1 that had expired\n"
    );
    assert_eq!(direct.call("GET a:1"), "one");
    direct.ok("SELECT 9");
    assert_eq!(direct.call("GET a:2"), "two");
    assert_eq!(direct.call("EXISTS a:old"), 0);
    assert!(direct.call("STRLEN b:1").int() > 5);
    assert!(direct.call("TTL a:magic").int() < 120);
    assert_eq!(client.call("GET a:magic"), client.call(format!("ECHO {magic}")));
}

#[test]
fn no_write_is_lost_to_it() {
    let (redis, is_done) = (Redis::start(), AtomicBool::new(false));
    let sidecar = Sidecar::start(&redis, "post:* stale=1h");
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut client, mut reader) = (sidecar.client(), sidecar.client());
            for round in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                client.pipeline((0..200).map(|id| format!("SETEX post:{id} 1000 v{round}")));
                let values = reader.pipeline((0..200).map(|id| format!("GET post:{id}")));
                assert!(values.iter().all(|value| *value == format!("v{round}")), "{values:?}");
            }
        });
        let has_met_the_writer = (0..200).any(|_| {
            writer.is_finished()
                || String::from_utf8_lossy(&unwrap(&redis.url(), &[]).stderr).contains("still writes")
        });
        is_done.store(true, Ordering::Relaxed);
        assert!(has_met_the_writer);
    });
}

#[test]
fn keys_that_it_may_not_touch_make_it_fail() {
    let redis = Redis::with("--user app on >pw ~a:* +@all");
    let sidecar = Sidecar::start(&redis, "* stale=1h");
    sidecar.client().pipeline(["SETEX a:1 99 one", "SETEX b:1 99 other"]);
    let run = unwrap(&redis.url().replace("//", "//app:pw@"), &[]);
    assert!(!run.status.success() && String::from_utf8_lossy(&run.stderr).contains("--match"), "{run:?}");
    assert_eq!(redis.client().call("GET a:1"), "one");
}
