//! Random commands give the same bytes through snowshed as on plain Redis, apart from what protection changes.
//!
//! `SEED=7 ROUNDS=5000` tries other and longer runs.

mod commands;
mod excuses;
mod round;

use std::{thread, time::Duration};

use self::{
    commands::{MISTAKES, NEWER, OTHER_TYPES, PARTS_OF_VALUES, SCRIPTS, WHOLE_VALUES},
    excuses::Excuses,
    round::{Args, BRIEF_TTL_MS, Round, Vocabulary},
};
use crate::support::{Client, Cluster, Command, Port, Redis, Reply, Sidecar, dice, from_env, until};

/// Ends a `BLPOP` within 2 ms of its timeout, and lists a hash's fields in the order of their writes.
const PREDICTABLE: &str = "--hz 500 --hash-max-ziplist-value 100000";

struct Trial {
    protocol: u8,
    settings: &'static str,
    keys: &'static [&'static str],
    commands: &'static [&'static str],
    databases: u8,
    /// Transactions start with enough scripts that the rest of them is kept until `EXEC`.
    has_large_transactions: bool,
    values: fn(&Sidecar, &Redis) -> Vec<Vec<u8>>,
}

const TRIAL: Trial = Trial {
    protocol: 2,
    settings: "stale=600s",
    keys: &["plain", "cache:a", "cache:b", "cache:c", "cache:d"],
    commands: &[WHOLE_VALUES, PARTS_OF_VALUES, OTHER_TYPES, SCRIPTS, NEWER, MISTAKES],
    databases: 3,
    has_large_transactions: false,
    values: ordinary_values,
};

#[test]
fn resp2_with_stale_set() {
    TRIAL.on_one_server();
}

#[test]
fn resp3_with_stale_set() {
    Trial { protocol: 3, ..TRIAL }.on_one_server();
}

#[test]
fn resp2_with_the_default_stale() {
    Trial { settings: "", ..TRIAL }.on_one_server();
}

#[test]
fn resp3_with_the_default_stale() {
    Trial { protocol: 3, settings: "", ..TRIAL }.on_one_server();
}

#[test]
fn protected_values_that_look_like_envelopes() {
    Trial { keys: &TRIAL.keys[1..], commands: &[WHOLE_VALUES], values: like_envelopes, ..TRIAL }
        .on_one_server();
}

#[test]
fn large_transactions() {
    Trial { commands: &TRIAL.commands[..4], has_large_transactions: true, ..TRIAL }.on_one_server();
}

#[test]
fn large_transactions_on_values_that_look_like_envelopes() {
    let (keys, commands) = (&TRIAL.keys[1..], &[WHOLE_VALUES, "APPEND k v; APPEND k v"]);
    Trial { keys, commands, values: like_envelopes, has_large_transactions: true, ..TRIAL }.on_one_server();
}

/// A transaction's mistakes are left out: in a Cluster they are reported by `EXEC`, not as they are queued.
#[test]
fn on_a_cluster() {
    let (bus, cluster) = (Port::reserve(), Cluster::start());
    let plain = Redis::with(&format!("{PREDICTABLE} --cluster-enabled yes --cluster-port {bus}"));
    plain.client().ok("CLUSTER ADDSLOTSRANGE 0 16383");
    until("a cluster of one", || plain.client().call("CLUSTER INFO").text().contains("cluster_state:ok"));
    for setting in ["hz 500", "hash-max-ziplist-value 100000"] {
        cluster.nodes.iter().for_each(|node| node.client().ok(format!("CONFIG SET {setting}")));
    }
    let trial = Trial { commands: &TRIAL.commands[..4], databases: 1, ..TRIAL };
    trial.compare(&plain, &cluster.nodes[0], cluster.url());
}

fn ordinary_values(_: &Sidecar, _: &Redis) -> Vec<Vec<u8>> {
    [&b"row"[..], b"another row", b"", b"41", b"-7", b"1.5", b"\0\xff\r\n", &[b'x'; 300]]
        .map(Vec::from)
        .into()
}

fn like_envelopes(sidecar: &Sidecar, redis: &Redis) -> Vec<Vec<u8>> {
    let envelope = |write: &str| {
        sidecar.client().ok(write);
        redis.client().call("GET cache:sample").bytes().to_vec()
    };
    let (fresh, expired) = (envelope("SETEX cache:sample 600 in"), envelope("PSETEX cache:sample 1 in"));
    let garbled = [&fresh[..8], &[0xff; 60]].concat();
    vec![b"row".to_vec(), fresh[..8].to_vec(), garbled, fresh, expired]
}

impl Trial {
    fn on_one_server(&self) {
        let (plain, upstream) = (Redis::with(PREDICTABLE), Redis::with(PREDICTABLE));
        self.compare(&plain, &upstream, upstream.url());
    }

    fn compare(&self, plain: &Redis, upstream: &Redis, url: String) {
        let Self { protocol, settings, .. } = self;
        let sidecar = Sidecar::to(url)
            .set("max_fills=off")
            .rule(&format!("cache:* jitter=0% wait=0s lease=60s {settings}"))
            .start();
        let mut pairs = [(); 2].map(|()| Pair { plain: plain.client(), proxied: sidecar.client(), db: 0 });
        for pair in &mut pairs {
            pair.plain.call(format!("HELLO {protocol}"));
            pair.proxied.call(format!("HELLO {protocol}"));
        }

        let dump = plain.client().pipeline(["SET sample restored", "DUMP sample"])[1].bytes().to_vec();
        let vocabulary = Vocabulary::new(self, (self.values)(&sidecar, upstream), dump);
        let mut dice = dice(&format!("{protocol} {settings}"));
        let rounds: Vec<_> =
            (0..from_env("ROUNDS", 150)).map(|number| Round::roll(number, &vocabulary, &mut dice)).collect();

        // Each round has keys of its own, so that one wait lets the brief values of all of them expire.
        for round in &rounds {
            pairs[0].run(&round.setup, &mut Excuses::default(), &mut Vec::new());
        }
        pairs[0].proxied.ok(format!("PSETEX cache:last {BRIEF_TTL_MS} row"));
        thread::sleep(Duration::from_millis(BRIEF_TTL_MS + 20));
        until("the brief values to expire", || pairs[0].proxied.call("EXISTS cache:last") == 0);

        for round in &rounds {
            let mut excuses = Excuses::new(round.db, round.expired.clone());
            let mut story: Vec<_> = round.setup.iter().map(|args| format!("setup: {}", show(args))).collect();
            for (client, batch) in &round.batches {
                story.push(format!("client {client}:"));
                pairs[*client].run(batch, &mut excuses, &mut story);
            }
        }
        assert!(settings.is_empty() || sidecar.stat("stale_served") > 0, "no expired envelope was met");
    }
}

/// One client, connected both ways.
struct Pair {
    plain: Client,
    proxied: Client,
    db: u8,
}

impl Pair {
    fn run(&mut self, batch: &[Args], excuses: &mut Excuses, story: &mut Vec<String>) {
        let frames: Vec<u8> = batch.iter().flat_map(Command::encode).collect();
        self.plain.write(&frames);
        self.proxied.write(&frames);
        let mut queued = Vec::new();
        for (position, args) in batch.iter().enumerate() {
            let ((expected, expected_bytes), (got, got_bytes)) =
                (self.plain.read_exactly(), self.proxied.read_exactly());
            story.push(format!("  {} => {got:?}", show(args)));
            let same = expected_bytes == got_bytes
                || match (&args[0][..], &expected, &got) {
                    (b"EXEC", Reply::Array(expected), Reply::Array(got)) => {
                        let alike = |((args, a), b)| a == b || same_deadline(args, a, b);
                        expected.len() == got.len()
                            && queued.iter().copied().zip(expected).zip(got).all(alike)
                    }
                    _ => same_deadline(args, &expected, &got),
                };
            let later = &batch[position + 1..];
            let excused = excuses.observe(self.db, args, later, &expected, &got);
            let rest = || later.iter().map(show).collect::<Vec<_>>().join("\n  ");
            assert!(
                same || excused,
                "{}\nbut Redis says {expected:?}; sent with it:\n  {}",
                story.join("\n"),
                rest()
            );
            match &args[0][..] {
                b"SELECT" => self.db = args[1][0] - b'0',
                b"MULTI" => queued.clear(),
                _ if expected == "QUEUED" => queued.push(args),
                _ => {}
            }
        }
    }
}

/// The two servers ran the command at different moments. Distinct TTLs are at least 1,000 s apart.
fn same_deadline(args: &Args, expected: &Reply, got: &Reply) -> bool {
    let slack = match &args[0][..] {
        b"TTL" | b"EXPIRETIME" => 100,
        b"PTTL" | b"PEXPIRETIME" => 100_000,
        _ => return false,
    };
    matches!((expected, got), (&Reply::Int(a @ 0..), &Reply::Int(b @ 0..)) if (a - b).abs() < slack)
}

fn show(args: &Args) -> String {
    let words = args.iter().map(|word| format!("\"{}\"", word[..word.len().min(50)].escape_ascii()));
    words.collect::<Vec<_>>().join(" ")
}
