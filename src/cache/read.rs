//! A `GET` or `MGET` that missed on a protected key, from then until it is answered.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::sync::Notify;

use super::{
    ActiveRule, Caller, Context, Flight, TxState,
    admission::Permit,
    lookup::{Found, Item},
};
use crate::{
    command::Command,
    protect::{
        envelope::Lifetime,
        hold,
        lease::{Origin, Phase},
        recent::KeyId,
        rules::Overflow,
    },
    resp::reply,
};

/// A key that keeps coming and going must not keep a read busy for ever.
const MAX_ROUNDS: usize = 8;
/// A claim under way takes a few kilobytes, and an `MGET` may have any number of keys.
const CLAIMS_AT_ONCE: usize = 256;
/// How long word of another sidecar's lease is trusted.
const REMOTE_LEASE_TRUST: Duration = Duration::from_millis(20);

/// Why a read must be answered now, with what it knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settled {
    /// A later command on its connection must not show in its reply.
    Overtaken,
    /// It has kept another reply waiting.
    InTheWay,
}

/// The missed reads that a client sent together, and so will not act on separately.
#[derive(Default)]
pub struct PipelineBatch {
    owes_a_fill: Cell<bool>,
    reads: RefCell<Vec<Weak<Read>>>,
}

impl PipelineBatch {
    pub(super) fn owes_a_fill(&self) -> bool {
        self.owes_a_fill.get()
    }

    fn add(&self, read: &Rc<Read>) {
        let mut reads = self.reads.borrow_mut();
        // A batch can be a whole backlog, and even an answered read keeps its memory while it is listed.
        if reads.len() == reads.capacity() {
            reads.retain(|read| read.strong_count() > 0);
            let open = reads.len();
            reads.reserve(open);
        }
        reads.push(Rc::downgrade(read));
    }

    pub(super) fn note_owed_fill(&self) {
        self.owes_a_fill.set(true);
        self.reads.take().iter().filter_map(Weak::upgrade).for_each(|read| read.wake());
    }
}

pub struct Read {
    pub caller: Rc<Caller>,
    pub command: Command,
    pub origin: Origin,
    pub arrived: Instant,
    pub(super) pipeline_batch: Rc<PipelineBatch>,
    pub(super) settled: Cell<Option<Settled>>,
    pub(super) nudge: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// Once there is a permit for it.
    Nil,
    Stale,
    Fallback,
    /// The application's "not found" marker.
    Absent,
    Error(&'static str),
}

/// One of the read's keys that has no fresh value.
pub(super) struct Miss {
    pub index: usize,
    pub id: KeyId,
    pub rule: Rc<ActiveRule>,
    pub stale: Option<Lifetime>,
    pub flight: Option<Rc<Flight>>,
    pub outcome: Option<Outcome>,
    pub held_since: Option<Instant>,
    pub is_screened: bool,
}

impl Read {
    pub fn new(
        caller: Rc<Caller>,
        command: Command,
        origin: Origin,
        arrived: Instant,
        pipeline_batch: Rc<PipelineBatch>,
    ) -> Rc<Self> {
        let read = Rc::new(Self {
            caller,
            command,
            origin,
            arrived,
            pipeline_batch,
            settled: Cell::new(None),
            nudge: Notify::new(),
        });
        read.pipeline_batch.add(&read);
        read
    }

    pub fn settle(&self, why: Settled) {
        if !self.is_overtaken() {
            self.settled.set(Some(why));
        }
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.nudge.notify_one();
    }

    pub(super) fn is_settled(&self) -> bool {
        self.settled.get().is_some()
    }

    fn is_overtaken(&self) -> bool {
        self.settled.get() == Some(Settled::Overtaken)
    }

    pub(super) fn key(&self, miss: &Miss) -> &[u8] {
        self.command.request.arg(self.command.positions[miss.index] as usize)
    }

    /// The client's reply, given what Redis first answered. Every value in it comes from one read.
    pub async fn resolve(self: Rc<Self>, mut frames: Vec<u8>) -> Vec<u8> {
        let (cache, rules) = (&self.caller.cache, self.caller.cache.rules().clone());
        let (mut misses, mut permit, mut round) = (Vec::new(), None, 0);
        loop {
            let context = self.caller.context(TxState::Alone, Instant::now());
            let items = match cache.look(&rules, &self.command, &frames, &context) {
                Ok(items) => items,
                Err(refusal) => {
                    misses.iter().for_each(|miss| self.give_up_lease(miss));
                    return refusal.reply();
                }
            };
            misses = self.misses_among(&items, misses, &context);
            round += 1;
            let is_last = round >= MAX_ROUNDS;
            let is_worth_rereading = !is_last && self.contend(&mut misses).await
                || self.admit(&mut misses, &mut permit, is_last).await;
            if !is_worth_rereading {
                return self.answer(&items, &misses, permit);
            }
            drop(items);
            match self.reread().await {
                Some(newer) => frames = newer,
                None => round = MAX_ROUNDS,
            }
        }
    }

    /// Goes ahead even if the read is in the way: a nil now would query for a row that is cached.
    async fn reread(&self) -> Option<Vec<u8>> {
        let _turn = self.caller.turn_to_reread().await;
        let frames = if self.is_overtaken() {
            None
        } else {
            Box::pin(self.caller.execute(&self.command, TxState::Alone)).await.ok()
        };
        // A user who has lost the key meanwhile must not be shown it, but gains nothing from other errors.
        frames.filter(|frames| {
            !self.is_overtaken() && (!reply::is_error(frames) || reply::has_code(frames, "NOPERM"))
        })
    }

    /// Carries over what earlier rounds decided about the keys that are still missing.
    fn misses_among(&self, items: &[Item], earlier: Vec<Miss>, context: &Context) -> Vec<Miss> {
        let (mut earlier, mut misses) = (earlier.into_iter().peekable(), Vec::new());
        for (index, item) in items.iter().enumerate() {
            let stale = if let Found::Stale(_, lifetime) = item.found { Some(lifetime) } else { None };
            match (earlier.next_if(|miss| miss.index == index), item.missed_under()) {
                (Some(miss), Some(_)) => misses.push(Miss {
                    stale,
                    outcome: miss.outcome.filter(|outcome| {
                        *outcome == Outcome::Nil || *outcome == Outcome::Absent && stale.is_none()
                    }),
                    ..miss
                }),
                (None, Some(rule)) => {
                    let id = self.caller.cache.key_id(context.db, item.key);
                    misses.push(Miss {
                        index,
                        id,
                        rule: rule.clone(),
                        stale,
                        flight: None,
                        outcome: None,
                        held_since: None,
                        is_screened: false,
                    });
                }
                (Some(miss), None) => {
                    self.give_up_lease(&miss);
                    miss.note_hold_over(context.now);
                    miss.held_since.inspect(|_| miss.rule.counters().origin_calls_saved.add_one());
                }
                (None, None) => {}
            }
        }
        misses
    }

    async fn screen(&self, misses: &mut [Miss]) {
        let (cache, db) = (&self.caller.cache, self.caller.session.identity().db);
        // A stored value always wins, and during an outage nobody knows whether there is one.
        let mut absent: Vec<_> = misses
            .iter_mut()
            .filter_map(|miss| (!std::mem::replace(&mut miss.is_screened, true)).then_some(miss))
            .filter(|miss| miss.rule.absence.is_some() && miss.stale.is_none())
            .filter(|miss| !cache.upstream.is_out(Some(self.key(miss))))
            .collect();
        let keys: Vec<_> = absent.iter().map(|miss| (&*miss.rule, self.key(miss))).collect();
        let refused = super::guard::screen(&cache.guard, db, &keys).await;
        for (miss, _) in absent.iter_mut().zip(refused).filter(|(_, is_refused)| *is_refused) {
            miss.outcome = Some(Outcome::Absent);
        }
    }

    /// Decides each key by its lease. Says whether one of them may have been written meanwhile.
    async fn contend(self: &Rc<Self>, misses: &mut [Miss]) -> bool {
        if misses.iter().any(|miss| miss.rule.absence.is_some() && !miss.is_screened) {
            Box::pin(self.screen(misses)).await;
        }
        let (cache, now) = (&self.caller.cache, Instant::now());
        for miss in misses.iter_mut().filter(|miss| miss.outcome.is_none()) {
            miss.outcome = self.outcome_without_lease(miss, now);
        }
        if self.is_settled() {
            return false;
        }
        let claims: Vec<_> = misses
            .iter_mut()
            .filter(|miss| miss.outcome.is_none())
            .filter_map(|miss| self.join(miss, now))
            .collect();
        for claims in claims.chunks(CLAIMS_AT_ONCE) {
            join_all(claims.iter().map(|flight| cache.claim(flight, self.origin))).await;
        }
        for flight in misses.iter().filter_map(|miss| miss.flight.as_ref()) {
            while flight.phase() == Phase::Claiming {
                flight.claimed.notified().await;
            }
        }
        let now = Instant::now();
        for miss in misses.iter_mut().filter(|miss| miss.outcome.is_none()) {
            miss.outcome = self.outcome_by_lease(miss, now);
        }
        self.hold(misses).await;
        !self.is_settled() && misses.iter().any(|miss| miss.outcome.is_none())
    }

    fn outcome_without_lease(&self, miss: &Miss, now: Instant) -> Option<Outcome> {
        let cache = &self.caller.cache;
        if cache.is_degraded(&miss.rule, now) {
            miss.rule.counters().degraded_reads.add_one();
            let otherwise =
                if miss.rule.fallback.is_some() { Outcome::Fallback } else { Outcome::Error("is degraded") };
            return Some(miss.stale.map_or(otherwise, |_| Outcome::Stale));
        }
        let (old, db) = (miss.stale?, self.caller.session.current().db);
        let is_loading = miss.rule.loader.is_some() && cache.refresh_stale(db, self.key(miss), old, now);
        (is_loading || !cache.admission.has_room([&miss.rule], now)).then_some(Outcome::Stale)
    }

    /// Joins the key's flight, and returns it if it is new and has to be claimed in Redis.
    fn join(&self, miss: &mut Miss, now: Instant) -> Option<Rc<Flight>> {
        let cache = &self.caller.cache;
        let is_current = |flight: &Rc<Flight>| {
            flight.is_live(now)
                && (flight.phase() != Phase::Elsewhere
                    || flight.is_watched.get()
                    || now < flight.last_checked.get() + REMOTE_LEASE_TRUST)
        };
        miss.flight = cache.flights.get(miss.id).filter(is_current);
        if miss.flight.is_some() {
            return None;
        }
        let flight =
            cache.flights.begin(miss.id, self.key(miss), &miss.rule, self.caller.session.identity(), now);
        miss.flight = Some(flight.clone());
        let is_held =
            !miss.rule.wait.is_zero() && flight.shape.borrow().is_held(now) && !cache.is_unheld(miss.id, now);
        if miss.stale.is_some() || is_held && flight.shape.borrow_mut().may_record_lease(now) {
            return Some(flight);
        } else if is_held {
            cache.upstream.counters.leases_kept_local.add_one();
        }
        // The flight still merges this sidecar's callers, and tells a fill from other writes.
        flight.enter(Phase::Won(self.origin));
        None
    }

    fn outcome_by_lease(&self, miss: &Miss, now: Instant) -> Option<Outcome> {
        let flight = miss.flight.as_ref()?;
        let mut lease = flight.lease.borrow_mut();
        let is_double_check =
            lease.is_live(now) && hold::is_double_check(&lease, self.origin, &flight.shape.borrow(), now);
        lease.reread_given |= is_double_check;
        if is_double_check || lease.phase == Phase::Won(self.origin) {
            self.pipeline_batch.note_owed_fill();
            return Some(Outcome::Nil);
        }
        miss.stale.filter(|_| lease.is_live(now) && !self.is_settled()).map(|_| Outcome::Stale)
    }

    /// Finds a permit for the read's nils, or decides what it gets instead. Says whether it queued.
    async fn admit(self: &Rc<Self>, misses: &mut [Miss], permit: &mut Option<Permit>, is_last: bool) -> bool {
        let (admission, now) = (&self.caller.cache.admission, Instant::now());
        for miss in misses.iter_mut() {
            // Within its TTL, a value is withheld only from the holder of its lease.
            let is_valid = miss.stale.is_some_and(|old| old.ends_at_ttl());
            miss.outcome.get_or_insert(if is_valid { Outcome::Stale } else { Outcome::Nil });
        }
        let nils = || misses.iter().filter(|miss| miss.outcome == Some(Outcome::Nil));
        let is_refused = misses.iter().any(|miss| matches!(miss.outcome, Some(Outcome::Error(_))));
        if is_refused || permit.is_some() || !nils().any(|miss| admission.limits(&miss.rule)) {
            return false;
        }
        *permit = admission.try_take(nils().map(|miss| &miss.rule), now);
        if permit.is_some() {
            return false;
        }
        let patience =
            nils().filter(|miss| miss.stale.is_none()).map(|miss| self.arrived + miss.rule.wait).min();
        if let Some(deadline) = patience.filter(|deadline| now < *deadline && !is_last && !self.is_settled())
        {
            *permit = Box::pin(admission.queue(self, nils().collect(), deadline)).await;
            return true;
        }
        for miss in misses.iter_mut().filter(|miss| miss.outcome == Some(Outcome::Nil)) {
            miss.outcome = Some(match (miss.stale, miss.rule.overflow) {
                (Some(_), _) => Outcome::Stale,
                (None, Overflow::Miss) => Outcome::Nil,
                (None, Overflow::Fallback) => Outcome::Fallback,
                (None, Overflow::Error) => Outcome::Error("has too many fills in flight"),
            });
            miss.stale.is_none().then(|| miss.rule.counters().overflows.add_one());
        }
        false
    }
}
