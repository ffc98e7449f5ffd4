use std::{
    hash::BuildHasher,
    time::{Duration, Instant},
};

use proptest::prelude::*;

use super::{
    sampler::{MAX_KEYS, MAX_SHAPES},
    *,
};
use crate::{
    command::Command,
    config::{self, Flags},
    protect::{coordinator::Library, recent::KeyId, rules::RuleSet, words::sensitive_word},
    resp::Request,
};

mod effects;
mod jitter;

const NIL: &str = "$-1\r\n";
const HIT: &str = "$3\r\nrow\r\n";
const OK: &str = "+OK\r\n";

/// Made-up traffic on a clock that moves by hand.
struct Traffic {
    sampler: Sampler,
    now: Instant,
    db: u32,
    connection: u64,
    library: &'static str,
    may_be_held: bool,
}

impl Traffic {
    fn new() -> Self {
        let now = Instant::now();
        Self { sampler: Sampler::new(now), now, db: 0, connection: 1, library: "", may_be_held: true }
    }

    /// `K` in the line stands for the key.
    fn run(&mut self, key: impl AsRef<[u8]>, line: &str, reply: &str) -> &mut Self {
        let words: Vec<_> =
            line.split(' ').map(|word| if word == "K" { key.as_ref() } else { word.as_bytes() }).collect();
        let (command, db) = (Command::new(Request::new(words[0], &words[1..])), self.db);
        let exchange = Exchange {
            command: &command,
            reply: reply.as_bytes(),
            db,
            connection: self.connection,
            library: Library::named(self.library.as_bytes()),
            may_be_held: self.may_be_held,
            now: self.now,
        };
        let id_of = |key: &[u8]| KeyId(foldhash::quality::FixedState::default().hash_one((db, key)));
        self.sampler.observe(&exchange, &RuleSet::default(), id_of);
        self
    }

    fn wait(&mut self, ms: u64) -> &mut Self {
        self.now += Duration::from_millis(ms);
        self
    }

    fn cache(&mut self, key: impl AsRef<[u8]> + Copy) -> &mut Self {
        self.twice(key, "GET K", NIL).wait(20).twice(key, "SETEX K 60 row", OK).run(key, "GET K", HIT)
    }

    /// Has two callers send the command.
    fn twice(&mut self, key: impl AsRef<[u8]> + Copy, line: &str, reply: &str) -> &mut Self {
        self.each(&[2, 1], key, line, reply)
    }

    fn each(
        &mut self,
        connections: &[u64],
        key: impl AsRef<[u8]> + Copy,
        line: &str,
        reply: &str,
    ) -> &mut Self {
        for &connection in connections {
            self.connection = connection;
            self.run(key, line, reply).wait(1);
        }
        self
    }

    fn stampede(&mut self, connections: &[u64], key: &str, fill_ms: u64) -> &mut Self {
        self.each(connections, key, "GET K", NIL).wait(fill_ms - connections.len() as u64);
        self.each(connections, key, "SETEX K 60 row", OK).wait(100)
    }

    fn sample(self) -> Sample {
        serde_json::from_slice(&serde_json::to_vec(&self.sampler.finish(self.now)).unwrap()).unwrap()
    }

    /// The report, and the rules that it makes as a config file.
    fn advice(self) -> (String, std::rc::Rc<RuleSet>) {
        let (text, file) = (report(&self.sample(), Instant::now()), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, &text).unwrap();
        let mut flags = Flags::default();
        flags.config = Some(file.path().into());
        let rules = config::load(&flags).unwrap_or_else(|error| panic!("{error}\n{text}")).rules;
        (text, rules)
    }
}

#[test]
fn fills_duplicates_and_unfilled_misses_are_told_apart() {
    let mut traffic = Traffic::new();
    for (line, reply) in [("GET K", NIL), ("SETEX K 60 row", OK), ("GET K", HIT)] {
        (0..3).for_each(|_| _ = traffic.run("post:1", line, reply).wait(10));
    }
    traffic.run("post:2", "GET K", NIL).run("post:2", "GET K", NIL).wait(2000).run("post:3", "GET K", NIL);
    let shape = &traffic.sample().shapes[0];
    let counts = &shape.counts;
    assert_eq!(
        [counts.reads, counts.hits, counts.fills, counts.duplicate_fills, counts.unfilled],
        [9, 3, 1, 2, 2]
    );
    assert_eq!((shape.slowest_fill_ms, shape.ttl_ms), (30, Some((60_000, 60_000))));
}

#[test]
fn a_fill_in_two_commands_has_its_ttl_and_lines_up() {
    let mut traffic = Traffic::new();
    for key in (0..25).map(|n| format!("post:{n}")) {
        traffic.twice(&key, "MGET K", "*1\r\n_\r\n").twice(&key, "MSET K row", OK).run(
            &key,
            "EXPIRE K 300",
            ":1\r\n",
        );
        traffic.run(&key, "MGET K", "*1\r\n$3\r\nrow\r\n");
    }
    let (text, rules) = traffic.advice();
    assert!(text.contains("post:{n}: 25 keys expire in the same second (TTL 5m)"), "{text}");
    assert!(rules.find(0, b"post:99").is_some() && rules.find(1, b"post:99").is_none());
    assert!(rules.find(0, b"post:99:invitation").is_none());
}

#[test]
fn what_only_behaves_like_a_login_lock_counter_or_queue_is_left_out() {
    let fill = [("GET K", NIL), ("SETEX K 60 row", OK), ("GET K", HIT)];
    let after_fill = |step| [&fill[..], &[step]].concat();
    for (steps, reason) in [
        (after_fill(("SETEX K 60 row", OK)), "is written again after a hit"),
        (after_fill(("EXPIRE K 60", ":1\r\n")), "has its TTL renewed"),
        (after_fill(("GETEX K EX 60", HIT)), "has its TTL renewed"),
        (after_fill(("GETDEL K", HIT)), "GETDEL"),
        (after_fill(("INCR K", ":1\r\n")), "is incremented"),
        (after_fill(("EVAL return 1 K", ":1\r\n")), "scripts"),
        (after_fill(("DEL K", ":1\r\n")), "soon deleted"),
        (vec![fill[0], ("SET K 0.5 EX 60", OK), fill[2]], "numbers"),
        (vec![fill[0], ("SET K me NX EX 60", OK), fill[2]], "SET NX"),
        (vec![("SETNX K me", ":1\r\n"), fill[2]], "SET NX"),
        (vec![fill[1], fill[2]], "no miss before"),
        (vec![("RPUSH K job", ":1\r\n")], "list, stream or pop"),
        (vec![("SMEMBERS K", "*0\r\n")], "not a plain string"),
        (
            vec![
                ("HGETALL K", "%0\r\n"),
                ("HSET K user ada", ":1\r\n"),
                ("HGET K user", HIT),
                ("EXPIRE K 60", ":1\r\n"),
            ],
            "has its TTL renewed",
        ),
        (vec![("HGET K n", NIL), ("HSET K n 1", ":1\r\n"), ("HGET K n", HIT)], "numbers"),
        (vec![fill[0]], "never filled"),
        (vec![fill[0], fill[1]], "never read back"),
    ] {
        let mut traffic = Traffic::new();
        for key in ["x:1", "x:2"] {
            steps.iter().for_each(|(line, reply)| _ = traffic.run(key, line, reply));
        }
        let (text, rules) = traffic.advice();
        assert!(rules.is_empty() && text.contains(reason), "{steps:?}\n{text}");
    }
}

#[test]
fn a_name_is_enough_to_be_left_out() {
    for key in ["sess:1", "usersession:1", "user:1:authCode", "PHPSESSID_1", "invites/1", "17", ":1:17"] {
        let mut traffic = Traffic::new();
        traffic.cache(key);
        let (text, rules) = traffic.advice();
        assert!(rules.is_empty() && text.contains("Left out"), "{text}");
    }
}

#[test]
fn a_random_id_or_an_address_is_not_printed_whatever_its_key_is_called() {
    let mut traffic = Traffic::new();
    for key in
        ["s:Zq-KfXw_pLmRtYv-BnQdWs_HjGcXaEuZ", "Zq-KfXw_pLmRtYv-BnQdWs:token", "web_Zq-KfXw_pLmRtYv-Bn"]
    {
        traffic.run(key, "SETEX K 60 row", OK);
    }
    traffic.run("KfXw@example.com:login", "GET K", NIL).cache("getUserProfileById:7");
    let text = traffic.advice().0;
    assert!(!text.contains("KfXw") && !text.contains("Zq"), "{text}");
    for name in ["s:{h}", "{h}:token", "web_{h}", "{*}:login", "getUserProfileById:{n}"] {
        assert!(text.contains(name), "{name}\n{text}");
    }
}

#[test]
fn a_rule_does_not_reach_its_unsafe_neighbours() {
    let mut traffic = Traffic::new();
    traffic.cache("user:1").cache("user:1:posts").run("user:1_views", "INCR K", ":1\r\n");
    traffic.cache("item:1").run("item:9e107d9d372bb682", "SET K me NX", OK);
    let (text, rules) = traffic.advice();
    for (key, is_protected) in
        [("user:7", true), ("user:7:posts", true), ("user:7_views", false), ("item:9e107d9d372bb682", false)]
    {
        assert_eq!(rules.find(0, key.as_bytes()).is_some(), is_protected, "{key}\n{text}");
    }
    assert!(text.contains("item:{n}: no pattern tells it from item:{h}"), "{text}");
}

fn slug(number: usize) -> String {
    (0..4).map(|place| char::from(b'u' + (number / 6_usize.pow(place) % 6) as u8)).collect()
}

#[test]
fn slugs_make_one_shape_and_a_login_cannot_hide_among_them() {
    let mut traffic = Traffic::new();
    (0..100).for_each(|number| _ = traffic.cache(&format!("post:{}-history", slug(number))));
    traffic.cache("post:editor-invite").cache("post:editor-session");
    let (text, rules) = traffic.advice();
    assert!(rules.len() == 1 && rules.find(0, b"post:never-seen").is_some(), "{text}");
    assert!(rules.find(0, b"post:editor-invite").or(rules.find(0, b"post:editor-session")).is_none());
    assert!(text.contains("saved: 100 of 200."), "{text}");
}

#[test]
fn django_gets_its_preset_and_fill_nx() {
    let (mut traffic, post) = (Traffic::new(), ":1:post:7");
    traffic.cache(":1:views.decorators.cache.cache_header..d41d8cd98f00b204.en-us.UTC");
    traffic.twice(post, "GET K", NIL).twice(post, "SET K row NX EX 300", OK).run(post, "GET K", HIT);
    traffic.cache(":1:django.contrib.sessions.cachekq3xmzm2v8y7w0a9d1c4b5n6p7r8s9t0");
    let (text, rules) = traffic.advice();
    assert!(text.contains("--preset django") && rules.len() == 2, "{text}");
    assert!(rules.find(0, b":1:post:8").is_some_and(|rule| rule.fill_nx));
}

#[test]
fn a_django_page_is_rewritten_when_its_header_misses_and_is_still_a_page() {
    let (mut traffic, page) = (Traffic::new(), ":1:views.decorators.cache.cache_page..GET.d41d8cd98f00b204");
    traffic.cache(page).run(page, "GET K", HIT).run(page, "SET K row EX 60", OK);
    assert!(traffic.advice().1.find(0, page.as_bytes()).is_some());
}

#[test]
fn a_serialised_code_is_not_a_cached_copy() {
    let pickled = b"\x80\x05\x95\x0a\0\0\0\0\0\0\0\x8c\x06481516\x94.";
    for value in [&pickled[..], b"s:6:\"481516\";", b"i:481516;", b"\"481516\"", b"\x80\x05\x88.", b"True"] {
        let mut traffic = Traffic::new();
        traffic.run("x:1", "GET K", NIL).run(value, "SETEX x:1 60 K", OK).run("x:1", "GET K", HIT);
        assert!(traffic.advice().1.is_empty(), "{}", value.escape_ascii());
    }
}

#[test]
fn stale_reads_during_a_fill_do_not_make_it_a_duplicate() {
    let mut traffic = Traffic::new();
    traffic.run("x:1", "GET K", NIL).run("x:1", "GET K", HIT).run("x:1", "SETEX K 60 row", OK);
    let counts = &traffic.sample().shapes[0].counts;
    assert_eq!([counts.fills, counts.duplicate_fills, counts.rewrites], [1, 0, 0]);
}

#[test]
fn a_preset_needs_more_than_a_likely_name() {
    let mut traffic = Traffic::new();
    traffic.cache("blog:posts:1").cache("Products22:1");
    assert!(!traffic.advice().0.contains("--preset"));
}

#[test]
fn a_preset_is_printed_with_the_application_s_prefix_and_database() {
    let md5 = "d41d8cd98f00b204e9800998ecf8427e";
    for (db, keys, flag) in [
        (0, &["shop-database-shop-cache-posts"][..], "laravel:prefix=shop-database-,db=0"),
        (1, &["shop_database_posts"], "laravel:prefix=shop_database_"),
        (0, &["wp:posts:1", "wp:post_meta:1"], "wordpress"),
        (0, &["a1.example:wp:posts:1", "a1.example:wp:terms:1"], "wordpress:prefix=a1.example:wp"),
        (0, &["site:render:block", "site:discovery:fields"], "drupal:prefix=site"),
        (0, &[&format!("api::{md5}")], "fastapi:prefix=api"),
        (0, &["shop_view//posts"], "flask:prefix=shop_"),
        (0, &["zc:k:69d_CONFIG"], "magento"),
    ] {
        let mut traffic = Traffic::new();
        traffic.db = db;
        keys.iter().for_each(|key| _ = traffic.cache(key));
        let (text, rules) = traffic.advice();
        assert!(text.contains(&format!("`--preset {flag}`")), "{text}");
        assert!(keys.iter().all(|key| rules.find(db, key.as_bytes()).is_some()), "{text}");
    }
}

#[test]
fn symfony_and_keyv_are_known_by_their_commands() {
    let (mut traffic, symfony, keyv) = (Traffic::new(), "Xk3-b+9QzA:posts", "posts::1");
    for (reply, line) in [(NIL, "SETEX K 60 row"), (HIT, "TTL K")] {
        traffic.twice(symfony, "MGET K", &format!("*1\r\n{reply}")).twice(symfony, line, OK);
    }
    traffic.twice(keyv, "GET K", NIL).twice(keyv, r#"SET K {"value":1} PX 900"#, OK).run(keyv, "GET K", HIT);
    let text = traffic.advice().0;
    assert!(text.contains("symfony:prefix=Xk3-b+9QzA`") && text.contains("keyv:prefix=posts:`"), "{text}");
}

#[test]
fn a_preset_leaves_out_what_the_application_keeps_under_its_prefix() {
    let mut traffic = Traffic::new();
    traffic.cache("keyv:post:1").run("keyv:pass:1", "SET K secret PX 5000", OK).cache("feed:1");
    let (text, rules) = traffic.advice();
    assert!(rules.find(0, b"keyv:other").is_some() && rules.find(0, b"keyv:pass:2").is_none(), "{text}");
    assert!(rules.find(0, b"feed:2").is_some_and(|rule| rule.jitter.chosen));
}

#[test]
fn one_pattern_in_two_databases_makes_two_rules() {
    let mut traffic = Traffic::new();
    traffic.cache("post:1").db = 2;
    traffic.cache("post:1");
    assert_eq!(traffic.advice().1.len(), 2);
}

#[test]
fn tables_are_bounded_and_a_flood_leaves_room_for_other_shapes() {
    let mut traffic = Traffic::new();
    (0..MAX_KEYS).for_each(|number| _ = traffic.run(format!("bot:{number}"), "GET K", NIL));
    traffic.cache("post:1");
    for db in 1..MAX_SHAPES as u32 * 2 {
        traffic.db = db;
        traffic.run("key", "GET K", NIL);
    }
    let sample = traffic.sample();
    assert_eq!((sample.shapes.len(), sample.shapes[0].counts.keys), (MAX_SHAPES, MAX_KEYS as u64 / 2));
    let text = report(&sample, Instant::now());
    assert!(
        ["undercounted", "more shapes", "match = \"post:"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

proptest! {
    #[test]
    fn any_name_stays_text_and_is_matched_literally(
        tail in prop::collection::vec(
            prop_oneof![
                any::<u8>().prop_map(|byte| vec![byte]),
                "\"|\\\\|\n\\[\\[rule\\]\\]\n|\\*|\\?|\\[|\u{202e}|\u{1f600}|\x1b|:7|:|z{40}".prop_map(String::into_bytes),
            ],
            0..24,
        ),
    ) {
        let (mut traffic, key) = (Traffic::new(), [&b"post:"[..], &tail.concat()].concat());
        prop_assume!(sensitive_word(&key).or(secrets::suspicious_word(&key)).is_none());
        traffic.cache(&key);
        let (text, rules) = traffic.advice();
        prop_assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')));
        // A name with `::` is taken for Spring's, which brings its preset and a rule for the jitter.
        prop_assert!(rules.len() == 1 + usize::from(text.contains("--preset spring") && text.contains("recomputed. The")) && rules.find(0, &key).is_some(), "{text}");
        prop_assert!(rules.find(0, b"post:unrelated").is_none() || text.contains("post:{h}"), "{text}");
    }

    #[test]
    fn nothing_after_the_word_of_a_login_is_printed(
        prefix in "sess:|2fa:|rate-limit:|session|app:auth:|PHPREDIS_SESSION:|:1:django[.]contrib[.]sessions[.]cache|invite/",
        id in "[QJZqjz_.:-]{4,32}",
    ) {
        let mut traffic = Traffic::new();
        traffic.cache(&format!("{prefix}{id}"));
        let text = report(&traffic.sample(), Instant::now());
        prop_assert!(!text.contains(['Q', 'J', 'Z', 'q', 'z']), "{text}");
    }
}
