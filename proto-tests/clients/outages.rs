//! A restart, a failover and a freeze under each client library, on plain Redis and behind snowshed.
//!
//! One request is started during the trouble, and more as soon as it is over. So a recovery that is slower
//! than on plain Redis shows as a failed request, and no test depends on a clock.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    app::App,
    support::{Redis, Relay, Sentinel, Sidecar, until},
};

/// Long enough for a library to have tried to reconnect a few times.
const A_WHILE: Duration = Duration::from_millis(300);
/// Long enough for the sidecar to have found Redis down.
const FROZEN_FOR: Duration = Duration::from_secs(4);

struct Run {
    app: App,
    _sidecar: Option<Sidecar>,
}

/// The script, and the way in which it is to use its library.
type Library = (&'static str, &'static str);

impl Run {
    /// `upstream` is the sidecar's URL for Redis. With none, the application connects to `direct`.
    fn start((script, variant): Library, direct: &str, upstream: Option<String>) -> Self {
        let sidecar = upstream.map(|url| Sidecar::to(url).flags("--protect cache:*").start());
        let direct = direct.rsplit(':').next().expect("a port").to_owned();
        let port = sidecar.as_ref().map_or(direct, |sidecar| sidecar.port.to_string());
        let app = App::with_arguments(script, &[port.as_ref(), variant.as_ref()]);
        let mut run = Self { app, _sidecar: sidecar };
        assert_eq!(run.request(), "ok");
        run
    }

    fn request(&mut self) -> String {
        self.app.ask("start");
        self.app.ask("outcome")
    }

    /// Called once the trouble has begun. An application that crashes fails the test by not answering.
    fn outcomes(mut self, end_trouble: impl FnOnce()) -> Vec<String> {
        sleep(A_WHILE);
        self.app.ask("start");
        sleep(A_WHILE);
        end_trouble();
        let ended = Instant::now();
        let mut outcomes = vec![self.app.ask("outcome"), self.request()];
        print!("{} ms ", ended.elapsed().as_millis());
        outcomes.extend((0..3).map(|_| self.request()));
        outcomes
    }
}

fn restart(library: Library, is_proxied: bool) -> Vec<String> {
    let mut redis = Redis::start();
    let run = Run::start(library, &redis.url(), is_proxied.then(|| redis.url()));
    redis.kill();
    run.outcomes(|| redis.restart())
}

/// Without snowshed, the application's address leads to the new primary as soon as the Sentinel names it.
fn failover(library: Library, is_proxied: bool) -> Vec<String> {
    let mut group = Sentinel::start();
    let (address, mut sentinel) = (Relay::to(&group.primary), group.sentinel.client());
    let run = Run::start(library, &address.url(), is_proxied.then(|| group.url()));
    group.primary.kill();
    run.outcomes(|| {
        until("the failover", || {
            let primary = sentinel.call(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Sentinel::NAME]);
            primary.items()[1].text() == group.replica.port.to_string()
        });
        address.repoint(&group.replica);
    })
}

fn freeze(library: Library, is_proxied: bool) -> Vec<String> {
    let redis = Redis::start();
    let run = Run::start(library, &redis.url(), is_proxied.then(|| redis.url()));
    redis.freeze();
    run.outcomes(|| {
        sleep(FROZEN_FOR);
        redis.thaw();
    })
}

fn check(library: Library) {
    type Trouble = fn(Library, bool) -> Vec<String>;
    for (name, trouble) in [("restart", restart as Trouble), ("failover", failover), ("freeze", freeze)] {
        print!("{name}, recovery on plain Redis and behind snowshed: ");
        let [plain, ours] = [false, true].map(|is_proxied| trouble(library, is_proxied));
        println!("{:?} {:?}", plain[0], ours[0]);
        let is_no_worse =
            |(plain, ours): (&String, &String)| ours == "ok" || plain != "ok" && !ours.contains("snowshed");
        assert!(plain.iter().zip(&ours).all(is_no_worse), "{name}: {ours:?}, and {plain:?} on plain Redis");
        assert_eq!(ours.last().expect("an outcome"), "ok", "after the {name}");
    }
}

#[test]
fn ioredis() {
    check(("node/outage.mjs", "ioredis"));
}

#[test]
fn node_redis() {
    check(("node/outage.mjs", "node-redis"));
}

#[test]
fn redis_py() {
    check(("python/outage.py", "once"));
}

#[test]
fn redis_py_with_retries() {
    check(("python/outage.py", "retrying"));
}

#[test]
fn phpredis() {
    check(("php/outage.php", "per-request"));
}

#[test]
fn phpredis_with_persistent_connections() {
    check(("php/outage.php", "persistent"));
}

#[test]
fn redis_rb() {
    check(("ruby/outage.rb", "default"));
}
