//! Real cache libraries on plain Redis and behind snowshed. `make test-clients` installs and runs them.

#[path = "../support/mod.rs"]
pub mod support;

mod app;
mod limits;
mod outages;
mod replayed;
mod wordpress;

use std::{ffi::OsStr, thread, time::Duration};

use app::App;
use support::{Launch, Redis, Sidecar, until};

/// The applications cache for 2 s, and some count it in whole seconds.
const UNTIL_EXPIRED: Duration = Duration::from_millis(2400);
const BETWEEN_STORMS: Duration = Duration::from_millis(50);
const CALLERS: usize = 50;
const FULL_STATE: &str = "counter=50 holders=1 user=ada after_logout=nobody";

#[derive(Clone, Copy)]
struct Library {
    script: &'static str,
    read: &'static str,
    state: &'static str,
    /// The setup that docs/frameworks.md advises.
    advised: fn(Launch) -> Launch,
}

impl Library {
    fn new(script: &'static str, read: &'static str, advised: fn(Launch) -> Launch) -> Self {
        Self { script, read, state: FULL_STATE, advised }
    }

    fn check(self) {
        let plain = self.run(None);
        let advised = self.run(Some(self.advised));
        let bare = self.run(Some(|sidecar| sidecar.flags("--protect *")));
        let calls = |it: &Outcome| [&it.calls[..], &[it.while_hot]].concat();
        println!("plain {:?}, advised {:?}, bare {:?}", calls(&plain), calls(&advised), calls(&bare));

        let spared = |calls: &usize| (1..=2).contains(calls);
        assert!(plain.calls.iter().all(|&calls| calls > 10), "there was no stampede to prevent");
        assert!(calls(&advised).iter().all(spared), "the advised setup let callers through");
        assert!(calls(&bare).iter().all(spared), "the bare rule let callers through");

        assert_eq!([&plain.state, &advised.state, &bare.state], [self.state; 3]);
        assert_eq!(advised.stored.len(), plain.stored.len());
        for (ours, theirs) in advised.stored.iter().zip(&plain.stored) {
            assert!(ours.is_like(theirs), "{ours:?} is {theirs:?} on plain Redis");
        }
    }

    fn run(self, setup: Option<fn(Launch) -> Launch>) -> Outcome {
        let redis = Redis::start();
        let sidecar = setup.map(|setup| setup(Sidecar::to(redis.url())).start());
        let mut app = App::start(self.script, sidecar.as_ref().map_or(&redis.port, |sidecar| &sidecar.port));
        let (state, stored) = (app.state(), Stored::all(&redis));
        let mut calls_after = |pause| {
            thread::sleep(pause);
            let storm = app.storm(self.read);
            assert_eq!(storm.rows, CALLERS, "not every caller got the row");
            storm.calls
        };
        let calls = [Duration::ZERO, UNTIL_EXPIRED, UNTIL_EXPIRED].map(&mut calls_after);
        let while_hot = (0..200).map(|_| calls_after(BETWEEN_STORMS)).find(|&calls| calls > 0);
        Outcome { calls, while_hot: while_hot.expect("a value that expires"), state, stored }
    }
}

struct Outcome {
    /// Origin calls on a cold key, then after two expiries.
    calls: [usize; 3],
    /// And at an expiry while the key is being read.
    while_hot: usize,
    state: String,
    stored: Vec<Stored>,
}

/// A counter, lock or session as Redis holds it. Its name may be random, but not the name's length.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Stored {
    db: u32,
    name_len: usize,
    is_wrapped: bool,
    ttl: i64,
}

impl Stored {
    fn all(redis: &Redis) -> Vec<Self> {
        let (mut client, mut all) = (redis.client(), Vec::new());
        for db in [0, 1] {
            client.ok(["SELECT", &db.to_string()]);
            for name in client.call(["KEYS", "*"]).items().iter().map(|name| name.text()) {
                // A lease is snowshed's own, and a miss on a counter may leave one.
                if name.contains("~snowshed~") {
                    continue;
                }
                let start = client.call(["GETRANGE", &name, "0", "7"]);
                let is_wrapped = !start.is_error() && start.bytes() == snowshed::protect::envelope::MAGIC;
                all.push(Self {
                    db,
                    name_len: name.len(),
                    is_wrapped,
                    ttl: client.call(["TTL", &name]).int(),
                });
            }
        }
        all.sort();
        all
    }

    /// The TTLs are 1,000 s or more, so jitter would move them by up to 150 s.
    fn is_like(&self, other: &Self) -> bool {
        *self == Self { ttl: self.ttl, ..*other } && self.ttl.abs_diff(other.ttl) <= 10
    }
}

#[test]
fn django_page() {
    Library::new("python/django_app.py", "page", |sidecar| sidecar.flags("--preset django")).check();
}

#[test]
fn django_fragment() {
    Library::new("python/django_app.py", "fragment", |sidecar| sidecar.flags("--preset django")).check();
}

#[test]
fn django_get_or_set() {
    Library::new("python/django_app.py", "get_or_set", |sidecar| sidecar.rule(":1:post:* fill_nx=true"))
        .check();
}

#[test]
fn django_reading_from_a_replica() {
    for flags in ["--preset django", "--protect *"] {
        let primary = Redis::start();
        let (replica, sidecar) = (primary.replica(), Sidecar::to(primary.url()).flags(flags).start());
        let arguments = [sidecar.port.to_string(), replica.url()];
        let mut app = App::with_arguments("python/django_app.py", &arguments.each_ref().map(OsStr::new));
        for read in ["page", "fragment", "get_or_set"] {
            until("a storm that the replica serves", || {
                let storm = app.storm(read);
                assert_eq!(storm.rows, CALLERS, "{flags}: not every caller got the {read}");
                storm.calls == 0
            });
        }
        assert!(replica.calls("get") > 0 && sidecar.stat("ttls_jittered") > 0);
    }
}

#[test]
fn cacheops() {
    let cacheops =
        Library::new("python/cacheops_app.py", "queryset", |sidecar| sidecar.flags("--protect q:*"));
    Library { state: "after_edit=edited", ..cacheops }.check();
}

#[test]
fn flask() {
    Library::new("python/flask_app.py", "view", |sidecar| sidecar.flags("--preset flask")).check();
}

#[test]
fn flask_with_cache_none() {
    for flags in ["--preset flask", "--protect *"] {
        let redis = Redis::start();
        let sidecar = Sidecar::to(redis.url()).flags(flags).start();
        let mut app = App::start("python/flask_app.py", &sidecar.port);
        // Each read goes on through its first fills and two expiries.
        for (read, pages) in [("hot_cache_none", 1), ("many_cache_none", CALLERS)] {
            let mut renders = 0;
            while renders < 3 * pages {
                let storm = app.storm(read);
                assert_eq!(storm.rows, CALLERS, "{flags}: a page failed in {read}");
                renders += storm.calls;
                thread::sleep(BETWEEN_STORMS);
            }
        }
    }
}

#[test]
fn fastapi() {
    let fastapi =
        Library::new("python/fastapi_app.py", "endpoint", |sidecar| sidecar.flags("--preset fastapi"));
    Library { state: "after_clear=edited", ..fastapi }.check();
}

#[test]
fn cashews() {
    let cashews =
        Library::new("python/cashews_app.py", "decorator", |sidecar| sidecar.flags("--protect post:*"));
    Library { state: "counter=50 holders=1 after_delete_tags=0", ..cashews }.check();
}

#[test]
fn dogpile() {
    let dogpile =
        Library::new("python/dogpile_app.py", "get_or_create", |sidecar| sidecar.flags("--protect app:*"));
    Library { state: "holders=1", ..dogpile }.check();
}

#[test]
fn laravel() {
    let laravel = Library::new("php/laravel.php", "remember", |sidecar| sidecar.flags("--preset laravel"));
    Library { state: "counter=50 holders=1 user=ada after_logout=nobody after_tag_flush=0", ..laravel }
        .check();
}

#[test]
fn symfony() {
    Library::new("php/symfony.php", "get", |sidecar| sidecar.flags("--preset symfony:prefix=6sRSSA29zM"))
        .check();
}

#[test]
fn rails() {
    Library::new("ruby/rails.rb", "fragment", |sidecar| sidecar.flags("--preset rails")).check();
}

#[test]
fn ioredis() {
    Library::new("node/ioredis.mjs", "get", |sidecar| sidecar.flags("--protect app:*")).check();
}

#[test]
fn keyv() {
    let keyv = Library::new("node/keyv.mjs", "get", |sidecar| sidecar.flags("--preset keyv:prefix=posts"));
    Library { state: "user=ada after_logout=nobody", ..keyv }.check();
}
