//! The fleet's budget for fills, as Prometheus sees it.

use super::Watched;
use crate::support::{Redis, Sidecar, eventually};

#[test]
fn the_metrics_show_the_fleets_budget() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule("cache:* name=pages wait=60s lease=60s fleet_max_fills=2");
    let (other, watched) = (launch.start(), Watched::start(launch));
    let [mut filler, mut waiter] = [other.client(), watched.sidecar.client()];
    assert!(filler.call("GET cache:1").is_nil() && filler.call("GET cache:2").is_nil());
    waiter.send("GET cache:3");
    let await_figures = |expected: [f64; 4]| {
        let names = ["fleet_limit", "permits_in_use", "permits_wanted", "own_share"];
        eventually(|| {
            let found = names.map(|name| watched.metric(&format!("{name}{{rule=\"pages\"}}")));
            (found == expected).then_some(()).ok_or_else(|| format!("{names:?} are {found:?}"))
        });
    };
    await_figures([2.0, 2.0, 1.0, 0.0]);
    redis.client().ok("ACL SETUSER default -@scripting");
    assert!(waiter.read().is_nil());
    await_figures([2.0, 1.0, 0.0, 1.0]);
}
