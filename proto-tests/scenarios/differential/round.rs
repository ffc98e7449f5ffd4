//! A few keys, the state that they start in, and what two clients then do to them.

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use super::Trial;
use crate::support::{Word, words};

pub type Args = Vec<Vec<u8>>;

/// Also the stale window that `stale = "auto"` gives these values.
pub const BRIEF_TTL_MS: u64 = 2000;

pub struct Vocabulary {
    names: &'static [&'static str],
    databases: u8,
    has_large_transactions: bool,
    templates: Vec<Vec<Word>>,
    values: Vec<Vec<u8>>,
    dump: Vec<u8>,
}

impl Vocabulary {
    pub(super) fn new(trial: &Trial, values: Vec<Vec<u8>>, dump: Vec<u8>) -> Self {
        let templates =
            trial.commands.iter().flat_map(|list| list.split(';')).map(|line| words(line.trim(), b""));
        let &Trial { keys: names, databases, has_large_transactions, .. } = trial;
        Self { names, databases, has_large_transactions, templates: templates.collect(), values, dump }
    }
}

#[derive(Default)]
pub struct Round {
    pub db: u8,
    pub setup: Vec<Args>,
    /// Keys and values that will have expired by the time of the batches.
    pub expired: Vec<(Vec<u8>, Vec<u8>)>,
    /// Which client sends each, in one write.
    pub batches: Vec<(usize, Vec<Args>)>,
}

impl Round {
    pub fn roll(number: u64, vocabulary: &Vocabulary, dice: &mut StdRng) -> Self {
        let keys: Vec<_> = vocabulary.names.iter().map(|name| format!("{name}:{{{number}}}")).collect();
        let mut round = Self { db: dice.random_range(0..vocabulary.databases), ..Self::default() };
        let mut author = Author { vocabulary, keys: &keys, dice };
        let select = author.line(&format!("SELECT {}", round.db));
        round.setup.push(select.clone());
        keys.iter().for_each(|key| round.prepare(key, &mut author));
        round.batches.extend([0, 1].map(|client| (client, vec![select.clone()])));
        (0..10).for_each(|_| round.act(&mut author));
        let inspection = keys.iter().flat_map(|key| [format!("PTTL {key}"), format!("GET {key}")]);
        round
            .batches
            .push((0, [select].into_iter().chain(inspection.map(|line| author.line(&line))).collect()));
        round
    }

    fn prepare(&mut self, key: &str, author: &mut Author) {
        // With the default `stale`, only a value that answers a miss gets a window.
        if author.dice.random_bool(0.5) {
            self.setup.push(author.line(&format!("GET {key}")));
        }
        match author.dice.random_range(0..5) {
            0 => {}
            1 | 2 => self.setup.push(author.line(&format!("SETEX {key} s v"))),
            _ => {
                let write = author.line(&format!("PSETEX {key} {BRIEF_TTL_MS} v"));
                if key.starts_with("cache:") {
                    self.expired.push((key.into(), write[3].clone()));
                }
                self.setup.push(write);
            }
        }
    }

    fn act(&mut self, author: &mut Author) {
        let client = author.dice.random_range(0..2);
        let batch = match author.dice.random_range(0..20) {
            0 => vec![author.line("SELECT db")],
            1..=3 => author.transaction(),
            4 | 5 => {
                self.batches.push((client, [vec![author.line("WATCH k k")], author.commands(2)].concat()));
                self.batches.push((1 - client, author.commands(1)));
                author.transaction()
            }
            6..=8 => vec![author.line("MGET k k"), author.line("GET k")],
            9 => author.on_one_key(&["GET k", "EXPIRE k s", "PTTL k", "GETEX k EX s", "TTL k"]),
            10 => author.on_one_key(&["MULTI", "TTL k", "GET k", "EXEC"]),
            11 => author.on_one_key(&["PTTL k", "GET k", "EXISTS k"]),
            12 => author.on_one_key(&["HMGET k field other", "HGET k field", "TTL k"]),
            13 => author.on_one_key(&["MULTI", "HGETALL k", "TYPE k", "EXEC"]),
            _ => author.commands(5),
        };
        self.batches.push((client, batch));
    }
}

struct Author<'a> {
    vocabulary: &'a Vocabulary,
    keys: &'a [String],
    dice: &'a mut StdRng,
}

impl Author<'_> {
    fn transaction(&mut self) -> Vec<Args> {
        let end = if self.dice.random_bool(0.9) { "EXEC" } else { "DISCARD" };
        let (padding, most) = if self.vocabulary.has_large_transactions { (64, 20) } else { (0, 4) };
        let padding = vec![self.line("PERSIST cache:padding"); padding];
        [vec![self.line("MULTI")], padding, self.commands(most), vec![self.line(end)]].concat()
    }

    fn on_one_key(&mut self, templates: &[&str]) -> Vec<Args> {
        let key = format!(" {}", self.keys.choose(self.dice).unwrap());
        templates.iter().map(|template| self.line(&template.replace(" k", &key))).collect()
    }

    fn commands(&mut self, most: usize) -> Vec<Args> {
        let (templates, count) = (&self.vocabulary.templates, self.dice.random_range(1..=most));
        let command = |_| {
            let template = templates.choose(self.dice).unwrap();
            self.fill(template)
        };
        (0..count).map(command).collect()
    }

    fn line(&mut self, template: &str) -> Args {
        self.fill(&words(template, b""))
    }

    fn fill(&mut self, template: &[Word]) -> Args {
        template.iter().map(|word| self.argument(word)).collect()
    }

    fn argument(&mut self, word: &Word) -> Vec<u8> {
        let seconds = 1000 * self.dice.random_range(1..100_000_i64);
        let number = match word.bare() {
            Some("k") => return self.keys.choose(self.dice).unwrap().clone().into(),
            Some("v") => return self.vocabulary.values.choose(self.dice).unwrap().clone(),
            Some("dump") => return self.vocabulary.dump.clone(),
            Some("n") => self.dice.random_range(-3..12),
            Some("db") => self.dice.random_range(0..self.vocabulary.databases).into(),
            Some("s") => seconds,
            Some("ms") => seconds * 1000,
            Some("at") => 4_000_000_000 + seconds,
            Some("msat") => (4_000_000_000 + seconds) * 1000,
            _ => return word.bytes.clone(),
        };
        number.to_string().into()
    }
}
