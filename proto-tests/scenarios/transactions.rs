//! A transaction that arrives whole shares a connection with other clients, whatever Redis makes of it.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use crate::support::{Client, Cluster, Command, Redis, Relay, Sidecar, together, until};

const TRANSACTION: [&str; 7] = [
    "MULTI",
    "SET cache:k row EX 600",
    "INCR cache:n",
    "DEL cache:old",
    "GET cache:k",
    "EXEC",
    "EXISTS cache:n",
];

fn shown(client: &mut Client, commands: &[&str]) -> String {
    format!("{:?}", client.pipeline(commands))
}

#[test]
fn whole_transactions_open_no_connection_and_never_interleave() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let mut clients = [(); 30].map(|()| sidecar.client());
    clients.iter_mut().for_each(|client| assert_eq!(client.call("PING"), "PONG"));
    let before = redis.client().count("stats", "total_connections_received");
    together(&mut clients, |client| {
        for _ in 0..20 {
            let replies = client.pipeline(["MULTI", "INCR n", "INCR n", "EXEC", "INCRBY n 2"]);
            let [first, second] = [0, 1].map(|at| replies[3].items()[at].int());
            assert_eq!((first % 2, second - first, replies[4].int() % 2), (1, 1, 0));
        }
    });
    let opened = redis.client().count("stats", "total_connections_received") - before;
    assert!(opened < 10, "{opened} connections were opened");
}

#[test]
fn a_refused_transaction_gets_plain_redis_replies_and_leaves_nothing_behind() {
    for rule in ["cache:*", "cache:* stale=60s"] {
        let [plain, redis] = [(); 2].map(|()| Redis::start());
        let sidecar = Sidecar::start(&redis, rule);
        for (user, refusal) in ["-multi", "-exec", "-incr", "resetkeys ~cache:k", "+ping"].iter().enumerate()
        {
            let replies =
                [(&plain, plain.client()), (&redis, sidecar.client())].map(|(server, mut client)| {
                    let mut admin = server.client();
                    admin.pipeline(["CONFIG SET maxmemory 0", "FLUSHALL"]);
                    admin.ok(format!("ACL SETUSER u{user} on >pw ~* +@all {refusal}"));
                    client.ok(format!("AUTH u{user} pw"));
                    if *refusal == "+ping" {
                        admin.ok("CONFIG SET maxmemory 1");
                    }
                    shown(&mut client, &TRANSACTION.repeat(2))
                });
            assert!(replies[0].contains("NOPERM") || replies[0].contains("OOM"), "{}", replies[0]);
            assert_eq!(replies[1], replies[0], "under {rule} with {refusal}");
            let mut neighbour = sidecar.client();
            neighbour.ok(format!("AUTH u{user} pw"));
            assert_eq!(neighbour.call("PING"), "PONG");
        }
    }
}

#[test]
fn no_other_client_is_queued_in_a_transaction_that_redis_cannot_end() {
    let redis = Redis::with("--rename-command EXEC hidden");
    let sidecar = Sidecar::start(&redis, "cache:*");
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                assert!(sidecar.client().try_call("PING").ok().is_none_or(|reply| reply == "PONG"));
            }
        });
        let replies = sidecar.client().pipeline(["MULTI", "INCR n", "EXEC"]);
        is_done.store(true, SeqCst);
        assert!(replies[2].fails_with("ERR unknown command"), "{replies:?}");
    });
    // From now on transactions keep to connections of their own, so the shared one stays open.
    let mut neighbour = sidecar.client();
    neighbour.ok("SET k v");
    assert!(sidecar.client().pipeline(["MULTI", "INCR n", "EXEC"])[2].is_error());
    assert_eq!(neighbour.call("GET k"), "v");
    assert!(neighbour.call("GET n").is_nil());
}

#[test]
fn a_transaction_gets_the_same_replies_wherever_it_is_cut_in_two() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (mut client, bytes) =
        (sidecar.client(), ["MULTI".encode(), "INCR n".encode(), "EXEC".encode()].concat());
    for (count, cut) in (1..).zip("MULTI".encode().len()..bytes.len()) {
        client.write(&bytes[..cut]);
        assert_eq!(client.read(), "OK");
        client.write(&bytes[cut..]);
        assert_eq!(client.read(), "QUEUED");
        assert_eq!(client.read().items(), [count]);
    }
}

#[test]
fn a_transaction_may_begin_to_arrive_in_the_middle_of_its_multi() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (mut client, bytes) =
        (sidecar.client(), ["MULTI", "INCR n", "EXEC", "ECHO next"].map(|it| it.encode()).concat());
    for (count, cut) in (1..).zip(1.."MULTI".encode().len()) {
        // The reply to the `PING` shows that the sidecar has read the first piece.
        client.write(&[&"PING".encode(), &bytes[..cut]].concat());
        assert_eq!(client.read(), "PONG");
        client.write(&bytes[cut..]);
        assert_eq!([client.read(), client.read()], ["OK", "QUEUED"]);
        assert_eq!(client.read().items(), [count]);
        assert_eq!(client.read(), "next");
    }
}

#[test]
fn a_transaction_whose_reply_is_lost_runs_once_and_disconnects_its_client() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    let sidecar = Sidecar::to(relay.url()).rule("cache:*").start();
    let mut client = sidecar.client();
    client.ok("SET n 4710");
    relay.delay_replies_with(":4711");
    client.write(&["MULTI", "INCR n", "EXEC"].map(|it| it.encode()).concat());
    until("the transaction to have run", || redis.client().call("GET n") == "4711");
    relay.cut();
    relay.release();
    assert!(client.is_closed());
    assert_eq!(redis.client().call("GET n"), "4711");
}

#[test]
fn pipelined_transactions_follow_a_moving_slot_once_each_and_in_order() {
    let cluster = Cluster::start();
    let sidecar = Sidecar::to(cluster.url()).rule("cache:*").start();
    let (mut client, key) = (sidecar.client(), cluster.key_on(0, "cache:"));
    let (incr, other) = (format!("INCR {key}"), format!("INCR {{{key}}}:other"));
    let mut count = 0;
    let mut check = |body: &[&str]| {
        let replies = client.pipeline([&["MULTI"], body, &["EXEC", &incr]].concat().repeat(10));
        for replies in replies.chunks(body.len() + 3) {
            assert!(replies[1..=body.len()].iter().all(|reply| *reply == "QUEUED"), "{replies:?}");
            assert_eq!(
                [replies[body.len() + 1].items()[0].int(), replies[body.len() + 2].int()],
                [count + 1, count + 2]
            );
            count += 2;
        }
    };
    cluster.begin_move(cluster.slot(&key), 0, 1);
    check(&[&incr]);
    cluster.finish_move(cluster.slot(&key), 0, 1);
    check(&[&incr, &other]);
    cluster.move_slot(&key, 1, 2);
    check(&[&incr]);
}
