//! Random commands give the same bytes through snowshed as on plain Redis, apart from stale values.
//!
//! `SEED=7 ROUNDS=5000` tries other and longer runs.

mod commands;
mod round;

use std::{collections::HashSet, thread, time::Duration};

use self::{
    commands::{MISTAKES, NEWER, OTHER_TYPES, PARTS_OF_VALUES, SCRIPTS, WHOLE_VALUES},
    round::{Args, BRIEF_TTL_MS, Round, Vocabulary},
};
use crate::support::{Client, Command, Redis, Reply, Sidecar, dice, from_env, until};

/// Ends a `BLPOP` within 2 ms of its timeout.
const PROMPT: &str = "--hz 500";
const KEYS: &[&str] = &["plain", "cache:a", "cache:b", "cache:c", "cache:d"];
const EVERYTHING: &[&str] = &[WHOLE_VALUES, PARTS_OF_VALUES, OTHER_TYPES, SCRIPTS, NEWER, MISTAKES];

#[test]
fn resp2_with_stale_set() {
    compare(2, "stale=600s", KEYS, EVERYTHING, ordinary_values);
}

#[test]
fn resp3_with_stale_set() {
    compare(3, "stale=600s", KEYS, EVERYTHING, ordinary_values);
}

#[test]
fn resp2_with_the_default_stale() {
    compare(2, "", KEYS, EVERYTHING, ordinary_values);
}

#[test]
fn resp3_with_the_default_stale() {
    compare(3, "", KEYS, EVERYTHING, ordinary_values);
}

#[test]
fn values_that_look_like_envelopes() {
    compare(2, "stale=600s", &KEYS[1..], &[WHOLE_VALUES], |sidecar, redis| {
        let envelope = |write: &str| {
            sidecar.client().ok(write);
            redis.client().call("GET cache:sample").bytes().to_vec()
        };
        let (fresh, expired) = (envelope("SETEX cache:sample 600 in"), envelope("PSETEX cache:sample 1 in"));
        let garbled = [&fresh[..8], &[0xff; 60]].concat();
        vec![b"row".to_vec(), fresh[..8].to_vec(), garbled, fresh, expired]
    });
}

fn ordinary_values(_: &Sidecar, _: &Redis) -> Vec<Vec<u8>> {
    [&b"row"[..], b"another row", b"", b"41", b"-7", b"1.5", b"\0\xff\r\n", &[b'x'; 300]]
        .map(Vec::from)
        .into()
}

fn compare(
    protocol: u8,
    stale: &str,
    keys: &[&str],
    commands: &[&str],
    values: fn(&Sidecar, &Redis) -> Vec<Vec<u8>>,
) {
    let (plain, upstream) = (Redis::with(PROMPT), Redis::with(PROMPT));
    let sidecar = Sidecar::start(&upstream, &format!("cache:* jitter=0% wait=0s lease=60s {stale}"));
    let mut pairs = [(); 2].map(|()| Pair { plain: plain.client(), proxied: sidecar.client(), db: 0 });
    for pair in &mut pairs {
        pair.plain.call(format!("HELLO {protocol}"));
        pair.proxied.call(format!("HELLO {protocol}"));
    }

    let dump = plain.client().pipeline(["SET sample restored", "DUMP sample"])[1].bytes().to_vec();
    let vocabulary = Vocabulary::new(commands, values(&sidecar, &upstream), dump);
    let mut dice = dice(&format!("{protocol} {stale}"));
    let rounds: Vec<_> =
        (0..from_env("ROUNDS", 150)).map(|n| Round::roll(n, keys, &vocabulary, &mut dice)).collect();

    // Each round has keys of its own, so that one wait lets the brief values of all of them expire.
    for round in &rounds {
        pairs[0].run(&round.setup, &mut Excuses::default(), &mut Vec::new());
    }
    pairs[0].proxied.ok(format!("PSETEX cache:last {BRIEF_TTL_MS} row"));
    thread::sleep(Duration::from_millis(BRIEF_TTL_MS + 20));
    until("the brief values to expire", || pairs[0].proxied.call("EXISTS cache:last") == 0);

    for round in &rounds {
        let mut excuses = Excuses { db: round.db, expired: round.expired.clone(), ..Excuses::default() };
        let mut story: Vec<_> = round.setup.iter().map(|args| format!("setup: {}", show(args))).collect();
        for (client, batch) in &round.batches {
            story.push(format!("client {client}:"));
            pairs[*client].run(batch, &mut excuses, &mut story);
        }
    }
    assert!(stale.is_empty() || sidecar.stat("stale_served") > 0, "no expired envelope was met");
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
            let excused = excuses.observe(self.db, args, &expected, &got);
            let rest = || batch[position + 1..].iter().map(show).collect::<Vec<_>>().join("\n  ");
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

/// After one read was told nil, others may get an expired value, until it is deleted.
#[derive(Default)]
struct Excuses {
    db: u8,
    /// Keys of that database, each with the value that expired.
    expired: Vec<(Vec<u8>, Vec<u8>)>,
    told_nil: HashSet<Vec<u8>>,
}

impl Excuses {
    /// Whether stale values are all that sets the replies apart.
    fn observe(&mut self, db: u8, args: &Args, expected: &Reply, got: &Reply) -> bool {
        let keys = &args[1..];
        let (expected, got) = match (&args[0][..], expected, got) {
            _ if db != self.db => return false,
            (b"DEL" | b"UNLINK", Reply::Int(_), _) => {
                self.expired.retain(|(key, _)| !keys.contains(key));
                return false;
            }
            (b"GET", ..) => (std::slice::from_ref(expected), std::slice::from_ref(got)),
            (b"MGET", Reply::Array(a), Reply::Array(b)) if a.len() == b.len() => (&a[..], &b[..]),
            _ => return false,
        };
        let mut excused = expected != got;
        for ((key, expected), got) in keys.iter().zip(expected).zip(got) {
            let stale =
                matches!(got, Reply::Bulk(value) if self.expired.contains(&(key.clone(), value.clone())));
            excused &= expected == got || expected.is_nil() && stale && self.told_nil.contains(key);
            if got.is_nil() {
                self.told_nil.insert(key.clone());
            }
        }
        excused
    }
}

fn show(args: &Args) -> String {
    let words = args.iter().map(|word| format!("\"{}\"", word[..word.len().min(50)].escape_ascii()));
    words.collect::<Vec<_>>().join(" ")
}
