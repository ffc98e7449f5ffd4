//! Many callers miss the same key at once, connected in each of the ways that libraries connect.

use std::{
    io::{BufReader, Write},
    net::TcpStream,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use crate::support::{
    Client, Command, Origin, Redis, Relay, Reply, Sidecar, TIMEOUT, outlast_crowd, stampede, together, until,
};

const RULE: &str = "cache:* jitter=0% stale=60s wait=60s lease=60s";
const CALLERS: usize = 30;

#[test]
fn a_thousand_readers_over_three_sidecars_make_one_origin_call() {
    rlimit::increase_nofile_limit(4096).unwrap();
    let redis = Redis::start();
    let fleet = [(); 3].map(|()| Sidecar::start(&redis, RULE));
    assert_eq!(stampede(&fleet, 1000, "cache:k"), 1);
    assert_eq!(fleet.iter().map(|sidecar| sidecar.stat("origin_calls_saved")).sum::<i64>(), 999);
}

#[test]
fn a_threaded_pool_makes_one_origin_call_cold_and_at_each_expiry() {
    let redis = Redis::start();
    let (sidecar, idle) = (Sidecar::start(&redis, RULE), Mutex::new(Vec::new()));
    cold_then_expiring(&sidecar, |command| {
        let lent = idle.lock().unwrap().pop();
        let mut client: Client = lent.unwrap_or_else(|| sidecar.client());
        let reply = client.call(command);
        idle.lock().unwrap().push(client);
        reply
    });
}

#[test]
fn a_connection_per_command_makes_one_origin_call_cold_and_at_each_expiry() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, RULE);
    cold_then_expiring(&sidecar, |command| sidecar.client().call(command));
}

#[test]
fn one_multiplexed_connection_makes_one_origin_call_cold_and_at_each_expiry() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, RULE);
    let connection = Multiplexed::to(&sidecar);
    cold_then_expiring(&sidecar, |command| connection.call(command));
}

#[test]
fn reads_that_are_already_fetching_the_fill_are_not_given_up() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    let sidecar = Sidecar::to(relay.url()).rule(RULE).start();
    let mut client = sidecar.client();
    client.write(&"GET cache:k".encode().repeat(3));
    assert!(client.read().is_nil());
    sidecar.await_stat("reads_held", 2);
    relay.delay_replies_with("row");
    client.send("SETEX cache:k 600 row");
    // Past the 250 ms for which a reply may wait behind a held read.
    assert!((0..4).all(|_| client.is_quiet()));
    relay.release();
    assert_eq!([(); 3].map(|()| client.read()), ["row", "row", "OK"]);
}

#[test]
fn a_hot_key_expiring_over_three_sidecars_holds_nobody() {
    let redis = Redis::start();
    let fleet = [(); 3].map(|()| Sidecar::start(&redis, RULE));
    let clients: Vec<_> = fleet.iter().cycle().take(CALLERS).map(|one| Mutex::new(one.client())).collect();
    fleet[0].client().ok("PSETEX cache:k 20 row");
    expire_under_traffic(|caller, command| clients[caller].lock().unwrap().call(command));
    assert_eq!(fleet.each_ref().map(|sidecar| sidecar.stat("reads_held")), [0; 3]);
}

#[test]
fn keys_written_with_one_ttl_expire_evenly_over_the_jitter() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let mut client = sidecar.client();
    client.pipeline((0..2000).map(|n| format!("SETEX cache:{n} 100000 row")));
    let mut fifths = [0; 5];
    for ttl in client.pipeline((0..2000).map(|n| format!("TTL cache:{n}"))) {
        assert!((84_900..=100_000).contains(&ttl.int()), "{ttl:?}");
        fifths[((ttl.int() - 85_001).max(0) / 3000) as usize] += 1;
    }
    // Each count has a mean of 400 and a standard deviation of 18.
    assert!(fifths.iter().all(|count| (280..520).contains(count)), "{fifths:?}");
}

fn cold_then_expiring(sidecar: &Sidecar, call: impl Fn(&str) -> Reply + Sync) {
    // Until the sidecar has seen one fill of the shape, a read that follows the nil on the same connection
    // may be the filler looking once more. Whether a caller comes that late is up to the scheduler.
    assert!(call("GET cache:k").is_nil());
    assert_eq!(call("SETEX cache:k 600 row"), "OK");
    assert_eq!(call("DEL cache:k").int(), 1);

    let origin = Origin::new(|| outlast_crowd([sidecar], CALLERS - 1));
    together(0..CALLERS, |_| {
        if call("GET cache:k").is_nil() {
            origin.load("cache:k");
            assert_eq!(call("SETEX cache:k 600 row"), "OK");
        }
    });
    assert_eq!(origin.calls(), 1);

    assert_eq!(call("PSETEX cache:k 20 row"), "OK");
    expire_under_traffic(|_, command| call(command));
    assert_eq!(sidecar.stat("reads_held"), CALLERS as i64 - 1, "a read was held at an expiry");
}

/// Reads `cache:k` through three expiries. A query ends only once the other callers have been served meanwhile.
fn expire_under_traffic(call: impl Fn(usize, &str) -> Reply + Sync) {
    const EXPIRIES: usize = 3;
    let (served, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let origin = Origin::new(|| {
        let enough = served.load(SeqCst) + 2 * CALLERS;
        until("the others to be served", || done.load(SeqCst) || served.load(SeqCst) >= enough);
    });
    together(0..CALLERS, |caller| {
        until("the last expiry", || {
            match call(caller, "GET cache:k") {
                Reply::Nil => {
                    origin.load("cache:k");
                    let last = origin.calls() >= EXPIRIES;
                    let fill = if last { "SETEX cache:k 600 row" } else { "PSETEX cache:k 300 row" };
                    assert_eq!(call(caller, fill), "OK");
                    done.fetch_or(last, SeqCst);
                }
                value => {
                    assert_eq!(value, "row");
                    served.fetch_add(1, SeqCst);
                }
            }
            done.load(SeqCst)
        });
    });
    assert_eq!((origin.calls(), origin.peak()), (EXPIRIES, 1));
}

/// One connection that every caller writes to, as in ioredis and Lettuce.
struct Multiplexed(Mutex<(TcpStream, mpsc::Sender<mpsc::Sender<Reply>>)>);

impl Multiplexed {
    fn to(sidecar: &Sidecar) -> Self {
        let stream = TcpStream::connect(sidecar.port.address()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut input = BufReader::new(stream.try_clone().unwrap());
        let (line, callers) = mpsc::channel::<mpsc::Sender<Reply>>();
        thread::spawn(move || {
            for caller in callers {
                caller.send(Reply::read(&mut input, &mut Vec::new()).unwrap()).unwrap();
            }
        });
        Self(Mutex::new((stream, line)))
    }

    fn call(&self, command: &str) -> Reply {
        let (caller, reply) = mpsc::channel();
        {
            let (stream, line) = &mut *self.0.lock().unwrap();
            stream.write_all(&command.encode()).unwrap();
            line.send(caller).unwrap();
        }
        reply.recv().expect("a reply")
    }
}
