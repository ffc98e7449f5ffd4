//! `snowshed doctor`, against real servers.

use std::fs;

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
    for small in ["a:* jitter=0s", "a:* jitter=1%", "a:* jitter=1s"] {
        judge(small).says("warning", "too small");
    }
    for large in ["b:* jitter=90%", "b:* jitter=-80%", "b:* jitter=1h"] {
        judge(large).says("warning", "too large");
    }
    judge("c:* jitter=1%").says("ok", "jitter of 1%");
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
