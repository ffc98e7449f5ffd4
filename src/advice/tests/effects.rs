//! What a rule is said to save and cost.

use super::*;

const TEN: [u64; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10];

/// The advice on three keys that are each missed by these callers at once.
fn advice_on(mut traffic: Traffic, connections: &[u64], fill_ms: u64) -> (String, usize) {
    for key in ["post:1", "post:2", "post:3"] {
        traffic.stampede(connections, key, fill_ms).run(key, "GET K", HIT);
    }
    let (text, rules) = traffic.advice();
    (text, rules.len())
}

fn from(library: &'static str) -> Traffic {
    Traffic { library, ..Traffic::new() }
}

#[test]
fn a_burst_is_one_query_and_nobody_is_later_for_it() {
    let (text, rules) = advice_on(Traffic::new(), &TEN, 100);
    assert!(
        rules == 1 && text.contains("saved: 27 of 30. Waiting that it would have added: none."),
        "{text}"
    );
    assert!(text.starts_with("# Verdict: this application will gain from protection today."), "{text}");
    assert!(!text.contains("What limits"), "{text}");
}

#[test]
fn a_rule_that_saves_nothing_is_not_printed() {
    for (traffic, connections, fill_ms, why) in [
        (Traffic::new(), &TEN[..1], 100, "no two callers"),
        (Traffic { may_be_held: false, ..Traffic::new() }, &TEN, 100, "not protected"),
        (Traffic::new(), &TEN, 2000, "saved no query: its fills"),
        (from("ioredis"), &[1; 10], 350, "outlast `max_stall`"),
    ] {
        let (text, rules) = advice_on(traffic, connections, fill_ms);
        assert!(rules == 0 && text.contains(why), "{text}");
    }
}

#[test]
fn a_client_that_is_known_to_be_patient_is_saved_slow_queries() {
    assert_eq!(advice_on(from("redis-py"), &TEN, 2000).1, 1);
}

#[test]
fn a_hot_key_is_refreshed_early_however_slow_its_fill() {
    let mut traffic = from("ioredis");
    traffic.stampede(&[1], "post:1", 350).wait(59_500).run("post:1", "GET K", HIT).wait(500);
    traffic.stampede(&[1; 10], "post:1", 350);
    let text = traffic.advice().0;
    assert!(text.contains("saved: 9 of 11.") && text.contains("shared connections"), "{text}");
}

#[test]
fn waiting_for_a_row_that_does_not_exist_is_a_cost() {
    let mut traffic = Traffic::new();
    traffic.stampede(&TEN, "post:1", 100).each(&TEN, "post:404", "GET K", NIL).wait(2000);
    let text = traffic.advice().0;
    assert!(text.contains("saved: 9 of 20.") && text.contains("ms over 9 reads"), "{text}");
}

#[test]
fn small_pools_tags_and_deletes_by_pattern_are_mentioned() {
    assert!(
        advice_on(Traffic::new(), &[1, 2, 3].repeat(4), 100).0.contains("12 callers at once on a pool of 3")
    );
    for (lines, habit) in [
        (&["SADD conj:posts K"][..], Some("by tag")),
        (&["ZADD app:tag:posts:entries 9 other"], Some("by tag")),
        (&["SCAN 0 MATCH post:*", "UNLINK K"], Some("by pattern")),
        (&["SCAN 0", "SADD vintage:1 ada", "UNLINK K"], None),
    ] {
        let mut traffic = Traffic::new();
        traffic.cache("post:1");
        lines.iter().for_each(|line| _ = traffic.run("post:1", line, ":1\r\n"));
        let text = traffic.advice().0;
        assert_eq!(text.contains(habit.unwrap_or("deleted by")), habit.is_some(), "{text}");
    }
}

#[test]
fn hashes_and_sliding_reads_are_replayed_as_gets_are() {
    let (nils, values) = ("*2\r\n$-1\r\n$-1\r\n", "*2\r\n$2\r\n-1\r\n$3\r\nrow\r\n");
    let aspnet = ["HMSET K absexp -1 sldexp -1 data row", "EXPIRE K 60"];
    let (one_each, one_for_all) = (["post:1", "post:2", "post:3"], ["posts"; 3]);
    for (keys, reads, fill) in [
        (one_each, &[("HMGET K absexp data", nils, values)][..], &aspnet[..]),
        (one_each, &[("HMGET K absexp sldexp", nils, values), ("HGET K data", NIL, HIT)], &aspnet),
        (one_each, &[("HGETALL K", "*0\r\n", values)], &["HMSET K valid 1 data row", "EXPIRE K 60"]),
        (one_for_all, &[("HGET K #", NIL, HIT)], &["HSET K # row"]),
        (one_each, &[("GETEX K EX 60", NIL, HIT)], &["SET K row PX 60000"]),
    ] {
        let mut traffic = Traffic::new();
        for (number, key) in keys.into_iter().enumerate() {
            let mut all_run = |steps: Vec<(&str, &str)>| {
                for connection in TEN {
                    traffic.connection = connection;
                    for (line, reply) in &steps {
                        traffic.run(key, &line.replace('#', &number.to_string()), reply);
                    }
                    traffic.wait(1);
                }
                traffic.wait(90);
            };
            all_run(reads.iter().map(|(line, miss, _)| (*line, *miss)).collect());
            all_run(fill.iter().map(|line| (*line, OK)).collect());
            all_run(reads.iter().map(|(line, _, hit)| (*line, *hit)).collect());
        }
        let (text, rules) = traffic.advice();
        assert!(
            rules.find(0, keys[0].as_bytes()).is_some() && text.contains("saved: 27 of 30."),
            "{reads:?}\n{text}"
        );
    }
}

/// Keys that are filled once each, by a 200 ms query, with one duplicate among them all.
fn calm_traffic() -> Traffic {
    let mut traffic = Traffic::new();
    traffic.stampede(&[1, 2], "post:0", 200);
    for key in (1..37).map(|n| format!("post:{n}")) {
        traffic.stampede(&[1], &key, 200).run(&key, "GET K", HIT);
    }
    traffic
}

#[test]
fn the_verdict_is_no_for_a_rule_that_saves_one_query_in_38() {
    let (text, rules) = calm_traffic().advice();
    assert!(rules.is_empty() && text.starts_with("# Verdict: this application will not gain"), "{text}");
    assert!(text.contains("Today: it would have saved 1 of 38 queries."), "{text}");
}

#[test]
fn a_hot_key_that_did_not_expire_in_the_sample_still_earns_a_rule() {
    let mut traffic = calm_traffic();
    // The sample lasts 20 s in all, so this is 80 reads a second, or 16 during one fill.
    (0..1600).for_each(|_| _ = traffic.run("post:0", "GET K", HIT));
    traffic.wait(8900);
    let (text, rules) = traffic.advice();
    assert!(rules.len() == 1 && text.starts_with("# Verdict: this application gains little today"), "{text}");
    assert!(text.contains("1 query in place of up to 17, for a key of post:{n} with 80 reads"), "{text}");
    assert!(text.contains("an estimated 37 queries in place of up to 53"), "{text}");
}
