//! Failovers behind one address, connections that go silent, and servers that stop answering.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use crate::support::{Cluster, Redis, Relay, Sidecar, together, until};

const RULE: &str = "cache:*";

#[test]
fn a_demoted_primary_behind_a_repointed_address_is_left() {
    let (old, new) = (Redis::start(), Redis::start());
    let address = Relay::to(&old);
    let sidecar = Sidecar::to(address.url()).rule(RULE).start();
    let [mut plain, mut queuing] = [(); 2].map(|()| sidecar.client());
    plain.ok("SET k 1");
    queuing.transact("SET k 1");
    old.client().ok(format!("REPLICAOF 127.0.0.1 {}", new.port));
    assert!(plain.call("SET k 2").fails_with("READONLY"));
    sidecar.await_log("is a replica");

    address.repoint(&new);
    until("a transaction", || !queuing.transact("SET k 2").is_error());
    plain.ok("SET k 3");
    assert_eq!(new.client().call("GET k"), "3");
}

#[test]
fn forgotten_connections_are_replaced_and_no_write_is_sent_twice() {
    let redis = Redis::start();
    let nat = Relay::to(&redis);
    let sidecar = Sidecar::to(nat.url()).rule(RULE).start();
    let [mut reader, mut writer] = [(); 2].map(|()| sidecar.client());
    reader.ok("SET k v");
    assert_eq!(writer.call("INCR n"), 1);
    nat.forget();
    reader.send("GET k");
    writer.send("INCR n");
    sidecar.client().ok("SET newcomer v");
    assert_eq!(reader.read(), "v");
    assert!(writer.is_closed());
    assert_eq!(reader.call("INCR n"), 2);
}

#[test]
fn a_paused_write_is_not_taken_for_a_forgotten_one() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = sidecar.client();
    assert_eq!(client.call("INCR n"), 1);
    redis.client().ok("CLIENT PAUSE 9000 WRITE");
    assert_eq!(client.call("INCR n"), 2);
    assert!(!sidecar.log().contains("reconnecting"), "{}", sidecar.log());
}

#[test]
fn a_frozen_server_is_reported_and_still_waited_for() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = sidecar.client();
    assert_eq!(client.call("INCR n"), 1);
    redis.freeze();
    client.send("INCR n");
    sidecar.await_log("is unavailable");
    redis.thaw();
    assert_eq!(client.read(), 2);
    sidecar.await_log("is back");
}

#[test]
fn an_idle_sidecar_notices_a_server_that_freezes_or_stops() {
    let (frozen, mut stopped) = (Redis::start(), Redis::start());
    let sidecars = [&frozen, &stopped].map(|redis| Sidecar::start(redis, RULE));
    sidecars.iter().for_each(|sidecar| sidecar.client().ok("SET k v"));
    frozen.freeze();
    stopped.kill();
    sidecars.iter().for_each(|sidecar| sidecar.await_log("is unavailable"));
}

#[test]
fn an_idle_sidecar_sends_one_command_in_ten_seconds() {
    let redis = Redis::with("--requirepass pw");
    let sidecar = Sidecar::start(&redis, RULE);
    let [mut client, mut direct] = [sidecar.client(), redis.client()];
    assert_eq!(client.pipeline(["AUTH pw", "SETEX cache:k 60 v"]), ["OK"; 2]);
    direct.ok("AUTH pw");
    sleep(Duration::from_secs(3));
    let start = Instant::now();
    direct.ok("CONFIG RESETSTAT");
    sleep(Duration::from_secs(12));
    let sent = direct.count("stats", "total_commands_processed") - 1;
    assert!(sent <= 1 + start.elapsed().as_secs() as i64 / 10, "{}", direct.call("INFO commandstats").text());
}

#[test]
fn a_balancer_with_no_server_behind_it_is_not_flooded() {
    let mut redis = Redis::start();
    let balancer = Relay::to(&redis);
    let sidecar = Sidecar::to(balancer.url()).rule(RULE).start();
    sidecar.client().ok("SET k v");
    redis.kill();
    let (before, start) = (balancer.accepted(), Instant::now());
    for _ in 0..500 {
        assert!(sidecar.client().is_cut_off_by("GET k"));
    }
    let (attempts, seconds) = (balancer.accepted() - before, start.elapsed().as_secs());
    assert!(attempts < 50 + 10 * seconds, "{attempts} attempts in {seconds} s");
    redis.restart();
    until("recovery", || sidecar.client().try_call("SET k v").is_ok_and(|reply| reply == "OK"));
}

#[test]
fn a_node_that_its_cluster_has_given_up_is_not_waited_for() {
    let cluster = Cluster::start();
    let sidecar = Sidecar::to(cluster.url()).rule(RULE).start();
    let mut client = sidecar.client();
    let keys: Vec<_> = (0..30).map(|n| format!("k{n}")).collect();
    keys.iter().for_each(|key| client.ok(["SET", key, "v"]));
    let port = client.info("server", "tcp_port");
    let node = cluster.nodes.iter().find(|node| Some(node.port.to_string()) == port).unwrap();
    let lost = node.client().keys().len();
    node.freeze();
    assert_eq!(client.call("PING"), "PONG");
    assert_eq!(lost, keys.iter().filter(|key| sidecar.client().is_cut_off_by(["GET", key])).count());
    node.thaw();
    until("the node to be used again", || {
        keys.iter().all(|key| sidecar.client().try_call(["GET", key]).is_ok_and(|it| it == "v"))
    });
}

#[test]
fn redirects_that_name_no_host_are_followed() {
    let cluster = Cluster::start();
    for node in &cluster.nodes {
        node.client().ok("CONFIG SET cluster-preferred-endpoint-type hostname");
    }
    let sidecar = Sidecar::to(cluster.url()).rule(RULE).start();
    let (mut client, key) = (sidecar.client(), cluster.key_on(0, "k"));
    assert_eq!(client.keys().len(), 0);
    cluster.begin_move(cluster.slot(&key), 0, 1);
    client.ok(["SET", &key, "v"]);
    cluster.finish_move(cluster.slot(&key), 0, 1);
    assert_eq!(client.call(["GET", &key]), "v");
}

#[test]
fn logins_that_arrive_together_share_their_check() {
    let redis = Redis::with("--requirepass pw");
    let sidecar = Sidecar::start(&redis, RULE);
    sidecar.client().ok("AUTH pw");
    let mut direct = redis.client();
    assert_eq!(direct.pipeline(["AUTH pw", "CONFIG RESETSTAT"]), ["OK"; 2]);
    let mut clients: Vec<_> = (0..200).map(|_| sidecar.client()).collect();
    sidecar.freeze();
    clients.iter_mut().for_each(|client| client.send("AUTH pw"));
    sidecar.thaw();
    assert!(together(clients, |mut client| client.read() == "OK").into_iter().all(|is_in| is_in));
    let figures = direct.info("commandstats", "cmdstat_auth").unwrap();
    assert!(figures.split(['=', ',']).nth(1).unwrap().parse::<u32>().unwrap() < 100, "{figures}");
}

#[test]
fn users_who_may_not_read_the_orders_are_not_tried_over_and_over() {
    const USERS: i64 = 40;
    let redis = Redis::with("--requirepass pw");
    let (sidecar, mut direct) = (Sidecar::start(&redis, RULE), redis.client());
    direct.ok("AUTH pw");
    let log_in = |n| {
        direct.ok(format!("ACL SETUSER u{n} on >pw ~cache:* +@all"));
        let mut client = sidecar.client();
        client.ok(format!("AUTH u{n} pw"));
        client
    };
    let (mut clients, start): (Vec<_>, _) = ((0..USERS).map(log_in).collect(), Instant::now());
    while start.elapsed() < Duration::from_secs(13) {
        clients[0].call("PING");
        sleep(Duration::from_millis(20));
    }
    let figure = direct.info("errorstats", "errorstat_NOPERM").unwrap();
    let refusals: i64 = figure.trim_start_matches("count=").parse().unwrap();
    // Once for the orders, and once for what the rule has learned.
    assert!((USERS..USERS * 2 + 10).contains(&refusals), "{refusals}");
}
