use super::{Deployment, on_each_deployment};
use crate::support::{Client, Redis, Sidecar, rule, until};

const FEED: &str = "feed:* name=feed fallback=none wait=0s";

fn await_degraded(client: &mut Client, is_degraded: bool) {
    until("the order to arrive", || {
        let reply = client.call("GET feed:missing");
        if is_degraded { reply == "none" } else { reply.is_nil() }
    });
}

fn await_recorded(redis: &Deployment) {
    until("the order to be put back", || {
        redis.primaries().iter_mut().any(|node| !node.call("KEYS snowshed:degraded*").items().is_empty())
    });
}

on_each_deployment!(an_order_outlasts_redis_and_reaches_later_sidecars);
fn an_order_outlasts_redis_and_reaches_later_sidecars(mut redis: Deployment) {
    let (mut first, second) = (redis.sidecar(FEED), redis.sidecar(FEED));
    let mut on_second = redis.log_in(second.client());
    redis.log_in(first.client()).ok("SNOWSHED DEGRADE feed ON");
    await_degraded(&mut on_second, true);
    first.kill();

    redis.flush();
    await_recorded(&redis);
    redis.restart();
    await_recorded(&redis);
    let later = redis.sidecar(FEED);
    let mut on_later = redis.log_in(later.client());
    await_degraded(&mut on_later, true);

    on_later.ok("SNOWSHED DEGRADE feed OFF");
    await_degraded(&mut on_second, false);
}

#[test]
fn a_sidecar_that_missed_an_off_does_not_put_the_on_back() {
    let redis = Deployment::password();
    let (awake, asleep) = (redis.sidecar(FEED), redis.sidecar(FEED));
    let (mut operator, mut sleeper) = (redis.log_in(awake.client()), redis.log_in(asleep.client()));
    operator.ok("SNOWSHED DEGRADE feed ON");
    await_degraded(&mut sleeper, true);
    asleep.freeze();
    operator.ok("SNOWSHED DEGRADE feed OFF");
    redis.flush();
    asleep.thaw();
    await_degraded(&mut sleeper, false);
    assert!(operator.call("GET feed:missing").is_nil());
}

#[test]
fn an_order_follows_the_name_through_reloads() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, FEED);
    let mut client = sidecar.client();
    client.ok("SNOWSHED DEGRADE feed ON");
    for (settings, is_degraded) in [(FEED, true), ("feed:* name=other wait=0s", false), (FEED, true)] {
        sidecar.rewrite_config(&rule(settings));
        client.ok("SNOWSHED RELOAD");
        assert_eq!(client.call("GET feed:missing") == "none", is_degraded, "{settings}");
    }
}

#[test]
fn any_user_who_may_read_the_orders_will_do() {
    let redis = Redis::with("--requirepass secret --user app on >pw ~feed:* +@all");
    let (first, second) = (Sidecar::start(&redis, FEED), Sidecar::start(&redis, FEED));
    let [mut operator, mut monitor, mut app] = [first.client(), second.client(), second.client()];
    monitor.ok("AUTH secret");
    app.ok("AUTH app pw");
    operator.ok("AUTH secret");
    operator.ok("SNOWSHED DEGRADE feed ON");
    await_degraded(&mut app, true);
}

#[test]
fn orders_cost_nothing_without_a_rule_and_no_key_until_one_is_given() {
    let (unused, used) = (Redis::start(), Redis::start());
    let sidecars = [Sidecar::to(unused.url()).start(), Sidecar::start(&used, FEED)];
    until("a few polls", || {
        sidecars.iter().all(|it| it.client().call("PING") == "PONG") && used.calls("hgetall") > 2
    });
    assert_eq!(unused.calls("hgetall"), 0);
    assert_eq!(used.client().keys().len(), 0);
}
