//! The narrower rules that spread expiries under a preset that shortens no TTL.

use super::*;
use crate::protect::rules::Span;

/// `None` if the key is not protected at all.
fn is_jittered(rules: &RuleSet, key: &str) -> Option<bool> {
    Some(rules.find(0, key.as_bytes())?.jitter.span != Span::Share(0.0))
}

#[test]
fn only_recomputed_shapes_with_a_name_of_their_own_get_jitter() {
    let mut traffic = Traffic::new();
    traffic.cache("flask_cache_post:1").cache("flask_cache_9e107d9d372bb682");
    // A feed comes back after it has expired, while a record of something seen is written only once.
    for key in ["flask_cache_feed:1", "flask_cache_feed:1", "flask_cache_seen:1", "flask_cache_seen:2"] {
        traffic.run(key, "GET K", NIL).run(key, "SETEX K 60 row", OK).run(key, "GET K", HIT).wait(61_000);
    }
    let (text, rules) = traffic.advice();
    let found = ["post:7", "feed:7", "seen:7", "0a1b2c3d0a1b2c3d", "post:7_memver"]
        .map(|name| is_jittered(&rules, &format!("flask_cache_{name}")));
    assert_eq!(found, [Some(true), Some(true), Some(false), Some(false), None], "{text}");
}

#[test]
fn a_shape_whose_misses_mostly_stay_unfilled_keeps_its_ttl() {
    let mut traffic = Traffic::new();
    traffic.cache("flask_cache_gone:1");
    (2..9).for_each(|id| _ = traffic.run(format!("flask_cache_gone:{id}"), "GET K", NIL));
    traffic.wait(5000);
    let (text, rules) = traffic.advice();
    assert_eq!(is_jittered(&rules, "flask_cache_gone:7"), Some(false), "{text}");
}

#[test]
fn magento_2_4_9_and_drupal_s_dynamic_pages_are_recognised() {
    let (mut traffic, entry) = (Traffic::new(), "shop_:SYSTEM_DEFAULT");
    let page = "site:dynamic_page_cache:response:[session.exists]=0";
    traffic.twice(entry, "MGET K", "*1\r\n_\r\n").wait(20).twice(entry, "SETEX K 60 row", OK);
    traffic.cache("site:discovery:fields").cache(page);
    let (text, rules) = traffic.advice();
    assert!(text.contains("magento:prefix=shop_`") && !text.contains("Left out"), "{text}");
    assert_eq!([entry, page].map(|key| is_jittered(&rules, key)), [Some(true); 2], "{text}");
}
