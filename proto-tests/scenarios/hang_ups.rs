//! Clients that hang up before Redis has answered them.

use std::net::{Shutdown, TcpStream};

use crate::support::{Client, Command, Redis, Sidecar, until};

/// The sidecar's count of clients, which includes the one that asks.
fn await_others(sidecar: &Sidecar, count: i64) {
    sidecar.await_stat("connected_clients", count + 1);
}

/// A malformed command is refused without Redis, and after the sidecar has seen to the clients before it.
fn await_earlier_clients(sidecar: &Sidecar) {
    let mut last = sidecar.client();
    drop(last.try_write(b"*x\r\n"));
    until("its refusal", || !last.is_quiet());
}

#[test]
fn commands_run_though_their_client_has_gone() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    for _ in 0..20 {
        sidecar.client().write(&["CLIENT REPLY OFF".encode(), "INCR cache:n".encode().repeat(500)].concat());
    }
    until("every increment", || redis.client().call("GET cache:n") == "10000");
}

#[test]
fn a_client_that_has_gone_keeps_its_writes_while_it_waits_for_its_turn() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    // Redis is never silent for long, but takes over 6 s to come to the write.
    let slow = ["CLIENT PAUSE 400".encode(), "SELECT 0".encode()].concat().repeat(16);
    sidecar.client().write(&[slow, "RPUSH order first".encode()].concat());
    until("the first client to start", || redis.calls("client|pause") + redis.calls("client") > 1);
    sidecar.client().send("RPUSH order second");
    until("both writes", || redis.client().call("LLEN order") == 2);
}

#[test]
fn a_write_from_before_a_thaw_never_undoes_a_later_delete() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let [mut deleter, mut backlogged] = [(); 2].map(|()| sidecar.client());
    assert_eq!([deleter.call("DEL plain cache:k queued"), backlogged.call("DEL plain")], [0, 0]);
    redis.freeze();
    backlogged.write(&"SET queued old".encode().repeat(1500));
    drop(backlogged);
    for _ in 0..100 {
        sidecar.client().write(&["SET plain old".encode(), "SET cache:k old EX 600".encode()].concat());
    }
    await_earlier_clients(&sidecar);
    assert!(deleter.is_quiet());
    deleter.write(&["queued", "plain", "cache:k"].map(|key| ["DEL", key].encode()).concat());
    redis.thaw();
    assert!((0..3).all(|_| !deleter.read().is_error()));
    await_others(&sidecar, 1);
    assert_eq!(deleter.call("EXISTS plain cache:k queued"), 0);
}

#[test]
fn clients_that_gave_up_on_a_frozen_redis_make_room_for_new_ones() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).set("max_clients=20").start();
    assert_eq!(sidecar.client().call("PING"), "PONG");
    redis.freeze();
    (0..30).for_each(|_| sidecar.client().send("GET k"));
    let mut newcomer = None;
    until("a place", || {
        let mut client = sidecar.client();
        let has_asked = client.try_write(&"PING".encode()).is_ok();
        await_earlier_clients(&sidecar);
        has_asked && newcomer.insert(client).is_quiet()
    });
    redis.thaw();
    assert_eq!(newcomer.unwrap().read(), "PONG");
}

#[test]
fn a_client_that_only_stops_sending_is_let_go_if_redis_stays_frozen() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    redis.freeze();
    let socket = TcpStream::connect(sidecar.port.address()).unwrap();
    let mut client = Client::over(socket.try_clone().unwrap().into(), |socket| socket);
    client.send("SET k late");
    socket.shutdown(Shutdown::Write).unwrap();
    assert!(client.is_closed());
    redis.thaw();
    await_others(&sidecar, 0);
    assert!(redis.client().call("GET k").is_nil());
}
