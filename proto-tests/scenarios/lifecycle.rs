//! Reloading, draining and probing.

use std::{process::Output, thread, time::Duration};

use crate::support::{Port, Redis, Sidecar, Signal, rule, snowshed, until};

fn is_wrapped(redis: &Redis, sidecar: &Sidecar, key: &str) -> bool {
    sidecar.client().ok(["SETEX", key, "1000", "row"]);
    redis.client().call(["GET", key]) != "row"
}

#[test]
fn sighup_applies_new_rules_and_keeps_old_envelopes_working() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* jitter=0% stale=500s");
    let mut client = sidecar.client();
    client.pipeline((1..=3).map(|n| format!("SETEX cache:{n} 1000 row")));
    sidecar.rewrite_config(&rule("page:* stale=60s"));
    sidecar.signal(Signal::HUP);
    until("the new rule", || is_wrapped(&redis, &sidecar, "page:1"));
    assert!(!is_wrapped(&redis, &sidecar, "cache:new"));
    sidecar.await_log("snowshed unwrap");

    // The removed rule is remembered through later reloads too.
    client.ok("SNOWSHED RELOAD");
    assert_eq!(client.call("GET cache:1"), "row");
    assert_eq!(client.pipeline(["STRLEN cache:1", "APPEND cache:2 !"]), [3, 4]);
    assert!((900..=1000).contains(&client.call("TTL cache:3").int()));
    assert_eq!(
        client.pipeline(["GET cache:cold", "GET cache:cold"]).iter().filter(|r| r.is_nil()).count(),
        2
    );
    assert_eq!(sidecar.stat("leases_granted"), 0);
}

#[test]
fn a_bad_file_keeps_the_old_rules_and_says_why() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let mut client = sidecar.client();
    sidecar.rewrite_config(&rule("page:* stael=60s"));
    sidecar.signal(Signal::HUP);
    sidecar.await_log("stael");
    let refusal = client.call("SNOWSHED RELOAD");
    assert!(refusal.is_error() && format!("{refusal:?}").contains("line 3"), "{refusal:?}");
    assert!(is_wrapped(&redis, &sidecar, "cache:k") && !is_wrapped(&redis, &sidecar, "page:k"));
}

#[test]
fn a_read_that_is_held_across_a_reload_gets_its_fill() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s");
    let [mut winner, mut waiter] = [(); 2].map(|()| sidecar.client());
    assert!(winner.call("GET cache:k").is_nil());
    waiter.send("GET cache:k");
    sidecar.await_stat("reads_held", 1);
    sidecar.rewrite_config(&(rule("page:*") + &rule("cache:* wait=50s lease=60s")));
    winner.ok("SNOWSHED RELOAD");
    winner.ok("SETEX cache:k 600 row");
    assert_eq!(waiter.read(), "row");
}

#[test]
fn sigterm_serves_on_until_the_last_client_has_left() {
    let redis = Redis::start();
    let mut sidecar = Sidecar::to(redis.url()).rule("cache:*").set("drain=10m").start();
    let mut client = sidecar.client();
    client.ok("SETEX cache:k 600 row");
    sidecar.signal(Signal::TERM);
    thread::sleep(Duration::from_millis(1200));
    assert_eq!(client.call("GET cache:k"), "row");
    assert_eq!(sidecar.client().call("GET cache:k"), "row");
    drop(client);
    assert!(sidecar.await_exit().success());
}

#[test]
fn commands_in_flight_finish_after_the_drain() {
    let redis = Redis::start();
    let mut sidecar = Sidecar::to(redis.url()).rule("cache:* wait=60s lease=60s").set("drain=100ms").start();
    let [mut idle, mut waiter, mut writer] = [(); 3].map(|()| sidecar.client());
    assert!(idle.call("GET cache:cold").is_nil());
    waiter.send("GET cache:cold");
    sidecar.await_stat("reads_held", 1);
    let mut direct = redis.client();
    direct.ok("CLIENT PAUSE 60000 WRITE");
    writer.send("INCR n");
    until("the write to be paused", || direct.call("CLIENT LIST").text().contains("cmd=incr"));

    sidecar.signal(Signal::TERM);
    assert!(idle.is_closed());
    direct.ok("CLIENT UNPAUSE");
    assert_eq!(writer.read(), 1);
    assert!(waiter.read().is_nil());
    assert!(sidecar.await_exit().success());
}

#[test]
fn clients_that_wait_for_ever_do_not_prevent_the_exit() {
    let redis = Redis::start();
    let mut sidecar = Sidecar::to(redis.url()).set("drain=100ms").start();
    let [mut worker, mut listener] = [(); 2].map(|()| sidecar.client());
    listener.call("SUBSCRIBE news");
    worker.send("BLPOP jobs 0");
    redis.await_info("clients", "blocked_clients", "1");
    sidecar.signal(Signal::TERM);
    assert!(sidecar.await_exit().success());
}

fn ping(listen: &str, redis: &Redis) -> Output {
    snowshed().args(["ping", "--listen", listen, "--upstream", &redis.url()]).output().unwrap()
}

#[test]
fn ping_succeeds_only_while_a_sidecar_answers() {
    let redis = Redis::with("--requirepass secret");
    let sidecar = Sidecar::start(&redis, "cache:*");
    assert!(ping(&sidecar.port.address(), &redis).status.success());

    sidecar.freeze();
    let absent = Port::reserve();
    for address in [sidecar.port.address(), absent.address()] {
        let failure = ping(&address, &redis);
        assert_eq!(failure.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&failure.stderr).contains(&address), "{failure:?}");
    }
}

#[test]
fn ping_reaches_a_unix_socket() {
    let redis = Redis::start();
    let path = redis.path("snowshed.sock");
    let _sidecar = Sidecar::to(redis.url()).listen_on(path.clone()).start();
    assert!(ping(&format!("unix://{}", path.display()), &redis).status.success());
}
