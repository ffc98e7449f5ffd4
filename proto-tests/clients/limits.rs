//! Clients that a hold can hurt. snowshed may take one round to learn that, and must then be no worse than Redis.

use std::thread;

use crate::{
    UNTIL_EXPIRED,
    app::{App, Storm},
    support::{Port, Redis, Sidecar},
};

struct Round {
    storm: Storm,
    /// How many reads were held and then went to the origin all the same, and for how long in all.
    held_in_vain: (i64, f64),
}

/// On a shared connection a hold ends as soon as it is in the way, which costs nothing.
const HARMLESS_HOLD_MS: f64 = 50.0;

fn later_rounds(script: &str, read: &str, port: &Port, held_in_vain: impl Fn() -> (i64, f64)) -> [Round; 3] {
    let mut app = App::start(script, port);
    let [_, later @ ..] = [(); 4].map(|()| {
        thread::sleep(UNTIL_EXPIRED);
        let before = held_in_vain();
        let (storm, after) = (app.storm(read), held_in_vain());
        let held_in_vain = (after.0 - before.0, after.1 - before.1);
        let Storm { rows, calls, took_ms } = storm;
        print!("{rows} rows, {calls} calls, {held_in_vain:.0?} in vain, {took_ms} ms; ");
        Round { storm, held_in_vain }
    });
    println!();
    later
}

#[track_caller]
fn assert_no_worse(script: &str, read: &str, pattern: &str) {
    let redis = Redis::start();
    let plain = later_rounds(script, read, &redis.port, || (0, 0.0));
    let sidecar = Sidecar::start(&redis, pattern);
    let held_in_vain = || {
        let rules = sidecar.client().call("SNOWSHED RULES");
        let field = rules.items()[0].items().chunks(2).find(|pair| pair[0] == "held_in_vain_ms");
        let ms = field.expect("the field")[1].int() as f64;
        (sidecar.stat("reads_held") - sidecar.stat("origin_calls_saved"), ms)
    };
    let ours = later_rounds(script, read, &sidecar.port, held_in_vain);

    assert!(sidecar.stat("leases_granted") > 0, "the rule selected nothing");
    let fewest_rows = plain.iter().map(|round| round.storm.rows).min();
    assert!(fewest_rows > Some(0), "the application does not work");
    for Round { storm, held_in_vain: (reads, ms) } in ours {
        assert!(Some(storm.rows) >= fewest_rows, "more callers failed than on Redis");
        assert!(ms <= HARMLESS_HOLD_MS * reads.max(1) as f64, "callers still wait for nothing");
    }
}

#[test]
fn django_redis_with_a_pool_of_20() {
    assert_no_worse("python/django_redis_app.py", "small_pool", ":1:post:*");
}

#[test]
fn django_redis_with_a_timeout_of_half_a_second() {
    assert_no_worse("python/django_redis_app.py", "short_timeout", ":1:post:*");
}

#[test]
fn django_redis_blocking_an_event_loop() {
    assert_no_worse("python/django_redis_app.py", "event_loop", ":1:post:*");
}

#[test]
fn django_with_four_workers_and_dead_links() {
    assert_no_worse("python/django_app.py", "dead_link", ":1:views.*");
}

#[test]
fn cashews_with_its_blocking_pool_of_10() {
    assert_no_worse("python/cashews_app.py", "one_pool", "post:*");
}

#[test]
fn celery_results_that_are_polled() {
    assert_no_worse("python/celery_app.py", "poll", "celery-task-meta-*");
}

#[test]
fn ioredis_with_a_slow_fill_on_its_one_connection() {
    assert_no_worse("node/ioredis.mjs", "slow", "app:*");
}
