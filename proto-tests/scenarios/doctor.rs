//! `snowshed doctor`, against real servers.

use std::{fs, thread};

use crate::support::{Cluster, Origin, Port, Redis, Sentinel, Sidecar, rule, snowshed};

const SOUND: &str = "--maxmemory 64mb --maxmemory-policy allkeys-lfu --slowlog-log-slower-than -1";

struct Chart {
    text: String,
    has_fault: bool,
}

impl Chart {
    /// Some line has both the level and the words.
    #[track_caller]
    fn says(&self, level: &str, words: &str) -> &Self {
        let is_it = |line: &str| line.trim_start().starts_with(level) && line.contains(words);
        assert!(self.text.lines().any(is_it), "no {level} with {words:?} in:\n{}", self.text);
        assert_eq!(self.has_fault, self.text.contains("FAULT"), "{}", self.text);
        self
    }
}

fn doctor(upstream: &str, rules: &[&str]) -> Chart {
    doctor_beside(&Port::reserve(), upstream, rules)
}

fn doctor_beside(sidecar: &Port, upstream: &str, rules: &[&str]) -> Chart {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, rules.iter().map(|line| rule(line)).collect::<String>()).unwrap();
    let arguments = ["doctor", "--listen", &sidecar.address(), "--upstream", upstream, "--config"];
    let run = snowshed().args(arguments).arg(file.path()).output().unwrap();
    Chart {
        text: String::from_utf8([run.stdout, run.stderr].concat()).unwrap(),
        has_fault: !run.status.success(),
    }
}

#[test]
fn a_sound_setup_passes_and_is_not_changed() {
    let redis = Redis::with(SOUND);
    redis.client().pipeline(["SELECT 3", "SETEX cache:1 600 row", "SET other row"]);
    let state = || {
        let mut client = redis.client();
        let touches =
            [("persistence", "rdb_changes_since_last_save"), ("commandstats", "cmdstat_config|set")];
        touches.map(|(section, field)| client.info(section, field))
    };
    let before = state();
    doctor(&redis.url(), &["cache:*"])
        .says("ok", "protects 1 of Redis's 2 keys")
        .says("Faults: 0", "Warnings: 0");
    assert_eq!(state(), before);
}

#[test]
fn a_server_is_judged_by_its_commands_and_not_its_version() {
    let without = |commands: &[&str]| {
        let renamed: String =
            commands.iter().map(|name| format!(" --rename-command {name} hidden-{name}")).collect();
        doctor(&Redis::with(&format!("{SOUND}{renamed}")).url(), &[])
    };
    without(&[]).says("ok", "reachable, and runs");
    without(&["getex"]).says("warning", "GETEX");
    without(&["getex", "hello"]).says("FAULT", "too old");
}

#[test]
fn each_eviction_policy_gets_its_advice() {
    let redis = Redis::with(SOUND);
    let sound = ["allkeys-lfu", "allkeys-lru", "volatile-lfu", "volatile-lru"].map(|policy| ("ok", policy));
    let unsound =
        ["noeviction", "allkeys-random", "volatile-random", "volatile-ttl"].map(|policy| ("warning", policy));
    for (level, policy) in sound.into_iter().chain(unsound) {
        redis.client().ok(["CONFIG", "SET", "maxmemory-policy", policy]);
        doctor(&redis.url(), &[]).says(level, &format!("is {policy}: "));
    }
}

#[test]
fn unbounded_memory_is_a_warning_and_full_memory_a_fault() {
    let redis = Redis::start();
    doctor(&redis.url(), &[]).says("warning", "maxmemory is not set").says("warning", "no rule");
    redis.client().ok("CONFIG SET maxmemory 1");
    doctor(&redis.url(), &["cache:*"]).says("FAULT", "writes fail").says("ok", "permissions");
}

#[test]
fn the_slow_log_is_read_without_its_arguments() {
    let redis = Redis::with("--slowlog-log-slower-than 0");
    redis.client().pipeline(["SLOWLOG RESET", "KEYS private*", "CONFIG SET slowlog-log-slower-than -1"]);
    assert!(
        !doctor(&redis.url(), &[]).says("warning", "the slow log has 2 commands").text.contains("private")
    );
}

#[test]
fn the_wrong_kind_of_server_is_a_fault() {
    let Sentinel { sentinel, mut primary, replica } = Sentinel::start();
    doctor(&Sentinel::url_of(&sentinel), &["cache:*"])
        .says("Redis at", &primary.port.address())
        .says("Faults: 0", "");
    doctor(&replica.url(), &[]).says("FAULT", "replica");
    doctor(&sentinel.url(), &[]).says("FAULT", "redis+sentinel://");
    doctor(&format!("{}x", Sentinel::url_of(&sentinel)), &[]).says("FAULT", "no Sentinel names a primary");
    primary.kill();
    doctor(&primary.url(), &[]).says("FAULT", "cannot be reached");
}

#[test]
fn every_primary_of_a_cluster_is_examined() {
    let mut cluster = Cluster::start();
    cluster.nodes[2].client().ok(["SET", &cluster.key_on(2, "cache:"), "row"]);
    cluster.nodes[1].client().ok("CONFIG SET maxmemory-policy volatile-ttl");
    doctor(&cluster.url(), &["cache:*"])
        .says("ok", "protects 1 of")
        .says("warning", "volatile-ttl")
        .says("Faults: 0", "");
    doctor(&cluster.nodes[0].url(), &[]).says("FAULT", "redis+cluster://");
    cluster.nodes[2].kill();
    doctor(&cluster.url(), &["cache:*"]).says("FAULT", "cannot be reached");
}

#[test]
fn missing_passwords_and_permissions_are_named() {
    let redis = Redis::with("--requirepass hunter2");
    let as_user = |permissions: &str, pattern: &str| {
        redis
            .client()
            .pipeline(["AUTH hunter2".into(), format!("ACL SETUSER app reset on >hunter2 {permissions}")]);
        doctor(&format!("redis://app:hunter2@{}", redis.port.address()), &[pattern])
    };
    doctor(&redis.url(), &[]).says("FAULT", "password");
    assert!(!as_user("off", "cache:*").says("FAULT", "password").text.contains("hunter2"));
    as_user("~* +@read +@write", "cache:*").says("FAULT", "+eval").says("skipped", "INFO");
    as_user("~* +@all -time -psetex", "cache:*").says("FAULT", "lacks +time, +psetex");
    as_user("~other:* +@all", "cache:*").says("FAULT", "access to its keys");
    as_user("~home +@all", "home").says("FAULT", "leases");
    as_user("~cache:* +@all -@admin", "cache:*").says("ok", "permissions").says("Faults: 0", "");
}

#[test]
fn a_filter_that_cannot_work_is_pointed_out() {
    let redis = Redis::with(SOUND);
    let as_user = |permissions: &str| {
        redis.client().ok(format!("ACL SETUSER app reset on >secret +@all ~post:* {permissions}"));
        doctor(&format!("redis://app:secret@{}", redis.port.address()), &["post:* absent=NONE bloom=ids"])
    };
    as_user("").says("FAULT", "may not be read");
    as_user("%R~snowshed:*").says("FAULT", "may not be added to");
    as_user("~snowshed:*").says("warning", "never loaded").says("Faults: 0", "");
    let ids = tempfile::NamedTempFile::new().unwrap();
    fs::write(&ids, "1\n").unwrap();
    snowshed().args(["bloom", "load", "--upstream", &redis.url(), "ids"]).arg(ids.path()).output().unwrap();
    as_user("~snowshed:*").says("ok", "is active");
}

#[test]
fn idle_rules_and_odd_jitter_are_pointed_out() {
    let redis = Redis::with(SOUND);
    redis.client().pipeline(["SETEX a:1 600 x", "SETEX b:1 600 x", "SETEX c:1 86400 x", "SET d:session x"]);
    let judge = |line| doctor(&redis.url(), &[line]);
    judge("typo:*").says("warning", "matches nothing");
    judge("a:* db=1").says("warning", "`db`");
    judge("d:*").says("warning", "protects nothing");
    for small in ["a:* jitter=1%", "a:* jitter=1s"] {
        judge(small).says("warning", "too small");
    }
    for large in ["b:* jitter=90%", "b:* jitter=-80%", "b:* jitter=1h"] {
        judge(large).says("warning", "too large");
    }
    judge("c:* jitter=1%").says("ok", "jitter of 1%");
    judge("a:* jitter=0s").says("ok", "TTLs are exact");
}

#[test]
fn the_running_sidecar_tells_of_fills_slower_than_wait() {
    let (redis, rules) =
        (Redis::with(SOUND), ["slow:* wait=20ms lease=60s", "quick:* wait=60s lease=60s", "new:*"]);
    let sidecar = Sidecar::to(redis.url()).rule(rules[0]).rule(rules[1]).start();
    ["slow:1", "quick:1"]
        .into_iter()
        .for_each(|key| drop(Origin::taking(50).fetch(&mut sidecar.client(), key)));
    doctor_beside(&sidecar.port, &redis.url(), &rules)
        .says("warning", "slower than the `wait` of 20 ms")
        .says("ok", "within the `wait`")
        .says("warning", "does not have this rule");
}

#[test]
fn a_client_whose_patience_is_unknown_is_told_what_to_set() {
    let (redis, rules) = (Redis::with(SOUND), ["slow:*", "named:*"]);
    let sidecar = Sidecar::to(redis.url()).rule(rules[0]).rule(rules[1]).start();
    Origin::taking(900).fetch(&mut sidecar.client(), "slow:1");
    let mut named = sidecar.client();
    named.call("CLIENT SETINFO LIB-NAME ioredis");
    Origin::taking(900).fetch(&mut named, "named:1");
    doctor_beside(&sidecar.port, &redis.url(), &rules)
        .says("warning", "unknown read timeout is held, so its misses reach the database: set wait = ")
        .says("ok", "within the 10000 ms for which ioredis is held");
}

/// Repeats `traffic` for as long as `doctor` runs.
fn during(doctor: impl FnOnce() -> Chart + Send, mut traffic: impl FnMut()) -> Chart {
    thread::scope(|scope| {
        let doctor = scope.spawn(doctor);
        while !doctor.is_finished() {
            traffic();
            thread::sleep(std::time::Duration::from_millis(10));
        }
        doctor.join().unwrap()
    })
}

#[test]
fn a_client_that_reads_envelopes_straight_from_redis_is_a_fault() {
    let redis = Redis::with(SOUND);
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let url = redis.url();
    let examine = || doctor(&url, &["cache:*"]);
    let (mut relayed, mut direct) = (sidecar.client(), redis.client());
    relayed.pipeline(["CLIENT SETNAME web", "SETEX cache:1 600 row"]);

    // Sidecars, and clients that keep to other keys, are in order.
    let in_order = || {
        relayed.pipeline(["GET cache:1", "WATCH cache:2", "GET cache:2", "UNWATCH"]);
        direct.call("GET session:1");
    };
    during(examine, in_order).says("ok", "no client was seen to bypass");
    // Once it is idle, nothing tells which key it read.
    examine().says("warning", "at 127.0.0.1 seem to bypass");
    // With a connection for each request, it is never in `CLIENT LIST`.
    during(examine, || drop(redis.client().call("MGET other cache:1"))).says("FAULT", "at 127.0.0.1 bypass");
}

#[test]
fn a_client_that_would_get_envelopes_is_found_before_the_rules_are_loaded() {
    let redis = Redis::with(SOUND);
    let sidecar = Sidecar::to(redis.url()).start();
    let (url, port, mut direct) = (redis.url(), &sidecar.port, redis.client());
    let with_its_ttl = || drop(direct.pipeline(["MULTI", "TTL cache:1", "GET cache:1", "EXEC"]));
    during(|| doctor_beside(port, &url, &["cache:* stale=60s"]), with_its_ttl)
        .says("warning", "at 127.0.0.1 bypass the sidecar to read protected keys, and would get")
        .says("Faults: 0", "");
    during(|| doctor_beside(port, &url, &["cache:*"]), || drop(redis.client().call("GET cache:1")))
        .says("warning", "and send every miss to the database");
}

#[test]
fn readers_of_a_replica_are_found_where_a_rule_writes_envelopes() {
    let (primary, rule) = (Redis::with(SOUND), "cache:* stale=60s");
    let replica = primary.replica();
    assert!(!doctor(&primary.url(), &["cache:*"]).text.contains("replica"));
    Sidecar::start(&primary, rule).client().ok("SETEX cache:1 600 row");
    let examine = || doctor(&primary.url(), &[rule]);
    examine()
        .says("Clients of the replica", &replica.port.address())
        .says("ok", "reads this replica directly");
    during(examine, || drop(replica.client().call("GET cache:1"))).says("FAULT", "at 127.0.0.1 bypass");
    replica.client().ok("CONFIG SET requirepass another");
    examine().says("warning", "its clients cannot be listed");
}

#[test]
fn each_rule_is_told_what_it_has_saved_and_cost() {
    let (redis, rules) = (
        Redis::with(SOUND),
        ["post:* wait=60s lease=60s", "flag:* wait=2s lease=60s", "hot:* wait=0s lease=60s"],
    );
    let sidecar = rules.iter().fold(Sidecar::to(redis.url()), |launch, rule| launch.rule(rule)).start();
    let (mut filler, mut waiter) = (sidecar.client(), sidecar.client());
    filler.call("GET post:1");
    waiter.send("GET post:1");
    sidecar.await_stat("reads_held", 1);
    filler.ok("SETEX post:1 600 row");
    waiter.read();
    // These all wait in vain together, before the first of them has used up the credit.
    filler.call("GET flag:red");
    let mut crowd = [(); 12].map(|()| sidecar.client());
    crowd.iter_mut().for_each(|client| client.send("GET flag:red"));
    crowd.iter_mut().for_each(|client| assert!(client.read().is_nil()));
    filler.pipeline((0..100).map(|id| format!("GET flag:{id}")));
    (0..12).for_each(|_| drop(sidecar.client().call("GET hot:1")));
    doctor_beside(&sidecar.port, &redis.url(), &rules)
        .says("ok", "on for 2 reads: 500.0 misses per 1,000, at most 1 fills at once")
        .says("ok", "reads merged on this sidecar: 1; held for nothing: 0 ms")
        .says("warning", "reads merged on this sidecar: 0")
        .says("warning", "misses not merged: 11, as they were cancelled, or `wait` is zero");
}

#[test]
fn a_rule_in_trouble_is_not_called_sound() {
    let redis = Redis::with(SOUND);
    let sidecar = Sidecar::start(&redis, "post:* lease=1s");
    let (mut scanner, mut ids, url, port) = (sidecar.client(), 0.., redis.url(), &sidecar.port);
    let mut scan =
        |count| drop(scanner.pipeline(ids.by_ref().take(count).map(|id| format!("GET post:{id}"))));
    scan(200);
    sidecar.await_log("were never filled");
    during(|| doctor_beside(port, &url, &["post:*"]), || scan(1))
        .says("warning", "recent misses were never filled")
        .says("ok", "has keys that are read")
        .says("Faults: 0", "Warnings: 1");
}

#[test]
fn clients_may_bypass_a_redis_with_no_envelopes() {
    let redis = Redis::with(SOUND);
    let mut direct = redis.client();
    direct.pipeline(["SETEX cache:1 600 row", "HSET cache:2 f v", "GET cache:1"]);
    doctor(&redis.url(), &["cache:*"]).says("Faults: 0", "Warnings: 0");
}

#[test]
fn a_rule_whose_reads_are_not_protected_is_pointed_out() {
    let (redis, rules) = (Redis::with(SOUND), ["scripted:*", "unread:*", "read:*"]);
    let sidecar = rules.iter().fold(Sidecar::to(redis.url()), |launch, rule| launch.rule(rule)).start();
    let (mut client, url, port) = (sidecar.client(), redis.url(), &sidecar.port);
    client.pipeline(["SET unread:1 row", "SET read:1 row", "GET read:1"]);
    let by_script = || drop(client.call(["EVAL", "return redis.call('get', KEYS[1])", "1", "scripted:1"]));
    during(|| doctor_beside(port, &url, &rules), by_script)
        .says("warning", "scripts in 2 s, against 0 protected reads")
        .says("warning", "has protected no read")
        .says("ok", "has protected 1 reads");
}

#[test]
fn a_rule_for_every_key_gets_a_warning_wherever_it_is_loaded() {
    const WARNING: &str = "`*` matches every key";
    let redis = Redis::with(SOUND);
    doctor(&redis.url(), &["*"]).says("warning", WARNING);
    Sidecar::start(&redis, "*").await_log(WARNING);
    for (pattern, is_warned) in [("*", true), ("**", true), ("*:post:*", false)] {
        let check = snowshed().args(["check", "--protect", pattern]).output().unwrap();
        assert!(check.status.success());
        assert_eq!(String::from_utf8(check.stderr).unwrap().contains(WARNING), is_warned, "{pattern}");
    }
}

#[test]
fn the_fleet_is_added_up_and_its_odd_sidecars_are_named() {
    let redis = Redis::with(SOUND);
    let mut direct = redis.client();
    let observing = "cache:* observe=true";
    let fleet =
        [observing, observing, "cache:* observe=true wait=1s"].map(|rule| Sidecar::start(&redis, rule));
    for (number, sidecar) in fleet.iter().enumerate() {
        Origin::taking(0).fetch(&mut sidecar.client(), &format!("cache:{number}"));
    }
    let now: u64 = direct.call("TIME").items()[0].text().parse().unwrap();
    let silent = format!(r#"1:{{"name":"pod-7","time":{}}}"#, now - 60);
    direct.call(["HSET", &format!("snowshed:fleet:{}~snowshed~meta", now / 300), "pod-7", &silent]);
    crate::support::until("their records", || {
        let listed = fleet[0].client().call("SNOWSHED FLEET");
        listed.items().len() == 4 && redis.calls("expire") >= 3
    });
    doctor_beside(&fleet[0].port, &redis.url(), &[observing])
        .says("ok", "sidecars running: 3; reads: 3")
        .says("warning", "gone, or unable to write to Redis: pod-7")
        .says("warning", &format!(":{} (", fleet[2].port.number))
        .says("ok", "it only observes")
        .says("ok", "off for 3 reads: 1000.0 misses per 1,000");
}
