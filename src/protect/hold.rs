//! Whether a read keeps waiting for somebody else's fill. Holding must pay for itself.

use std::time::{Duration, Instant};

use super::{
    lease::{Lease, Origin, Phase},
    rules::Rule,
    shape::Shape,
};

const ALONE: Duration = Duration::from_millis(50);
const REREAD: Duration = Duration::from_millis(50);
/// The winning connection may hold the filler itself, so its sidecar asks for the takeover first.
const HEAD_START: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    pub origin: Origin,
    pub arrived: Instant,
    /// First in line for the takeover.
    pub is_next: bool,
    pub alone_since: Option<Instant>,
    /// Its command or batch owes a fill of some other key.
    pub owes_a_fill: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    HoldUntil(Instant),
    /// The lease is over: try for the next one.
    Contend,
    /// The filler may be dead. One waiter in the fleet takes over.
    TakeOver,
    Nil(Release),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Deadline,
    Deleted,
    NotWorthHolding,
    LoneWaiter,
    WouldDeadlock,
}

/// Whether this read is the filler checking again, under its lock, before it goes to the database.
pub fn is_double_check(lease: &Lease, read: Origin, shape: &Shape, now: Instant) -> bool {
    let Phase::Won(winner) = lease.phase else { return false };
    let follows_nil = lease
        .told(read.connection)
        .is_some_and(|told| read.offset >= told.received && now < told.at + REREAD);
    shape.double_checks && !lease.reread_given && winner.connection == read.connection && follows_nil
}

/// `rule_fill` is the slowest recent fill of the whole rule.
pub fn judge(
    lease: &Lease,
    waiter: Waiter,
    rule: &Rule,
    shape: &Shape,
    rule_fill: Option<Duration>,
    now: Instant,
) -> Verdict {
    let patience = waiter.arrived + rule.wait;
    let deadline = if lease.awaits_its_nil() { patience } else { patience.min(lease.started + rule.wait) };
    let won_by_its_batch = matches!(lease.phase, Phase::Won(winner) if (winner.connection, winner.batch) == (waiter.origin.connection, waiter.origin.batch));

    if !lease.is_live(now) {
        return Verdict::Contend;
    } else if lease.phase == Phase::Void {
        return Verdict::Nil(Release::Deleted);
    } else if rule.wait.is_zero() {
        return Verdict::Nil(Release::NotWorthHolding);
    } else if now >= deadline {
        return Verdict::Nil(Release::Deadline);
    } else if !shape.is_held(now) {
        return Verdict::Nil(Release::NotWorthHolding);
    } else if waiter.owes_a_fill && !won_by_its_batch {
        return Verdict::Nil(Release::WouldDeadlock);
    } else if lease.awaits_its_nil() {
        return Verdict::HoldUntil(deadline.min(lease.lapses));
    }

    let shape_fill = shape.slowest_fill.get();
    let may_be_dead =
        waiter.is_next && !lease.is_taken_over && shape_fill.is_none_or(|took| took <= rule.wait / 2);
    let delay = if lease.phase == Phase::Elsewhere { HEAD_START.min(rule.wait / 8) } else { Duration::ZERO };
    let takeover = may_be_dead.then(|| lease.started + rule.wait / 2 + delay);
    let given_up = waiter
        .alone_since
        .zip(shape_fill.or(rule_fill))
        .map(|(since, took)| (since + ALONE).max(lease.started + took * 3 / 2));

    if takeover.is_some_and(|at| now >= at) {
        Verdict::TakeOver
    } else if given_up.is_some_and(|at| now >= at) {
        Verdict::Nil(Release::LoneWaiter)
    } else {
        Verdict::HoldUntil(
            [takeover, given_up].into_iter().flatten().fold(deadline.min(lease.lapses), Instant::min),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*};

    use super::{
        super::lease::tests::{MS, on, won},
        *,
    };

    fn waiter(now: Instant) -> Waiter {
        Waiter { origin: on(2), arrived: now, is_next: false, alone_since: None, owes_a_fill: false }
    }

    fn filled_in(ms: u32) -> Shape {
        let mut shape = Shape::default();
        shape.record_fill(MS * ms, Instant::now());
        shape
    }

    /// Moves the clock from one wake-up to the next, until the hold ends.
    fn outcome(lease: &Lease, waiter: Waiter, shape: &Shape) -> (u128, Verdict) {
        let mut now = waiter.arrived;
        loop {
            match judge(lease, waiter, &Rule::with_defaults("*"), shape, None, now) {
                Verdict::HoldUntil(later) => {
                    assert!(later > now, "a hold must not spin");
                    now = later;
                }
                verdict => return ((now - lease.started).as_millis(), verdict),
            }
        }
    }

    #[test]
    fn holds_end_when_the_lease_is_wait_old() {
        let now = Instant::now();
        assert_eq!(
            outcome(&won(now), waiter(now + MS * 300), &Shape::default()),
            (800, Verdict::Nil(Release::Deadline))
        );
    }

    #[test]
    fn one_waiter_replaces_a_dead_filler_unless_fills_are_slow() {
        let now = Instant::now();
        let next = Waiter { is_next: true, ..waiter(now) };
        assert_eq!(outcome(&won(now), next, &filled_in(100)), (400, Verdict::TakeOver));
        assert_eq!(outcome(&won(now), next, &filled_in(500)), (800, Verdict::Nil(Release::Deadline)));
    }

    #[test]
    fn a_lone_waiter_leaves_once_the_fill_is_overdue() {
        let now = Instant::now();
        let alone = |since| Waiter { alone_since: Some(since), ..waiter(since) };
        assert_eq!(outcome(&won(now), alone(now), &filled_in(100)), (150, Verdict::Nil(Release::LoneWaiter)));
        assert_eq!(
            outcome(&won(now), alone(now + MS * 200), &filled_in(100)),
            (250, Verdict::Nil(Release::LoneWaiter))
        );
    }

    #[test]
    fn a_lapsed_lease_is_contended_again() {
        let now = Instant::now();
        let mut lease = won(now);
        lease.lapses = now + MS * 300;
        assert_eq!(outcome(&lease, waiter(now), &Shape::default()), (300, Verdict::Contend));
    }

    #[test]
    fn a_winning_batch_waits_only_for_what_it_won() {
        let now = Instant::now();
        let owing = |connection| Waiter { origin: on(connection), owes_a_fill: true, ..waiter(now) };
        assert_eq!(
            outcome(&won(now), owing(2), &Shape::default()),
            (0, Verdict::Nil(Release::WouldDeadlock))
        );
        assert_eq!(outcome(&won(now), owing(1), &Shape::default()).0, 800);
    }

    #[test]
    fn a_double_check_is_prompt_and_follows_the_nil() {
        let (now, mut shape) = (Instant::now(), Shape::default());
        let reread = Origin { offset: 100, ..on(1) };
        assert!(!is_double_check(&won(now), reread, &shape, now));
        shape.double_checks = true;
        assert!(is_double_check(&won(now), reread, &shape, now + MS * 49));
        assert!(!is_double_check(&won(now), reread, &shape, now + MS * 50));
        assert!(!is_double_check(&won(now), Origin { offset: 99, ..reread }, &shape, now));
        assert!(!is_double_check(&won(now), Origin { connection: 2, ..reread }, &shape, now));
    }

    proptest! {
        #[test]
        fn nobody_is_held_longer_than_wait(
            arrived in 0..6000_u32, alone in option::of(0..900_u32), fill in option::of(0..2000_u32),
            is_next: bool, owes_a_fill: bool, phase in 0..3_usize,
        ) {
            let now = Instant::now();
            let mut lease = won(now);
            lease.phase = [lease.phase, Phase::Elsewhere, Phase::Void][phase];
            let alone_since = alone.map(|ms| now + MS * (arrived + ms));
            let waiter = Waiter { is_next, owes_a_fill, alone_since, ..waiter(now + MS * arrived) };
            let (released, _) = outcome(&lease, waiter, &fill.map(filled_in).unwrap_or_default());
            prop_assert!(released <= u128::from(arrived.max(800)));
        }
    }
}
