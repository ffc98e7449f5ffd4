//! What the sidecars' records say about the fleet, and about what each rule has changed.

use std::time::SystemTime;

use redis::RedisResult;

use crate::{
    admin::fleet::{Member, View, Viewer},
    advice::checkup::{Finding, Level},
    config::Address,
    protect::rules::Rule,
    stats::{Period, Periods, Tally},
    upstream::ControlClient,
};

const MAX_NAMED: usize = 5;

pub async fn read(control: &ControlClient, primary: &Address) -> RedisResult<View> {
    let here = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let now = control.time_on(primary).await.unwrap_or_else(|_| here());
    View::read(control, now.as_secs(), Viewer { own: None, last_failure: 0 }).await
}

pub fn findings(view: &View) -> Vec<Finding> {
    if view.0.is_empty() {
        return vec![Level::Skipped.of("no sidecar has a record yet; one with a rule writes it within 10 s")];
    }
    let totals = Tally::by_name(|counter| view.total(counter));
    let mut findings = vec![Level::Ok.of(format!(
        "sidecars running: {}; reads: {}; misses: {}; reads held: {}; reads turned away: {}",
        view.count(|member| !member.is_gone),
        totals.reads(),
        totals.misses,
        totals.reads_held,
        totals.turned_away()
    ))];
    let mut warn = |what: &str, is_so: fn(&Member) -> bool, detail: fn(&Member) -> String| {
        let named = view.0.iter().filter(|member| is_so(member)).take(MAX_NAMED);
        let named: Vec<_> =
            named.map(|member| format!("{} ({})", member.record.name, detail(member))).collect();
        let more = match view.count(is_so) - named.len() {
            0 => String::new(),
            count => format!(", and {count} more that SNOWSHED FLEET lists"),
        };
        findings.extend(
            (!named.is_empty()).then(|| Level::Warning.of(format!("{what}: {}{more}", named.join(", ")))),
        );
    };
    warn("in trouble", Member::is_in_trouble, |it| match &it.record.troubled_rule {
        Some(rule) => format!("{} under {rule:?}", it.record.diagnosis),
        None => it.record.diagnosis.clone(),
    });
    warn("the last reload failed", Member::has_failed_to_reload, |it| it.record.reload.clone());
    warn(
        "gone, or unable to write to Redis",
        |it| it.is_gone,
        |it| format!("silent for {} s", it.seconds_ago),
    );
    warn("other rules than most", |it| it.has_other_rules, |it| it.record.config.clone());
    findings
}

pub fn comparison(rule: &Rule, periods: &Periods) -> Vec<Finding> {
    let describe = |(state, period): (&str, Period)| {
        let wait =
            period.miss_to_value().map(|mean| format!(", {} ms from a miss to its value", mean.as_millis()));
        Some(Level::Ok.of(format!(
            "{state} for {} reads: {:.1} misses per 1,000, at most {} fills at once{}",
            period.reads,
            period.misses_per_1000_reads()?,
            period.peak_fills,
            wait.unwrap_or_default()
        )))
    };
    let estimate = match (periods.estimated_saved(), periods.estimated_avoidable(rule)) {
        (Some(saved @ 0..), _) => {
            Some(Level::Ok.of(format!("estimate: {saved} queries saved while on, if the traffic was alike")))
        }
        (Some(saved), _) => Some(Level::Warning.of(format!(
            "estimate: {} queries added while on, if the traffic was alike",
            saved.unsigned_abs()
        ))),
        (None, Some(avoidable)) if periods.on.reads == 0 => Some(Level::Ok.of(format!(
            "estimate: it would have saved {avoidable} of {} queries, not counting duplicates between sidecars",
            periods.off.misses
        ))),
        _ => None,
    };
    [("off", periods.off), ("on", periods.on)].into_iter().filter_map(describe).chain(estimate).collect()
}
