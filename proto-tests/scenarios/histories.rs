//! Callers fill, update and delete the same few keys through three sidecars, and every reply is checked
//! against the order of their commands.
//!
//! `SEED=7 ROUNDS=200` tries other and more rounds. The seed fixes each caller's choices, and the scheduler
//! interleaves them. No check depends on how long anything takes.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, sleep},
    time::Duration,
};

use rand::{RngExt, rngs::StdRng};

use crate::support::{Client, Cluster, Command, Redis, Reply, Sidecar, dice, eventually, from_env, together};

const CALLERS: usize = 8;
const STEPS: usize = 12;
const FENCED: &str = "fence=true lease=60s wait=100ms";

#[test]
fn under_a_bare_rule() {
    let redis = Redis::start();
    run(&redis.url(), "");
}

#[test]
fn with_envelopes() {
    let redis = Redis::start();
    run(&redis.url(), "stale=60s");
}

#[test]
fn with_the_fence() {
    let redis = Redis::start();
    run(&redis.url(), FENCED);
}

#[test]
fn with_the_fence_and_envelopes_on_a_cluster() {
    let cluster = Cluster::start();
    run(&cluster.url(), &format!("{FENCED} stale=60s"));
}

fn run(upstream: &str, settings: &str) {
    let fleet =
        [(); 3].map(|()| Sidecar::to(upstream).rule(&format!("cache:* reload=true {settings}")).start());
    let (unprotected, has_fence) = (Sidecar::to(upstream).start(), settings.contains("fence"));
    let mut values_read = 0;
    for number in 0..from_env("ROUNDS", 12) {
        let round = Round::new(number);
        let caller = |name: usize| Caller {
            round: &round,
            dice: dice(&format!("{number} {name}")),
            connections: fleet.each_ref().map(Sidecar::client),
            current: 0,
        };
        caller(CALLERS).store(&round.state, 0);
        thread::scope(|scope| {
            scope.spawn(|| stall(&fleet, &mut dice(&number.to_string())));
            together((0..CALLERS).map(caller), |mut caller| (0..STEPS).for_each(|_| caller.step()));
        });

        // The last word is Redis's own, since a write may be lost with no reader left to notice.
        let connections = [(); 3].map(|()| unprotected.client());
        let mut witness = Caller { connections, ..caller(CALLERS) };
        for key in &round.rows {
            eventually(|| match witness.get(key).map(|value| version_in(&value)) {
                Some(cached) if has_fence && !key.has_failed_fill.load(SeqCst) && cached != key.version() => {
                    Err(format!("{} keeps an outdated row:\n{}", key.name, key.history()))
                }
                _ => Ok(()),
            });
            values_read += key.check(!has_fence);
        }
        witness.get(&round.state);
        witness.get_field(&round.hash, "HGET");
        values_read += round.state.check(true) + round.hash.check(true) + round.mixed.check(false);
    }
    assert!(values_read > 100, "only {values_read} reads found a value");
    assert_eq!(fleet.iter().any(|sidecar| sidecar.stat("fills_fenced") > 0), has_fence);
    assert!(fleet.iter().any(|sidecar| sidecar.stat("reads_held") > 0), "no read was held");
}

/// A sidecar that has been stopped for a moment finds many requests, replies and timers waiting at once.
fn stall(fleet: &[Sidecar], dice: &mut StdRng) {
    for sidecar in fleet {
        sleep(Duration::from_millis(dice.random_range(0..30)));
        sidecar.freeze();
        sleep(Duration::from_millis(dice.random_range(0..120)));
        sidecar.thaw();
    }
}

/// Each round has keys of its own, so that it begins with a stampede and can be judged once it is quiet.
struct Round {
    clock: AtomicU64,
    /// Copies of database rows.
    rows: [Key; 2],
    /// A string that is written at the start and never deleted, so that even the fence has no excuse.
    state: Key,
    hash: Key,
    /// A key that keeps changing its type.
    mixed: Key,
}

impl Round {
    fn new(number: u64) -> Self {
        let key = |kind: &str| Key { name: format!("cache:{kind}:{number}"), ..Key::default() };
        let rows = [key("post"), key("user")];
        Self { clock: AtomicU64::new(1), rows, state: key("menu"), hash: key("hash"), mixed: key("mixed") }
    }

    fn now(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }
}

#[derive(Default)]
struct Key {
    name: String,
    /// An updater keeps the row locked until it has told the cache.
    row: Mutex<()>,
    /// The version of the row in the database.
    version: AtomicU64,
    /// The fence counts nils and writes, so it can take an update for the fill that never came.
    has_failed_fill: AtomicBool,
    writes: Mutex<Vec<Operation>>,
    reads: Mutex<Vec<Operation>>,
}

/// What was written or read between two ticks of the round's clock. A delete writes no value.
#[derive(Clone, Debug, Default)]
struct Operation {
    sent: u64,
    answered: u64,
    value: Option<String>,
    description: String,
}

impl Key {
    fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Every read must return what some write left, unless another write came wholly between the two.
    /// Returns how many reads found a value.
    fn check(&self, must_keep_writes: bool) -> usize {
        let mut writes = self.writes.lock().unwrap().clone();
        // The key is absent at first.
        writes.push(Operation::default());
        let reads = self.reads.lock().unwrap().clone();
        for read in reads.iter().filter(|read| read.value.is_some() || must_keep_writes) {
            let is_replaced = |write: &Operation| {
                writes.iter().any(|later| write.answered < later.sent && later.answered < read.sent)
            };
            let is_source =
                |write| !is_replaced(write) && write.value == read.value && write.sent < read.answered;
            let fault = if read.value.is_some() { "a replaced value came back" } else { "a write was lost" };
            assert!(writes.iter().any(is_source), "{fault} at {read:?}:\n{}", self.history());
        }
        reads.iter().filter(|read| read.value.is_some()).count()
    }

    fn history(&self) -> String {
        let mut all = [&self.writes, &self.reads].map(|list| list.lock().unwrap().clone()).concat();
        all.sort_by_key(|operation| operation.sent);
        all.iter().map(|it| format!("{}..{} {}\n", it.sent, it.answered, it.description)).collect()
    }
}

/// A value is `row/<version>/<a number of its own>`, behind any envelope.
fn version_in(value: &str) -> u64 {
    value.split('/').nth(1).and_then(|version| version.parse().ok()).expect("a version")
}

fn value_in(reply: &Reply) -> Option<String> {
    let text = (!reply.is_nil()).then(|| reply.text())?;
    Some(text[text.rfind("row/").unwrap_or_else(|| panic!("nobody wrote {reply:?}"))..].to_owned())
}

struct Caller<'a> {
    round: &'a Round,
    dice: StdRng,
    connections: [Client; 3],
    /// A request stays on one sidecar, as an application's does.
    current: usize,
}

impl Caller<'_> {
    fn step(&mut self) {
        let Round { rows, state, hash, mixed, .. } = self.round;
        let row = &rows[self.dice.random_range(0..rows.len())];
        self.current = self.dice.random_range(0..self.connections.len());
        match self.dice.random_range(0..16) {
            0..4 if self.get(row).is_none() => self.fill(row),
            0..4 => {}
            4..6 => self.fetch_many(),
            6..9 => self.update(row),
            9 => self.store(state, 0),
            10 => drop(self.get(state)),
            11..14 => self.use_hash(hash),
            _ => self.use_any_type(mixed),
        }
    }

    /// Sends the commands in one write. A reply that never comes fails the test.
    fn send(&mut self, commands: &[String]) -> (Operation, Reply) {
        let sent = self.round.now();
        let client = &mut self.connections[self.current];
        client.write(&commands.iter().flat_map(Command::encode).collect::<Vec<_>>());
        let mut read =
            |command| client.try_read().unwrap_or_else(|why| panic!("{command} in {commands:?}: {why}"));
        let mut replies: Vec<_> = commands.iter().map(&mut read).collect();
        let description = format!("sidecar {}: {commands:?} => {replies:?}", self.current);
        let is_wrong_type = |reply: &Reply| reply.fails_with("WRONGTYPE") && commands[0].contains("mixed");
        assert!(replies.iter().all(|reply| !reply.is_error() || is_wrong_type(reply)), "{description}");
        (Operation { sent, answered: self.round.now(), value: None, description }, replies.pop().unwrap())
    }

    fn write(&mut self, key: &Key, value: Option<&str>, commands: &[String]) {
        let (operation, _) = self.send(commands);
        let mut writes = key.writes.lock().unwrap();
        // A reader may come between a pipeline's delete and its write.
        if commands.len() > 1 && commands[0].starts_with("DEL") {
            writes.push(operation.clone());
        }
        writes.push(Operation { value: value.map(str::to_owned), ..operation });
    }

    fn note_read(key: &Key, operation: &Operation, reply: &Reply) -> Option<String> {
        let value = (!reply.is_error()).then(|| value_in(reply))?;
        key.reads.lock().unwrap().push(Operation { value: value.clone(), ..operation.clone() });
        value
    }

    fn get(&mut self, key: &Key) -> Option<String> {
        let (operation, reply) = self.send(&[format!("GET {}", key.name)]);
        Self::note_read(key, &operation, &reply)
    }

    fn get_field(&mut self, key: &Key, command: &str) -> Option<String> {
        let field = if command == "HGETALL" { "" } else { "field" };
        let (operation, reply) = self.send(&[format!("{command} {} {field}", key.name)]);
        let reply =
            if let Reply::Array(items) = &reply { items.last().unwrap_or(&Reply::Nil) } else { &reply };
        Self::note_read(key, &operation, reply)
    }

    /// The `MGET` also names a hash, which is nil to it and is never filled.
    fn fetch_many(&mut self) {
        let Round { rows, hash, .. } = self.round;
        let (operation, reply) =
            self.send(&[format!("MGET {} {} {}", rows[0].name, rows[1].name, hash.name)]);
        assert!(reply.items()[2].is_nil());
        for (key, reply) in rows.iter().zip(reply.items()) {
            if Self::note_read(key, &operation, reply).is_none() {
                self.fill(key);
            }
        }
    }

    fn fill(&mut self, key: &Key) {
        let version = key.version();
        sleep(Duration::from_millis(self.dice.random_range(0..15)));
        if self.dice.random_bool(0.03) {
            key.has_failed_fill.store(true, SeqCst);
        } else {
            self.store(key, version);
        }
    }

    fn new_value(&self, version: u64) -> String {
        format!("row/{version}/{}", self.round.now())
    }

    fn store(&mut self, key: &Key, version: u64) {
        let (name, value) = (&key.name, self.new_value(version));
        let set = format!("SET {name} {value} EX 600");
        let commands = match self.dice.random_range(0..6) {
            0 => transaction([set]),
            1 => transaction([format!("DEL {name}"), set]),
            2 if *name != self.round.state.name => vec![format!("DEL {name}"), set],
            3 => vec![format!("MSET {name} {value}")],
            _ => vec![set],
        };
        self.write(key, Some(&value), &commands);
    }

    /// Changes the row, and then deletes its copy or writes it through.
    fn update(&mut self, key: &Key) {
        let _lock = key.row.lock().unwrap();
        let (name, version) = (&key.name, key.version.fetch_add(1, SeqCst) + 1);
        let value = self.new_value(version);
        let script = "\"return redis.call('set', KEYS[1], ARGV[1])\"";
        match self.dice.random_range(0..8) {
            0 => self.write(key, None, &[format!("DEL {name}")]),
            1 => self.write(key, None, &[format!("UNLINK cache:other {name}")]),
            2 => self.write(key, None, &transaction([format!("DEL {name}")])),
            3 => self.write(key, None, &[format!("GETDEL {name}")]),
            4 => self.write(key, Some(&value), &[format!("GETSET {name} {value}")]),
            5 => self.write(key, Some(&value), &[format!("EVAL {script} 1 {name} {value}")]),
            _ => self.store(key, version),
        }
    }

    fn use_hash(&mut self, key: &Key) {
        let (name, value) = (&key.name, self.new_value(0));
        let set = format!("HSET {name} field {value}");
        match self.dice.random_range(0..7) {
            0 => self.write(key, None, &[format!("DEL {name}")]),
            1 => self.write(key, None, &[format!("HDEL {name} field")]),
            2 => self.write(key, Some(&value), &transaction([set, format!("EXPIRE {name} 600")])),
            read => {
                if self.get_field(key, ["HGET", "HMGET", "HGETALL"][read % 3]).is_none() {
                    sleep(Duration::from_millis(self.dice.random_range(0..10)));
                    self.write(key, Some(&value), &[set]);
                }
            }
        }
    }

    /// Nobody fills this key after a miss.
    fn use_any_type(&mut self, key: &Key) {
        let (name, value) = (&key.name, self.new_value(0));
        let replace = |write: String| transaction([format!("DEL {name}"), write]);
        match self.dice.random_range(0..7) {
            0 => self.write(key, Some(&value), &replace(format!("HSET {name} field {value}"))),
            1 => self.write(key, None, &replace(format!("RPUSH {name} item"))),
            2 => self.store(key, 0),
            3 => drop(self.get(key)),
            4 => drop(self.get_field(key, "HGET")),
            5 => {
                let (operation, reply) = self.send(&[format!("MGET {name} {name}")]);
                reply.items().iter().for_each(|reply| drop(Self::note_read(key, &operation, reply)));
            }
            _ => self.write(key, None, &[format!("DEL {name}")]),
        }
    }
}

fn transaction<const N: usize>(commands: [String; N]) -> Vec<String> {
    ["MULTI".to_owned()].into_iter().chain(commands).chain(["EXEC".to_owned()]).collect()
}
