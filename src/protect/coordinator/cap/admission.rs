//! Takes each permit through its gates, and frees it when its fill comes or is given up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{
    budget::{Budget, BudgetView},
    controller::{millis, overdue_after},
    evidence::{AdmittedBy, Kind, UsualTime},
    limiter::Limiter,
    messages::{BudgetCall, BudgetReply, Scope},
    permit::{AwaitedFill, Gate, Permit, Request},
    queue::{GateStatus, Ticket},
};
use crate::protect::{
    coordinator::{
        ids::{ReadId, RuleId, ShapeId},
        shapes::Shapes,
        tuning::Tuning,
    },
    rules::{Caps, Priority},
};

/// More unanswered nils than this are a scan, and no database's queries.
const MAX_AWAITED_FILLS: usize = 16_000;

/// A scope's two gates: the limits of this sidecar, and the budget of the fleet.
struct Gates {
    limiter: Limiter,
    budget: Budget,
    was_engaged: bool,
}

pub struct Admission {
    tuning: Tuning,
    sidecar: u64,
    is_automatic: bool,
    scopes: BTreeMap<Scope, Gates>,
    /// The scopes that may have a read to admit or a call to make.
    busy: BTreeSet<Scope>,
    permits: foldhash::HashMap<ReadId, Permit>,
    checks: BTreeSet<(Instant, ReadId)>,
}

impl Admission {
    pub fn new(sidecar: u64, tuning: Tuning) -> Self {
        let (scopes, busy, permits, checks) = Default::default();
        Self { tuning, sidecar, is_automatic: false, scopes, busy, permits, checks }
    }

    fn gates(&mut self, scope: Scope) -> &mut Gates {
        self.busy.insert(scope);
        let new =
            || Gates { limiter: Limiter::default(), budget: Budget::new(self.tuning), was_engaged: false };
        self.scopes.entry(scope).or_insert_with(new)
    }

    fn budget(&self, rule: RuleId) -> Option<&Budget> {
        self.scopes.get(&Scope::Rule(rule)).map(|gates| &gates.budget)
    }

    fn admitted_by(&self, read: ReadId, rule: RuleId) -> AdmittedBy {
        self.budget(rule).map_or(AdmittedBy::NoLimit, |budget| budget.admitted_by(read))
    }

    pub fn has_permit(&self, read: ReadId) -> bool {
        self.permits.contains_key(&read)
    }

    pub fn set_caps(&mut self, scope: Scope, caps: Caps) {
        let is_automatic = self.is_automatic && scope != Scope::AllRules;
        let Gates { limiter, budget, .. } = self.gates(scope);
        (limiter.caps, budget.fixed_limit, budget.is_automatic) = (caps, caps.fleet_max_fills, is_automatic);
    }

    pub fn set_automatic(&mut self, is_automatic: bool) {
        self.is_automatic = is_automatic;
        let caps: Vec<_> = self.scopes.iter().map(|(scope, gates)| (*scope, gates.limiter.caps)).collect();
        caps.into_iter().for_each(|(scope, caps)| self.set_caps(scope, caps));
    }

    /// How many reads have passed all their gates.
    pub fn in_flight(&self) -> usize {
        self.permits.values().filter(|permit| permit.passed == permit.gates.len()).count()
    }

    pub fn view(&self, scope: Scope, now: Instant) -> BudgetView {
        self.scopes.get(&scope).map_or_else(BudgetView::default, |Gates { limiter, budget, .. }| {
            let view = budget.view(now);
            BudgetView { queued: view.queued + limiter.queued(), ..view }
        })
    }

    pub fn automatic_limit(&self, rule: RuleId, now: Instant) -> Option<usize> {
        self.budget(rule)?.automatic_limit(now)
    }

    /// Whether any limit applies to the rule's fills now.
    pub fn is_capped(&self, rule: RuleId, now: Instant) -> bool {
        let is_fixed = |scope| self.scopes.get(&scope).is_some_and(|it| it.limiter.caps != Caps::default());
        is_fixed(Scope::Rule(rule)) || is_fixed(Scope::AllRules) || self.automatic_limit(rule, now).is_some()
    }

    pub fn is_confirmed(&self, rule: RuleId, now: Instant) -> bool {
        self.budget(rule).is_some_and(|budget| budget.is_confirmed(now))
    }

    pub fn are_fills_dying(&self, rule: RuleId, now: Instant) -> bool {
        self.budget(rule).is_some_and(|budget| budget.are_fills_dying(now))
    }

    /// While the rule's automatic cap is engaged, how long a fill may take before it is late.
    pub fn crowded_time(&self, shape: ShapeId, shapes: &Shapes, now: Instant) -> Option<Duration> {
        let budget = self.budget(shape.rule).filter(|budget| budget.automatic_limit(now).is_some())?;
        let time = budget.crowded_time(self.usual(shape, shapes), now);
        Some(time.map_or(self.tuning.shortest_lease, |time| time.mul_f64(self.tuning.slow_factor)))
    }

    fn usual(&self, shape: ShapeId, shapes: &Shapes) -> UsualTime {
        let fills = shapes.get(shape).fills;
        // The rule's baseline may come from much quicker shapes, so it is the last resort.
        let baseline = shapes.baseline(shape, |own| own.usual().or(fills.typical()).is_some());
        let typical = fills.typical().filter(|_| !baseline.is_settled());
        UsualTime {
            millis: baseline.usual().into_iter().chain(typical).min().map(millis),
            is_settled: baseline.is_settled(),
        }
    }

    /// How long after its nil a fill is overdue. It is `None` if no fill has been seen to compare it with.
    fn overdue_after(&self, shape: ShapeId, shapes: &Shapes) -> Option<Duration> {
        let usual = self.usual(shape, shapes).millis?;
        Some(Duration::from_secs_f64(overdue_after(usual, &self.tuning) / 1000.0))
    }

    /// Where the read's request stands, if it has made one.
    pub fn status(&self, read: ReadId) -> Option<GateStatus> {
        let permit = self.permits.get(&read)?;
        Some(match permit.gates.get(permit.passed) {
            None => GateStatus::Granted,
            Some(Gate::Fleet(scope)) if !self.scopes[scope].budget.is_full() => GateStatus::Asking,
            Some(_) => GateStatus::Queued,
        })
    }

    pub fn ask(&mut self, read: ReadId, request: Request, now: Instant) -> GateStatus {
        let Request { rules, priority, arrived, time, length, is_exempt } = request;
        let mut gates = SmallVec::new();
        for scope in rules.iter().map(|rule| Scope::Rule(*rule)).chain([Scope::AllRules]) {
            let caps = self.scopes.get(&scope).map(|gates| gates.limiter.caps).unwrap_or_default();
            gates.extend(
                (caps.max_fills.is_some() || caps.max_miss_rate.is_some()).then_some(Gate::Sidecar(scope)),
            );
            gates.extend(
                (scope != Scope::AllRules || caps.fleet_max_fills.is_some()).then_some(Gate::Fleet(scope)),
            );
        }
        let ticket = Ticket { read, priority, arrived, time, length, is_exempt };
        self.permits.insert(read, Permit { ticket, gates, passed: 0, awaited: None });
        self.advance(read, 0, now)
    }

    /// Gives a permit to a load, which cannot queue, if there is room as far as this sidecar knows. Otherwise the
    /// request has to be handed back.
    pub fn take_now(&mut self, read: ReadId, request: Request, now: Instant) -> bool {
        let mut status = self.ask(read, request, now);
        while let Some(Permit { ticket, gates, passed, .. }) =
            self.permits.get(&read).filter(|_| status == GateStatus::Asking)
            && let (ticket, passed, Gate::Fleet(scope)) = (*ticket, *passed, gates[*passed])
            && let view = self.view(scope, now)
            && view.limit.is_none_or(|limit| view.in_use < limit)
        {
            self.gates(scope).budget.hold(&gate_ticket(ticket, scope), AdmittedBy::NoLimit, now);
            status = self.advance(read, passed + 1, now);
        }
        status == GateStatus::Granted
    }

    /// Takes the permit through as many gates as will let it pass, after the first `passed`.
    fn advance(&mut self, read: ReadId, mut passed: usize, now: Instant) -> GateStatus {
        let Some(Permit { ticket, gates, .. }) = self.permits.get(&read) else { return GateStatus::Queued };
        let (ticket, gates, mut status) = (*ticket, gates.clone(), GateStatus::Granted);
        while let Some(&gate) = gates.get(passed).filter(|_| status == GateStatus::Granted) {
            status = match gate {
                Gate::Sidecar(scope) => self.gates(scope).limiter.enter(gate_ticket(ticket, scope), now),
                Gate::Fleet(scope) => self.gates(scope).budget.enter(gate_ticket(ticket, scope), now),
            };
            passed += usize::from(status == GateStatus::Granted);
        }
        self.permits.entry(read).and_modify(|permit| permit.passed = passed);
        status
    }

    /// Lets a queued read through without room. The automatic cap still counts its query, and sees how it fares.
    pub fn overflow(&mut self, read: ReadId, now: Instant) {
        let Some(permit) = self.permits.get(&read) else { return };
        let (ticket, passed) = (permit.ticket, permit.passed);
        match permit.gates.get(passed) {
            Some(&Gate::Fleet(scope)) if self.scopes[&scope].budget.automatic_limit(now).is_some() => {
                self.gates(scope).budget.hold(&gate_ticket(ticket, scope), AdmittedBy::Overflow, now);
                self.permits.entry(read).and_modify(|permit| {
                    permit.gates.truncate(passed + 1);
                    permit.passed = passed + 1;
                });
            }
            _ => self.hand_back(read, now),
        }
    }

    /// The next read whose [`GateStatus`] has changed.
    pub fn next_admitted(&mut self, now: Instant) -> Option<ReadId> {
        let (read, has_passed) = self.busy.iter().find_map(|scope| {
            let Gates { limiter, budget, .. } = self.scopes.get_mut(scope)?;
            limiter.admit_next(now).map(|read| (read, true)).or_else(|| budget.next_news(now))
        })?;
        if let Some(permit) = self.permits.get(&read).filter(|_| has_passed) {
            self.advance(read, permit.passed + 1, now);
        }
        Some(read)
    }

    /// Finishes an event. For each busy scope, `out` is given any call to make to Redis, and whether the
    /// automatic cap is now engaged if that has changed.
    pub fn flush(&mut self, now: Instant, mut out: impl FnMut(Scope, Option<BudgetCall>, Option<bool>)) {
        self.busy.retain(|scope| {
            let Some(Gates { limiter, budget, was_engaged }) = self.scopes.get_mut(scope) else {
                return false;
            };
            let is_engaged = budget.automatic_limit(now).is_some();
            let change = (std::mem::replace(was_engaged, is_engaged) != is_engaged).then_some(is_engaged);
            out(*scope, budget.next_call(self.sidecar, now), change);
            is_engaged
                || limiter.queued() > 0
                || budget.view(now).queued > 0
                || budget.next_timeout().is_some()
        });
    }

    pub fn take_reply(&mut self, scope: Scope, reply: BudgetReply, now: Instant) {
        self.gates(scope).budget.take_reply(reply, now);
    }

    /// Ends a permit that has led to no nil, or a request for one.
    pub fn hand_back(&mut self, read: ReadId, now: Instant) {
        let Some(Permit { ticket, gates, passed, awaited, .. }) = self.permits.remove(&read) else { return };
        if let Some(awaited) = awaited {
            self.checks.remove(&(awaited.next_check, read));
        }
        for gate in gates.into_iter().take(passed + 1) {
            match gate {
                Gate::Sidecar(scope) => {
                    self.gates(scope).limiter.leave(&gate_ticket(ticket, scope), awaited.is_some())
                }
                Gate::Fleet(scope) => self.gates(scope).budget.leave(&gate_ticket(ticket, scope), now),
            }
        }
    }

    /// Keeps the permit until its `nils` are answered, or until they are not expected to be.
    pub fn await_fill(
        &mut self,
        read: ReadId,
        nils: usize,
        shape: ShapeId,
        is_sample: bool,
        shapes: &mut Shapes,
        now: Instant,
    ) {
        let Some(permit) = self.permits.get(&read).filter(|permit| permit.passed == permit.gates.len())
        else {
            return self.hand_back(read, now);
        };
        if is_sample && permit.ticket.is_exempt {
            shapes.get_mut(shape).flags.note_passed(now, &self.tuning);
        }
        let awaited = AwaitedFill {
            shape,
            unfilled: nils,
            since: now,
            is_sample,
            is_overdue: false,
            slowest_fill: None,
            next_check: now,
        };
        let overdue = self.overdue_after(shape, shapes).unwrap_or(self.tuning.unknown_patience / 2);
        self.schedule(read, awaited, now + overdue.min(permit.ticket.length));
        if self.checks.len() > MAX_AWAITED_FILLS
            && let Some(&(_, oldest)) = self.checks.first()
            && !self.has_fixed_cap(oldest)
        {
            self.hand_back(oldest, now);
        }
    }

    fn schedule(&mut self, read: ReadId, awaited: AwaitedFill, next_check: Instant) {
        self.checks.remove(&(awaited.next_check, read));
        self.checks.insert((next_check, read));
        self.permits
            .entry(read)
            .and_modify(|permit| permit.awaited = Some(AwaitedFill { next_check, ..awaited }));
    }

    /// A number that an operator chose is a promise, so such permits are kept for a whole lease.
    pub fn has_fixed_cap(&self, read: ReadId) -> bool {
        let is_fixed = |gate: &Gate| match gate {
            Gate::Sidecar(scope) => self.scopes[scope].limiter.caps.max_fills.is_some(),
            Gate::Fleet(scope) => self.scopes[scope].budget.fixed_limit.is_some(),
        };
        self.permits.get(&read).is_some_and(|permit| permit.gates.iter().any(is_fixed))
    }

    /// A write has answered one of the read's nils, which was given at `began`. `is_sample` says whether
    /// the write surely answers that nil and no other.
    pub fn note_write(
        &mut self,
        read: ReadId,
        shape: ShapeId,
        began: Instant,
        is_sample: bool,
        shapes: &mut Shapes,
        now: Instant,
    ) {
        let awaited = self.permits.get(&read).and_then(|permit| permit.awaited);
        let is_past_cap = self.admitted_by(read, shape.rule) == AdmittedBy::Overflow;
        let is_evidence = awaited.is_none() || self.permits.get(&read).is_some_and(Permit::is_evidence);
        shapes.get_mut(shape).flags.note_fill(now, &self.tuning);
        if is_sample && is_evidence || is_past_cap {
            let (kind, tuning) = (
                Kind::Filled { usual: self.usual(shape, shapes), has_lapsed: awaited.is_none() },
                self.tuning,
            );
            let budget = &mut self.gates(Scope::Rule(shape.rule)).budget;
            budget.note(read, began, kind, now);
            // Compared with the quickest fill most seem slow, so a cap that went by that would never lift.
            let is_learning = !shapes.get(shape).baseline.is_settled() && budget.is_within_proven_limit(read);
            let is_capped = budget.automatic_limit(now).is_some();
            if is_learning || !is_capped || budget.has_room_to_spare(now) {
                shapes.update_baselines(shape, |baseline| {
                    baseline.record(now - began, is_capped, now, &tuning);
                    awaited
                        .into_iter()
                        .for_each(|awaited| baseline.note_outcome(awaited.is_overdue, &tuning));
                });
            }
        }
        match awaited {
            // Some callers query for an `MGET`'s keys one by one. Others find no row for some, and are done.
            Some(awaited) if awaited.unfilled > 1 => {
                let slowest = awaited.slowest_fill.unwrap_or_default().max(now - awaited.since);
                let awaited = AwaitedFill {
                    unfilled: awaited.unfilled - 1,
                    since: now,
                    is_sample: false,
                    slowest_fill: Some(slowest),
                    ..awaited
                };
                self.schedule(
                    read,
                    awaited,
                    now + slowest.mul_f64(self.tuning.slow_factor) + self.tuning.noise,
                );
            }
            _ => self.hand_back(read, now),
        }
    }

    /// Reports the nils whose fills are overdue, and frees the permits of those that are not coming.
    pub fn expire(&mut self, shapes: &mut Shapes, now: Instant) {
        while let Some(&(_, read)) = self.checks.first().filter(|(at, _)| *at <= now) {
            let Some((permit, awaited)) = self.permits.get(&read).and_then(|it| Some((it, it.awaited?)))
            else {
                self.checks.pop_first();
                continue;
            };
            let (ticket, scope, tuning) = (permit.ticket, Scope::Rule(awaited.shape.rule), self.tuning);
            let is_evidence = permit.is_evidence();
            // A key is never overdue if nobody has been seen to fill such keys, since they may be flags.
            let overdue =
                self.overdue_after(awaited.shape, shapes).map(|it| awaited.since + it.min(ticket.length));
            if let Some(overdue) = overdue.filter(|_| is_evidence && !awaited.is_overdue) {
                if now < overdue {
                    // Other sidecars have told this one the shape's usual time since it gave the nil.
                    self.schedule(read, awaited, overdue);
                    continue;
                }
                let baseline = shapes.baseline(awaited.shape, |own| own.has_outcomes(&tuning));
                self.gates(scope).budget.note(
                    read,
                    awaited.since,
                    Kind::Overdue { surprise: baseline.surprise(&tuning) },
                    now,
                );
            }
            let ends = awaited.since + self.lifespan(read, &awaited, shapes, now).min(ticket.length);
            if now < ends {
                // What is known of the database may change long before then.
                self.schedule(
                    read,
                    AwaitedFill { is_overdue: true, ..awaited },
                    ends.min(now + (now - awaited.since) / 4 + tuning.noise),
                );
                continue;
            }
            if awaited.is_sample {
                self.note_lapse(read, awaited, is_evidence, shapes, now);
            }
            self.hand_back(read, now);
        }
    }

    /// Learns from a nil that nobody has answered.
    fn note_lapse(
        &mut self,
        read: ReadId,
        awaited: AwaitedFill,
        is_evidence: bool,
        shapes: &mut Shapes,
        now: Instant,
    ) {
        let (AwaitedFill { shape: id, since, .. }, tuning) = (awaited, self.tuning);
        let (budget, shape) = (&mut self.gates(Scope::Rule(id.rule)).budget, shapes.get_mut(id));
        let flags = match budget.automatic_limit(now).map(|_| budget.admitted_by(read)) {
            _ if !is_evidence => shape.flags.exists(now, &tuning).into(),
            // Rows may be missing or slow, so a shape that has been seen filled can only keep its allowance.
            _ if shape.fills.typical().is_some() => 0,
            // Few lookups of flags get a permit, so each stands for many that are queued.
            Some(AdmittedBy::Permit) => tuning.samples.pow(2),
            // This query may have been killed, although later ones were quick.
            Some(_) => 0,
            None => budget.has_quick_fill_since(since).into(),
        };
        shape.flags.note_unanswered(flags, now, &tuning);
        if is_evidence {
            budget.note(read, since, Kind::Lapsed, now);
            shapes.update_baselines(id, |baseline| baseline.note_outcome(true, &tuning));
        }
    }

    /// The age at which a nil that is overdue is taken for one that nobody will answer.
    fn lifespan(&self, read: ReadId, awaited: &AwaitedFill, shapes: &Shapes, now: Instant) -> Duration {
        let (rule, factor) = (awaited.shape.rule, self.tuning.slow_factor);
        match (self.crowded_time(awaited.shape, shapes, now), self.admitted_by(read, rule)) {
            _ if awaited.slowest_fill.is_some() => Duration::ZERO,
            _ if self.has_fixed_cap(read) => Duration::MAX,
            // Slow fills lengthen the lease, and killed queries must not use up the limit for all that time.
            // A read of several keys is left its lease, because its late fill could not undo the verdict.
            (_, AdmittedBy::Overflow) if awaited.unfilled == 1 && self.are_fills_dying(rule, now) => {
                self.tuning.shortest_lease
            }
            (_, AdmittedBy::Overflow) => Duration::MAX,
            (Some(time), AdmittedBy::Permit) => time.mul_f64(factor),
            // The queries from before the cap may have been killed, and the database would then stand idle.
            (Some(time), _) => time.div_f64(factor.sqrt()),
            _ if self.budget(rule).is_some_and(|it| it.has_quick_fill_since(awaited.since)) => Duration::ZERO,
            _ => Duration::MAX,
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let busy = self.busy.iter().filter_map(|scope| self.scopes.get(scope));
        let of_gates = busy.flat_map(|gates| [gates.limiter.next_timeout(), gates.budget.next_timeout()]);
        of_gates.flatten().chain(self.checks.first().map(|(at, _)| *at)).min()
    }
}

/// A rule's own gates have only that rule's reads, so priority counts only at the gates of all rules.
fn gate_ticket(ticket: Ticket, scope: Scope) -> Ticket {
    if scope == Scope::AllRules { ticket } else { Ticket { priority: Priority::Normal, ..ticket } }
}
