//! Servers that lack something, as hosted services do.

use crate::support::{Gateway, Profile, Redis, Sidecar, snowshed};

const RULE: &str = "cache:* wait=60s lease=60s";

fn field(sidecar: &Sidecar, name: &str) -> String {
    sidecar.client().info("snowshed", &format!("snowshed_{name}")).expect("the field")
}

#[test]
fn what_a_service_lacks_is_found_out() {
    let redis = Redis::start();
    let version = redis.client().info("server", "redis_version").unwrap();
    let own = field(&Sidecar::start(&redis, RULE), "upstream_lacks");
    assert_eq!(own, if version.starts_with('6') { "set_nx_get,acl_check_cmd" } else { "" });
    let expected = ["reset cross_slot", "reset set_nx_get", "slowlog tracking", "slowlog", "tracking run_id"];
    for (profile, expected) in Profile::ALL.into_iter().zip(expected) {
        let gateway = Gateway::new(&redis, profile);
        let lacks = field(&Sidecar::to(gateway.url()).rule(RULE).start(), "upstream_lacks");
        assert!(expected.split(' ').all(|name| lacks.contains(name)), "{profile:?}: {lacks}");
    }
    assert_eq!(redis.client().keys().len(), 0);
}

#[test]
fn what_is_switched_off_is_said_in_the_log_info_and_doctor() {
    let redis = Redis::start();
    let gateway = Gateway::new(&redis, Profile::Dragonfly);
    let sidecar = Sidecar::to(gateway.url()).rule(RULE).start();
    assert_eq!(field(&sidecar, "switched_off"), "local,bloom");
    let run = snowshed()
        .args(["doctor", "--listen", &sidecar.port.address(), "--upstream", &gateway.url()])
        .output();
    for text in [sidecar.log(), String::from_utf8(run.unwrap().stdout).unwrap()] {
        assert_eq!(text.matches("`local` keeps no copies").count(), 1, "{text}");
    }
}

#[test]
fn a_server_with_a_password_is_asked_as_the_first_client() {
    let redis = Redis::with("--requirepass pw --rename-command SLOWLOG \"\"");
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = sidecar.client();
    client.ok("AUTH pw");
    assert!(client.info("snowshed", "snowshed_upstream_lacks").unwrap().starts_with("slowlog"));
}

#[test]
fn without_reset_each_new_client_is_still_judged_by_itself() {
    let redis = Redis::with("--rename-command RESET \"\"");
    let (sidecar, mut direct) = (Sidecar::start(&redis, RULE), redis.client());
    sidecar.client().ok("SET k v");
    direct.ok("CONFIG RESETSTAT");
    (0..50).for_each(|_| assert_eq!(sidecar.client().call("GET k"), "v"));
    assert!(direct.count("stats", "total_connections_received") < 10);
    direct.ok("CONFIG SET requirepass pw");
    for _ in 0..5 {
        let replies = sidecar.client().pipeline(["GET k", "AUTH pw", "GET k"]);
        assert!(replies[0].fails_with("NOAUTH") && replies[1..] == ["OK", "v"], "{replies:?}");
    }
}

#[test]
fn without_slowlog_only_administrators_may_run_snowshed() {
    let users = "--user app on >pw ~* +@all -@admin --rename-command SLOWLOG \"\"";
    for (missing, is_open) in [("", true), ("ACL", true), ("ACL LATENCY", false)] {
        let renamed: String =
            missing.split_whitespace().map(|it| format!(" --rename-command {it} \"\"")).collect();
        let redis = Redis::with(&format!("{users}{renamed}"));
        let sidecar = Sidecar::start(&redis, RULE);
        let replies = sidecar.client().pipeline(["SNOWSHED RULES", "AUTH app pw", "SNOWSHED RULES"]);
        assert!(replies[0].is_error() != is_open && replies[2].is_error(), "{missing}: {replies:?}");
    }
}

#[test]
fn resp3_survives_a_server_to_which_a_bare_hello_means_resp2() {
    let redis = Redis::start();
    let gateway = Gateway::new(&redis, Profile::Dragonfly);
    let sidecar = Sidecar::to(gateway.url()).rule(RULE).start();
    let mut client = sidecar.client();
    client.pipeline(["HELLO 3", "HELLO"]);
    client.send("GET absent");
    assert_eq!(client.read_exactly().1, b"_\r\n");
}
