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
    assert_eq!(redis.client().call("DBSIZE"), 0);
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
