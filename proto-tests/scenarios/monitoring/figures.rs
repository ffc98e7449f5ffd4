//! Metrics, the `SNOWSHED` listings and the forecast say what happened.

use std::{slice, thread::sleep, time::Duration};

use serde_json::Value;

use super::{PAGES, Watched, field};
use crate::support::{Cluster, Origin, Redis, Reply, Sidecar, await_held, stampede};

#[test]
fn a_stampede_shows_in_its_own_rules_metrics() {
    let redis = Redis::start();
    let watched = Watched::start(Sidecar::to(redis.url()).rule(PAGES).rule("feed:* name=feeds"));
    stampede(slice::from_ref(&watched.sidecar), 6, "cache:home");
    for (name, value) in [
        ("hits_total", 5),
        ("misses_total", 1),
        ("origin_calls_saved_total", 5),
        ("fill_seconds_count", 1),
        ("hold_seconds_count", 5),
    ] {
        let values = ["pages", "feeds"].map(|rule| watched.metric(&format!("{name}{{rule=\"{rule}\"}}")));
        assert_eq!(values, [value.into(), 0.0], "{name}");
    }
}

#[test]
fn histograms_hold_the_time_that_passed() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let [mut filler, mut first, mut second] = [(); 3].map(|()| watched.sidecar.client());
    assert!(filler.call("GET cache:k").is_nil());
    first.send("GET cache:k");
    await_held([&watched.sidecar], 1);
    second.send("GET cache:k");
    await_held([&watched.sidecar], 2);
    sleep(Duration::from_millis(110));
    // A delete ends one hold with nil, which must be timed as well.
    filler.call("DEL cache:k");
    assert!(second.read().is_nil());
    sleep(Duration::from_millis(110));
    second.ok("SETEX cache:k 60 row");
    assert_eq!(first.read(), "row");
    for (name, count) in [("fill", 1.0), ("hold", 2.0)] {
        let bucket =
            |bound| watched.metric(&format!("{name}_seconds_bucket{{rule=\"pages\",le=\"{bound}\"}}"));
        assert_eq!([bucket("0.1"), bucket("+Inf")], [0.0, count], "{name}");
        assert!(watched.metric(&format!("{name}_seconds_sum{{rule=\"pages\"}}")) >= 0.11 * count);
    }
}

#[test]
fn commands_are_timed_with_redis_included_and_blocking_ones_left_out() {
    let redis = Redis::start();
    let [slow, blocked] = [(); 2].map(|()| Watched::pages(&redis));
    // A sidecar's first command is always in the sample.
    assert!(blocked.sidecar.client().call("BLPOP queue 0.2").is_nil());
    assert_eq!(blocked.metric("command_seconds_count"), 0.0);
    redis.client().ok("CLIENT PAUSE 30000 WRITE");
    let mut client = slow.sidecar.client();
    client.send("SET k v");
    crate::support::until("the command", || slow.metric("commands_total") == 1.0);
    sleep(Duration::from_millis(110));
    redis.client().ok("CLIENT UNPAUSE");
    assert_eq!(client.read(), "OK");
    assert_eq!(
        [r#"command_seconds_bucket{le="0.1"}"#, "command_seconds_count"].map(|it| slow.metric(it)),
        [0.0, 1.0]
    );
    (0..2000).for_each(|_| drop(client.call("GET k")));
    assert!((10.0..100.0).contains(&slow.metric("command_seconds_count")));
}

#[test]
fn a_rules_name_stays_one_label() {
    let redis = Redis::start();
    let rule = "[[rule]]\nmatch = 'k'\nname = 'a\"} 9 \\ 雪'\n";
    let watched = Watched::start(Sidecar::to(redis.url()).config(rule));
    assert_eq!(watched.metric(r#"hits_total{rule="a\"} 9 \\ 雪"}"#), 0.0);
}

#[test]
fn hot_keys_cover_unprotected_keys_but_never_logins() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, PAGES);
    let (mut client, odd) = (sidecar.client(), &b"menu\r\n\xff"[..]);
    client.ok("SETEX cache:home 60 row");
    client.pipeline(["GET cache:home"; 30]);
    client.pipeline([[&b"MGET"[..], odd, b"session:abc", b"cache:token:abc"]; 20]);
    let listed = client.call("SNOWSHED HOTKEYS");
    let [home, menu] = listed.items() else { panic!("{listed:?}") };
    assert_eq!(
        ["key", "rule", "hit_rate"].map(|name| field(home, name).text()),
        ["cache:home", "pages", "1"]
    );
    assert_eq!([field(home, "reads").int(), field(menu, "reads").int()], [30, 20]);
    assert!(field(menu, "key").bytes() == odd && field(menu, "rule").is_nil());
    assert_eq!(client.call("SNOWSHED HOTKEYS 1").items().len(), 1);
    assert!(["0", "1001", "few"].iter().all(|count| client.call(["SNOWSHED", "HOTKEYS", count]).is_error()));
}

#[test]
fn shapes_and_rules_are_listed_in_both_protocols() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, PAGES);
    let (mut client, origin) = (sidecar.client(), Origin::taking(20));
    for key in ["cache:post:1", "cache:post:2", "cache:post:1", "cache:post:2", "cache:home"] {
        origin.fetch(&mut client, key);
    }
    for (hello, half) in [("HELLO 2", Reply::Bulk("0.5".into())), ("HELLO 3", Reply::Scalar(",0.5".into()))] {
        client.call(hello);
        let (shapes, rules) = (client.call("SNOWSHED SHAPES"), client.call("snowshed rules"));
        let ([posts, _], [pages]) = (shapes.items(), rules.items()) else { panic!("{shapes:?} {rules:?}") };
        assert_eq!(
            (field(posts, "shape").text(), field(posts, "hit_rate")),
            ("cache:post:{n}".into(), &half)
        );
        assert!(field(posts, "slowest_fill_ms").int() >= 20);
        assert_eq!((field(pages, "name").text(), field(pages, "fills").int()), ("pages".into(), 3));
        assert!(field(pages, "settings").text().contains(r#"wait = "1m""#));
    }
}

#[test]
fn each_shape_has_an_account_and_its_rule_the_sum() {
    let redis = Redis::start();
    let watched = Watched::start(
        Sidecar::to(redis.url()).rule(&format!("{PAGES} max_held=5")).rule("feed:* name=feeds wait=100ms"),
    );
    let sidecar = &watched.sidecar;
    stampede(slice::from_ref(sidecar), 6, "cache:home");
    let mut client = sidecar.client();
    client.pipeline([["EVAL", "return redis.call('get', KEYS[1])", "1", "cache:lua:1"]; 3]);
    client.pipeline(["WATCH cache:lua:2", "GET cache:lua:2", "UNWATCH"]);
    // Nobody fills this one.
    assert!([(); 2].map(|()| sidecar.client()).iter_mut().all(|caller| caller.call("GET feed:1").is_nil()));

    let listed = client.call("SNOWSHED SHAPES");
    let shape = |name| listed.items().iter().find(|row| *field(row, "shape") == name).unwrap();
    assert_eq!(field(shape("cache:home"), "origin_calls_saved").int(), 5);
    assert_eq!(field(field(shape("cache:lua:{n}"), "unmerged"), "unprotected_read").int(), 4);
    assert_eq!(watched.metric(r#"unmerged_misses_total{rule="pages",reason="unprotected_read"}"#), 4.0);
    assert_eq!(watched.metric(r#"held_in_vain_seconds_total{rule="pages"}"#), 0.0);
    let in_vain = watched.metric(r#"held_in_vain_seconds_total{rule="feeds"}"#);
    assert_eq!(field(shape("feed:{n}"), "held_in_vain_ms").int(), (in_vain * 1000.0) as i64);
    assert_eq!(watched.metric(r#"patience_seconds{rule="feeds",library="unknown"}"#), 0.1);
}

#[test]
fn an_overflow_error_is_no_saving() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* max_fills=1 wait=100ms lease=60s overflow=error");
    let mut callers = [(); 4].map(|()| sidecar.client());
    assert!(sidecar.client().call("GET cache:1").is_nil());
    callers.iter_mut().for_each(|caller| caller.send("GET cache:2"));
    assert!(callers.iter_mut().all(|caller| caller.read().is_error()));

    assert_eq!(sidecar.stat("origin_calls_saved"), 0);
    for listing in ["SNOWSHED SHAPES", "SNOWSHED RULES"] {
        assert_eq!(field(&callers[0].call(listing).items()[0], "origin_calls_saved").int(), 0, "{listing}");
    }
}

#[test]
fn a_limit_on_holds_or_fills_is_logged_once_with_its_reason() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url())
        .rule(&format!("{PAGES} max_held=0"))
        .rule("feed:* max_fills=1 wait=60s lease=60s");
    let watched = Watched::start(launch);
    let mut callers = [(); 3].map(|()| watched.sidecar.client());
    for (number, caller) in callers.iter_mut().enumerate() {
        assert!(caller.call("GET cache:1").is_nil());
        caller.send(format!("GET feed:{number}"));
    }
    watched.sidecar.await_stat("reads_queued", 2);
    assert_eq!(watched.metric(r#"unmerged_misses_total{rule="pages",reason="pool_full"}"#), 2.0);
    for reason in ["`max_held`", "`max_fills`"] {
        watched.sidecar.await_log(reason);
        assert_eq!(watched.sidecar.log().matches(reason).count(), 1);
    }
}

/// The minutes in which anything expires, each with its count.
fn minutes(counts: &Value) -> Vec<(usize, u64)> {
    let counts = counts.as_array().unwrap().iter().map(|count| count.as_f64().unwrap().round() as u64);
    counts.enumerate().filter(|(_, count)| *count > 0).collect()
}

#[test]
fn the_forecast_has_logical_expiries_from_every_database() {
    let redis = Redis::with("--requirepass secret");
    let watched = Watched::start(Sidecar::to(redis.url()).rule("cache:* jitter=1s stale=10m"));
    let mut client = watched.sidecar.client();
    client.ok("AUTH secret");
    client.pipeline([
        "SETEX cache:1 658 row",
        "HSET cache:hash a b",
        "EXPIRE cache:hash 1258",
        "SET cache:2 row",
    ]);
    client.pipeline(["SELECT 3", "SETEX cache:1 658 row", "SETEX other 1858 row", "SETEX later 7200 row"]);
    let survey = watched.json("/api/redis");
    assert_eq!(minutes(&survey["protected"]), [(10, 2), (20, 1)], "{survey}");
    assert_eq!(minutes(&survey["unprotected"]), [(30, 1)]);
}

#[test]
fn the_forecast_samples_a_large_cluster() {
    let cluster = Cluster::start();
    let watched = Watched::start(Sidecar::to(cluster.url()));
    let ttl = |number| if number % 4 == 0 { 658 } else { 7200 };
    watched
        .sidecar
        .client()
        .pipeline((0..12_000).map(|number| format!("SETEX k:{number} {} row", ttl(number))));
    let survey = watched.json("/api/redis");
    assert!(matches!(minutes(&survey["unprotected"])[..], [(10, 2300..3700)]), "{survey}");
    assert!(survey["sampled"].as_u64().unwrap() < 3000 && survey["nodes"].as_array().unwrap().len() == 3);
}

#[test]
fn a_forecast_that_redis_refuses_says_so() {
    let redis = Redis::start();
    redis.client().pipeline(["SET k row", "ACL SETUSER default -scan"]);
    let survey = Watched::pages(&redis).json("/api/redis");
    assert!(survey["problem"].as_str().unwrap().contains("scan"), "{survey}");
    assert!(survey["nodes"][0]["used_memory"].as_u64().unwrap() > 0);
}
