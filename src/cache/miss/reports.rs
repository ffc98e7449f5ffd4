//! Turns what the coordinator reports into figures and log lines.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Instant};

use super::subject::Subject;
use crate::{
    cache::{
        rules::{ActiveRule, RuleState},
        telemetry::Telemetry,
    },
    protect::{
        coordinator::{Coordinator, Reason, Report, RuleId, ShapeId},
        recent::KeyId,
    },
    stats::{SidecarCounters, Throttle},
};

pub struct Reports {
    counters: Rc<SidecarCounters>,
    telemetry: Rc<Telemetry>,
    rules: RefCell<BTreeMap<RuleId, Rc<RuleState>>>,
    warnings: RefCell<BTreeMap<(RuleId, Option<Reason>), Throttle>>,
}

impl Reports {
    pub fn new(counters: Rc<SidecarCounters>, telemetry: Rc<Telemetry>) -> Self {
        Self { counters, telemetry, rules: RefCell::default(), warnings: RefCell::default() }
    }

    pub fn define(&self, rule: &ActiveRule) {
        self.rules.borrow_mut().insert(rule.state.id.get(), rule.state.clone());
    }

    pub fn note(
        &self,
        report: Report,
        coordinator: &Coordinator,
        named: impl Fn(KeyId) -> Option<Rc<Subject>>,
        now: Instant,
    ) {
        let rules = self.rules.borrow();
        let state = |rule: RuleId| &rules[&rule];
        match report {
            Report::Held { subject, rule, waiters } => {
                state(rule).counters.reads_held.add_one();
                if let Some(subject) = named(subject) {
                    state(rule).trend.borrow_mut().note_waiters(waiters, subject.key());
                }
            }
            Report::HoldEnded { rule, after, has_saved } => {
                state(rule).hold_times.record(after);
                if has_saved {
                    state(rule).counters.origin_calls_saved.add_one();
                    state(rule).comparison.borrow_mut().note_merged();
                } else {
                    state(rule).trend.borrow_mut().note_wasted(after);
                }
            }
            Report::TimedOut { rule } => state(rule).counters.holds_timed_out.add_one(),
            Report::Queued { rule } => {
                state(rule).counters.reads_queued.add_one();
                // The automatic cap announces itself.
                if coordinator.automatic_cap(rule, now).is_none() && state(rule).cap_warning.allows(now) {
                    let rule = &coordinator.rule(rule).name;
                    tracing::warn!(
                        "rule {rule:?}: misses are queueing, as `max_fills`, `fleet_max_fills` or `max_miss_rate` has been reached"
                    );
                }
            }
            Report::Overflowed { rule } => state(rule).counters.overflows.add_one(),
            Report::Granted { rule } => state(rule).counters.leases_granted.add_one(),
            Report::TakenOver { rule } => state(rule).counters.takeovers.add_one(),
            Report::FilledAgain { rule, took } => {
                state(rule).counters.duplicate_fills.add_one();
                state(rule).comparison.borrow_mut().note_fill(took, now);
            }
            Report::Unfilled { rule } => state(rule).counters.leases_unfilled.add_one(),
            Report::KeptLocal => self.counters.leases_kept_local.add_one(),
            Report::Filled { subject, rule, took } => {
                let state = state(rule);
                state.counters.fills.add_one();
                state.fill_times.record(took);
                state.trend.borrow_mut().note_fill(took);
                state.comparison.borrow_mut().note_fill(took, now);
                if let Some(subject) = named(subject) {
                    self.telemetry.see_fill(subject.identity.db, subject.key(), &subject.rule, took, now);
                }
            }
            Report::FilledAfterError { rule } => {
                state(rule).counters.fills_after_errors.add_one();
                if self.warnings.borrow_mut().entry((rule, None)).or_default().allows(now) {
                    let rule = &coordinator.rule(rule).name;
                    tracing::warn!(
                        "rule {rule:?}: the application takes an error for a miss and queries the database anyway; \
                         a `fallback` would keep it away"
                    );
                }
            }
            Report::HoldsCut { shape, why } => self.warn_of_cut(coordinator, shape, why, now),
            Report::Capped { rule, is_engaged: true } => {
                self.counters.caps_engaged.add_one();
                let rule = &coordinator.rule(rule).name;
                tracing::warn!(
                    "rule {rule:?}: fills have slowed while many are in flight, so the fleet limits them for now"
                );
            }
            Report::Capped { rule, is_engaged: false } => {
                tracing::info!("rule {:?}: the cap on fills has lifted", coordinator.rule(rule).name)
            }
        }
    }

    fn warn_of_cut(&self, coordinator: &Coordinator, shape: ShapeId, why: Reason, now: Instant) {
        if !self.warnings.borrow_mut().entry((shape.rule, Some(why))).or_default().allows(now) {
            return;
        }
        let (rule, shape) =
            (&coordinator.rule(shape.rule).name, coordinator.shape(shape).name.escape_ascii());
        let reason = match why {
            Reason::NoFill => "are not held for a while: too many waited for a fill that never came",
            Reason::PoolFull => "are held less: held reads had used up the client's pool, or `max_held`",
            Reason::SharedConnection => "are not held on shared connections: their fills outlast `max_stall`",
            Reason::ClientTimeout => "are held less: their fills outlast the client's timeout, or `wait`",
            Reason::OwnFill => "are not held on their filler's own connection for a while",
            Reason::UnprotectedRead | Reason::Other => "are held less",
        };
        tracing::warn!("rule {rule:?}: reads of {shape} {reason}");
    }
}
