//! Looks at the counters once a second: extends the timeline, and diagnoses each rule.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant, SystemTime},
};

use tokio::time::{MissedTickBehavior, interval_at};

use crate::{
    cache::{ActiveRule, Cache},
    stats::{Point, RedisEvents, Tally, Throttle, Timeline, Trouble},
};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Monitor {
    pub timeline: RefCell<Timeline>,
    /// The reads that were seen while there was no rule, until the history takes them.
    pub unprotected: Cell<Tally>,
    warnings: [Throttle; Trouble::ALL.len()],
}

impl Monitor {
    pub fn start(cache: Rc<Cache>) -> Rc<Self> {
        let monitor = Rc::new(Self::default());
        tokio::task::spawn_local(monitor.clone().run(cache));
        monitor
    }

    async fn run(self: Rc<Self>, cache: Rc<Cache>) {
        let mut last = Instant::now();
        let mut ticks = interval_at((last + SECOND).into(), SECOND);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let (now, time) = (Instant::now(), unix_seconds());
            let seconds = (now - std::mem::replace(&mut last, now)).as_secs_f64();
            let protected = cache
                .rules()
                .iter()
                .map(|rule| self.examine(rule, &cache.telemetry.redis_events, now))
                .reduce(Tally::plus);
            // With no rule, the charts show the traffic that one could protect.
            let tally = protected.unwrap_or(cache.telemetry.unprotected.take());
            if protected.is_none() {
                self.unprotected.update(|sum| sum.plus(tally));
            }
            cache.telemetry.end_second(now);
            self.timeline.borrow_mut().add(Point { at: time.saturating_sub(1), seconds, tally }, time);
        }
    }

    fn examine(&self, rule: &ActiveRule, redis_events: &RedisEvents, now: Instant) -> Tally {
        rule.state.comparison.borrow_mut().find_peak();
        let mut trend = rule.state.trend.borrow_mut();
        let second = trend.end_second(Tally::of(rule.counters()), rule, redis_events);
        if let Some(finding) = trend.finding.as_mut().filter(|finding| !finding.is_logged && !finding.is_new)
            && self.warnings[finding.trouble as usize].allows(now)
        {
            finding.is_logged = true;
            tracing::warn!(diagnosis = finding.trouble.name(), "rule {:?}: {finding}", rule.name);
        }
        second
    }
}

/// Names the sidecar's state: an outage, or else the gravest trouble under any rule.
pub fn diagnosis(cache: &Cache) -> &'static str {
    if cache.upstream.is_any_down() {
        return "redis_down";
    }
    Trouble::name_or_healthy(cache.rules().iter().filter_map(|rule| rule.trouble()).max())
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
