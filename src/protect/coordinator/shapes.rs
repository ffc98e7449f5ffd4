//! What is learned about each rule, and about each shape of key under it.

use std::time::{Duration, Instant};

use super::{
    event::Reason,
    fill_times::FillTimes,
    library::Library,
    patience::{self, Cut, DEFAULT},
};
use crate::protect::{
    recent::KeyId,
    rules::{Caps, Overflow, Priority, Rule},
    shape::shape_of,
};

const MAX_SHAPES: usize = 512;
const OTHER: &[u8] = b"{other}";
const MEMORY: Duration = Duration::from_secs(600);
/// One lease that is waited for in vain may be a missing row.
const LEASES_IN_VAIN: u8 = 3;
const MAX_OPEN_LEASES: u32 = 10_000;
const OPEN_LEASES_PERIOD: Duration = Duration::from_secs(5);
const REPEATS_STEP: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuleId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShapeId {
    pub rule: RuleId,
    index: usize,
}

/// As much of a rule as concerns misses.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// `None` is "auto", here and for `lease`.
    pub wait: Option<Duration>,
    pub lease: Option<Duration>,
    pub client_timeout: Option<Duration>,
    pub max_stall: Duration,
    pub max_held: Option<usize>,
    pub fence: bool,
    pub caps: Caps,
    pub overflow: Overflow,
    pub priority: Priority,
}

impl From<&Rule> for Policy {
    fn from(rule: &Rule) -> Self {
        let &Rule {
            wait, lease, client_timeout, max_stall, max_held, fence, caps, overflow, priority, ..
        } = rule;
        Self { wait, lease, client_timeout, max_stall, max_held, fence, caps, overflow, priority }
    }
}

impl Policy {
    /// The longest that a client is held for a shape with fills, unless hang-ups teach otherwise.
    pub fn patience(&self, library: Library) -> Duration {
        let timeout = library.timeout().into_iter().chain(self.client_timeout).min();
        self.wait.or(timeout.map(patience::within)).unwrap_or(DEFAULT)
    }
}

/// What protection has saved and cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    pub saved: u64,
    /// The sum of the holds that ended in a query after all.
    pub held_in_vain: Duration,
    unmerged: [u64; Reason::ALL.len()],
}

impl Account {
    pub fn unmerged(&self, why: Reason) -> u64 {
        self.unmerged[why as usize]
    }
}

#[derive(Debug, Default)]
pub struct Shape {
    pub name: Vec<u8>,
    pub fills: FillTimes,
    pub account: Account,
    /// Its fills never replace a value.
    pub(super) only_adds: bool,
    /// How often a caller may read again, on the connection that got its nil, without waiting for itself.
    repeats: u32,
    /// Holding that connection stops the fill, as with a blocking client in an event loop.
    blocking: Option<Cut<()>>,
    /// Its callers turned out to share connections, as from a pool.
    pooled_at: Option<Instant>,
    missing_row_at: Option<Instant>,
    /// When the newest nil that has had a timely fill was given.
    pub(super) newest_filled: Option<Instant>,
    leases_in_vain: u8,
    /// Since when they have been counted, and how many more leases were taken than filled.
    open_leases: Option<(Instant, u32)>,
    last_used: Option<Instant>,
}

impl Shape {
    /// False once it has been waited for in vain, and never filled.
    pub fn is_held(&self) -> bool {
        self.fills.typical().is_some() || self.leases_in_vain < LEASES_IN_VAIN
    }

    pub(super) fn note_in_vain(&mut self, is_conclusive: bool) {
        self.leases_in_vain =
            if is_conclusive { LEASES_IN_VAIN } else { self.leases_in_vain.saturating_add(1) };
    }

    pub fn has_missing_rows(&self, now: Instant) -> bool {
        self.missing_row_at.is_some_and(|at| now < at + MEMORY)
    }

    pub(super) fn note_missing_row(&mut self, now: Instant) {
        self.missing_row_at = Some(now);
    }

    pub(super) fn is_pooled(&self, now: Instant) -> bool {
        self.pooled_at.is_some_and(|at| now < at + MEMORY)
    }

    pub(super) fn may_repeat(&self, repeats: u32, now: Instant) -> bool {
        repeats < self.repeats || Cut::in_force(self.blocking, now).is_some()
    }

    pub(super) fn repeats(&self) -> u32 {
        self.repeats
    }

    /// Another sidecar's figure. A pool here has shown the most that can be right.
    pub(super) fn adopt_repeats(&mut self, repeats: u32, now: Instant) {
        if !self.is_pooled(now) || self.repeats == 0 {
            self.repeats = self.repeats.max(repeats);
        }
    }

    /// A caller seems to have waited for itself. If it `was_alone`, it may do so again and again.
    pub(super) fn allow_more_repeats(&mut self, was_alone: bool, now: Instant) {
        self.repeats = if self.is_pooled(now) {
            self.repeats.saturating_add(was_alone.into()).max(1)
        } else {
            self.repeats.saturating_mul(REPEATS_STEP).max(if was_alone { REPEATS_STEP } else { 1 })
        };
    }

    pub(super) fn note_blocking(&mut self, now: Instant) {
        self.blocking = Some(Cut::after(self.blocking, (), now));
    }

    /// No more than this many of a lease's repeated nils went to the caller that had the first.
    pub(super) fn note_pooled(&mut self, repeats: u32, now: Instant) {
        (self.repeats, self.pooled_at) = (self.repeats.min(repeats), Some(now));
    }

    /// A fill has come on another connection than its nil, so holding that one stops nothing.
    pub(super) fn note_foreign_fill(&mut self, now: Instant) {
        (self.blocking, self.pooled_at) = (None, Some(now));
    }

    /// Counts one more lease in Redis, unless a scan has put so many there that they would evict values.
    pub(super) fn may_record_lease(&mut self, now: Instant) -> bool {
        self.open_leases.take_if(|(since, _)| now >= *since + OPEN_LEASES_PERIOD);
        let (_, open) = self.open_leases.get_or_insert((now, 0));
        let has_room = *open < MAX_OPEN_LEASES;
        *open += u32::from(has_room);
        has_room
    }

    pub(super) fn note_lease_filled(&mut self) {
        if let Some((_, open)) = &mut self.open_leases {
            *open = open.saturating_sub(1);
        }
    }
}

pub struct RuleShapes {
    pub name: String,
    pub policy: Policy,
    pub fills: FillTimes,
    pub account: Account,
    /// The first is for keys past the bound, such as slugs, which have no digits to collapse.
    shapes: Vec<Shape>,
    by_name: foldhash::HashMap<Vec<u8>, usize>,
    next_sweep: Option<Instant>,
    /// The last two keys that were wanted while their fill was late, and when.
    late: [Option<(KeyId, Instant)>; 2],
    /// When several nils were overdue, with or without waiters.
    pub(super) several_late_at: Option<Instant>,
    pub(super) slow_fill_at: Option<Instant>,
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

    /// A shape that another sidecar has seen takes only a free place, and keeps it only until that is needed.
    pub(super) fn hear_of(&mut self, name: &[u8]) -> Option<&mut Shape> {
        let index = self.by_name.get(name).copied().or_else(|| self.append(name))?;
        Some(&mut self.shapes[index])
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
        let is_idle = |shape: &Shape| shape.last_used.is_none_or(|used| now >= used + MEMORY);
        let idle = self.shapes[1..].iter().position(is_idle);
        self.next_sweep = idle.is_none().then(|| now + MEMORY / 10);
        let index = idle? + 1;
        let before =
            std::mem::replace(&mut self.shapes[index], Shape { name: name.into(), ..Shape::default() });
        self.by_name.remove(&before.name);
        self.by_name.insert(name.into(), index);
        Some(index)
    }

    pub(super) fn note_late(&mut self, subject: KeyId, now: Instant) {
        if self.late[0].is_none_or(|(known, _)| known != subject) {
            self.late[1] = self.late[0];
        }
        self.late[0] = Some((subject, now));
    }

    pub(super) fn has_other_late(&self, subject: KeyId, since: Instant) -> bool {
        self.late.iter().flatten().any(|(other, at)| *other != subject && *at >= since)
            || self.several_late_at >= Some(since)
    }
}

#[derive(Default)]
pub struct Shapes {
    rules: Vec<RuleShapes>,
    scratch: Vec<u8>,
}

impl Shapes {
    /// A rule that keeps its name keeps its id, and what was learned about it.
    pub(super) fn define(&mut self, name: &str, policy: Policy) -> RuleId {
        let index = self.rules.iter().position(|rule| rule.name == name).unwrap_or_else(|| {
            self.rules.push(RuleShapes {
                name: name.into(),
                policy,
                fills: FillTimes::default(),
                account: Account::default(),
                shapes: vec![Shape { name: OTHER.into(), ..Shape::default() }],
                by_name: [(OTHER.into(), 0)].into_iter().collect(),
                next_sweep: None,
                late: [None; 2],
                several_late_at: None,
                slow_fill_at: None,
            });
            self.rules.len() - 1
        });
        self.rules[index].policy = policy;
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

    pub(super) fn policy(&self, id: ShapeId) -> &Policy {
        &self.rule(id.rule).policy
    }

    fn book(&mut self, id: ShapeId, entry: impl Fn(&mut Account)) {
        entry(&mut self.rule_mut(id.rule).account);
        entry(&mut self.get_mut(id).account);
    }

    pub(super) fn book_saved(&mut self, id: ShapeId) {
        self.book(id, |account| account.saved += 1);
    }

    pub(super) fn book_nil(&mut self, id: ShapeId, unmerged: Option<Reason>, held: Duration) {
        self.book(id, |account| {
            account.held_in_vain += held;
            if let Some(why) = unmerged {
                account.unmerged[why as usize] += 1;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_and_makes_room_again() {
        let (now, mut shapes) = (Instant::now(), Shapes::default());
        let rule = shapes.define("all", (&Rule::with_defaults("*")).into());
        for number in 0..2000_u32 {
            shapes.of_key(rule, &[b'a' + (number % 26) as u8, b':', b'a' + (number / 26 % 26) as u8], now);
        }
        assert_eq!(shapes.rule(rule).iter().count(), MAX_SHAPES + 1);
        let ids = [now, now + MEMORY].map(|now| shapes.of_key(rule, b"post:1", now));
        assert_eq!(ids.map(|id| &shapes.get(id).name[..]), [&b"{other}"[..], b"post:{n}"]);
    }

    #[test]
    fn leases_that_nobody_fills_are_rationed() {
        let (now, mut shape) = (Instant::now(), Shape::default());
        let recorded =
            |shape: &mut Shape, now| (0..MAX_OPEN_LEASES * 2).filter(|_| shape.may_record_lease(now)).count();
        assert_eq!(recorded(&mut shape, now), 10_000);
        shape.note_lease_filled();
        assert_eq!(recorded(&mut shape, now), 1);
        assert_eq!(recorded(&mut shape, now + OPEN_LEASES_PERIOD), 10_000);
    }
}
