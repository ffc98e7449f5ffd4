//! A read that missed on a protected key, from then until it is answered.

use std::{
    cell::{Cell, Ref, RefCell},
    rc::Rc,
    time::Instant,
};

use smallvec::SmallVec;
use tokio::task::spawn_local;

use super::{
    answer::{Answer, Substitute},
    group::{Group, Hashes, Lack, Part},
    lookup::Found,
};
use crate::{
    cache::{
        context::{Context, TxState},
        execute::caller::Caller,
        guard,
        miss::{subject::Target, waiters::Waiter},
        rules::{ActiveRule, ActiveRules},
    },
    protect::{
        coordinator::{Cancel, Event, Miss, MissKind, Misses, Origin, Outcome, Outcomes, ReadId, Reader},
        recent::KeyMap,
        rules::Overflow,
    },
};

pub trait Asker {
    /// With a reply for each part of the read's group.
    fn answer(&self, read: &Read, replies: &[Vec<u8>]);
}

pub struct Read {
    pub origin: Origin,
    id: ReadId,
    caller: Rc<Caller>,
    asker: Rc<dyn Asker>,
    arrived: Instant,
    rules: Rc<ActiveRules>,
    group: RefCell<Group>,
    /// When Redis was asked for its replies.
    asked: Cell<Instant>,
    /// When its replies were judged. A value does not fall due while another key is waited for.
    looked: Cell<Instant>,
    /// Most reads need none of it.
    findings: RefCell<Option<Box<Findings>>>,
    cancelled: Cell<Option<Cancel>>,
    stalled_since: Cell<Option<Instant>>,
    is_reported: Cell<bool>,
    is_answered: Cell<bool>,
}

/// What the coordinator has no say in.
#[derive(Default)]
struct Findings {
    substitutes: KeyMap<Substitute>,
    hashes: Hashes,
}

impl Read {
    pub fn new(
        caller: Rc<Caller>,
        asker: Rc<dyn Asker>,
        group: Group,
        origin: Origin,
        arrived: Instant,
    ) -> Rc<Self> {
        let rules = caller.cache.rules().clone();
        Rc::new(Self {
            origin,
            id: caller.cache.misses.waiters.next_id(),
            caller,
            asker,
            arrived,
            rules,
            group: group.into(),
            asked: Cell::new(arrived),
            looked: Cell::new(arrived),
            findings: RefCell::default(),
            cancelled: Cell::new(None),
            stalled_since: Cell::new(None),
            is_reported: Cell::new(false),
            is_answered: Cell::new(false),
        })
    }

    pub fn group(&self) -> Ref<'_, Group> {
        self.group.borrow()
    }

    /// The asker is answered later, never from within this call.
    pub fn start(self: Rc<Self>) {
        let db = self.caller.session.current().db;
        let is_guarded = |key| self.rules.find(db, key).is_some_and(|rule| rule.absence.is_some());
        let group = self.group();
        let must_ask =
            group.leaves_a_hash_open() || group.parts.iter().flat_map(|it| it.command.keys()).any(is_guarded);
        drop(group);
        if !must_ask {
            return self.report();
        }
        spawn_local(async move {
            let group = self.group().clone();
            let hashes = Box::pin(group.find_hashes(&self.caller)).await;
            let substitutes = Box::pin(self.screen(&group)).await;
            self.findings.replace(Some(Box::new(Findings { substitutes, hashes })));
            self.report();
        });
    }

    /// It missed a while ago, so it looks again first.
    pub fn start_late(self: Rc<Self>) {
        self.reread();
    }

    /// Makes the command part of its group, unless the read is as good as answered.
    pub fn adopt(&self, part: Part) -> bool {
        let mut group = self.group.borrow_mut();
        let is_open = self.may_reread() && !group.is_transaction;
        group.parts.extend(is_open.then_some(part));
        is_open
    }

    /// It must be answered now, with what it knows.
    pub fn cancel(&self, why: Cancel) {
        if self.cancelled.get().is_none_or(|known| why < known) {
            self.cancelled.set(Some(why));
            self.tell(Event::Cancelled { read: self.id, why });
        }
    }

    /// Another reply on its connection has been waiting behind it.
    pub fn note_stalling(&self, since: Instant) {
        if self.stalled_since.get().is_none() {
            self.stalled_since.set(Some(since));
            self.tell(Event::Stalled { read: self.id, since });
        }
    }

    fn tell(&self, event: Event) {
        if self.is_reported.get() {
            self.caller.cache.misses.handle(event, Instant::now());
        }
    }

    fn context(&self, now: Instant) -> Context {
        Context { sent: self.asked.get(), ..self.caller.context(TxState::Alone, now) }
    }

    fn may_reread(&self) -> bool {
        !self.is_answered.get() && matches!(self.cancelled.get(), None | Some(Cancel::InTheWay))
    }

    fn lacks<'a>(&'a self, group: &'a Group, hashes: &Hashes, context: &Context) -> SmallVec<[Lack<'a>; 1]> {
        group
            .parts
            .iter()
            .flat_map(|part| part.lacks(&self.caller.cache, &self.rules, hashes, context))
            .collect()
    }

    /// A stored value always wins, and during an outage nobody knows whether there is one.
    async fn screen(&self, group: &Group) -> KeyMap<Substitute> {
        let (cache, context) = (&self.caller.cache, self.context(Instant::now()));
        let mut lacks = self.lacks(group, &Hashes::default(), &context);
        lacks.extend(group.unanswered_exists(cache, &self.rules, &context).filter(|_| lacks.is_empty()));
        lacks.retain(|lack| {
            matches!((lack.target, lack.found), (Target::String, Found::Nothing))
                && lack.rule.absence.is_some()
                && !cache.upstream.is_breaker_open(Some(lack.key))
        });
        let keys: Vec<_> = lacks.iter().map(|lack| (&**lack.rule, lack.key)).collect();
        let refused = lacks.iter().zip(guard::screen(&cache.guard, context.db, &keys).await);
        refused.filter(|(_, is_refused)| *is_refused).map(|(lack, _)| (lack.id, Substitute::Marker)).collect()
    }

    async fn look_again(self: &Rc<Self>) {
        while self.may_reread() {
            let (group, asked) = (self.group().clone(), Instant::now());
            let Some(newer) = group.reread(&self.caller, || self.may_reread()).await else { break };
            let hashes = newer.find_hashes(&self.caller).await;
            // A command that has joined meanwhile has an older reply.
            if self.may_reread() && newer.parts.len() == self.group().parts.len() {
                self.group.replace(newer);
                self.asked.set(asked);
                if !hashes.is_empty() {
                    self.findings.borrow_mut().get_or_insert_default().hashes = hashes;
                }
                return if self.is_reported.get() { self.report() } else { self.clone().start() };
            }
        }
        self.cancel(Cancel::Overtaken);
        if !self.is_reported.get() {
            self.clone().start();
        }
    }

    /// Tells the coordinator what the latest replies lack.
    fn report(self: &Rc<Self>) {
        let (misses, now) = (&self.caller.cache.misses, Instant::now());
        self.looked.set(now);
        let missing = self.missing(now);
        if self.is_reported.replace(true) {
            return self.tell(Event::Reread { read: self.id, misses: missing });
        }
        let (library, cancelled) = (self.caller.library.get(), self.cancelled.get());
        let reader = Reader { origin: self.origin, arrived: self.arrived, library, cancelled };
        misses.waiters.enrol(self.id, self.clone());
        misses.handle(Event::Missed { read: self.id, reader, misses: missing }, now);
        if let Some(since) = self.stalled_since.get() {
            self.tell(Event::Stalled { read: self.id, since });
        }
    }

    fn missing(&self, now: Instant) -> Misses {
        let (cache, context, group) = (&self.caller.cache, self.context(now), self.group());
        let Findings { substitutes: earlier, hashes } =
            self.findings.take().map(|it| *it).unwrap_or_default();
        let (mut lacks, mut substitutes) = (self.lacks(&group, &hashes, &context), KeyMap::default());
        if lacks.len() > 1 {
            let mut seen = foldhash::HashSet::default();
            lacks.retain(|lack| seen.insert(lack.id));
        }
        lacks.retain(|lack| {
            let marker = earlier
                .get(&lack.id)
                .filter(|it| matches!((it, lack.found), (Substitute::Marker, Found::Nothing)));
            let substitute = marker.copied().or_else(|| self.without_lease(lack, &context));
            substitutes.extend(substitute.map(|substitute| (lack.id, substitute)));
            matches!(substitute, None | Some(Substitute::Error(_)))
        });
        lacks.truncate(cache.misses.room_for_subjects());
        let kind_of = |lack: &Lack| match lack.found {
            Found::Nothing if substitutes.contains_key(&lack.id) => MissKind::Refused,
            Found::Nothing => MissKind::Absent,
            _ => MissKind::Stale,
        };
        let mut lacks: SmallVec<[_; 1]> = lacks.into_iter().map(|lack| (kind_of(&lack), lack)).collect();
        if lacks.is_empty() && substitutes.is_empty() {
            let lack = group.unanswered_exists(cache, &self.rules, &context);
            lacks.extend(
                lack.filter(|it| !earlier.contains_key(&it.id) && !cache.misses.is_degraded(it.rule, now))
                    .map(|it| (MissKind::Exists, it)),
            );
        }
        if !substitutes.is_empty() || !hashes.is_empty() {
            self.findings.replace(Some(Box::new(Findings { substitutes, hashes })));
        }
        let misses = lacks.iter().map(|(kind, lack)| {
            lack.rule.state.libraries.borrow_mut().insert(self.caller.library.get());
            lack.rule.state.reader.replace(Rc::downgrade(&self.caller.session.current().account));
            cache.misses.name(lack.id, lack.key, lack.target, lack.rule, &self.caller.session.current());
            let miss = cache.misses.describe(lack.id, context.db, lack.key, lack.target, lack.rule, now);
            Miss { kind: *kind, ..miss }
        });
        misses.collect()
    }

    fn without_lease(&self, lack: &Lack, context: &Context) -> Option<Substitute> {
        let (cache, rule) = (&self.caller.cache, lack.rule);
        let is_degraded = cache.misses.is_degraded(rule, context.now);
        if is_degraded && !self.is_reported.get() {
            rule.counters().degraded_reads.add_one();
        }
        match lack.found {
            Found::Stale(..) | Found::Due(_) if is_degraded => Some(Substitute::Stale),
            Found::Stale(_, old) if rule.loader.is_some() => cache
                .loader
                .refresh_stale(lack.id, context.db, lack.key, old, context.now)
                .then_some(Substitute::Stale),
            _ => is_degraded.then(|| fallback_or(lack, "is degraded")),
        }
    }
}

/// A fallback is a string.
fn fallback_or(lack: &Lack, why: &'static str) -> Substitute {
    let has_fallback = lack.rule.fallback.is_some() && matches!(lack.target, Target::String);
    if has_fallback { Substitute::Fallback } else { Substitute::Error(why) }
}

impl Waiter for Read {
    fn reread(self: Rc<Self>) {
        spawn_local(async move {
            let _turn = self.caller.turn_to_reread().await;
            let _turn_among_all = self.caller.cache.misses.rereads.acquire().await;
            // A whole crowd may be waiting for its turn, so the task itself is kept small.
            Box::pin(self.look_again()).await;
        });
    }

    fn answer(self: Rc<Self>, outcomes: Outcomes) {
        self.is_answered.set(true);
        let fenced = self.fenced_nils(&outcomes);
        if fenced.is_empty() {
            return self.reply(&outcomes);
        }
        spawn_local(async move {
            self.caller.cache.fencer().note_nils(&fenced, &self.caller.session.identity()).await;
            self.reply(&outcomes);
        });
    }
}

impl Read {
    /// The fenced strings that the caller will now go and fill.
    fn fenced_nils(&self, outcomes: &Outcomes) -> Vec<(Rc<ActiveRule>, Box<[u8]>)> {
        if !self.rules.has_fence() || self.cancelled.get() == Some(Cancel::HungUp) {
            return Vec::new();
        }
        let (cache, db, group) = (&self.caller.cache, self.caller.session.current().db, self.group());
        let nils = outcomes.iter().filter(|(_, outcome)| outcome.is_nil() || *outcome == Outcome::Overflow);
        let mut nils: foldhash::HashSet<_> = nils.map(|(id, _)| *id).collect();
        let keys =
            group.parts.iter().filter(|part| part.command.is_read()).flat_map(|part| part.command.keys());
        let fenced =
            |key: &[u8]| Some((self.rules.find(db, key).filter(|rule| rule.fence)?.clone(), key.into()));
        keys.filter(|key| nils.remove(&cache.key_id(db, key))).filter_map(fenced).collect()
    }

    fn reply(&self, outcomes: &Outcomes) {
        let (context, group) = (&self.context(self.looked.get()), self.group());
        let Findings { mut substitutes, hashes } = self.findings.take().map(|it| *it).unwrap_or_default();
        let mut nils: SmallVec<[_; 1]> = outcomes.iter().filter(|it| it.1.is_nil()).map(|it| it.0).collect();
        nils.sort_unstable();
        for (id, _) in outcomes.iter().filter(|(_, outcome)| *outcome == Outcome::Reload) {
            self.caller.cache.misses.refresh.withhold(*id, Instant::now());
        }
        if nils.len() > 1 {
            self.caller.cache.history.share_roll(&nils, context.now);
        }
        let others = outcomes.iter().filter(|(_, outcome)| !outcome.is_nil());
        substitutes.extend(others.map(|(subject, _)| (*subject, Substitute::Stale)));
        if outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Overflow) {
            let why = "has too many fills in flight";
            for lack in self.lacks(&group, &hashes, context) {
                if let (Some(it @ Substitute::Stale), Found::Nothing) =
                    (substitutes.get_mut(&lack.id), lack.found)
                {
                    let has_fallback = lack.rule.overflow == Overflow::Fallback;
                    *it = if has_fallback { fallback_or(&lack, why) } else { Substitute::Error(why) };
                }
            }
        }
        let (cache, rules) = (&self.caller.cache, &self.rules);
        let mut keys = group.parts.iter().flat_map(|part| part.command.keys());
        if let Some(rule) = keys.find_map(|key| rules.find(context.db, key)) {
            // Each key that the application must now fetch has waited this long.
            let nils = outcomes.iter().filter(|(_, outcome)| outcome.is_nil()).count().max(1);
            rule.state.comparison.borrow_mut().note_wait(self.arrived.elapsed().saturating_mul(nils as u32));
        }
        let answer =
            Answer { cache, rules, hashes: &hashes, substitutes: &substitutes, nils: &nils, context };
        self.asker.answer(self, &answer.replies(&group));
    }
}
