use super::{super::presets::PRESETS, *};
use crate::protect::rules::{Rule, Span};

/// Each preset, its database, keys that it must protect, and keys that it must not.
const KEYS: [(&str, u32, &[&str], &[&str]); 12] = [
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
    (
        "fastapi",
        0,
        &[
            "fastapi-cache::0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
            "fastapi-cache:posts:0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
        ],
        &["fastapi-cache:invite:7", "fastapi-limiter:1"],
    ),
    (
        "keyv",
        0,
        &["keyv::keyv:posts", "keyv:posts", "keyv::posts"],
        &["invites::invites:1", "keyv::keyv:session:1"],
    ),
    (
        "magento",
        0,
        &["zc:k:69d_CONFIG_GLOBAL", "zc:k:shop_CONFIG_GLOBAL", "69d_:SYSTEM_DEFAULT"],
        &["zc:ti:69d_CONFIG", "zc:tags", "sess_abc", "cache:tags:69d_CONFIG", "cache:all_ids", "app_:X"],
    ),
    (
        "drupal",
        0,
        &[
            "drupal.redis.11.1.0..0a1b:render:entity_view:node:1",
            "drupal.redis.11.1.0..0a1b:dynamic_page_cache:response:[request_format]=html:[session.exists]=0",
        ],
        &[
            "drupal.redis.11.1.0..0a1b:render:_redis_last_delete_all",
            "drupal.redis.11.1.0..0a1b:cachetags:node:1",
            "drupal.redis.11.1.0..0a1b:flood:user.failed",
            "site:page:1",
        ],
    ),
    (
        "rails",
        0,
        &["views/posts/index:0a1b/posts/1", "shop:views/menu", "jbuilder/views/posts/1"],
        &["_session_id:2::0a1b", "rate-limit:posts:1.2.3.4", "rack::attack:fail2ban:ban:1", "queue:default"],
    ),
    (
        "wordpress",
        0,
        &[
            "wp:posts:17",
            "wp:posts:last_changed",
            "wp:category_relationships:17",
            "wp:post-queries:wp_query-0a1b",
        ],
        &[
            "wp:user_meta:1",
            "wp:users:1",
            "wp:options:alloptions",
            "wp:transient:doing_cron",
            "wp:transient:x_relationships:1",
            "import:posts:17",
        ],
    ),
    (
        "laravel",
        1,
        &[
            "laravel_database_laravel_cache:posts",
            "shop_database_shop_cache_posts",
            "shop_database_posts",
            "shop-database-shop-cache-posts",
            "shop-database-shop-cache-illuminate:cache:flexible:created:posts",
        ],
        &[
            "laravel_database_laravel_cache:0a1b:timer",
            "laravel_database_laravel_cache:0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
            "shop-database-shop-cache-0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
            "shop-database-shop-cache-0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
            "shop_database_0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
            "shop_database_ada@example.com",
            "shop_database_shop_cache_ada|192.0.2.1",
            "shop-database-shop-cache-laravel_debounced_job:0a1b:7",
            "shop-database-shop-cache-illuminate:cache:flexible:lock:posts",
            "shop-database-shop-cache-tag:posts:entries",
            "laravel_cache:illuminate:queue:restart",
            "queues:default",
        ],
    ),
    (
        "symfony:prefix=Xk3-b+9QzA",
        0,
        &["Xk3-b+9QzA:posts"],
        &[
            "sf_s0a1b2c3d",
            "OrdersApi1:0f8fad5b-d9cb-469f-a165-70867728950e",
            "Xk3-b+9QzA:0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
            "Xk3-b+9QzA:c2lnbmF0dXJl%3D",
            "Xk3-b+9QzA:c2lnbmF0dXJl~ZmllbGRz~",
            "Xk3-b+9QzA:rememberme-stale-c2VyaWVz",
        ],
    ),
    (
        "aspnet:prefix=Orders",
        0,
        &["Ordersproduct:7"],
        &["Orders0f8fad5b-d9cb-469f-a165-70867728950e", "Orders__MSFT_HCT__*", "DataProtection-Keys"],
    ),
    (
        "spring",
        0,
        &["posts::17", "posts::SimpleKey []"],
        &["posts~lock", "spring:session:sessions:1", "ip:2001:db8::1"],
    ),
];

fn name_of(flag: &str) -> &str {
    flag.split(':').next().unwrap()
}

#[test]
fn presets_select_cached_data_only() {
    assert_eq!(KEYS.map(|(flag, ..)| name_of(flag)), PRESETS.each_ref().map(|preset| preset.name));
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
            assert!(rules.find(db, key.as_bytes()).unwrap().name.starts_with(name_of(name)), "{key}");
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
    for (flag, ..) in KEYS {
        let settings = accepted("", &["--preset", flag]);
        let pasted = accepted(&describe(&settings), &[]);
        let but_for_timeout = |rule: &std::rc::Rc<Rule>| {
            format!("{rule:?}").replace(&format!("client_timeout: {:?}", rule.client_timeout), "")
        };
        assert!(
            pasted.rules.iter().map(but_for_timeout).eq(settings.rules.iter().map(but_for_timeout)),
            "{flag}"
        );
        let early = settings.rules.iter().all(|rule| rule.jitter.early);
        assert!(early, "{flag} lets values outlive their TTL");
        let settings = accepted("", &["--preset", flag, "--stale", "60s"]);
        let early = settings.rules.iter().all(|rule| rule.jitter.early);
        assert_eq!(
            early,
            ["aspnet", "drupal", "keyv", "magento", "rails", "symfony"].contains(&name_of(flag))
        );
    }
}

#[test]
fn only_names_that_prove_a_copy_get_jitter_unasked() {
    for (name, db, cached, _) in KEYS {
        for key in cached {
            let span = |flags: &[&str]| {
                let rules = accepted("", &[&["--preset", name], flags].concat()).rules;
                rules.find(db, key.as_bytes()).unwrap().jitter.span
            };
            let is_a_copy = ["django", "drupal", "fastapi", "rails", "wordpress"].contains(&name)
                && !key.ends_with("last_changed");
            let unasked = if is_a_copy { 0.15 } else { 0.0 };
            let found = [&[][..], &["--stale", "0s"], &["--jitter=-10%"]].map(span);
            assert_eq!(found, [unasked, unasked, 0.1].map(Span::Share), "{key}");
        }
    }
}

#[test]
fn no_preset_is_fenced_unasked_and_a_version_never_is() {
    for (name, db, cached, _) in KEYS {
        let is_fenced = |flags: &[&str], key: &str| {
            accepted("", &[&["--preset", name], flags].concat()).rules.find(db, key.as_bytes()).unwrap().fence
        };
        for key in cached {
            let found = [&[][..], &["--fence"]].map(|flags| is_fenced(flags, key));
            assert_eq!(found, [false, !key.ends_with("last_changed")], "{key}");
        }
    }
}

#[test]
fn wordpress_s_queries_are_invalidated_by_its_own_keys_only_where_envelopes_are_asked_for() {
    let keys = |preset: &str, stale: &str, key: &str| {
        let rules = accepted("", &["--preset", preset, "--stale", stale]).rules;
        rules.find(0, key.as_bytes()).unwrap().invalidated_by.clone()
    };
    assert_eq!(keys("wordpress", "60s", "wp:term-queries:a"), ["wp:terms:last_changed"]);
    assert_eq!(
        keys("wordpress:prefix=[a]", "60s", "[a]:post-queries:a"),
        ["[a]:posts:last_changed", "[a]:terms:last_changed"]
    );
    assert!(["auto", "0s"].iter().all(|stale| keys("wordpress", stale, "wp:term-queries:a").is_empty()));
}

#[test]
fn a_prefix_and_a_database_may_be_a_flag_a_string_or_a_table() {
    let session = format!("shop_{}", "Zq".repeat(20));
    for (file, args) in [
        ("", &["--preset", "django, laravel:prefix=shop_,db=0,rails"][..]),
        ("preset = 'laravel:db=0, prefix=shop_'", &[]),
        ("preset = ['django', { name = 'laravel', prefix = 'shop_', db = 0 }]", &[]),
        ("[preset]\nname = 'laravel'\nprefix = 'shop_'\ndb = 0", &[]),
        ("[[preset]]\nname = 'Laravel'\nprefix = 'shop_'\ndb = 0", &[]),
    ] {
        let rules = accepted(file, args).rules;
        assert!(rules.find(0, b"shop_posts").is_some() && rules.find(1, b"shop_posts").is_none(), "{file}");
        for key in ["blog_cache_posts", "shop_queues:default", &session, &session.replace('_', "_cache_")] {
            assert!(rules.find(0, key.as_bytes()).is_none(), "{key}");
        }
    }
}

#[test]
fn a_prefix_is_plain_text_with_or_without_its_separator() {
    for (flag, ours, theirs) in [
        ("wordpress:prefix=blog_", "blog:posts:1", "wp:posts:1"),
        ("wordpress:prefix=salt:2:", "salt:2:posts:1", "salt:21:posts:1"),
        ("magento:prefix=shop_", "shop_:SYSTEM_DEFAULT", "69d_:SYSTEM_DEFAULT"),
        ("magento:prefix=shop_", "zc:k:shop_CONFIG", "zc:k:69d_CONFIG"),
        ("keyv:prefix=posts", "posts::1", "postscript::1"),
        ("keyv:prefix=,db=0", "anything", "session:1"),
        ("aspnet:prefix=[a]?", "[a]?post", "axpost"),
        ("spring:prefix=shop:", "shop:posts::1", "posts::1"),
    ] {
        let rules = accepted("", &["--preset", flag]).rules;
        assert_eq!(
            [ours, theirs].map(|key| rules.find(0, key.as_bytes()).is_some()),
            [true, false],
            "{flag}"
        );
    }
}

#[test]
fn one_preset_may_serve_several_applications() {
    let rules = accepted("", &["--preset", "keyv:prefix=a,keyv:prefix=b", "--preset", "keyv:prefix=a"]).rules;
    assert_eq!(rules.iter().map(|rule| rule.name.as_str()).collect::<Vec<_>>(), ["keyv", "keyv-2"]);
}

#[test]
fn a_preset_that_cannot_know_its_prefix_says_so() {
    assert_refused("", &["--preset", "symfony"], &["namespace", "symfony:prefix="]);
    assert_refused("[[preset]]\nname = 'aspnet'", &[], &["line 1", "InstanceName"]);
    assert!(describe(&accepted("", &["--preset", "keyv"])).contains("Keyv 6"));
    assert!(accepted("", &["--preset", "keyv:prefix=posts"]).notes.is_empty());
}

#[test]
fn faulty_parameters_are_refused() {
    for flag in
        ["laravel:shop_", "laravel:prefx=a", "db=0", "laravel:db=0,db=1", "laravel:prefix=a,b=hunter2"]
    {
        assert_refused("", &["--preset", flag], &["--preset", "laravel:prefix=shop_,db=0"]);
    }
    assert_refused("", &["--preset", "laravel:db=one"], &["whole number", "database"]);
    assert_refused("", &["--preset", "laravel:prefix=shop_*"], &["no *"]);
    assert_refused("[[preset]]\nname = 'rails'\nprefx = 'a'", &[], &["line 3", "did you mean `prefix`"]);
}

#[test]
fn celery_s_results_are_protected_only_by_name() {
    let result = b"celery-task-meta-0f8fad5b-d9cb-469f-a165-70867728950e";
    assert!(accepted("", &["--protect", "*"]).rules.find(0, result).is_none());
    assert!(accepted("", &["--protect", "celery-task-meta-*"]).rules.find(0, result).is_some());
}
