//! Sidecars are killed and their connections cut under writers, deleters and readers.
//!
//! `SEED=7 FAULTS=500` tries other and longer runs.

use std::{
    collections::HashSet,
    io::ErrorKind,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use rand::{RngExt, rngs::StdRng};

use crate::support::{Client, Command, Redis, Relay, Reply, Sidecar, dice, from_env, until};

const KEYS: usize = 4;
const READERS: usize = 6;

#[test]
fn no_read_returns_what_was_replaced_and_no_reply_goes_astray() {
    let redis = Redis::start();
    let relays = [(); 3].map(|()| Relay::to(&redis));
    let launch =
        |relay: &Relay| Sidecar::to(relay.url()).rule("cache:* stale=60s wait=40ms lease=100ms").start();
    let mut fleet = relays.each_ref().map(launch);
    let run = Run { ports: fleet.each_ref().map(|sidecar| sidecar.port.number), ..Run::default() };

    thread::scope(|scope| {
        let (run, _stop) = (&run, StopOnDrop(&run.stopped));
        (0..KEYS).for_each(|key| drop(scope.spawn(move || run.write(key))));
        (0..READERS).for_each(|reader| drop(scope.spawn(move || run.read(reader))));
        scope.spawn(|| run.count());
        let mut dice = dice("faults");
        for _ in 0..from_env("FAULTS", 24) {
            let enough = run.values_read.load(SeqCst) + dice.random_range(20..200);
            until("reads between faults", || run.values_read.load(SeqCst) >= enough);
            match (dice.random_range(0..3), dice.random_bool(0.3)) {
                (victim, true) => fleet[victim].restart(),
                (victim, false) => relays[victim].cut(),
            }
        }
    });

    for (key, history) in run.keys.iter().enumerate() {
        let acknowledged = history.acknowledged.lock().unwrap();
        assert!(acknowledged.len() > 10, "key {key} was hardly written");
        // A write that failed may still land at any later time, so only an acknowledged one is known to be gone.
        for (version, replaced_by) in history.late_reads.lock().unwrap().iter() {
            assert!(!acknowledged.contains(version), "key {key}: read {version} after write {replaced_by}");
        }
    }
    let (counted, stored) = (run.counted.load(SeqCst), redis.client().call("GET cache:count").text());
    let possible = counted..=counted + run.maybe_counted.load(SeqCst);
    assert!(possible.contains(&stored.parse().unwrap()), "the counter is {stored}, outside {possible:?}");
}

#[derive(Default)]
struct Run {
    ports: [u16; 3],
    keys: [History; KEYS],
    values_read: AtomicU64,
    counted: AtomicU64,
    maybe_counted: AtomicU64,
    stopped: AtomicBool,
}

/// A key has one writer, which numbers its writes and deletes.
#[derive(Default)]
struct History {
    latest: AtomicU64,
    acknowledged: Mutex<HashSet<u64>>,
    /// A version that was read, and the later one that had been acknowledged before that read began.
    late_reads: Mutex<Vec<(u64, u64)>>,
}

impl Run {
    fn write(&self, key: usize) {
        let (mut caller, history) = (Caller::new(self, format!("writer {key}")), &self.keys[key]);
        for version in (1..).take_while(|_| !self.stopped.load(SeqCst)) {
            let write = match caller.dice.random_range(0..6) {
                0 => format!("DEL cache:{key}"),
                1 => format!("SET cache:{key} {key}/{version}"),
                2 => format!("SETEX cache:{key} 600 {key}/{version}"),
                3 => format!("GETSET cache:{key} {key}/{version}"),
                _ => format!("PSETEX cache:{key} 1 {key}/{version}"),
            };
            if caller.call(&write).is_some() {
                history.acknowledged.lock().unwrap().insert(version);
                history.latest.store(version, SeqCst);
            }
            thread::sleep(Duration::from_millis(caller.dice.random_range(0..10)));
        }
    }

    fn read(&self, reader: usize) {
        let mut caller = Caller::new(self, format!("reader {reader}"));
        while !self.stopped.load(SeqCst) {
            let keys = [(); 2].map(|()| caller.dice.random_range(0..KEYS));
            let latest = keys.map(|key| self.keys[key].latest.load(SeqCst));
            let values = if caller.dice.random_bool(0.5) {
                Vec::from_iter(caller.call(&format!("GET cache:{}", keys[0])))
            } else {
                let reply = caller.call(&format!("MGET cache:{} cache:{}", keys[0], keys[1]));
                reply.map_or(Vec::new(), |reply| reply.items().to_vec())
            };
            for ((key, latest), value) in
                keys.into_iter().zip(latest).zip(values).filter(|(_, v)| !v.is_nil())
            {
                let version = value.text().strip_prefix(&format!("{key}/")).and_then(|n| n.parse().ok());
                let version: u64 = version.unwrap_or_else(|| panic!("{value:?} is not a value of key {key}"));
                if version < latest {
                    self.keys[key].late_reads.lock().unwrap().push((version, latest));
                }
                self.values_read.fetch_add(1, SeqCst);
            }
        }
    }

    /// An increment that is dropped or sent twice shows in the total.
    fn count(&self) {
        let mut caller = Caller::new(self, "counter".to_owned());
        while !self.stopped.load(SeqCst) {
            let tally =
                if caller.call("INCR cache:count").is_some() { &self.counted } else { &self.maybe_counted };
            tally.fetch_add(1, SeqCst);
        }
    }
}

/// Sends each command to any sidecar, with an `ECHO` that nobody else sends.
struct Caller {
    name: String,
    calls: u64,
    dice: StdRng,
    connections: [(u16, Option<Client>); 3],
}

impl Caller {
    fn new(run: &Run, name: String) -> Self {
        Self { dice: dice(&name), name, calls: 0, connections: run.ports.map(|port| (port, None)) }
    }

    /// `None` if the command failed or went unanswered.
    fn call(&mut self, command: &str) -> Option<Reply> {
        self.calls += 1;
        let mark = format!("{} {}", self.name, self.calls);
        let (port, slot) = &mut self.connections[self.dice.random_range(0..3)];
        let mut client = slot.take().or_else(|| Client::try_connect(*port).ok())?;
        client.try_write(&[["ECHO", &mark].encode(), command.encode()].concat()).ok()?;
        let mut next = || {
            let reply = client.try_read();
            assert!(!reply.as_ref().is_err_and(|e| e.kind() == ErrorKind::TimedOut), "{command} hangs");
            reply.ok()
        };
        let (echo, reply) = (next()?, next()?);
        assert!(echo.is_error() || echo == mark, "{mark} was answered with {echo:?}");
        *slot = Some(client);
        (!reply.is_error()).then_some(reply)
    }
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
