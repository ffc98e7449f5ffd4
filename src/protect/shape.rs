//! Keys that differ only in their ids behave alike, so what is learned is kept per shape.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use super::fill_times::Slowest;

pub const LONGEST_SHAPE: usize = 128;
const MAX_SHAPES: usize = 512;
const IDLE: Duration = Duration::from_secs(600);
/// With no hold timed out, this many leases must have been waited for in vain. One may be a missing row.
const LEASES_IN_VAIN: u8 = 3;
const MAX_OPEN_LEASES: u32 = 10_000;
const OPEN_LEASES_PERIOD: Duration = Duration::from_secs(5);
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

/// Replaces `out` with the key's shape: `post:17` becomes `post:{n}`, and a hash becomes `{h}`.
pub fn shape_of(mut key: &[u8], out: &mut Vec<u8>) {
    out.clear();
    while !key.is_empty() && out.len() < LONGEST_SHAPE {
        let word_len = key.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let taken = if starts_with_uuid(key) { 36 } else { word_len.max(1) };
        let (word, rest) = key.split_at(taken);
        if taken > word_len.max(1) || is_hash(word) {
            out.extend_from_slice(b"{h}");
        } else {
            for run in word.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).take(LONGEST_SHAPE) {
                out.extend_from_slice(if run[0].is_ascii_digit() {
                    b"{n}"
                } else {
                    &run[..run.len().min(LONGEST_SHAPE)]
                });
            }
        }
        key = rest;
    }
    out.truncate(LONGEST_SHAPE);
}

fn starts_with_uuid(text: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| {
        if [8, 13, 18, 23].contains(&at) { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    text.get(..36).is_some_and(|start| start.iter().enumerate().all(fits))
}

fn is_hash(word: &[u8]) -> bool {
    let digits = word.iter().filter(|byte| byte.is_ascii_digit()).count();
    let is_hex = || word.iter().all(u8::is_ascii_hexdigit);
    digits < word.len()
        && ((word.len() >= 8 && is_hex()) || (word.len() >= 16 && digits > 0) || word.len() >= 32)
}

#[derive(Debug, Default)]
pub struct Shape {
    pub name: Vec<u8>,
    pub slowest_fill: Slowest,
    /// Its library reads again before it fills.
    pub double_checks: bool,
    /// Holds are off, and cannot resume before this moment.
    paused_until: Option<Instant>,
    back_off: Duration,
    /// When a lease that was never filled runs out of `wait`.
    doubted_from: Option<Instant>,
    /// How many leases were waited for in vain, and the deadline of the last.
    in_vain: (u8, Option<Instant>),
    /// Since when they have been counted, and how many more leases were taken than filled.
    open_leases: Option<(Instant, u32)>,
    last_used: Option<Instant>,
}

impl Shape {
    pub fn is_held(&self, now: Instant) -> bool {
        self.paused_until.is_none() && self.doubted_from.is_none_or(|from| now < from)
    }

    /// A hold has ended for want of a fill. Its lease proves useless unless something is filled by `deadline`.
    pub fn doubt(&mut self, deadline: Instant, now: Instant) {
        let (leases, last) = &mut self.in_vain;
        *leases = leases.saturating_add((last.replace(deadline) != Some(deadline)).into());
        // Missing rows must not switch off a healthy shape.
        if self.slowest_fill.get().is_none() && (now >= deadline || *leases >= LEASES_IN_VAIN) {
            self.doubted_from = Some(self.doubted_from.map_or(deadline, |from| from.min(deadline)));
        }
    }

    /// Counts one more lease in Redis, unless a scan has put too many there that nobody fills.
    /// They would evict real values.
    pub fn may_record_lease(&mut self, now: Instant) -> bool {
        self.open_leases.take_if(|(since, _)| now >= *since + OPEN_LEASES_PERIOD);
        let (_, open) = self.open_leases.get_or_insert((now, 0));
        let has_room = *open < MAX_OPEN_LEASES;
        *open += u32::from(has_room);
        has_room
    }

    pub fn record_fill(&mut self, took: Duration, now: Instant) {
        if let Some((_, open)) = &mut self.open_leases {
            *open = open.saturating_sub(1);
        }
        self.slowest_fill.record(took, now);
        if self.doubted_from.take().is_some_and(|from| now >= from) {
            self.pause_holds(now);
        }
    }

    pub fn pause_holds(&mut self, now: Instant) {
        if self.paused_until.is_none() {
            self.back_off = (self.back_off * 2).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
            self.paused_until = Some(now + self.back_off);
        }
    }

    /// One miss drew a second fill, which a hold would have saved if it was `timely`.
    pub fn record_duplicate_fill(&mut self, timely: bool, now: Instant) {
        self.double_checks = false;
        self.paused_until.take_if(|until| timely && now >= *until);
    }
}

pub type SharedShape = Rc<RefCell<Shape>>;

/// One rule's shapes. Past the bound, keys with no digits to collapse (slugs, say) share one.
pub struct Shapes {
    known: foldhash::HashMap<Vec<u8>, SharedShape>,
    others: SharedShape,
    scratch: Vec<u8>,
    next_sweep: Option<Instant>,
}

impl Default for Shapes {
    fn default() -> Self {
        let others = Rc::new(RefCell::new(Shape { name: b"{other}".into(), ..Shape::default() }));
        Self { known: Default::default(), others, scratch: Vec::new(), next_sweep: None }
    }
}

impl Shapes {
    pub fn of(&mut self, key: &[u8], now: Instant) -> SharedShape {
        shape_of(key, &mut self.scratch);
        let shape = match self.known.get(&self.scratch) {
            Some(shape) => shape.clone(),
            None => self.add(now),
        };
        shape.borrow_mut().last_used = Some(now);
        shape
    }

    fn add(&mut self, now: Instant) -> SharedShape {
        if self.known.len() >= MAX_SHAPES && self.next_sweep.is_none_or(|at| now >= at) {
            self.known.retain(|_, shape| shape.borrow().last_used.is_some_and(|used| now < used + IDLE));
            self.next_sweep = Some(now + IDLE / 10);
        }
        if self.known.len() >= MAX_SHAPES {
            return self.others.clone();
        }
        let shape = Rc::new(RefCell::new(Shape { name: self.scratch.clone(), ..Shape::default() }));
        self.known.insert(self.scratch.clone(), shape.clone());
        shape
    }

    pub fn named(&self, name: &[u8]) -> Option<SharedShape> {
        self.known.get(name).cloned()
    }

    pub fn iter(&self) -> impl Iterator<Item = &SharedShape> {
        self.known.values().chain(Some(&self.others).filter(|others| others.borrow().last_used.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn ids_and_hashes_collapse() {
        for (key, shape) in [
            ("post:17", "post:{n}"),
            (":1:v2.user42", ":{n}:v{n}.user{n}"),
            ("page:9e107d9d372bb6826bd81d3542a419d6", "page:{h}"),
            ("u:12345678-aaaa-4bbb-8ccc-123456789012:bio", "u:{h}:bio"),
            ("feed:home", "feed:home"),
        ] {
            let mut out = Vec::new();
            shape_of(key.as_bytes(), &mut out);
            assert_eq!(String::from_utf8_lossy(&out), shape);
        }
    }

    #[test]
    fn the_table_is_bounded_and_makes_room_again() {
        let (now, mut shapes) = (Instant::now(), Shapes::default());
        for number in 0..2000_u32 {
            shapes.of(&[b'a' + (number % 26) as u8, b':', b'a' + (number / 26 % 26) as u8], now);
        }
        assert_eq!(shapes.iter().count(), MAX_SHAPES + 1);
        assert_eq!(shapes.of(b"post:1", now).borrow().name, b"{other}");
        assert_eq!(shapes.of(b"post:1", now + IDLE).borrow().name, b"post:{n}");
    }

    #[test]
    fn only_a_shape_that_is_never_filled_is_doubted() {
        let (now, mut flags, mut posts) = (Instant::now(), Shape::default(), Shape::default());
        posts.record_fill(SECOND, now);
        flags.doubt(now, now);
        posts.doubt(now, now);
        assert!(!flags.is_held(now) && posts.is_held(now));
    }

    #[test]
    fn holds_that_end_early_count_once_for_each_lease() {
        let (now, mut shape) = (Instant::now(), Shape::default());
        [1, 1, 1, 2].into_iter().for_each(|deadline| shape.doubt(now + SECOND * deadline, now));
        assert!(shape.is_held(now + SECOND * 3));
        shape.doubt(now + SECOND * 3, now);
        assert!(shape.is_held(now + SECOND * 2) && !shape.is_held(now + SECOND * 3));
    }

    #[test]
    fn leases_that_nobody_fills_are_rationed() {
        let (now, mut shape) = (Instant::now(), Shape::default());
        let recorded =
            |shape: &mut Shape, now| (0..MAX_OPEN_LEASES * 2).filter(|_| shape.may_record_lease(now)).count();
        assert_eq!(recorded(&mut shape, now), 10_000);
        shape.record_fill(SECOND, now);
        assert_eq!(recorded(&mut shape, now), 1);
        assert_eq!(recorded(&mut shape, now + OPEN_LEASES_PERIOD), 10_000);
    }

    #[test]
    fn holds_resume_after_a_growing_back_off() {
        let (mut now, mut shape) = (Instant::now(), Shape::default());
        for back_off in [SECOND, SECOND * 2] {
            shape.pause_holds(now);
            shape.record_duplicate_fill(true, now + back_off / 2);
            now += back_off;
            shape.record_duplicate_fill(false, now);
            assert!(!shape.is_held(now));
            shape.record_duplicate_fill(true, now);
            assert!(shape.is_held(now));
        }
    }
}
