//! Each trouble is named in `INFO`, the metrics and one warning.

use super::{PAGES, Watched};
use crate::support::{Client, Redis, Sidecar, await_held, until};

/// Repeats `traffic` until the state shows, and returns the warning.
#[track_caller]
fn diagnose(watched: &Watched, state: &str, mut traffic: impl FnMut(&mut Client, usize)) -> String {
    let (mut client, mut round) = (watched.sidecar.client(), 0);
    until(state, || {
        round += 1;
        traffic(&mut client, round);
        client.info("snowshed", "snowshed_diagnosis").unwrap() == state
    });
    assert!(client.info("snowshed", "snowshed_rule0").unwrap().contains(&format!("diagnosis={state}")));
    assert_eq!(watched.metric(&format!("diagnosis{{rule=\"pages\",state=\"{state}\"}}")), 1.0);
    assert!(format!("{:?}", client.call("SNOWSHED RULES")).contains(state));
    let state = &format!("diagnosis=\"{state}\"");
    watched.sidecar.await_log(state);
    let log = watched.sidecar.log();
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("WARN") && line.contains(state)).collect();
    assert_eq!(warnings.len(), 1, "{log}");
    warnings[0].to_owned()
}

fn miss_and_fill(client: &mut Client, round: usize) {
    client.pipeline((0..20).map(|number| format!("GET cache:{round}:{number}")));
    client.pipeline((0..20).map(|number| format!("SETEX cache:{round}:{number} 60 row")));
}

#[test]
fn avalanche() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let mut client = watched.sidecar.client();
    until("a baseline", || !watched.json("/api/state")["rules"][0]["usual_misses_per_second"].is_null());
    assert_eq!(client.info("snowshed", "snowshed_diagnosis").unwrap(), "healthy");
    let flood =
        |client: &mut Client, round| (0..10).for_each(|part| miss_and_fill(client, round * 10 + part));
    assert!(diagnose(&watched, "avalanche", flood).contains("`max_fills`"));
}

#[test]
fn breakdown() {
    let redis = Redis::start();
    let (watched, read) = (Watched::pages(&redis), ["GET", "cache:home\nforged line"]);
    assert!(watched.sidecar.client().call(read).is_nil());
    let mut waiters: Vec<_> = (0..20).map(|_| watched.sidecar.client()).collect();
    waiters.iter_mut().for_each(|waiter| waiter.send(read));
    await_held([&watched.sidecar], 20);
    let warning = diagnose(&watched, "breakdown", |_, _| {});
    assert!(
        warning.contains(r"20 reads waited at once for the key cache:home\nforged line. The key was new")
    );
    assert!(!warning.contains("`stale`"));
    assert!(!watched.sidecar.client().call("INFO").text().contains("cache:home"));
    assert!(!watched.get("/api/state").body.contains("cache:home"));
}

#[test]
fn penetration() {
    let redis = Redis::start();
    let watched = Watched::start(Sidecar::to(redis.url()).rule(&PAGES.replace("lease=60s", "lease=1s")));
    let scan = |client: &mut Client, round| {
        client.pipeline((0..20).map(|number| format!("GET cache:{round}:{number}")));
    };
    assert!(diagnose(&watched, "penetration", scan).contains("`absent`"));
    assert!(!watched.sidecar.log().contains("avalanche"));
}

#[test]
fn a_redis_that_refuses_writes_is_no_penetration() {
    let redis = Redis::with("--min-replicas-to-write 1");
    let watched = Watched::start(Sidecar::to(redis.url()).rule(&PAGES.replace("lease=60s", "lease=1s")));
    assert!(diagnose(&watched, "writes_refused", miss_and_fill).contains("replicas"));
}

#[test]
fn reads_that_get_the_fallback_are_turned_away() {
    let redis = Redis::start();
    let rule = "cache:* name=pages wait=0s max_miss_rate=1/s overflow=fallback fallback=none";
    let watched = Watched::start(Sidecar::to(redis.url()).rule(rule));
    assert!(diagnose(&watched, "turning_away", miss_and_fill).contains("`max_miss_rate`"));
}

#[test]
fn low_hit_rate() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    watched.sidecar.client().ok("SETEX cache:home 60 row");
    let half_and_half = |client: &mut Client, round| {
        client.pipeline(["GET cache:home"; 20]);
        miss_and_fill(client, round);
    };
    assert!(diagnose(&watched, "low_hit_rate", half_and_half).contains("Longer TTLs"));
}

#[test]
fn a_full_redis_is_not_taken_for_penetration() {
    // This user may not run `INFO`, and a transaction's writes are refused before they run.
    for (user, fill) in [("+@all -info", "SETEX {} 60 row"), ("+@all", "MULTI;SETEX {} 60 row;EXEC")] {
        let redis = Redis::with("--maxmemory 1 --maxmemory-policy noeviction");
        redis.client().ok(format!("ACL SETUSER default {user}"));
        let watched = Watched::pages(&redis);
        let mut client = watched.sidecar.client();
        until("the diagnosis", || {
            for key in (0..20).map(|_| format!("cache:{}", rand::random::<u32>())) {
                assert!(client.call(["GET", &key]).is_nil());
                client.pipeline(fill.replace("{}", &key).split(';'));
            }
            watched.json("/api/state")["rules"][0]["diagnosis"] == "redis_full"
        });
        watched
            .sidecar
            .await_log("Redis is full and refuses writes, so misses are not filled. Raise its `maxmemory`");
    }
}

#[test]
fn a_flush_is_named_whoever_sends_it() {
    for is_direct in [true, false] {
        let redis = Redis::start();
        if !is_direct {
            redis.client().ok("ACL SETUSER default -info");
        }
        let watched = Watched::pages(&redis);
        let mut client = watched.sidecar.client();
        if is_direct {
            watched.sidecar.await_log("watching Redis");
        }
        if is_direct { redis.client() } else { watched.sidecar.client() }.ok("FLUSHALL");
        let mut round = 0;
        until("the warning", || {
            round += 1;
            miss_and_fill(&mut client, round);
            watched.sidecar.log().contains("Redis was flushed, and the hit rate is 0%")
        });
        assert_eq!(watched.metric("diagnosis{rule=\"pages\",state=\"flush\"}"), 1.0);
        assert!(!watched.json("/api/state")["rules"][0]["remedy"].as_str().unwrap().contains("jitter"));
    }
}

#[test]
fn many_hits_and_then_many_overwrites() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let mut callers: Vec<_> = (0..12).map(|_| watched.sidecar.client()).collect();
    // State that one caller reads and writes back is no stampede.
    callers[0].pipeline(["SETEX cache:cart 600 items", "GET cache:cart"].repeat(20));
    callers[0].pipeline(["SETEX cache:cart 600 items"; 20]);
    assert_eq!(watched.metric("hits_overwritten_total{rule=\"pages\"}"), 0.0);

    callers[0].ok("SETEX cache:menu 600 v1");
    let warning = diagnose(&watched, "overwrites", |_, _| {
        callers.iter_mut().for_each(|caller| drop(caller.call("GET cache:menu")));
        callers.iter_mut().for_each(|caller| caller.ok("SETEX cache:menu 600 v2"));
    });
    assert!(warning.contains("callers read the key cache:menu and wrote it again"));
    assert!(watched.metric("hits_overwritten_total{rule=\"pages\"}") >= 9.0);
}

#[test]
fn overwrites_of_a_hash_count_unless_it_holds_many_entries() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let mut callers: Vec<_> = (0..12).map(|_| watched.sidecar.client()).collect();
    callers[0].pipeline(["HSET cache:posts 1 row", "HSET cache:menu data v1 checksum 1"]);
    for caller in &mut callers {
        caller.call("HGET cache:posts 1");
        caller.call("HSET cache:posts 2 row");
    }
    assert_eq!(watched.metric("hits_overwritten_total{rule=\"pages\"}"), 0.0);

    let warning = diagnose(&watched, "overwrites", |_, _| {
        callers.iter_mut().for_each(|caller| drop(caller.call("HGETALL cache:menu")));
        callers.iter_mut().for_each(|caller| caller.ok("HMSET cache:menu data v2 checksum 2"));
    });
    assert!(warning.contains("callers read the key cache:menu and wrote it again"));
}
