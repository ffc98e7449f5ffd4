//! Too many clients, too much data, and clients that do not read.

use crate::support::{Client, Command, Redis, Relay, Sidecar, eventually, snowshed, until};

#[test]
fn clients_past_max_clients_are_refused_until_one_leaves() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).set("max_clients=3").start();
    let mut clients: Vec<_> = (0..3).map(|_| admitted(&sidecar)).collect();
    let mut extra = sidecar.client();
    assert!(extra.read().fails_with("ERR max number of clients reached"));
    assert!(extra.is_closed());
    let probe = snowshed().args(["ping", "--listen", &sidecar.port.address()]).output().unwrap();
    assert!(String::from_utf8_lossy(&probe.stderr).contains("max number of clients"), "{probe:?}");
    assert_eq!(clients[0].call("PING"), "PONG");
    clients.pop();
    admitted(&sidecar);
}

#[test]
fn max_clients_is_cut_to_the_limit_on_open_files() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).rule("cache:*").open_files(64).start();
    sidecar.await_log("`max_clients` is cut to 24");
    let mut early = admitted(&sidecar);
    let mut crowd: Vec<_> = (0..100).map(|_| sidecar.client()).collect();
    assert!(crowd[99].read().fails_with("ERR max number of clients reached"));
    assert_eq!(early.pipeline(["MULTI", "SETEX cache:k 600 row", "EXEC"])[2].items()[0], "OK");
    drop(crowd);
    assert_eq!(admitted(&sidecar).call("GET cache:k"), "row");
}

#[test]
fn running_out_of_descriptors_is_no_outage_and_leaves_nobody_waiting() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule("cache:* on_outage=miss").set("outage_timeout=60s");
    let sidecar = launch.open_files(400).start();
    let mut early = admitted(&sidecar);
    early.ok("SETEX cache:k 600 row");
    // Each takes a second descriptor, for a connection of its own.
    let mut crowd: Vec<_> = (0..300).map(|_| admitted(&sidecar)).collect();
    let replies: Vec<_> = crowd.iter_mut().map(|client| client.try_call("SUBSCRIBE news")).collect();
    assert!(replies[0].is_ok() && replies.iter().any(Result::is_err));
    // An idle connection to Redis may close at any moment, and make room for one more.
    until("a refusal", || {
        let newcomer = crowd.push_mut(sidecar.client());
        newcomer.try_call("PING").is_ok_and(|reply| reply.fails_with("ERR max number of clients reached"))
    });
    assert_eq!(early.call("GET cache:k"), "row");
    drop(crowd);
    assert_eq!(admitted(&sidecar).call("GET cache:k"), "row");
    assert_eq!(sidecar.stat("outages"), 0);
}

#[test]
fn a_large_reply_that_is_slow_to_come_holds_up_nobody_else() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    let sidecar = Sidecar::to(relay.url()).start();
    let [mut slow, mut other] = [(); 2].map(|()| admitted(&sidecar));
    let value = ["x".repeat(8_000_000), "late".repeat(100)].concat();
    redis.client().ok(["SET", "big", &value]);
    relay.delay_replies_with("latelate");
    slow.send("GET big");
    until("the read", || redis.calls("GET") == 1);
    assert!(other.call("GET k").is_nil());
    other.ok("SET k v");
    assert!(slow.is_quiet());
    relay.release();
    assert!(slow.read() == value);
}

fn admitted(sidecar: &Sidecar) -> Client {
    eventually(|| {
        let mut client = sidecar.client();
        match client.try_call("PING") {
            Ok(reply) if reply == "PONG" => Ok(client),
            refusal => Err(format!("{refusal:?}")),
        }
    })
}

#[test]
fn unread_replies_cost_bounded_memory_and_delay_nobody() {
    const READS: usize = 50_000;
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let ([mut hog, mut other], row) = ([(); 2].map(|()| sidecar.client()), "r".repeat(16 * 1024));
    other.ok(["SETEX", "cache:big", "600", &row]);
    hog.write(&"GET cache:big".encode().repeat(READS));

    let mut forwarded = 0;
    until("forwarding to stop", || {
        assert!(other.is_quiet());
        std::mem::replace(&mut forwarded, redis.calls("GET")) == forwarded && forwarded > 0
    });
    assert_eq!(other.call("GET cache:big"), row);
    assert!(sidecar.resident_mib() < 64, "{} MiB after {forwarded} reads", sidecar.resident_mib());
    // Well past what was buffered, so forwarding has resumed.
    assert!((0..forwarded + 2000).all(|_| hog.read() == row));
}

#[test]
fn misses_cost_bounded_memory() {
    let redis = Redis::start();
    let cases: [(&str, Vec<Vec<String>>); 3] = [
        (
            "long keys",
            (0..800).map(|n| vec!["GET".into(), format!("cache:{n}:{}", "x".repeat(60_000))]).collect(),
        ),
        (
            "one wide read",
            vec![["MGET".into()].into_iter().chain((0..8000).map(|n| format!("cache:{n}"))).collect()],
        ),
        ("one key", vec![vec!["GET".into(), "cache:k".into()]; 120_000]),
    ];
    for (case, reads) in cases {
        let rule = if case == "one key" { "cache:* wait=0s lease=60s" } else { "cache:* lease=60s" };
        let sidecar = Sidecar::start(&redis, rule);
        let mut client = admitted(&sidecar);
        assert!(client.call("GET cache:k").is_nil());
        let before = sidecar.resident_mib();
        // Long keys go one by one, so that the client's own backlog does not count.
        for batch in reads.chunks(if case == "long keys" { 1 } else { reads.len() }) {
            assert!(client.pipeline(batch.iter().cloned()).iter().all(|reply| !reply.is_error()));
        }
        assert!(sidecar.resident_mib() < before + 24, "{case}: {before} to {} MiB", sidecar.resident_mib());
    }
}

#[test]
fn a_pipeline_may_be_written_whole_before_any_read() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let text = |n: usize| format!("{n:01000}");
    let replies = sidecar.client().pipeline((0..40_000).map(|n| ["ECHO".to_owned(), text(n)]));
    assert!(replies.iter().enumerate().all(|(n, reply)| *reply == text(n)));
}

#[test]
fn memory_returns_after_a_100_mb_value() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (mut client, value) = (sidecar.client(), b"0123456789abcdef\r\n$-".repeat(5_000_000));
    assert_eq!(client.call([&b"SETEX"[..], b"cache:big", b"600", &value]), "OK");
    assert_eq!(client.call("STRLEN cache:big"), 100_000_000);
    assert!(client.call("GET cache:big").bytes() == value);
    eventually(|| match sidecar.resident_mib() {
        ..48 => Ok(()),
        resident => Err(format!("{resident} MiB are resident")),
    });
    assert_eq!(client.call("DEL cache:big"), 1);
}

#[test]
fn a_declared_length_allocates_nothing() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let mut clients: Vec<_> = (0..20).map(|_| admitted(&sidecar)).collect();
    for (n, client) in clients.iter_mut().enumerate() {
        client.write(if n % 2 == 0 {
            b"*2\r\n$4\r\nECHO\r\n$536870912\r\nstart"
        } else {
            b"*2000000000\r\n$1\r\na\r\n"
        });
    }
    assert!(clients[18..].iter_mut().all(Client::is_quiet));
    assert_eq!(sidecar.client().call("PING"), "PONG");
    assert!(sidecar.resident_mib() < 48, "{} MiB", sidecar.resident_mib());
}

#[test]
fn an_endless_inline_command_is_refused() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let mut client = admitted(&sidecar);
    client.write(&[b'x'; 64 * 1024 + 1]);
    assert!(client.read().fails_with("ERR Protocol error: too big inline request"));
    assert!(client.is_closed());
}

#[test]
fn deep_and_wide_replies_are_relayed() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (mut client, mut direct) = (sidecar.client(), redis.client());
    for script in [
        "local reply = {} for _ = 1, 200 do reply = {reply} end return reply",
        "local reply = {} for n = 1, 200000 do reply[n] = n end return reply",
    ] {
        assert!(client.call(["EVAL", script, "0"]) == direct.call(["EVAL", script, "0"]), "{script}");
    }
}
