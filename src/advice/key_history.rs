//! Works out what each command on one key means, given those that came before it.

use std::{collections::VecDeque, time::Duration};

use super::sample::{Query, Shape};

/// Two commands on a key that are further apart than this are taken to be unrelated.
const RELATED_MS: u32 = 30_000;
/// A key that was read this soon before it expired would have been refreshed early.
const HOT_MS: u32 = 1000;
/// How many misses a write looks through for one of its own connection.
const MAX_SEARCHED: usize = 256;

#[derive(Clone, Copy)]
pub enum Event<'a> {
    Read {
        is_hit: bool,
        /// Whether a miss is to be listed among its shape's queries.
        is_listed: bool,
        /// Whether the read is of a string, the only kind of value that the replay takes to be refreshed
        /// early.
        is_of_a_string: bool,
    },
    Write {
        value: &'a [u8],
        if_absent: bool,
        ttl_ms: Option<u64>,
    },
    Expire(Option<u64>),
    Delete,
    /// Any other command, which is only counted.
    Other,
}

/// The last thing that happened to a key, apart from misses.
#[derive(Clone, Copy, Default, PartialEq)]
enum Last {
    #[default]
    Nothing,
    Hit,
    Write,
    /// An `EXPIRE` that follows such a write may be its second half.
    WriteWithoutTtl,
}

/// What has become of a key's latest miss.
#[derive(Clone, Copy, Default, PartialEq)]
enum Miss {
    #[default]
    Open,
    /// A read has had a value since: a stale one, or a fill through another sidecar.
    ServedSince,
    Filled,
}

/// What has happened to one key. Moments count from the start of the sample.
#[derive(Default)]
pub struct KeyHistory {
    /// The position of the key's shape in the sampler's list.
    pub shape: usize,
    key: u64,
    unanswered: Unanswered,
    /// Whether the key was being read until it expired.
    is_refresh: bool,
    missed_at: Duration,
    /// How many callers were told nil at `missed_at` or since, and have not written.
    open_nils: u32,
    miss: Miss,
    was_read_back: bool,
    hits: u32,
    last: Last,
    last_at_ms: u32,
    /// When the key was last written, and on which connection. The connection is `None` for a `SET NX`, which
    /// may be a lock that any connection releases.
    written: Option<(u32, Option<u64>)>,
    pub expiry_second: Option<u32>,
}

impl KeyHistory {
    pub fn new(shape: usize, key: u64) -> Self {
        Self { shape, key, ..Self::default() }
    }

    /// Adds to the shape's figures what is known only at the end of the sample.
    pub fn conclude(&self, at: Duration, shape: &mut Shape) {
        shape.hottest_key_hits = shape.hottest_key_hits.max(self.hits.into());
        if self.miss == Miss::Open && at >= self.missed_at + shape.grace() {
            shape.counts.unfilled += u64::from(self.open_nils);
        }
    }

    /// Takes in the key's next command, and counts what it shows.
    pub fn follow(&mut self, event: Event, connection: u64, at: Duration, shape: &mut Shape) {
        let at_ms = at.as_millis() as u32;
        let is_recent = |then_ms: u32| at_ms.saturating_sub(then_ms) < RELATED_MS;
        if !is_recent(self.missed_at.as_millis() as u32) {
            shape.counts.unfilled += if self.miss == Miss::Open { self.open_nils.into() } else { 0 };
            self.open_nils = 0;
            self.unanswered.forget();
        }
        match event {
            Event::Read { is_hit: true, .. } => {
                if self.miss == Miss::Open {
                    self.miss = Miss::ServedSince;
                }
                self.hits = self.hits.saturating_add(1);
                self.was_read_back |= self.written.is_some();
                (self.last, self.last_at_ms) = (Last::Hit, at_ms);
            }
            Event::Read { is_hit: false, is_listed, is_of_a_string } => {
                if self.open_nils == 0 || self.miss != Miss::Open {
                    (self.missed_at, self.open_nils, self.miss) = (at, 0, Miss::Open);
                    let has_expired = self.expiry_second.is_some_and(|second| second <= at_ms / 1000);
                    self.is_refresh = has_expired
                        && is_of_a_string
                        && self.last == Last::Hit
                        && at_ms.saturating_sub(self.last_at_ms) < HOT_MS;
                    self.unanswered.forget();
                }
                if is_listed {
                    let query =
                        Query { at, took: None, key: self.key, connection, is_refresh: self.is_refresh };
                    self.unanswered.add(query, shape);
                }
                self.open_nils = self.open_nils.saturating_add(1);
            }
            Event::Write { if_absent, ttl_ms, .. } => {
                let follows_hit = self.last == Last::Hit && is_recent(self.last_at_ms);
                self.judge_write(if_absent, follows_hit, at, shape);
                self.unanswered.answer(connection, at, shape);
                self.written = Some((at_ms, (!if_absent).then_some(connection)));
                self.last = if ttl_ms.is_some() { Last::Write } else { Last::WriteWithoutTtl };
                self.expire_after(ttl_ms, at_ms);
            }
            Event::Expire(ttl_ms) if self.last == Last::WriteWithoutTtl => {
                ttl_ms.inspect(|&ms| shape.note_ttl(ms));
                self.last = Last::Write;
                self.expire_after(ttl_ms, at_ms);
            }
            // Callers who fill together may interleave their `SET`s and `EXPIRE`s.
            Event::Expire(_) => shape.counts.renewals += u64::from(self.last != Last::Write),
            Event::Delete => {
                let is_release =
                    |(then, by): (u32, Option<u64>)| is_recent(then) && by.is_none_or(|by| by == connection);
                shape.counts.releases += u64::from(self.written.take().is_some_and(is_release));
                (self.last, self.expiry_second) = (Last::Nothing, None);
            }
            Event::Other => {}
        }
    }

    fn judge_write(&mut self, if_absent: bool, follows_hit: bool, at: Duration, shape: &mut Shape) {
        let counts = &mut shape.counts;
        match self.open_nils {
            0 if if_absent => counts.claims += 1,
            0 if follows_hit => counts.rewrites += 1,
            0 => counts.unasked_writes += 1,
            _ if self.miss == Miss::Filled => counts.duplicate_fills += 1,
            _ => {
                let took = at.saturating_sub(self.missed_at);
                counts.fills += 1;
                counts.refills += u64::from(self.was_read_back);
                counts.nx_fills += u64::from(if_absent);
                counts.fill_us += took.as_micros() as u64;
                shape.slowest_fill_ms = shape.slowest_fill_ms.max(took.as_millis() as u64);
            }
        }
        (self.open_nils, self.miss) = (self.open_nils.saturating_sub(1), Miss::Filled);
    }

    fn expire_after(&mut self, ttl_ms: Option<u64>, at_ms: u32) {
        self.expiry_second = ttl_ms.and_then(|ms| u32::try_from((ms + u64::from(at_ms)) / 1000).ok());
    }
}

/// One key's unanswered misses, as positions in its shape's queries, with the oldest first.
#[derive(Default)]
struct Unanswered(VecDeque<usize>);

impl Unanswered {
    fn forget(&mut self) {
        self.0.clear();
    }

    fn add(&mut self, query: Query, shape: &mut Shape) {
        // One caller has no reason to ask twice in one pipeline, so such a twin shows that the connection is
        // shared.
        let is_twin = |last: &Query| (last.at, last.connection) == (query.at, query.connection);
        shape.counts.twin_reads +=
            u64::from(self.0.back().is_some_and(|last| is_twin(&shape.queries[*last])));
        self.0.push_back(shape.queries.len());
        shape.queries.push(query);
    }

    /// Pairs a write with a miss of its own connection, or else with the oldest, since a pool may send the
    /// write on any connection.
    fn answer(&mut self, connection: u64, at: Duration, shape: &mut Shape) {
        let own = self.0.iter().take(MAX_SEARCHED).position(|it| shape.queries[*it].connection == connection);
        if let Some(position) = self.0.remove(own.unwrap_or(0)) {
            let query = &mut shape.queries[position];
            query.took = Some(at.saturating_sub(query.at));
        }
    }
}
