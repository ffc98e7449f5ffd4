use super::{super::presets::PRESETS, *};

/// Each preset, its database, keys that it must protect, and keys that it must not.
const KEYS: [(&str, u32, &[&str], &[&str]); 8] = [
    (
        "django",
        0,
        &[":1:views.decorators.cache.cache_page..GET.0a1b.d41d.en-us.UTC", "shop:2:template.cache.menu.d41d"],
        &[
            ":1:django.contrib.sessions.cacheabc",
            ":1:allauth:rl:login_failed:ip",
            ":1:throttle_anon_1",
            ":1:code:7",
        ],
    ),
    (
        "flask",
        0,
        &["flask_cache_view//posts"],
        &["flask_cache_app.posts_memver", "session:abc", "LIMITS:LIMITER/1"],
    ),
    ("keyv", 0, &["keyv::keyv:posts", "keyv:posts"], &["invites::invites:1", "keyv::keyv:session:1"]),
    (
        "rails",
        0,
        &["views/posts/index:0a1b/posts/1", "shop:views/menu", "jbuilder/views/posts/1"],
        &["_session_id:2::0a1b", "rate-limit:posts:1.2.3.4", "rack::attack:fail2ban:ban:1", "queue:default"],
    ),
    (
        "laravel",
        1,
        &[
            "laravel_database_laravel_cache:posts",
            "shop_database_shop_cache_posts",
            "shop-database-shop-cache-posts",
        ],
        &[
            "laravel_database_laravel_cache:0a1b:timer",
            "laravel_database_laravel_cache:da39a3ee5e6b4b0d3255bfef95601890afd80709",
            "shop-database-shop-cache-d41d8cd98f00b204e9800998ecf8427e",
            "shop_database_shop_cache_ada@example.com|192.0.2.1",
            "laravel_cache:illuminate:queue:restart",
            "queues:default",
        ],
    ),
    (
        "wordpress",
        0,
        &["wp:posts:17", "salt:2:terms:4", "wp:post-queries:wp_query-0a1b"],
        &[
            "wp:user_meta:1",
            "wp:users:1",
            "wp:options:alloptions",
            "wp:transient:doing_cron",
            "wp:posts:last_changed",
        ],
    ),
    (
        "symfony",
        0,
        &["Xk3-b+9QzA:posts"],
        &[
            "sf_s0a1b2c3d",
            "invitation:7",
            "user:12345:code",
            "rate-limit:1.2.3.4",
            "Xk3-b+9QzA:da39a3ee5e6b4b0d3255bfef95601890afd80709",
            "Xk3-b+9QzA:c2lnbmF0dXJl%3D",
            "Xk3-b+9QzA:rememberme-stale-c2VyaWVz",
        ],
    ),
    (
        "spring",
        0,
        &["posts::17", "posts::SimpleKey []"],
        &["posts~lock", "spring:session:sessions:1", "ip:2001:db8::1"],
    ),
];

#[test]
fn presets_select_cached_data_only() {
    assert_eq!(KEYS.map(|(name, ..)| name), PRESETS.each_ref().map(|preset| preset.name));
    for (name, db, cached, others) in KEYS {
        let rules = accepted("", &["--preset", name]).rules;
        for key in cached.iter().chain(others) {
            assert_eq!(rules.find(db, key.as_bytes()).is_some(), cached.contains(key), "{name}: {key}");
        }
    }
}

#[test]
fn presets_together_still_take_their_own_keys() {
    let rules = accepted(&format!("preset = {:?}", KEYS.map(|(name, ..)| name)), &[]).rules;
    for (name, db, cached, _) in KEYS {
        for key in cached {
            assert_eq!(rules.find(db, key.as_bytes()).map(|rule| rule.name.as_str()), Some(name), "{key}");
        }
    }
}

#[test]
fn laravel_leaves_the_database_of_logins_and_locks_alone() {
    assert!(
        accepted("preset = 'laravel'", &[]).rules.find(0, b"laravel_database_laravel_cache:0a1b").is_none()
    );
}

#[test]
fn presets_expand_to_rules_that_a_file_could_hold() {
    for preset in &PRESETS {
        let settings = accepted("", &["--preset", preset.name]);
        let pasted = accepted(&describe(&settings), &[]);
        assert_eq!(format!("{:?}", pasted.rules), format!("{:?}", settings.rules));
        let early = settings.rules.iter().all(|rule| rule.jitter.early);
        assert!(early, "{} lets values outlive their TTL", preset.name);
        let settings = accepted("", &["--preset", preset.name, "--stale", "60s"]);
        let early = settings.rules.iter().all(|rule| rule.jitter.early);
        assert_eq!(early, ["keyv", "rails", "symfony"].contains(&preset.name));
    }
}
