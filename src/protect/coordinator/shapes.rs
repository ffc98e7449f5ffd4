//! What is known about each rule, and about each shape of key under it.

use std::time::{Duration, Instant};

use super::{
    account::{Account, Reason},
    fill_times::{Baseline, FillTimes},
    flags::FlagAllowance,
    ids::{RuleId, ShapeId},
    settings::Settings,
    tuning::Tuning,
};
use crate::protect::shape::shape_of;

const MAX_SHAPES: usize = 512;
const OTHER: &[u8] = b"{other}";
/// A shape that has had no miss for this long may lose its place to a new one.
const IDLE: Duration = Duration::from_secs(600);
/// So that a scan cannot evict real values, Redis gets only so many unfilled leases of a shape in a period.
const MAX_OPEN_LEASES: u32 = 10_000;
const OPEN_LEASES_PERIOD: Duration = Duration::from_secs(5);
/// A read is large if it has missed at least this many subjects.
const LARGE_READ: usize = 32;
/// A lease costs Redis nearly as much as its fill, and nobody waits for the keys of a job that walks through
/// cold rows. So after this many in a period, with no wait that paid off, a large read takes no lease.
const MAX_LEASES_OF_LARGE_READS: u32 = 10_000;

/// A shape's fill times, as sidecars share them. Each is `None` if it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SharedTimes {
    pub typical: Option<Duration>,
    pub slow: Option<Duration>,
    pub usual: Option<Duration>,
}

impl SharedTimes {
    /// Whether the two differ by more than fills vary from one to the next.
    pub fn differ_from(self, other: Self) -> bool {
        let differ = |a: Option<Duration>, b: Option<Duration>| a.max(b).map(|it| it / 2) > a.min(b);
        differ(self.typical, other.typical)
            || differ(self.slow, other.slow)
            || differ(self.usual, other.usual)
    }
}

#[derive(Debug, Default)]
pub struct Shape {
    pub name: Vec<u8>,
    pub fills: FillTimes,
    pub baseline: Baseline,
    pub(super) flags: FlagAllowance,
    pub account: Account,
    /// When the period began, and how many more leases were taken than filled in it.
    open_leases: Option<(Instant, u32)>,
    /// How many leases large reads have taken since the period began, or since a wait last saved a query.
    leases_of_large_reads: u32,
    last_used: Option<Instant>,
    /// Until when some of its reads are not held, for want of credit.
    pub(super) paused_until: Option<Instant>,
}

impl Shape {
    pub fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until)
    }

    /// Whether the shape has never been seen filled, although many of its keys have been leased or waited for.
    pub fn seems_unfillable(&self, now: Instant) -> bool {
        let is_spent = |(since, open)| open >= MAX_OPEN_LEASES && now < since + OPEN_LEASES_PERIOD;
        self.fills.typical().is_none() && (self.is_paused(now) || self.open_leases.is_some_and(is_spent))
    }

    /// Whether a read that has missed this many `subjects` seems to be part of a walk through cold rows.
    pub(super) fn seems_walked(&self, subjects: usize, now: Instant) -> bool {
        subjects >= LARGE_READ
            && self.fills.typical().is_some()
            && self.leases_of_large_reads >= MAX_LEASES_OF_LARGE_READS
            && self.open_leases.is_some_and(|(since, _)| now < since + OPEN_LEASES_PERIOD)
    }

    /// Counts one more lease in Redis, unless the shape has too many that nobody has filled. The read that
    /// wants it has missed this many `subjects`.
    pub(super) fn may_record_lease(&mut self, subjects: usize, now: Instant) -> bool {
        if self.open_leases.take_if(|(since, _)| now >= *since + OPEN_LEASES_PERIOD).is_some() {
            self.leases_of_large_reads = 0;
        }
        let (_, open) = self.open_leases.get_or_insert((now, 0));
        let has_room = *open < MAX_OPEN_LEASES;
        *open += u32::from(has_room);
        self.leases_of_large_reads += u32::from(has_room && subjects >= LARGE_READ);
        has_room
    }

    pub(super) fn note_lease_filled(&mut self) {
        if let Some((_, open)) = &mut self.open_leases {
            *open = open.saturating_sub(1);
        }
    }

    pub fn shared_times(&self) -> SharedTimes {
        let usual = self.baseline.usual().filter(|_| self.baseline.is_settled());
        SharedTimes { typical: self.fills.typical(), slow: self.fills.slow(), usual }
    }
}

pub struct RuleShapes {
    pub name: String,
    pub settings: Settings,
    pub fills: FillTimes,
    pub baseline: Baseline,
    pub account: Account,
    /// The first is for keys past the bound, such as slugs, which have no digits to collapse.
    shapes: Vec<Shape>,
    by_name: foldhash::HashMap<Vec<u8>, usize>,
    next_sweep: Option<Instant>,
}

impl RuleShapes {
    pub fn iter(&self) -> impl Iterator<Item = &Shape> {
        let other = &self.shapes[0];
        self.shapes.iter().skip(usize::from(other.last_used.is_none() && other.fills.typical().is_none()))
    }

    pub fn named(&self, name: &[u8]) -> Option<&Shape> {
        self.by_name.get(name).map(|index| &self.shapes[*index])
    }

    fn index_of(&mut self, name: &[u8], now: Instant) -> usize {
        let index = self.by_name.get(name).copied().or_else(|| self.append(name));
        let index = index.or_else(|| self.replace_idle(name, now)).unwrap_or(0);
        self.shapes[index].last_used = Some(now);
        index
    }

    /// Takes in another sidecar's fill times, which count as one more fill if this sidecar has seen some.
    /// A new shape takes only a free place, and keeps it only until a miss here needs that.
    pub(super) fn adopt(&mut self, name: &[u8], times: SharedTimes, tuning: &Tuning) {
        let Some(index) = self.by_name.get(name).copied().or_else(|| self.append(name)) else { return };
        let Shape { fills, baseline, .. } = &mut self.shapes[index];
        match (times.typical, fills.typical()) {
            (Some(typical), None) => *fills = FillTimes::adopted(typical, times.slow.unwrap_or(typical)),
            (Some(typical), Some(_)) => fills.record(typical, tuning),
            (None, _) => {}
        }
        if let Some(usual) = times.usual {
            baseline.adopt(usual, tuning);
        }
    }

    fn append(&mut self, name: &[u8]) -> Option<usize> {
        let index = Some(self.shapes.len()).filter(|index| *index <= MAX_SHAPES)?;
        self.shapes.push(Shape { name: name.into(), ..Shape::default() });
        self.by_name.insert(name.into(), index);
        Some(index)
    }

    fn replace_idle(&mut self, name: &[u8], now: Instant) -> Option<usize> {
        if self.next_sweep.is_some_and(|at| now < at) {
            return None;
        }
        let is_idle = |shape: &Shape| shape.last_used.is_none_or(|used| now >= used + IDLE);
        let idle = self.shapes[1..].iter().position(is_idle);
        self.next_sweep = idle.is_none().then(|| now + IDLE / 10);
        let index = idle? + 1;
        let before =
            std::mem::replace(&mut self.shapes[index], Shape { name: name.into(), ..Shape::default() });
        self.by_name.remove(&before.name);
        self.by_name.insert(name.into(), index);
        Some(index)
    }
}

#[derive(Default)]
pub struct Shapes {
    rules: Vec<RuleShapes>,
    scratch: Vec<u8>,
}

impl Shapes {
    /// A rule that keeps its name keeps its id, and what was learned about it.
    pub(super) fn define(&mut self, name: &str, settings: Settings) -> RuleId {
        let index = self.rules.iter().position(|rule| rule.name == name).unwrap_or_else(|| {
            self.rules.push(RuleShapes {
                name: name.into(),
                settings,
                fills: FillTimes::default(),
                baseline: Baseline::default(),
                account: Account::default(),
                shapes: vec![Shape { name: OTHER.into(), ..Shape::default() }],
                by_name: [(OTHER.into(), 0)].into_iter().collect(),
                next_sweep: None,
            });
            self.rules.len() - 1
        });
        self.rules[index].settings = settings;
        RuleId(index)
    }

    pub(super) fn of_key(&mut self, rule: RuleId, key: &[u8], now: Instant) -> ShapeId {
        shape_of(key, &mut self.scratch);
        ShapeId { rule, index: self.rules[rule.0].index_of(&self.scratch, now) }
    }

    pub fn rule(&self, id: RuleId) -> &RuleShapes {
        &self.rules[id.0]
    }

    pub(super) fn rule_mut(&mut self, id: RuleId) -> &mut RuleShapes {
        &mut self.rules[id.0]
    }

    pub fn get(&self, id: ShapeId) -> &Shape {
        &self.rules[id.rule.0].shapes[id.index]
    }

    pub(super) fn get_mut(&mut self, id: ShapeId) -> &mut Shape {
        &mut self.rules[id.rule.0].shapes[id.index]
    }

    pub(super) fn settings(&self, id: ShapeId) -> &Settings {
        &self.rule(id.rule).settings
    }

    /// The shape's baseline if `is_enough`, and otherwise its rule's, which covers names that never repeat.
    pub(super) fn baseline(&self, id: ShapeId, is_enough: impl Fn(&Baseline) -> bool) -> &Baseline {
        Some(&self.get(id).baseline).filter(|own| is_enough(own)).unwrap_or(&self.rule(id.rule).baseline)
    }

    pub(super) fn update_baselines(&mut self, id: ShapeId, update: impl Fn(&mut Baseline)) {
        update(&mut self.rule_mut(id.rule).baseline);
        update(&mut self.get_mut(id).baseline);
    }

    fn book(&mut self, id: ShapeId, entry: impl Fn(&mut Account)) {
        entry(&mut self.rule_mut(id.rule).account);
        entry(&mut self.get_mut(id).account);
    }

    pub(super) fn book_saved(&mut self, id: ShapeId) {
        self.book(id, |account| account.saved += 1);
        self.get_mut(id).leases_of_large_reads = 0;
    }

    pub(super) fn book_nil(&mut self, id: ShapeId, unmerged: Option<Reason>, held: Duration) {
        // A rule that only observes has not tried to merge anything, so its nils are no shortcoming.
        let unmerged = unmerged.filter(|_| !self.settings(id).observe);
        self.book(id, |account| account.note_nil(unmerged, held));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protect::rules::Rule;

    #[test]
    fn large_reads_seem_a_walk_until_a_wait_pays_off_or_the_period_ends() {
        let (mut shapes, now) = (Shapes::default(), Instant::now());
        let rule = shapes.define("rows", (&Rule::with_defaults("row:*")).into());
        let id = shapes.of_key(rule, b"row:1", now);
        shapes.get_mut(id).fills.record(Duration::from_millis(5), &Tuning::default());
        let use_up = |shape: &mut Shape| {
            for _ in 0..MAX_LEASES_OF_LARGE_READS {
                assert!(!shape.seems_walked(LARGE_READ, now) && shape.may_record_lease(LARGE_READ, now));
                shape.note_lease_filled();
            }
            assert!(shape.seems_walked(LARGE_READ, now) && !shape.seems_walked(LARGE_READ - 1, now));
        };
        use_up(shapes.get_mut(id));
        shapes.book_saved(id);
        use_up(shapes.get_mut(id));
        assert!(!shapes.get(id).seems_walked(LARGE_READ, now + OPEN_LEASES_PERIOD));
    }
}
