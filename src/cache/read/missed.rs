//! A read that missed on a protected key, from then until it is answered.

use std::{
    cell::{Cell, Ref, RefCell},
    rc::Rc,
    time::Instant,
};

use smallvec::SmallVec;
use tokio::task::spawn_local;

use super::{
    answer::Answer,
    group::{Group, Part},
    triage::{Findings, Triage},
};
use crate::{
    cache::{
        context::{Context, TxState},
        execute::caller::Caller,
        miss::waiters::Waiter,
        rules::ActiveRules,
    },
    protect::coordinator::{Cancel, Event, Origin, Outcome, Outcomes, ReadId, Reader},
};

/// Whoever passes a read's replies on to its client.
pub trait Asker {
    /// There is a reply for each part of the read's group.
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
    /// When Redis was asked for the group's latest replies.
    asked: Cell<Instant>,
    /// When those replies were judged. A value does not fall due while another key is waited for.
    judged: Cell<Instant>,
    /// These are boxed, since most reads have none and a crowd of reads should take little memory.
    findings: Cell<Option<Box<Findings>>>,
    cancelled: Cell<Option<Cancel>>,
    stalled_since: Cell<Option<Instant>>,
    /// Whether the coordinator has been told of the read.
    is_reported: Cell<bool>,
    is_answered: Cell<bool>,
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
            judged: Cell::new(arrived),
            findings: Cell::new(None),
            cancelled: Cell::new(None),
            stalled_since: Cell::new(None),
            is_reported: Cell::new(false),
            is_answered: Cell::new(false),
        })
    }

    pub fn group(&self) -> Ref<'_, Group> {
        self.group.borrow()
    }

    /// Hands the read to the coordinator. The asker is answered later, and never from within this call.
    pub fn start(self: Rc<Self>) {
        if !self.triage(&self.group(), self.arrived).needs_redis() {
            return self.report();
        }
        spawn_local(async move {
            let group = self.group().clone();
            self.keep(Box::pin(self.triage(&group, Instant::now()).ask_redis()).await);
            self.report();
        });
    }

    /// Starts a read that missed a while ago, and so has to look again first.
    pub fn start_late(self: Rc<Self>) {
        self.reread();
    }

    /// Makes the command part of the read's group, unless the read is as good as answered.
    pub fn adopt(&self, part: Part) -> bool {
        let mut group = self.group.borrow_mut();
        let is_open = self.may_reread() && !group.is_transaction;
        group.parts.extend(is_open.then_some(part));
        is_open
    }

    /// Has the read answered now, with the replies that it has.
    pub fn cancel(&self, why: Cancel) {
        if self.cancelled.get().is_none_or(|known| why < known) {
            self.cancelled.set(Some(why));
            self.tell(Event::Cancelled { read: self.id, why });
        }
    }

    /// Takes note that another reply on the connection has been waiting behind this read.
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

    fn triage<'a>(&'a self, group: &'a Group, now: Instant) -> Triage<'a> {
        let context = Context { sent: self.asked.get(), ..self.caller.context(TxState::Alone, now) };
        Triage { caller: &self.caller, rules: &self.rules, group, context }
    }

    fn take_findings(&self) -> Findings {
        self.findings.take().map(|findings| *findings).unwrap_or_default()
    }

    fn keep(&self, findings: Findings) {
        self.findings.set((!findings.is_empty()).then(|| findings.into()));
    }

    fn may_reread(&self) -> bool {
        !self.is_answered.get() && matches!(self.cancelled.get(), None | Some(Cancel::InTheWay))
    }

    async fn look_again(self: &Rc<Self>) {
        while self.may_reread() {
            let (group, asked) = (self.group().clone(), Instant::now());
            let Some(newer) = group.reread(&self.caller, || self.may_reread()).await else { break };
            let hashes = newer.find_hashes(&self.caller).await;
            // A command that has joined meanwhile has an older reply, so then all are read once more.
            if self.may_reread() && newer.parts.len() == self.group().parts.len() {
                self.group.replace(newer);
                self.asked.set(asked);
                if !hashes.is_empty() {
                    self.keep(Findings { hashes, ..self.take_findings() });
                }
                return if self.is_reported.get() { self.report() } else { self.clone().start() };
            }
        }
        self.cancel(Cancel::Overtaken);
        if !self.is_reported.get() {
            self.clone().start();
        }
    }

    /// Tells the coordinator what the latest replies have missed.
    fn report(self: &Rc<Self>) {
        let (driver, now, is_first) = (&self.caller.cache.misses, Instant::now(), !self.is_reported.get());
        let mut findings = self.take_findings();
        let misses = self.triage(&self.group(), now).misses(&mut findings, is_first);
        let has_unleased = !findings.unleased.is_empty();
        self.keep(findings);
        self.judged.set(now);
        self.is_reported.set(true);
        if !is_first {
            return self.tell(Event::Reread { read: self.id, misses });
        }
        let (library, cancelled) = (self.caller.library.get(), self.cancelled.get());
        let reader = Reader { origin: self.origin, arrived: self.arrived, library, cancelled, has_unleased };
        driver.waiters.enrol(self.id, self.clone());
        driver.handle(Event::Missed { read: self.id, reader, misses }, now);
        if let Some(since) = self.stalled_since.get() {
            self.tell(Event::Stalled { read: self.id, since });
        }
    }

    fn reply(&self, outcomes: &Outcomes) {
        let (cache, rules, group) = (&self.caller.cache, &self.rules, self.group());
        let (triage, mut findings) = (self.triage(&group, self.judged.get()), self.take_findings());
        let context = &triage.context;
        triage.add_substitutes(&mut findings, outcomes);
        for (id, _) in outcomes.iter().filter(|(_, outcome)| *outcome == Outcome::Reload) {
            cache.misses.refresh.withhold(*id, Instant::now());
        }
        let mut nils: SmallVec<[_; 1]> = outcomes.iter().filter(|it| it.1.is_nil()).map(|it| it.0).collect();
        let Findings { substitutes, hashes, unleased, kept_nils, .. } = &findings;
        let to_fetch = nils.len() + unleased.len();
        if to_fetch > 1 {
            cache.history.share_roll(nils.iter().chain(unleased).copied(), context.now);
        }
        if let Some(rule) = group.keys().find_map(|key| rules.find(context.db, key)) {
            // Each key that the application must now fetch has waited this long.
            let waited = self.arrived.elapsed().saturating_mul(to_fetch.max(1) as u32);
            rule.state.comparison.borrow_mut().note_wait(waited);
        }
        nils.extend_from_slice(kept_nils);
        nils.sort_unstable();
        let answer = Answer { cache, rules, hashes, substitutes, nils: &nils, unleased, context };
        self.asker.answer(self, &answer.replies(&group));
    }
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
        let fenced = match self.rules.has_fence() && self.cancelled.get() != Some(Cancel::HungUp) {
            true => self.triage(&self.group(), self.judged.get()).fenced_nils(&outcomes),
            false => Vec::new(),
        };
        if fenced.is_empty() {
            return self.reply(&outcomes);
        }
        spawn_local(async move {
            self.caller.cache.fencer().note_nils(&fenced, &self.caller.session.identity()).await;
            self.reply(&outcomes);
        });
    }
}
