//! Workloads that would outgrow a small pod if the sidecar took in all that it was offered.

use std::{io::Write, net::TcpStream, thread};

use crate::support::{Client, Command, Redis, Reply, Sidecar, eventually, until};

/// Growth is judged, since a debug build idles at three times a release's size.
struct Gauge<'a> {
    sidecar: &'a Sidecar,
    idle_mib: u64,
}

impl<'a> Gauge<'a> {
    fn of(sidecar: &'a Sidecar) -> Self {
        assert!(!sidecar.client().call("PING").fails_with("ERR"));
        Self { sidecar, idle_mib: sidecar.resident_mib() }
    }

    #[track_caller]
    fn grew_by_under(&self, mib: u64) {
        let peak = self.sidecar.peak_mib();
        assert!(peak < self.idle_mib + mib, "from {} to {peak} MiB", self.idle_mib);
        eventually(|| match self.sidecar.resident_mib() {
            resident if resident < self.idle_mib + 12 => Ok(()),
            resident => Err(format!("{resident} MiB are still resident, from {}", self.idle_mib)),
        });
    }
}

fn await_calm(redis: &Redis, command: &str) {
    let (mut seen, mut idler) = (0, redis.client());
    until("forwarding to stop", || {
        idler.is_quiet() && std::mem::replace(&mut seen, redis.calls(command)) == seen && seen > 0
    });
}

#[test]
fn a_bulk_load_goes_at_the_pace_of_redis() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (gauge, socket) = (Gauge::of(&sidecar), TcpStream::connect(sidecar.port.address()).unwrap());
    let mut client = Client::over(socket.try_clone().unwrap().into(), |socket| socket);
    client.ok("CLIENT PAUSE 1000 WRITE");
    let chunk = ["SET", "plain", &"x".repeat(10_000)].encode().repeat(100);
    thread::scope(|scope| {
        scope.spawn(|| (0..100).for_each(|_| (&socket).write_all(&chunk).unwrap()));
        assert!((0..10_000).all(|_| client.read() == "OK"));
    });
    gauge.grew_by_under(24);
}

#[test]
fn writes_that_are_all_sent_before_any_reply_is_read_are_not_kept() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (gauge, mut client, long) = (Gauge::of(&sidecar), sidecar.client(), "x".repeat(10_000));
    // These replies fill the socket, and those to the writes are small.
    client.ok(["SET", "big", &"x".repeat(1_000_000)]);
    client.write(&["SET", "plain", &long].encode().repeat(4000));
    client.write(&"GET big".encode().repeat(16));
    client.write(&["SET", "plain", &long].encode().repeat(30_000));
    assert!((0..34_016).all(|_| !client.read().is_error()));
    // The sidecar keeps 16 MB of replies and as much input, of which the allocator may hold a few copies.
    gauge.grew_by_under(128);
}

#[test]
fn large_replies_to_a_wide_pipeline_wait_in_redis() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (gauge, mut client) = (Gauge::of(&sidecar), sidecar.client());
    let [old, new] = ["o", "n"].map(|letter| letter.repeat(300_000));
    client.ok(["SETEX", "cache:big", "600", &old]);
    client.pipeline(["GET small"; 600]);
    client.write(&["GET cache:big".encode().repeat(500), "SET small mine".encode()].concat());
    await_calm(&redis, "GET");
    sidecar.client().ok(["SETEX", "cache:big", "600", &new]);
    let are_new: Vec<_> = (0..500).map(|_| client.read()).map(|it| (it == new, it != old)).collect();
    assert!(are_new.is_sorted() && are_new.iter().all(|(is_new, is_not_old)| is_new == is_not_old));
    assert_eq!(client.read(), "OK");
    gauge.grew_by_under(40);
}

#[test]
fn a_read_that_is_put_off_never_sees_a_later_write() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let mut client = sidecar.client();
    client.ok(["SET", "big", &"x".repeat(300_000)]);
    client.pipeline(["GET small"; 600]);
    client.write(&["GET big".encode(), "APPEND big x".encode()].concat().repeat(300));
    await_calm(&redis, "GET");
    for length in 300_000..300_300 {
        assert_eq!((client.read().bytes().len() as i64, client.read().int()), (length, length + 1));
    }
}

#[test]
fn a_crowd_of_waiters_fits_and_none_gets_nil_or_a_later_write() {
    const CLIENTS: usize = 400;
    const EACH: usize = 100;
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s max_stall=60s");
    let (gauge, mut filler) = (Gauge::of(&sidecar), sidecar.client());
    assert!(filler.call("GET cache:k").is_nil());
    let mut crowd: Vec<_> = (0..CLIENTS).map(|_| sidecar.client()).collect();
    crowd.iter_mut().for_each(|client| client.write(&"GET cache:k".encode().repeat(EACH)));
    until("all to have missed", || redis.calls("GET") as usize > CLIENTS * EACH);
    let mut writer = sidecar.client();
    writer.write(b"GET cache:k\r\nGET cache:own\r\nSET cache:own mine\r\n");
    until("its write", || redis.client().call("EXISTS cache:own") == 1);
    filler.ok("SET cache:k row EX 600");
    let replies = crowd.iter_mut().flat_map(|client| [(); EACH].map(|()| client.read()));
    // A slow machine may see a few takeovers.
    assert!(replies.filter(Reply::is_nil).count() < 10);
    assert!(!writer.read().is_error() && writer.read().is_nil() && writer.read() == "OK");
    drop(crowd);
    gauge.grew_by_under(56);
}

#[test]
fn messages_for_subscribers_that_do_not_read_wait_in_redis() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (gauge, message) = (Gauge::of(&sidecar), "x".repeat(10_000));
    let mut subscribers: Vec<_> = (0..20).map(|_| sidecar.client()).collect();
    subscribers.iter_mut().for_each(|subscriber| drop(subscriber.call("SUBSCRIBE news")));
    assert!(redis.client().pipeline([["PUBLISH", "news", &message]; 800]).iter().all(|count| *count == 20));
    for subscriber in &mut subscribers {
        assert!((0..800).all(|_| subscriber.read().items()[2] == message));
    }
    gauge.grew_by_under(10);
}

#[test]
fn clients_that_wait_to_log_in_cost_little() {
    const CLIENTS: usize = 900;
    let redis = Redis::with("--requirepass pw");
    let sidecar = Sidecar::start(&redis, "cache:*");
    let gauge = Gauge::of(&sidecar);
    redis.freeze();
    let mut clients: Vec<_> = (0..CLIENTS).map(|_| sidecar.client()).collect();
    clients.iter_mut().for_each(|client| client.write(&["AUTH pw".encode(), "GET k".encode()].concat()));
    assert!(clients[CLIENTS - 1].is_quiet());
    redis.thaw();
    assert!(clients.iter_mut().all(|client| client.read() == "OK" && client.read().is_nil()));
    gauge.grew_by_under(9);
}

#[test]
fn a_large_value_costs_about_its_own_size() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let (gauge, mut client, value) = (Gauge::of(&sidecar), sidecar.client(), "x".repeat(40 << 20));
    for key in ["cache:big", "plain"] {
        client.ok(["SET", key, &value, "EX", "600"]);
        assert!(client.call(["GET", key]) == value);
        assert!(sidecar.client().call(["MGET", key, "other"]).items()[0] == value);
        assert!(client.call(["GETEX", key]) == value);
        assert_eq!(client.call(["DEL", key]), 1);
        assert_eq!(client.call(["HSET", key, "field", &value]), 1);
        assert!(client.call(["HGETALL", key]).items()[1] == value);
    }
    // glibc may keep 32 MiB of outgrown buffers for a second. A second copy of the value would take over 80.
    gauge.grew_by_under(76);
}

#[test]
fn near_the_limit_the_client_that_holds_the_most_is_closed() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).set("max_memory=96MiB").start();
    let [mut hog, mut modest] = [(); 2].map(|()| sidecar.client());
    assert_eq!([hog.call("PING"), modest.call("PING")], ["PONG", "PONG"]);
    let set = ["SET", "k", &"x".repeat(1_000_000)].encode();
    modest.write(&set[..900_000]);
    hog.write(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$200000000\r\n");
    assert!((0..199).any(|_| hog.try_write(&[b'x'; 1_000_000]).is_err()));
    assert!(hog.read().fails_with("OOM snowshed is near its memory limit"));
    modest.write(&set[900_000..]);
    assert_eq!(modest.read(), "OK");
    assert_eq!(sidecar.stat("clients_evicted"), 1);
    assert!(sidecar.peak_mib() <= 96, "{} MiB", sidecar.peak_mib());
}

#[test]
fn closing_a_client_for_its_replies_spares_the_connection_that_it_shares() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).set("max_memory=96MiB").start();
    let [mut hog, mut modest] = [(); 2].map(|()| sidecar.client());
    hog.ok(["SET", "big", &"x".repeat(2_000_000)]);
    assert_eq!([hog.call("INCR n"), modest.call("INCR n")], [1, 2]);
    redis.freeze();
    hog.write(&["MULTI", "GET big", "INCR n", "EXEC"].map(|it| it.encode()).concat().repeat(100));
    assert!(hog.is_quiet());
    modest.send("INCR other");
    redis.thaw();
    assert_eq!(modest.read(), 1);
    sidecar.await_stat("clients_evicted", 1);
}

#[test]
fn a_partly_leased_mget_does_not_wait_for_the_old_row_of_a_deleted_key() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s");
    let keys = (0..1500).map(|number| format!("cache:{number}"));
    let mget: Vec<_> = ["MGET".to_owned()].into_iter().chain(keys).collect();
    let (mut job, mut visitor) = (sidecar.client(), sidecar.client());
    assert!(job.call(mget.clone()).items().iter().all(Reply::is_nil));
    assert_eq!(visitor.call("DEL cache:1200"), 0);
    assert!(visitor.call(mget).items().iter().all(Reply::is_nil));
    assert_eq!(sidecar.stat("reads_held"), 0);
}

#[test]
fn a_partly_leased_mget_that_queues_is_not_given_the_old_row_of_a_deleted_key() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s max_fills=1");
    let keys = || (0..1500).map(|number| format!("cache:{number}"));
    let mget: Vec<_> = ["MGET".to_owned()].into_iter().chain(keys()).collect();
    let (mut job, mut visitor) = (sidecar.client(), sidecar.client());
    assert!(job.call(mget.clone()).items().iter().all(Reply::is_nil));
    assert_eq!(visitor.call("DEL cache:1200"), 0);
    visitor.send(mget);
    sidecar.await_stat("reads_queued", 1);
    let rows = keys().flat_map(|key| [key, "old".to_owned()]);
    job.ok(["MSET".to_owned()].into_iter().chain(rows).collect::<Vec<_>>());
    assert!(visitor.read().items()[1200].is_nil());
}

#[test]
fn a_partly_leased_hmget_that_queues_is_not_given_the_old_row_of_a_deleted_field() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s max_fills=1");
    let fields = || (0..1500).map(|number| number.to_string());
    let hmget: Vec<_> = ["HMGET", "cache:h", "kept"].map(String::from).into_iter().chain(fields()).collect();
    let (mut job, mut visitor) = (sidecar.client(), sidecar.client());
    assert_eq!(job.call("HSET cache:h kept row"), 1);
    assert!(job.call(hmget.clone()).items()[1..].iter().all(Reply::is_nil));
    assert_eq!(visitor.call("HDEL cache:h 1200"), 0);
    visitor.send(hmget);
    sidecar.await_stat("reads_queued", 1);
    let rows = fields().flat_map(|field| [field, "old".to_owned()]);
    assert_eq!(
        job.call(["HSET", "cache:h"].map(String::from).into_iter().chain(rows).collect::<Vec<_>>()),
        1500
    );
    let reply = visitor.read();
    assert!(reply.items()[0] == "row" && reply.items()[1201].is_nil(), "{:?}", reply.items()[1201]);
}

#[test]
fn an_mget_of_very_many_absent_keys_leases_only_its_first_thousand() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* wait=60s lease=60s");
    let (gauge, mut client) = (Gauge::of(&sidecar), sidecar.client());
    client.ok("SET cache:99999 row");
    let keys = (0..100_000).map(|number| format!("cache:{number}"));
    let reply = client.call(["MGET".to_owned()].into_iter().chain(keys).collect::<Vec<_>>());
    let (last, others) = reply.items().split_last().unwrap();
    assert!(*last == "row" && others.len() == 99_999 && others.iter().all(Reply::is_nil));
    gauge.grew_by_under(64);
    assert!(redis.client().call("KEYS cache:*~snowshed~fill").items().len() <= 1000);

    assert!(sidecar.client().call("GET cache:1000").is_nil());
    let mut waiter = sidecar.client();
    waiter.send("GET cache:999");
    sidecar.await_stat("reads_held", 1);
    client.ok("SETEX cache:999 600 row");
    assert_eq!(waiter.read(), "row");
}
