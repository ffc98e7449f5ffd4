//! Runs a sample's misses through the coordinator, to see what a rule would have saved and cost.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{
    names::specimen,
    sample::{Query, Sample, Shape},
};
use crate::protect::{
    coordinator::{
        Action, BudgetReply, Coordinator, Effect, Event, Library, Miss, MissKind, Origin, Outcome, Presence,
        ReadId, Reader, Reason, Seen,
    },
    envelope::UnixMillis,
    recent::{KeyId, KeyMap},
    rules::Rule,
};

/// What a rule would have saved and cost during the sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    /// The misses that were replayed, and how many of them would not have reached the database.
    pub queries: usize,
    pub saved: u64,
    /// How many callers would have been done later than they were, by how much in all, and at worst.
    pub delayed: u64,
    pub delay: Duration,
    pub worst_delay: Duration,
    /// The commonest reason for a query that was not saved.
    pub obstacle: Option<Reason>,
}

struct Caller {
    query: Query,
    reader: Reader,
    miss: Miss,
    shares_its_connection: bool,
}

/// One sidecar, with a Redis that answers at once. Each caller's query takes as long as it did.
struct Replay<'a> {
    coordinator: Coordinator,
    /// The callers in order of arrival. A read's id is its caller's position.
    callers: &'a [Caller],
    now: Instant,
    /// When callers who were told nil will write.
    fills: BTreeSet<(Instant, ReadId)>,
    records: KeyMap<Seen>,
    present: foldhash::HashSet<KeyId>,
    events: VecDeque<Event>,
    answered: usize,
    effects: Effects,
}

/// Replays the shapes' misses under the rule. `began` is any moment, which stands for the start of the
/// sample.
pub fn replay(rule: &Rule, shapes: &[&Shape], sample: &Sample, began: Instant) -> Effects {
    let mut coordinator = Coordinator::new(0);
    let (id, mut callers) = (coordinator.define(&rule.name, rule.into()), Vec::new());
    for shape in shapes {
        let shape_id = coordinator.shape_of(id, &specimen(&shape.name), began);
        let library = Library::named(shape.library.as_bytes());
        let last_judged = Duration::from_millis(sample.length_ms).saturating_sub(shape.grace());
        for &query in shape.queries.iter().filter(|query| query.took.is_some() || query.at <= last_judged) {
            let batch = query.at.as_micros() as u64;
            let origin = Origin { connection: query.connection, batch, ..Origin::default() };
            let reader =
                Reader { origin, arrived: began + query.at, library, cancelled: None, has_unleased: false };
            let miss = Miss {
                subject: KeyId(query.key),
                db: shape.db,
                shape: shape_id,
                kind: if query.is_refresh { MissKind::Stale } else { MissKind::Absent },
                name_len: shape.name.len(),
                time: UnixMillis(batch / 1000),
            };
            callers.push(Caller {
                query,
                reader,
                miss,
                shares_its_connection: shape.is_on_shared_connections(),
            });
        }
    }
    callers.sort_by_key(|caller| caller.query.at);
    let (fills, records, present, events, answered, effects) = Default::default();
    let mut replay = Replay {
        coordinator,
        callers: &callers,
        now: began,
        fills,
        records,
        present,
        events,
        answered,
        effects,
    };
    replay.run();
    let account = replay.coordinator.rule(id).account;
    let obstacles = Reason::ALL.into_iter().filter(|why| account.unmerged(*why) > 0);
    let obstacle = obstacles.max_by_key(|why| account.unmerged(*why));
    Effects { queries: callers.len(), obstacle, ..replay.effects }
}

impl Replay<'_> {
    fn run(&mut self) {
        let mut arrived = 0;
        while self.answered < self.callers.len() {
            let arrival = self.callers.get(arrived).map(|caller| caller.reader.arrived);
            let fill = self.fills.first().copied();
            let timeout =
                self.coordinator.next_timeout().map(|at| at.max(self.now + Duration::from_micros(1)));
            let Some(next) = [fill.map(|(at, _)| at), arrival, timeout].into_iter().flatten().min() else {
                return;
            };
            self.now = next;
            if arrival == Some(next) {
                self.arrive(ReadId(arrived as u64));
                arrived += 1;
            } else if let Some((_, read)) = fill.filter(|(at, _)| *at == next) {
                self.fills.pop_first();
                self.fill(read);
            } else {
                self.tell(Event::Timeout);
            }
        }
    }

    fn arrive(&mut self, read: ReadId) {
        let Caller { reader, miss, shares_its_connection, .. } = self.callers[read.0 as usize];
        self.present.remove(&miss.subject);
        self.tell(Event::Missed { read, reader, misses: [miss].into() });
        if shares_its_connection {
            self.tell(Event::Stalled { read, since: self.now });
        }
    }

    fn fill(&mut self, read: ReadId) {
        let Caller { miss: Miss { subject, .. }, query: Query { connection, .. }, .. } =
            self.callers[read.0 as usize];
        self.present.insert(subject);
        self.tell(Event::Wrote { subject, connection, sent: self.now, effect: Effect::Stored });
    }

    fn tell(&mut self, event: Event) {
        self.events.push_back(event);
        while let Some(event) = self.events.pop_front() {
            let mut actions = Vec::new();
            self.coordinator.handle(event, self.now, &mut actions);
            actions.into_iter().for_each(|action| self.carry_out(action));
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Claim { subject, version, record, .. }
            | Action::TakeOver { subject, version, record, .. } => {
                self.records.insert(subject, Seen::Taken(record));
                self.observe(subject, version);
            }
            Action::Poll { subject, version } => self.observe(subject, version),
            Action::Budget { scope, .. } => {
                self.events.push_back(Event::Budget { scope, reply: BudgetReply::Failed })
            }
            Action::Release { subject, record }
                if self.records.get(&subject) == Some(&Seen::Taken(record)) =>
            {
                self.records.remove(&subject);
            }
            Action::Reread { read } => {
                let miss = Some(self.callers[read.0 as usize].miss);
                let misses = miss.into_iter().filter(|miss| !self.present.contains(&miss.subject)).collect();
                self.events.push_back(Event::Reread { read, misses });
            }
            Action::Answer { read, outcomes } => {
                self.answer(read, outcomes.first().map(|(_, outcome)| *outcome))
            }
            _ => {}
        }
    }

    fn observe(&mut self, subject: KeyId, version: u64) {
        let record = self.records.get(&subject).copied().unwrap_or(Seen::Absent);
        let value = if self.present.contains(&subject) { Presence::Present } else { Presence::Absent };
        self.events.push_back(Event::Observed { subject, version, record, value });
    }

    fn answer(&mut self, read: ReadId, outcome: Option<Outcome>) {
        let Caller { query, reader, .. } = self.callers[read.0 as usize];
        let held = self.now - reader.arrived;
        let delay = match (outcome.is_some_and(Outcome::is_nil), query.took) {
            (true, took) => {
                self.fills.extend(took.map(|took| (self.now + took, read)));
                held
            }
            (false, Some(took)) => {
                self.effects.saved += 1;
                held.saturating_sub(took)
            }
            // This caller wrote nothing, so it may have been a filler that read twice and made no second
            // query.
            (false, None) => Duration::ZERO,
        };
        self.answered += 1;
        self.effects.delayed += u64::from(delay >= Duration::from_millis(1));
        self.effects.delay += delay;
        self.effects.worst_delay = self.effects.worst_delay.max(delay);
    }
}
