//! What needs the token.

use super::{PAGES, Watched};
use crate::support::{Origin, Redis, Sidecar};

const DEGRADE: &str = r#"{"rule": "pages", "on": true}"#;

#[test]
fn key_names_need_the_token() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    Origin::taking(0).fetch(&mut watched.sidecar.client(), "cache:private");
    for path in ["/", "/metrics", "/api/state", "/api/redis"] {
        assert!(!watched.get(path).body.contains("cache:"), "{path}");
    }
    let state = watched.json("/api/state");
    assert_eq!([&state["hot_keys"][0]["key"], &state["slow_fills"][0]["key"]], ["cache:private"; 2]);
}

#[test]
fn a_random_token_is_logged_once_and_a_configured_one_never() {
    let redis = Redis::start();
    let (first, second) = (Watched::pages(&redis), Watched::pages(&redis));
    assert!(first.token.len() == 32 && first.token != second.token);
    assert_eq!(first.sidecar.log().matches(&first.token).count(), 1);

    let mut configured = Watched::start(Sidecar::to(redis.url()).set("admin_token=hunter2"));
    configured.token = "hunter2".into();
    assert_eq!(configured.json("/api/state")["is_unlocked"], true);
    assert!(!configured.sidecar.log().contains("hunter2"));
}

#[test]
fn buttons_need_the_token_in_its_header_from_the_page_itself() {
    let redis = Redis::start();
    let watched = Watched::start(Sidecar::to(redis.url()).set("admin_token=hunter2").rule(PAGES));
    let right = "Authorization: Bearer hunter2";
    let refused: [(&[&str], _); 6] = [
        (&[], 401),
        (&["Authorization: Bearer "], 401),
        (&["Authorization: Bearer hunter"], 401),
        (&["Authorization: Bearer hunter3"], 401),
        (&["Cookie: token=hunter2"], 401),
        (&[right, "Sec-Fetch-Site: same-site"], 403),
    ];
    for (headers, status) in refused {
        for action in ["degrade", "expire", "warm"] {
            let answer = watched.request(&format!("POST /api/{action}?token=hunter2"), headers, DEGRADE);
            assert_eq!(answer.status, status, "{action} with {headers:?}");
        }
    }
    let preflight = watched.request("OPTIONS /api/degrade", &["Origin: http://127.0.0.1:1"], "");
    assert!(
        !preflight.head.contains("access-control")
            && watched.get("/").head.contains("frame-ancestors 'none'")
    );
    assert!(watched.sidecar.client().call("GET cache:1").is_nil());

    assert_eq!(watched.request("POST /api/degrade", &[right], DEGRADE).status, 200);
    assert!(watched.sidecar.client().call("GET cache:2").is_error());
}

#[test]
fn an_order_that_cannot_be_followed_says_why() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    for (action, order, status, why) in [
        ("degrade", r#"{"rule": "posts", "on": true}"#, 409, "no rule is named"),
        ("degrade", r#"{"rule": "pages"}"#, 400, "`on`"),
        ("expire", r#"{"pattern": "*", "seconds": 0}"#, 400, "nonzero"),
        ("warm", "", 409, "[warm]"),
    ] {
        let answer = watched.request(&format!("POST /api/{action}"), &[&watched.bearer()], order);
        assert!(answer.status == status && answer.body.contains(why), "{}: {}", answer.status, answer.body);
    }
}
