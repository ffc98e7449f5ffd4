//! The fleet's switch, its records, and the figures that compare a rule's time off and on.

use std::{thread::sleep, time::Duration};

use super::{PAGES, Watched, field};
use crate::support::{Origin, Redis, Reply, Sidecar, await_held, rule, stampede, together, until};

fn await_protection(sidecar: &Sidecar, state: &str) {
    until(state, || {
        sidecar.client().info("snowshed", "snowshed_rule0").unwrap().contains(&format!("protection={state},"))
    });
}

fn fleet(sidecar: &Sidecar) -> Vec<Reply> {
    sidecar.client().call("SNOWSHED FLEET").items().to_vec()
}

#[test]
fn an_order_outranks_the_file_survives_a_flush_and_reaches_later_sidecars() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule(PAGES).rule("feed:* name=feeds").flags("--observe");
    let first = launch.start();
    let mut operator = first.client();
    operator.ok("SNOWSHED PROTECT * ON");
    redis.client().ok("FLUSHALL");
    operator.ok("SNOWSHED RELOAD");
    let fleet = [first, launch.start()];
    await_protection(&fleet[1], "switched_on");
    assert_eq!(stampede(&fleet, 6, "cache:home"), 1);

    // The later order wins, whether it names one rule or all.
    for (order, state, observing) in
        [("pages OFF", "switched_off", 1), ("* ON", "switched_on", 0), ("pages RESET", "observing", 1)]
    {
        operator.ok(format!("SNOWSHED PROTECT {order}"));
        await_protection(&fleet[1], state);
        assert_eq!(fleet[1].stat("rules_observing"), observing);
    }
    for wrong in
        ["PROTECT posts ON", "PROTECT * MAYBE", "DEGRADE * ON", "DEGRADE feeds RESET", "DEGRADE pages ON"]
    {
        assert!(operator.call(format!("SNOWSHED {wrong}")).is_error(), "{wrong}");
    }
}

#[test]
fn switching_off_releases_held_reads_on_a_silent_sidecar_and_ends_a_degradation() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule(&format!("{PAGES} stale=60s"));
    let (operator, silent) = (launch.start(), launch.start());
    let [mut filler, mut waiter] = [(); 2].map(|()| silent.client());
    filler.ok("SETEX cache:wrapped 600 row");
    assert!(filler.call("GET cache:k").is_nil());
    waiter.send("GET cache:k");
    await_held([&silent], 1);
    sleep(Duration::from_secs(1));
    operator.client().ok("SNOWSHED PROTECT pages OFF");
    assert!(waiter.read().is_nil());
    assert_eq!(waiter.call("GET cache:wrapped"), "row");

    let orders = [
        "SNOWSHED PROTECT * ON",
        "SNOWSHED DEGRADE pages ON",
        "GET cache:a",
        "SNOWSHED PROTECT * OFF",
        "GET cache:b",
    ];
    let replies = orders.map(|order| waiter.call(order));
    assert!(replies[2].is_error() && replies[4].is_nil(), "{replies:?}");
}

#[test]
fn a_filter_learns_new_ids_while_its_rule_is_off() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "post:* name=posts wait=0s absent=none bloom=ids");
    std::fs::write(sidecar.path("ids"), "1\n").unwrap();
    let mut load = crate::support::snowshed();
    load.args(["bloom", "load", "ids"]).arg(sidecar.path("ids")).args(["--upstream", &redis.url()]);
    assert!(load.arg("--config").arg(sidecar.path("snowshed.toml")).output().unwrap().status.success());
    sidecar.await_stat("filters_inactive", 0);
    let mut client = sidecar.client();
    client.ok("SNOWSHED PROTECT * OFF");
    assert!(client.call("GET post:2").is_nil());
    client.pipeline(["SETEX post:2 60 row", "DEL post:2"]);
    client.ok("SNOWSHED PROTECT * ON");
    assert!(client.call("GET post:2").is_nil());
    assert_eq!(client.call("GET post:3"), "none");
}

#[test]
fn the_figures_off_and_on_agree_with_the_applications_own_count() {
    const CALLERS: usize = 12;
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, &format!("{PAGES} observe=true"));
    let visit = |origin: &Origin, key: &str| {
        together((0..CALLERS).map(|_| sidecar.client()), |mut client| {
            (0..10).for_each(|_| drop(origin.fetch(&mut client, key)));
        });
    };
    let everybody = std::sync::Barrier::new(CALLERS);
    let off = Origin::new(|| {
        everybody.wait();
        sleep(Duration::from_millis(100));
    });
    visit(&off, "cache:post:1");
    sidecar.client().ok("SNOWSHED PROTECT pages ON");
    let on = Origin::new(|| crate::support::outlast_crowd([&sidecar], CALLERS - 1));
    visit(&on, "cache:post:2");

    let rules = sidecar.client().call("SNOWSHED RULES");
    let pages = &rules.items()[0];
    for (name, origin, least_ms) in [("while_off", &off, 100), ("while_on", &on, 50)] {
        let figure = |figure| field(field(pages, name), figure).int() as usize;
        let counted = ["reads", "misses", "peak_fills"].map(figure);
        assert_eq!(counted, [CALLERS * 10, origin.calls(), origin.peak()], "{name}");
        assert!(figure("miss_to_value_ms") >= least_ms, "{pages:?}");
    }
    assert_eq!([off.calls(), on.calls()], [CALLERS, 1]);
    assert_eq!(field(pages, "estimated_queries_saved").int() as usize, off.calls() - on.calls());
    // Otherwise `doctor` would hold the duplicates of a long observation against the rule once it is on.
    assert!(!format!("{:?}", field(pages, "unmerged")).contains("other"), "{pages:?}");
}

#[test]
fn records_give_each_sidecars_rules_reload_and_counts_until_it_stops() {
    let redis = Redis::start();
    let (watched, mut other) = (Watched::pages(&redis), Sidecar::start(&redis, PAGES));
    let _unruled = Sidecar::to(redis.url()).start();
    other.client().call("GET cache:1");
    let of_other = |name| {
        let is_other = |row: &Reply| field(row, "name").text().ends_with(&format!(":{}", other.port.number));
        fleet(&watched.sidecar).into_iter().find(is_other).map(|row| field(&row, name).clone())
    };
    until("its record", || of_other("misses").is_some_and(|misses| misses == 1));
    let config = of_other("config").unwrap().text();
    assert_eq!(watched.metric(&format!("config_info{{config=\"{config}\"}}")), 1.0);
    assert_eq!(fleet(&watched.sidecar).len(), 2);
    for key in redis.client().call("KEYS snowshed:fleet:*").items() {
        until("an expiry", || (1..=600).contains(&redis.client().call(["TTL", &key.text()]).int()));
    }

    other.rewrite_config(&rule("cache:* wiat=1s"));
    assert!(other.client().call("SNOWSHED RELOAD").is_error());
    until("the failure", || of_other("reload").is_some_and(|reload| reload.text().contains("`wait`")));
    assert!(other.stat("reloads_failed") > 0 && of_other("config").unwrap().text() == config);
    other.rewrite_config(&rule("cache:* wait=1s"));
    other.client().ok("SNOWSHED RELOAD");
    until("other rules", || of_other("config").is_some_and(|hash| hash.text() != config));
    assert_eq!(of_other("reload").unwrap(), "ok");

    other.signal(rustix::process::Signal::INT);
    other.await_exit();
    assert_eq!(fleet(&watched.sidecar).len(), 1);
}

#[test]
fn a_thousand_records_are_listed_and_the_dashboard_gets_only_a_few() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let mut direct = redis.client();
    let now: u64 = direct.call("TIME").items()[0].text().parse().unwrap();
    direct.pipeline((0..1000).map(|n| {
        let diagnosis = if n == 777 { "avalanche" } else { "healthy" };
        let record = format!(
            r#"1:{{"name":"pod-{n}","time":{now},"reload":"ok","diagnosis":"{diagnosis}","counters":{{"hits":2}}}}"#
        );
        ["HSET".into(), format!("snowshed:fleet:{}~snowshed~meta", now / 300), format!("pod-{n}"), record]
    }));
    let summary = watched.json("/api/fleet");
    assert_eq!([&summary["running"], &summary["totals"]["hits"]], [1001, 2000]);
    assert!(summary["members"][0]["name"] == "pod-777" && summary["members"].as_array().unwrap().len() < 50);
    assert_eq!(fleet(&watched.sidecar).len(), 1001);
    assert_eq!(watched.get("/api/fleet").status, 401);
}

#[test]
fn an_idle_sidecar_notices_a_flush_by_its_missing_record() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, PAGES);
    until("a record", || redis.calls("expire") > 0);
    redis.client().ok("FLUSHALL");
    sidecar.await_log("Redis was flushed");
}
