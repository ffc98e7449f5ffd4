//! Tokens expire and secrets are replaced, under clients that are connected.

use std::fs;

use crate::support::{Authority, Client, Redis, Sidecar, Signal, together, until};

const RULE: &str = "cache:* wait=60s lease=60s";
const APP: &str = "--user app on >token-0 ~* &* +@all";

fn log_in(sidecar: &Sidecar, token: u32) -> Client {
    let mut client = sidecar.client();
    client.ok(format!("AUTH app token-{token}"));
    client.call("GET k");
    client
}

fn renew(redis: &Redis, token: u32) {
    redis.client().ok(format!("ACL SETUSER app resetpass >token-{token}"));
}

fn connections_of_app(redis: &Redis) -> usize {
    redis.client().call("CLIENT LIST").text().matches("user=app").count()
}

#[test]
fn a_login_outlives_its_token() {
    let redis = Redis::with(APP);
    let sidecar = Sidecar::start(&redis, RULE);
    let mut clients = [(); 4].map(|()| log_in(&sidecar, 0));
    renew(&redis, 1);
    log_in(&sidecar, 1);
    assert!(sidecar.client().call("AUTH app token-0").fails_with("WRONGPASS"));

    together(&mut clients, |client| {
        (0..10).for_each(|_| assert!(!client.transact("INCR n").is_error()));
    });
    let [client, other, ..] = &mut clients;
    assert!(client.call("GET cache:k").is_nil());
    assert_eq!(redis.client().call("KEYS cache:k*").items().len(), 1, "its lease is shared");
    client.ok("SETEX cache:k 60 row");
    client.ok(["SET", "large", &"x".repeat(600_000)]);
    assert!(client.call("BLPOP list 0.01").is_nil());
    assert!(client.call("SELECT 99").is_error());
    assert!(client.pipeline(["SELECT 1", "GET n"])[1].is_nil());
    assert_eq!(other.call("GET n"), "40");
}

#[test]
fn a_client_for_whom_no_connection_is_left_is_hung_up_on() {
    let redis = Redis::with(APP);
    let sidecar = Sidecar::start(&redis, RULE);
    let [mut first, mut publisher, mut others @ ..] = [(); 10].map(|()| log_in(&sidecar, 0));
    renew(&redis, 1);
    assert_eq!(first.call("SUBSCRIBE news").items().len(), 3);
    // On a busy machine, the logins may have left a connection or two in the pool beside the reserve.
    assert!(others.iter_mut().any(|client| {
        client.write(b"PING\r\nSUBSCRIBE weather\r\n");
        assert_eq!(client.read(), "PONG");
        client.is_closed()
    }));
    assert_eq!(publisher.call("PUBLISH news hello"), 1);
}

#[test]
fn killing_a_users_connections_leaves_none_in_reserve() {
    let redis = Redis::with(APP);
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = log_in(&sidecar, 0);
    renew(&redis, 1);
    redis.client().call("CLIENT KILL USER app");
    until("the client to be hung up on", || {
        client.try_call("SET k v").inspect(|reply| assert!(reply.is_error())).is_err()
    });
}

#[test]
fn connections_of_earlier_tokens_are_closed() {
    let redis = Redis::with(APP);
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = log_in(&sidecar, 0);
    for token in 1..=40 {
        renew(&redis, token);
        client.pipeline([format!("AUTH app token-{token}"), "SET k v".into(), "GET cache:k".into()]);
        client.call("DEL cache:k");
    }
    until("the old connections to close", || connections_of_app(&redis) <= 8);
}

#[test]
fn a_transactions_connection_is_given_back_and_a_late_wait_is_still_true() {
    let redis = Redis::with(APP);
    let replica = redis.replica();
    let sidecar = Sidecar::start(&redis, RULE);
    let mut clients: Vec<_> = (0..40).map(|_| log_in(&sidecar, 0)).collect();
    replica.freeze();
    for pair in clients.chunks_mut(2) {
        pair[0].transact("INCR n");
        pair[1].pipeline(["WATCH n", "MULTI", "INCR n", "EXEC"]);
    }
    until("the connections to close", || connections_of_app(&redis) <= 8);
    assert_eq!(clients[0].call("WAIT 1 100"), 0);
    replica.thaw();
    assert_eq!(clients[1].call("WAIT 1 0"), 1);
    assert_eq!(replica.client().call("GET n"), "40");
}

#[test]
fn a_changed_password_file_is_used_once_redis_accepts_it() {
    let redis = Redis::with(APP);
    let file = redis.path("password");
    fs::write(&file, "token-0\n").unwrap();
    let settings = format!("upstream_user=app upstream_password_file={}", file.display());
    let sidecar = Sidecar::to(redis.url()).rule("cache:* name=pages").set(&settings).start();
    let give_order = || {
        redis.client().call("CLIENT KILL USER app");
        sidecar.client().ok("SNOWSHED DEGRADE pages ON");
    };
    give_order();
    for (text, logged) in
        [("", "password is empty"), ("a\nb\n", "exactly one line"), ("token-1\r\n", "until Redis accepts")]
    {
        fs::write(&file, text).unwrap();
        sidecar.await_log(logged);
        give_order();
    }
    renew(&redis, 1);
    sidecar.await_log("now uses the new credentials");
    give_order();
}

#[test]
fn a_stray_space_in_a_password_file_is_pointed_out() {
    let redis = Redis::with(APP);
    let file = redis.path("password");
    fs::write(&file, "token-0 \n").unwrap();
    let settings = format!("upstream_user=app upstream_password_file={}", file.display());
    Sidecar::to(redis.url()).set(&settings).start().await_log("starts or ends with a space");
}

#[test]
fn a_renewed_certificate_is_served_and_a_bad_one_is_not() {
    let (redis, [old, new]) = (Redis::start(), [(); 2].map(|()| Authority::create()));
    let [(cert, key), (new_cert, new_key)] = [&old, &new].map(|authority| authority.issue("127.0.0.1"));
    let sidecar = Sidecar::to(redis.url()).set(&format!("listen_cert={cert} listen_key={key}")).start();
    let mut connected = old.client(sidecar.port.number);
    connected.ok("SET k v");
    fs::rename(new_cert, cert).unwrap();
    sidecar.await_log("keeping the old certificate");
    assert!(connected.call("SNOWSHED RELOAD").is_error());
    assert_eq!(old.client(sidecar.port.number).call("GET k"), "v");
    fs::rename(new_key, key).unwrap();
    sidecar.await_log("the changed files are in use");
    assert_eq!(new.client(sidecar.port.number).call("GET k"), "v");
    assert_eq!(connected.call("GET k"), "v");
}

#[test]
fn a_new_authority_for_redis_is_trusted_after_a_reload() {
    let [old, new] = [(); 2].map(|()| Authority::create());
    let ((_redis, port), root) = (new.redis("127.0.0.1", false), old.root());
    let sidecar =
        Sidecar::to(format!("rediss://{}", port.address())).set(&format!("upstream_ca={root}")).start();
    assert!(sidecar.client().is_cut_off_by("SET k v"));
    fs::copy(new.root(), root).unwrap();
    sidecar.signal(Signal::HUP);
    until("a write", || sidecar.client().try_call("SET k v").is_ok_and(|reply| reply == "OK"));
}
