//! Follows each key's reads and writes for a while, and sums them up by shape.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use regex::bytes::Regex;

use super::{
    frameworks::Frameworks,
    key_history::{Event, KeyHistory},
    names::Namer,
    safety::Safety,
    sample::{Sample, Shape},
};
use crate::{
    command::{Class, Command, Condition, Expiry, HashOp, Set},
    protect::{
        coordinator::Library,
        recent::{KeyId, KeyMap},
        rules::RuleSet,
        words::sensitive_word,
    },
    resp::reply,
};

pub(super) const MAX_SHAPES: usize = 1024;
pub(super) const MAX_KEYS: usize = 50_000;
/// Once half of the room is taken, the rest is kept for shapes with fewer keys than this.
const FAIR_SHARE: u64 = 200;
/// The room for queries is shared out among shapes as the room for keys is.
const MAX_QUERIES: usize = 50_000;
/// The replies to one pipeline come within this long.
const TOGETHER: Duration = Duration::from_millis(1);
const PICKLE: u8 = 0x80;
static TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i-u)(^|[^a-z])(tags?|zc:ti):").expect("a valid pattern"));

/// A command, and the reply that its client got.
pub struct Exchange<'a> {
    pub command: &'a Command,
    pub reply: &'a [u8],
    pub db: u32,
    pub connection: u64,
    pub library: Library,
    /// Whether the command is a read that a rule could have held.
    pub may_be_held: bool,
    pub now: Instant,
}

/// A shape's database and name, and any sensitive word in its keys.
type Label = (u32, Vec<u8>, Option<&'static str>);

pub struct Sampler {
    began: Instant,
    namer: Namer,
    frameworks: Frameworks,
    positions: foldhash::HashMap<Label, usize>,
    shapes: Vec<Shape>,
    histories: KeyMap<KeyHistory>,
    queries: usize,
    unlisted: u64,
    pattern_searches: u64,
    /// The subject, connection and time of the latest `HMGET`.
    last_hmget: Option<(KeyId, u64, Instant)>,
}

impl Sampler {
    pub fn new(now: Instant) -> Self {
        Self {
            began: now,
            namer: Namer::default(),
            frameworks: Frameworks::new(),
            positions: Default::default(),
            shapes: Vec::new(),
            histories: KeyMap::default(),
            queries: 0,
            unlisted: 0,
            pattern_searches: 0,
            last_hmget: None,
        }
    }

    pub fn observe(&mut self, exchange: &Exchange, rules: &RuleSet, id_of: impl Fn(&[u8]) -> KeyId) {
        let Exchange { command, reply, db, connection, library, may_be_held, now } = *exchange;
        if reply::is_error(reply) || self.continues_a_read(exchange, &id_of) {
            return;
        }
        self.pattern_searches += u64::from(is_pattern_search(command));
        let is_tagging = (command.is("sadd") || command.is("zadd"))
            && (TAG.is_match(command.key())
                || self.histories.contains_key(&id_of(command.request.arg(command.request.arity() - 1))));
        let elements = reply::elements(reply).filter(|_| command.class == Class::MGet);
        let (mut elements, mut values) = (elements.into_iter().flatten(), command.stored_values());
        for key in command.keys() {
            let (frame, value) = (elements.next().unwrap_or(reply), values.next().unwrap_or_default().1);
            let id =
                id_field(command).map_or_else(|| id_of(key), |field| id_of(&[key, b" ", field].concat()));
            let mut event = event_of(command, value, frame);
            let known = self.histories.get(&id).map(|history| history.shape);
            let Some(position) = known.or_else(|| self.add_key(db, key, id, rules)) else {
                self.unlisted += 1;
                continue;
            };
            let shape = &mut self.shapes[position];
            count(shape, command, event);
            shape.counts.taggings += u64::from(is_tagging);
            if let Event::Read { is_hit: false, is_listed, .. } = &mut event {
                let room =
                    if (shape.queries.len() as u64) < FAIR_SHARE { MAX_QUERIES } else { MAX_QUERIES / 2 };
                *is_listed = may_be_held && self.queries < room && self.histories.contains_key(&id);
                self.queries += usize::from(*is_listed);
                shape.counts.unprotected_misses += u64::from(!may_be_held);
                shape.counts.unlisted_misses += u64::from(may_be_held && !*is_listed);
                library.name().clone_into(&mut shape.library);
            }
            if let Some(preset) = self.frameworks.by_command(db, key, command, value) {
                shape.preset = Some(preset);
            }
            match self.histories.get_mut(&id) {
                Some(history) => history.follow(event, connection, now - self.began, shape),
                None => shape.counts.unfollowed += 1,
            }
        }
    }

    /// An `HGET` just behind an `HMGET` of its hash is the same caller's, and makes no second query.
    fn continues_a_read(&mut self, exchange: &Exchange, id_of: impl Fn(&[u8]) -> KeyId) -> bool {
        let Exchange { command, connection, now, .. } = *exchange;
        let this = command.is("hmget").then(|| (id_of(command.key()), connection, now));
        std::mem::replace(&mut self.last_hmget, this).is_some_and(|(id, by, at)| {
            command.is("hget") && (id, by) == (id_of(command.key()), connection) && now < at + TOGETHER
        })
    }

    /// Finds a new key's shape, and starts its history if there is room.
    fn add_key(&mut self, db: u32, key: &[u8], id: KeyId, rules: &RuleSet) -> Option<usize> {
        let label = (db, self.namer.name(key), sensitive_word(key));
        let position = match self.positions.get(&label) {
            Some(&position) => position,
            None if self.shapes.len() >= MAX_SHAPES => return None,
            None => {
                let (name, word) = (label.1.clone(), label.2.map(String::from));
                self.shapes.push(Shape { db, name, word, ..Shape::default() });
                *self.positions.entry(label).or_insert(self.shapes.len() - 1)
            }
        };
        let shape = &mut self.shapes[position];
        if self.histories.len() < if shape.counts.keys < FAIR_SHARE { MAX_KEYS } else { MAX_KEYS / 2 } {
            self.histories.insert(id, KeyHistory::new(position, self.histories.len() as u64));
            shape.counts.keys += 1;
            shape.preset = shape.preset.take().or_else(|| self.frameworks.by_name(db, key));
            shape.rule = shape.rule.take().or_else(|| rules.find(db, key).map(|rule| rule.name.clone()));
        }
        Some(position)
    }

    pub fn finish(mut self, now: Instant) -> Sample {
        let (length, homes) = (now - self.began, self.gather_early_slugs());
        let mut expiries = foldhash::HashMap::<_, u64>::default();
        for history in self.histories.values() {
            let shape = &mut self.shapes[homes[history.shape]];
            history.conclude(length, shape);
            if let Some(second) = history.expiry_second {
                let together = expiries.entry((homes[history.shape], second)).or_default();
                *together += 1;
                shape.expiring_together = shape.expiring_together.max(*together);
            }
        }
        let (mut shapes, length_ms) = (self.shapes, length.as_millis() as u64);
        shapes.retain(|shape| shape.counts.commands > 0);
        shapes.sort_by_key(|shape| std::cmp::Reverse((shape.counts.reads, shape.counts.commands)));
        Sample {
            version: Sample::VERSION,
            length_ms,
            shapes,
            unlisted: self.unlisted,
            pattern_searches: self.pattern_searches,
            rules: Vec::new(),
        }
    }

    /// Merges the first few slugs, which passed for shapes of their own, into their common shape. Returns the
    /// position that now holds each shape's figures.
    fn gather_early_slugs(&mut self) -> Vec<usize> {
        let mut homes: Vec<_> = (0..self.shapes.len()).collect();
        let family =
            |(db, name, word): &Label| self.positions.get(&(*db, self.namer.with_hindsight(name), *word));
        for (label, &position) in &self.positions {
            let shape = &self.shapes[position];
            let is_stray = shape.counts.keys == 1 && !matches!(Safety::of(shape), Safety::Unsafe(_));
            if let Some(&home) = family(label).filter(|&&home| is_stray && home != position) {
                homes[position] = home;
            }
        }
        for position in 0..homes.len() {
            let home = homes[position];
            if home != position && homes[home] == home {
                let stray = std::mem::take(&mut self.shapes[position]);
                self.shapes[home].absorb(stray);
            } else {
                homes[position] = position;
            }
        }
        homes
    }
}

fn is_pattern_search(command: &Command) -> bool {
    command.is("keys")
        || command.is("scan") && (2..command.request.arity()).any(|at| command.request.arg_is(at, "match"))
}

/// Returns the command's field if it is an id, and not a name such as `data`. Such a hash is a whole cache.
fn id_field(command: &Command) -> Option<&[u8]> {
    let mut fields = command.fields();
    let is_an_id = |field: &&[u8]| !field.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'_');
    fields.next().filter(|field| is_an_id(field) && fields.next().is_none())
}

fn event_of<'a>(command: &'a Command, value: &'a [u8], frame: &[u8]) -> Event<'a> {
    match command.class {
        Class::Get | Class::MGet | Class::GetEx => {
            Event::Read { is_hit: !reply::is_nil(frame), is_listed: false, is_of_a_string: true }
        }
        Class::Hash(HashOp::Lookup) => {
            let is_empty =
                frame == b"%0\r\n" || reply::elements(frame).is_some_and(|mut all| all.all(reply::is_nil));
            Event::Read {
                is_hit: !is_empty && !reply::is_nil(frame),
                is_listed: false,
                is_of_a_string: false,
            }
        }
        Class::Hash(op @ (HashOp::Store | HashOp::Add)) => {
            // The longest value is taken for the cached one. The others are likely to be dates and flags.
            let longest = command.request.args_from(3).step_by(2).max_by_key(|value| value.len());
            Event::Write { value: longest.unwrap_or_default(), if_absent: op == HashOp::Add, ttl_ms: None }
        }
        Class::Set(form) => Set::parse(form, &command.request).map_or(Event::Other, |set| Event::Write {
            value,
            if_absent: set.condition == Condition::IfAbsent,
            ttl_ms: if let Expiry::AfterMs(ms) = set.expiry { Some(ms) } else { None },
        }),
        Class::MSet | Class::MSetNx => {
            Event::Write { value, if_absent: command.class == Class::MSetNx, ttl_ms: None }
        }
        Class::Expire(_) => Event::Expire(command.sliding_ttl_ms()),
        Class::Delete | Class::Hash(HashOp::Delete) => Event::Delete,
        _ => Event::Other,
    }
}

/// Counts what a command shows by itself, with no regard to those before it.
fn count(shape: &mut Shape, command: &Command, event: Event) {
    let (counts, name) = (&mut shape.counts, command.request.arg(0));
    let is_for_queues = || {
        matches!(name.first().map(u8::to_ascii_lowercase), Some(b'l' | b'r' | b'x'))
            || ["zpopmin", "zpopmax", "zmpop", "spop"].iter().any(|pop| command.is(pop))
    };
    counts.commands += 1;
    match (event, command.class) {
        (Event::Read { is_hit, .. }, class) => {
            counts.reads += 1;
            counts.hits += u64::from(is_hit);
            counts.mget_reads += u64::from(class == Class::MGet);
            counts.sliding_hits += u64::from(class == Class::GetEx && is_hit);
            counts.sliding_misses += u64::from(class == Class::GetEx && !is_hit);
        }
        _ if command.is("getdel") || command.is("getset") => counts.takes += 1,
        (Event::Write { value, ttl_ms, .. }, _) => {
            counts.writes += 1;
            counts.numbers += u64::from(is_number_or_boolean(value));
            counts.pickles += u64::from(value.first() == Some(&PICKLE));
            ttl_ms.inspect(|&ms| shape.note_ttl(ms));
        }
        (Event::Delete, _) => counts.deletes += 1,
        (_, Class::Numeric) => counts.increments += 1,
        (_, Class::Script) => counts.script_calls += 1,
        (_, Class::Blocking) => counts.queue_commands += 1,
        (_, Class::Typed) if is_for_queues() => counts.queue_commands += 1,
        (_, Class::Typed | Class::Bytes) => counts.structure_commands += 1,
        _ => {}
    }
}

/// Whether the value is a number or a boolean, either bare or as JSON, PHP or a pickle encodes it. A string
/// of digits counts too, since a one-time code is one.
fn is_number_or_boolean(value: &[u8]) -> bool {
    static FORMS: LazyLock<Regex> = LazyLock::new(|| {
        let number = r#"(\x80.\x95.{8}\x8c.|s:\d+:"|[bid]:|")?[-+]?\d[\d.]*(\x94\.|"?;?)"#;
        Regex::new(&format!(r"(?s-u)^({number}|\x80.[\x88\x89]\.|(?i:true|false))$"))
            .expect("a valid pattern")
    });
    value.len() <= 40 && FORMS.is_match(value)
}
