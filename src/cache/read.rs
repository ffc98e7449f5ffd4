//! A read that missed on a protected key, from then until it is answered.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Instant,
};

use tokio::task::spawn_local;

use super::{
    ActiveRules, Caller, TxState,
    answer::{self, Substitute},
    guard,
    lookup::{Found, Item},
    misses::Waiter,
};
use crate::{
    command::Command,
    protect::{
        coordinator::{Cancel, Event, Miss, Misses, Origin, Outcome, Outcomes, ReadId, Reader},
        recent::KeyMap,
        rules::Overflow,
    },
    resp::reply,
};

/// Is given a read's reply.
pub trait Asker {
    fn answer(&self, read: &Read, reply: &[u8]);
}

pub struct Read {
    pub command: Command,
    pub origin: Origin,
    /// How many bytes its connection had sent when it missed.
    pub received: u64,
    id: ReadId,
    caller: Rc<Caller>,
    asker: Rc<dyn Asker>,
    arrived: Instant,
    rules: Rc<ActiveRules>,
    /// Redis's latest reply. Every value that the client gets comes from that one.
    frames: RefCell<Vec<u8>>,
    /// When that was judged. A value does not fall due while another key is waited for.
    looked: Cell<Instant>,
    /// What the coordinator has no say in.
    substitutes: RefCell<KeyMap<Substitute>>,
    cancelled: Cell<Option<Cancel>>,
    stalled_since: Cell<Option<Instant>>,
    stage: Cell<Stage>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    Reported,
    Answered,
}

impl Read {
    /// `frames` is what Redis first answered.
    pub fn new(
        caller: Rc<Caller>,
        asker: Rc<dyn Asker>,
        command: Command,
        origin: Origin,
        arrived: Instant,
        frames: Vec<u8>,
    ) -> Rc<Self> {
        let rules = caller.cache.rules().clone();
        Rc::new(Self {
            command,
            origin,
            received: caller.received.get(),
            id: caller.cache.misses.next_read(),
            caller,
            asker,
            arrived,
            rules,
            frames: frames.into(),
            looked: Cell::new(arrived),
            substitutes: RefCell::default(),
            cancelled: Cell::new(None),
            stalled_since: Cell::new(None),
            stage: Cell::new(Stage::New),
        })
    }

    /// The asker is answered later, never from within this call.
    pub fn start(self: Rc<Self>) {
        let db = self.caller.session.current().db;
        let is_guarded = |key| self.rules.find(db, key).is_some_and(|rule| rule.absence.is_some());
        if self.command.keys().any(is_guarded) {
            spawn_local(async move {
                self.screen().await;
                self.report();
            });
        } else {
            self.report();
        }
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
        if self.stage.get() == Stage::Reported {
            self.caller.cache.misses.handle(event, Instant::now());
        }
    }

    fn may_reread(&self) -> bool {
        self.stage.get() == Stage::Reported && matches!(self.cancelled.get(), None | Some(Cancel::InTheWay))
    }

    /// A stored value always wins, and during an outage nobody knows whether there is one.
    async fn screen(&self) {
        let (cache, context) = (&self.caller.cache, self.caller.context(TxState::Alone, Instant::now()));
        let frames = self.frames.borrow().clone();
        let items = cache.look(&self.rules, &self.command, &frames, &context).unwrap_or_default();
        let absent: Vec<_> = (items.iter())
            .filter(|item| matches!(item.found, Found::Nothing) && !cache.upstream.is_out(Some(item.key)))
            .filter_map(|item| Some((&**item.rule.filter(|rule| rule.absence.is_some())?, item.key)))
            .collect();
        let refused = guard::screen(&cache.guard, context.db, &absent).await;
        let refused = absent.iter().zip(refused).filter(|(_, is_refused)| *is_refused);
        let markers = refused.map(|((_, key), _)| (cache.key_id(context.db, key), Substitute::Marker));
        self.substitutes.borrow_mut().extend(markers);
    }

    /// Tells the coordinator what the latest reply lacks.
    fn report(self: &Rc<Self>) {
        let (misses, now) = (&self.caller.cache.misses, Instant::now());
        self.looked.set(now);
        let missing = self.missing(now);
        if self.stage.replace(Stage::Reported) == Stage::Reported {
            return match missing {
                Some(missing) => self.tell(Event::Reread { read: self.id, misses: missing }),
                None => self.cancel(Cancel::Failed),
            };
        }
        let (library, cancelled) = (self.caller.library.get(), self.cancelled.get());
        let reader = Reader { origin: self.origin, arrived: self.arrived, library, cancelled };
        misses.enrol(self.id, self.clone());
        misses.handle(Event::Missed { read: self.id, reader, misses: missing.unwrap_or_default() }, now);
        if let Some(since) = self.stalled_since.get() {
            self.tell(Event::Stalled { read: self.id, since });
        }
    }

    /// `None` if the answer will be an error.
    fn missing(&self, now: Instant) -> Option<Misses> {
        let (cache, context, frames) =
            (&self.caller.cache, self.caller.context(TxState::Alone, now), self.frames.borrow());
        let items = cache.look(&self.rules, &self.command, &frames, &context).ok()?;
        let (mut substitutes, identity) = (self.substitutes.borrow_mut(), self.caller.session.identity());
        let mut missed = Vec::new();
        for (item, rule) in items.iter().filter_map(|item| Some((item, item.missed_under()?))) {
            let id = cache.key_id(context.db, item.key);
            rule.state.libraries.borrow_mut().insert(self.caller.library.get());
            let is_refused =
                substitutes.remove(&id) == Some(Substitute::Marker) && matches!(item.found, Found::Nothing);
            match if is_refused { Some(Substitute::Marker) } else { self.without_lease(item, now) } {
                Some(substitute) => drop(substitutes.insert(id, substitute)),
                None => missed.push((id, item, rule)),
            }
        }
        if substitutes.values().any(|substitute| matches!(substitute, Substitute::Error(_))) {
            return None;
        }
        if missed.len() > 1 {
            let mut seen = foldhash::HashSet::default();
            missed.retain(|(id, ..)| seen.insert(*id));
        }
        let misses = missed.into_iter().map(|(id, item, rule)| {
            cache.misses.name(id, item.key, rule, &identity);
            let has_stale = matches!(item.found, Found::Stale(..));
            Miss { has_stale, ..cache.misses.describe(id, context.db, item.key, rule, now) }
        });
        Some(misses.collect())
    }

    fn without_lease(&self, item: &Item, now: Instant) -> Option<Substitute> {
        let (cache, rule, db) = (&self.caller.cache, item.rule?, self.caller.session.current().db);
        let is_degraded = cache.misses.is_degraded(rule, now);
        if is_degraded && self.stage.get() == Stage::New {
            rule.counters().degraded_reads.add_one();
        }
        match item.found {
            Found::Stale(..) if is_degraded => Some(Substitute::Stale),
            Found::Stale(_, old) if rule.loader.is_some() => {
                let id = cache.key_id(db, item.key);
                cache.loader.refresh_stale(id, db, item.key, old, now).then_some(Substitute::Stale)
            }
            _ if is_degraded && rule.fallback.is_some() => Some(Substitute::Fallback),
            _ => is_degraded.then_some(Substitute::Error("is degraded")),
        }
    }
}

impl Waiter for Read {
    fn reread(self: Rc<Self>) {
        spawn_local(async move {
            let _turn = self.caller.turn_to_reread().await;
            if !self.may_reread() {
                return;
            }
            let reply = Box::pin(self.caller.execute(&self.command, TxState::Alone)).await.ok();
            // A user who has lost the key meanwhile must not be shown it, but gains nothing from other errors.
            match reply.filter(|frames| !reply::is_error(frames) || reply::has_code(frames, "NOPERM")) {
                Some(frames) if self.may_reread() => {
                    self.frames.replace(frames);
                    self.report();
                }
                _ => self.cancel(Cancel::Overtaken),
            }
        });
    }

    fn answer(self: Rc<Self>, outcomes: Outcomes) {
        self.stage.set(Stage::Answered);
        let (cache, context) = (&self.caller.cache, self.caller.context(TxState::Alone, self.looked.get()));
        let (frames, substitutes) = (self.frames.take(), self.substitutes.take());
        let decided: KeyMap<_> = outcomes.into_iter().filter(|it| !it.1.is_nil()).collect();
        let substitute = |item: &Item| {
            let (rule, id) = (item.missed_under()?, cache.key_id(context.db, item.key));
            substitutes.get(&id).copied().or(decided.get(&id).map(|outcome| match (outcome, rule.overflow) {
                (Outcome::Overflow, Overflow::Fallback) => Substitute::Fallback,
                (Outcome::Overflow, _) => Substitute::Error("has too many fills in flight"),
                _ => Substitute::Stale,
            }))
        };
        let reply = match cache.look(&self.rules, &self.command, &frames, &context) {
            Ok(items) => answer::compose(cache, &self.command, &items, substitute, &context),
            Err(refusal) => refusal.reply(),
        };
        self.asker.answer(&self, &reply);
    }
}
