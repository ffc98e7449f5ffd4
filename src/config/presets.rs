//! Ready-made rules for the cache keys of common frameworks.

use crate::protect::{
    glob::Glob,
    rules::{Jitter, Rule},
};

#[derive(Debug, PartialEq, Eq)]
pub struct Preset {
    pub name: &'static str,
    patterns: &'static [&'static str],
    except: &'static [&'static str],
    db: Option<u32>,
    /// The library keeps a deadline inside each value and rejects older ones, so jitter stays negative under `--stale`.
    own_expiry: bool,
    fill_nx: bool,
}

const PLAIN: Preset =
    Preset { name: "", patterns: &[], except: &[], db: None, own_expiry: false, fill_nx: false };

/// From the most distinctive key names to the least, which is the order that their rules take.
pub static PRESETS: [Preset; 8] = [
    // Pages and template fragments. Other names may be one-time codes or lockouts.
    Preset {
        name: "django",
        patterns: &["*:views.decorators.cache.*", "*:template.cache.*"],
        fill_nx: true,
        ..PLAIN
    },
    // A `_memver` key is the version of a memoized function: an old one would undo its invalidation.
    Preset { name: "flask", patterns: &["flask_cache_*"], except: &["*_memver"], ..PLAIN },
    Preset { name: "keyv", patterns: &["keyv:*"], own_expiry: true, ..PLAIN },
    // Fragments. Other entries have bare names, like Sidekiq's queues and Rack::Attack's bans.
    Preset {
        name: "rails",
        patterns: &["views/*", "*:views/*", "jbuilder/*", "*:jbuilder/*"],
        own_expiry: true,
        ..PLAIN
    },
    // Sessions and locks share the prefix, but in database 0. The throttle middleware names its
    // counters by a bare SHA-1 or MD5, and the login throttle by `email|address`.
    Preset {
        name: "laravel",
        patterns: &["*_cache[:_]*", "*-cache-*"],
        except: &[
            "*:timer",
            "*cache[:_\\-]????????????????????????????????????????",
            "*cache[:_\\-]????????????????????????????????",
            "*|*",
            "*illuminate:*",
            "*framework/schedule*",
            "*laravel_unique_job*",
            "*laravel-queue-overlap*",
        ],
        db: Some(1),
        ..PLAIN
    },
    // Content groups only. Users, their metadata, options and transients hold logins and locks.
    // Core fills these groups with `wp_cache_add`.
    Preset {
        name: "wordpress",
        patterns: &[
            "*:posts:*",
            "*:post_meta:*",
            "*:post-queries:*",
            "*:terms:*",
            "*:term_meta:*",
            "*:term-queries:*",
            "*:comment:*",
            "*:comment_meta:*",
            "*:comment-queries:*",
        ],
        except: &["*:last_changed", "*transient:*"],
        fill_nx: true,
        ..PLAIN
    },
    // A pool's namespace is ten characters of base64. Left out: ten-letter words, which are not
    // namespaces; the rate limiter's SHA-1 names; used login links; and remember-me tokens.
    Preset {
        name: "symfony",
        patterns: &["[^:_][^:_][^:_][^:_][^:_][^:_][^:_][^:_][^:_][^:_]:*"],
        except: &[
            "[^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9][^A-Z0-9]:*",
            "??????????:????????????????????????????????????????",
            "*%3D",
            "*:rememberme-*",
        ],
        own_expiry: true,
        ..PLAIN
    },
    // `name::key`. A colon before the pair means something else, such as an IPv6 address.
    Preset { name: "spring", patterns: &["?*::*"], except: &["*:*::*", "*~lock"], ..PLAIN },
];

impl Preset {
    pub fn named(name: &str) -> Option<&'static Self> {
        PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name.trim()))
    }

    pub fn rules(&self) -> Vec<Rule> {
        let globs =
            |patterns: &[&str]| patterns.iter().map(|pattern| Glob::new(pattern.as_bytes())).collect();
        let base = Rule::with_defaults(self.name);
        vec![Rule {
            patterns: globs(self.patterns),
            except: globs(self.except),
            db: self.db,
            jitter: Jitter { chosen: self.own_expiry, ..base.jitter },
            fill_nx: self.fill_nx,
            ..base
        }]
    }
}
