//! Each framework's keys. In a pattern, `{}` is the application's prefix, and `{any}` is that or a default one.
//! `{?}` is the prefix if one was given, and otherwise nothing.

use std::time::Duration;

use super::preset::{Expiry, Holds, Part, Prefix, Preset};

const PLAIN: Preset = Preset {
    name: "",
    prefix: Prefix { defaults: &[""], setting: "", separator: "", telltale: None, note: None },
    db: None,
    expiry: Expiry::Ttl,
    client_timeout: None,
    parts: &[],
};
const PART: Part = Part {
    name: "",
    patterns: &[],
    except: &[],
    invalidated_by: &[],
    fill_nx: false,
    holds: Holds::Anything,
};
/// PHP's `default_socket_timeout`, which applies to each of its Redis clients unless a read timeout is set.
const PHP_TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));

/// The presets go from the most distinctive key names to the least, which is the order that their rules take.
pub static PRESETS: [Preset; 12] =
    [DJANGO, FLASK, FASTAPI, KEYV, MAGENTO, DRUPAL, RAILS, WORDPRESS, LARAVEL, SYMFONY, ASPNET, SPRING];

/// This selects pages and template fragments. Django's other keys may be one-time codes or lockouts.
const DJANGO: Preset = Preset {
    name: "django",
    prefix: Prefix { setting: "KEY_PREFIX", separator: ":", ..PLAIN.prefix },
    parts: &[Part {
        patterns: &["{}*:views.decorators.cache.*", "{}*:template.cache.*"],
        fill_nx: true,
        holds: Holds::Copies,
        ..PART
    }],
    ..PLAIN
};

const FLASK: Preset = Preset {
    name: "flask",
    prefix: Prefix {
        defaults: &["flask_cache_"],
        setting: "CACHE_KEY_PREFIX",
        telltale: Some(r"([\w.:-]+)view//"),
        ..PLAIN.prefix
    },
    // A `_memver` key is the version of a memoized function: an old one would undo its invalidation.
    parts: &[Part { patterns: &["{}*"], except: &["*_memver"], ..PART }],
    ..PLAIN
};

/// This is for fastapi-cache2. The default prefix is the one in its own examples.
const FASTAPI: Preset = Preset {
    name: "fastapi",
    prefix: Prefix {
        defaults: &["fastapi-cache:"],
        setting: "the prefix given to FastAPICache.init",
        separator: ":",
        telltale: Some(r"([\w.-]+)::[0-9a-f]{32}$"),
        note: None,
    },
    // Only the library's own names, `namespace:md5`, are selected, since its backend can also be given any
    // key.
    parts: &[Part { patterns: &["{}*:????????????????????????????????"], holds: Holds::Copies, ..PART }],
    ..PLAIN
};

const KEYV: Preset = Preset {
    name: "keyv",
    prefix: Prefix {
        defaults: &["keyv:"],
        setting: "the namespace",
        separator: ":",
        telltale: None,
        note: Some(
            "selects the namespace \"keyv\". Keyv 6 and createKeyv() have none by default: \
             set one, and name it with keyv:prefix=NAMESPACE",
        ),
    },
    expiry: Expiry::Deadline,
    parts: &[Part { patterns: &["{}*"], ..PART }],
    ..PLAIN
};

/// This selects the entries, but not the sets that index their tags. Any module may save anything among them.
const MAGENTO: Preset = Preset {
    name: "magento",
    prefix: Prefix {
        // Unless it is set, the prefix is the start of a hash of Magento's folder.
        defaults: &["[0-9a-f][0-9a-f][0-9a-f]_"],
        setting: "id_prefix",
        telltale: Some(r"(\w+_):[A-Z0-9_]+$"),
        ..PLAIN.prefix
    },
    expiry: Expiry::InValue,
    client_timeout: PHP_TIMEOUT,
    // The first pattern is for Cm_Cache_Backend_Redis, and the second for the Symfony adapter of 2.4.9.
    parts: &[Part { patterns: &["zc:k:{?}*", "{}:[A-Z0-9_]*"], ..PART }],
    ..PLAIN
};

/// This selects the bins of Drupal's core. Modules keep anything in `default`, and locks, flood counters and
/// tags share the prefix.
const DRUPAL: Preset = Preset {
    name: "drupal",
    prefix: Prefix {
        defaults: &["drupal.redis.*:"],
        setting: "$settings['cache_prefix']",
        separator: ":",
        telltale: Some(
            r"([\w.-]+):(?:bootstrap|config|data|discovery|dynamic_page_cache|entity|menu|page|render):",
        ),
        note: None,
    },
    expiry: Expiry::InValue,
    client_timeout: PHP_TIMEOUT,
    parts: &[Part {
        patterns: &[
            "{}bootstrap:*",
            "{}config:*",
            "{}data:*",
            "{}discovery:*",
            "{}dynamic_page_cache:*",
            "{}entity:*",
            "{}menu:*",
            "{}page:*",
            "{}render:*",
            // Rules skip the word "session" unless they spell it out. Here it only names a cache context.
            r"{}dynamic_page_cache:*\[session.exists\]*",
            r"{}render:*\[session.exists\]*",
        ],
        except: &["*:_redis_last_delete_all"],
        holds: Holds::Copies,
        ..PART
    }],
    ..PLAIN
};

/// This selects fragments. Other entries have bare names, like Sidekiq's queues and Rack::Attack's bans.
const RAILS: Preset = Preset {
    name: "rails",
    prefix: Prefix {
        defaults: &["", "*:"],
        setting: "the store's namespace",
        separator: ":",
        ..PLAIN.prefix
    },
    expiry: Expiry::InValue,
    client_timeout: Some(Duration::from_secs(1)),
    parts: &[Part { patterns: &["{}views/*", "{}jbuilder/*"], holds: Holds::Copies, ..PART }],
    ..PLAIN
};

/// This selects only content. Users, their metadata, options and transients hold logins and locks.
const WORDPRESS: Preset = Preset {
    name: "wordpress",
    prefix: Prefix {
        defaults: &["wp:"],
        setting: "WP_REDIS_PREFIX and then the table prefix, or the site's number in a network",
        // The plugin drops the table prefix's underscore.
        separator: "_:",
        telltale: Some(r"([\w.:-]+?):(?:posts|terms|comment|(?:post|term|comment)(?:_meta|-queries)):"),
        note: Some(
            "selects keys that start with \"wp:\". With WP_REDIS_PREFIX, another table prefix or a network, \
             give what comes before \":posts:\" as wordpress:prefix=PREFIX",
        ),
    },
    client_timeout: Some(Duration::from_secs(1)),
    parts: &[
        Part {
            name: "-changes",
            patterns: &["{}posts:last_changed", "{}terms:last_changed", "{}comment:last_changed"],
            holds: Holds::Versions,
            ..PART
        },
        Part {
            name: "-post-queries",
            patterns: &["{}post-queries:*"],
            invalidated_by: &["posts:last_changed", "terms:last_changed"],
            ..WORDPRESS_COPIES
        },
        Part {
            name: "-term-queries",
            patterns: &["{}term-queries:*"],
            invalidated_by: &["terms:last_changed"],
            ..WORDPRESS_COPIES
        },
        Part {
            name: "-comment-queries",
            patterns: &["{}comment-queries:*"],
            invalidated_by: &["comment:last_changed"],
            ..WORDPRESS_COPIES
        },
        Part {
            patterns: &[
                "{}posts:*",
                "{}post_meta:*",
                "{}terms:*",
                "{}term_meta:*",
                "{}comment:*",
                "{}comment_meta:*",
                "{}*_relationships:*",
            ],
            except: &["*transient:*", "*:last_changed"],
            ..WORDPRESS_COPIES
        },
    ],
    ..PLAIN
};
/// WordPress fills most of its keys with `wp_cache_add`, which is a `SET NX`.
const WORDPRESS_COPIES: Part = Part { fill_nx: true, holds: Holds::Copies, ..PART };

/// By default the cache has database 1 to itself. In database 0 it lies among sessions, locks and queues.
const LARAVEL: Preset = Preset {
    name: "laravel",
    prefix: Prefix {
        // The second is all that is left when CACHE_PREFIX is empty.
        defaults: &[r"*[_\-]cache[:_\-]", r"*[_\-]database[_\-]"],
        setting: "REDIS_PREFIX and then CACHE_PREFIX",
        telltale: Some(r"([\w.-]+?[_-]database[_-])"),
        ..PLAIN.prefix
    },
    db: Some(1),
    client_timeout: PHP_TIMEOUT,
    parts: &[Part {
        patterns: &["{}*"],
        except: &[
            // Throttles are named by a bare MD5 or SHA-1, sessions by 40 letters, password resets by a SHA-256.
            "{any}????????????????????????????????",
            "{any}????????????????????????????????????????",
            "{any}????????????????????????????????????????????????????????????????",
            // Login throttles, and the password resets of Laravel 11.
            "*[|@]*",
            "*:timer",
            // This leaves `illuminate:cache:` protected, where `Cache::flexible` keeps each value's age.
            "*illuminate:[^c]*",
            "*tag:*:entries",
            "*framework/schedule*",
            "*laravel_*_job:*",
            "*laravel-queue-overlap:*",
            "*laravel:sqs-payloads:*",
            "*job-exceptions:*",
            "*queues:*",
            "*horizon:*",
        ],
        ..PART
    }],
    ..PLAIN
};

/// A pool's namespace is any ten characters, so nothing tells it from another application's prefix.
const SYMFONY: Preset = Preset {
    name: "symfony",
    prefix: Prefix {
        defaults: &[],
        setting: "the cache pool's namespace",
        separator: ":",
        telltale: Some(r"([[:alnum:]+-]{10}):"),
        note: None,
    },
    expiry: Expiry::InValue,
    client_timeout: PHP_TIMEOUT,
    // The exceptions are the rate limiter's SHA-1 names, used login links (which end in `~` since 5.4.19),
    // and remember-me tokens.
    parts: &[Part {
        patterns: &["{}*"],
        except: &["{}????????????????????????????????????????", "*%3D", "*~", "*:rememberme-*"],
        ..PART
    }],
    ..PLAIN
};

/// This is for `IDistributedCache` and `HybridCache`.
const ASPNET: Preset = Preset {
    name: "aspnet",
    prefix: Prefix { defaults: &[], setting: "InstanceName", ..PLAIN.prefix },
    expiry: Expiry::InValue,
    // A session is named by a bare GUID. The others are the keys of tags, which are normally absent.
    parts: &[Part {
        patterns: &["{}*"],
        except: &["{}????????-????-????-????-????????????", "*__MSFT_HCT__*", "*__MSOCT*"],
        ..PART
    }],
    ..PLAIN
};

/// Spring's keys are `name::key`. A colon before the pair means something else, such as an IPv6 address.
const SPRING: Preset = Preset {
    name: "spring",
    prefix: Prefix { setting: "spring.cache.redis.key-prefix", ..PLAIN.prefix },
    parts: &[Part { patterns: &["{}?*::*"], except: &["{}*:*::*", "*~lock"], ..PART }],
    ..PLAIN
};
