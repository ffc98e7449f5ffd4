//! `max_fills = "auto"`: engages the cap when the alarm goes off, and lifts it when it is not needed.
//!
//! The state is the fleet's. It is kept in Redis, and each sidecar folds its own evidence into it. Times
//! are milliseconds on Redis's clock.

use serde::{Deserialize, Serialize};

use super::{
    alarm::Alarm,
    evidence::{AdmittedBy, Evidence, Kind, Load, UsualTime},
    search::Cap,
};
use crate::protect::coordinator::tuning::Tuning;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Controller {
    /// The baseline for shapes that have none.
    quickest: Option<f64>,
    pub alarm: Alarm,
    cap: Option<Cap>,
    /// Until when the state is worth keeping in Redis.
    pub ends: f64,
}

impl Controller {
    /// Anything that cannot be read counts as no state, and is replaced by the next change.
    pub fn decode(state: &[u8]) -> Self {
        let json = state.strip_prefix(b"1:").and_then(|rest| rest.splitn(2, |byte| *byte == b':').nth(1));
        json.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
    }

    pub fn encode(&self, now: f64) -> Vec<u8> {
        let json = serde_json::to_string(self).unwrap_or_default();
        format!("1:{}:{json}", self.limit(now).unwrap_or(0)).into()
    }

    fn cap(&self, now: f64) -> Option<&Cap> {
        self.cap.as_ref().filter(|_| now < self.ends)
    }

    /// Whether there is a cap, which may have ended by now.
    pub fn has_cap(&self) -> bool {
        self.cap.is_some()
    }

    pub fn limit(&self, now: f64) -> Option<usize> {
        self.cap(now).map(|cap| cap.limit.max(1))
    }

    /// Whether the cap is engaged, and fills have shown that the cause is no scan for missing rows.
    /// Where slow queries are killed, the only fills that can show it are those under the limit.
    pub fn is_confirmed(&self, now: f64, tuning: &Tuning) -> bool {
        self.cap(now).is_some_and(|cap| cap.has_full_round || self.alarm.has_many_slow_fills(tuning))
    }

    /// The nils of a scan go unanswered just as killed queries do, so this needs a confirmed cap.
    pub fn are_fills_dying(&self, now: f64, tuning: &Tuning) -> bool {
        self.cap(now).is_some_and(|cap| cap.deaths > 0) && self.is_confirmed(now, tuning)
    }

    /// Whether the cap has engaged, and has yet to see a round of fills under its limit.
    pub fn is_draining(&self) -> bool {
        self.cap.as_ref().is_some_and(|cap| !cap.is_proven)
    }

    /// How long a fill is expected to take while the cap is engaged.
    pub fn crowded_time(&self, usual: UsualTime, now: f64, tuning: &Tuning) -> Option<f64> {
        Some(self.cap(now)?.slowdown.max(1.0) * self.baseline(usual, tuning)?)
    }

    /// The usual fill time plus a margin for noise, so that a fill of 3 ms in place of 1 ms is not taken for
    /// a crowded database.
    fn baseline(&self, usual: UsualTime, tuning: &Tuning) -> Option<f64> {
        Some(self.usual(usual)? + noise(tuning))
    }

    fn usual(&self, usual: UsualTime) -> Option<f64> {
        let quickest = self.quickest.filter(|_| !usual.is_settled);
        usual.millis.into_iter().chain(quickest).reduce(f64::min)
    }

    pub fn note(&mut self, evidence: Evidence, load: Load, tuning: &Tuning) {
        let (Evidence { began, at, .. }, age) = (evidence, (evidence.at - evidence.began).max(0.0));
        if at >= self.ends {
            self.alarm.forget_disproved_runs();
            if self.cap.take().is_some() {
                self.alarm.end_run();
            }
        }
        let slowdown = match evidence.kind {
            Kind::Overdue { surprise } => return self.note_overdue(evidence, surprise, tuning),
            Kind::Lapsed => None,
            Kind::Filled { usual, .. } => {
                self.quickest = Some(self.quickest.map_or(age, |quickest| quickest.min(age)));
                let is_quick = |usual: f64| age <= overdue_after(usual, tuning);
                // Only the shape's own time confirms the alarm, since the fleet's quickest may be another shape's.
                if usual.millis.is_some_and(|own| !is_quick(own)) {
                    self.alarm.note_slow_fill(began);
                } else if self.usual(usual).is_some_and(is_quick) {
                    self.note_quick(evidence, tuning);
                }
                self.baseline(usual, tuning).map(|baseline| (age + noise(tuning)) / baseline)
            }
        };
        let Some(cap) = &mut self.cap else { return };
        // A database that is merely slow would set off the alarm again, until its pace has become the usual one.
        if load.queued > 0 || cap.is_proven && slowdown.is_some() && cap.slowdown >= tuning.slow_factor {
            self.ends = self.ends.max(at + millis(tuning.cap_recheck) + age * tuning.slow_factor);
        }
        if !cap.note(evidence, slowdown, load, self.alarm.has_slow_fill(), tuning) {
            self.cap = None;
            self.alarm.disprove();
        }
    }

    fn note_quick(&mut self, Evidence { began, at, admitted_by, .. }: Evidence, tuning: &Tuning) {
        let ends_run = self.alarm.note_quick_fill(began);
        // A fill that began after the cap engaged may be quick because of it. It still lifts the cap if it ran
        // without a permit, and the cap has not been confirmed.
        let is_telling = admitted_by != AdmittedBy::Permit && !self.is_confirmed(at, tuning);
        let has_lifted =
            self.cap.take_if(|cap| if began < cap.engaged { ends_run } else { is_telling }).is_some();
        if has_lifted || ends_run && self.cap.is_none() {
            self.alarm.disprove();
        } else if ends_run {
            self.alarm.end_run();
        }
    }

    fn note_overdue(&mut self, Evidence { began, at, .. }: Evidence, surprise: f64, tuning: &Tuning) {
        if self.cap.is_some() || self.alarm.has_quick_fill_since(began) {
            return;
        }
        let period = (at - began).max(1.0) * tuning.slow_factor.powi(2);
        self.ends = self.ends.max(at + period);
        if self.alarm.note_overdue(began, at, period, surprise, tuning) {
            self.cap = Some(Cap::new(at, tuning));
            self.ends = at + millis(tuning.cap_recheck) + period * tuning.growth as f64;
        }
    }
}

/// How long after its nil a fill is overdue, if such fills usually take this long.
pub fn overdue_after(usual: f64, tuning: &Tuning) -> f64 {
    usual * tuning.slow_factor + noise(tuning)
}

pub fn millis(time: std::time::Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

fn noise(tuning: &Tuning) -> f64 {
    millis(tuning.noise)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A controller whose alarm has been confirmed.
    pub fn capped(cap: Cap) -> Controller {
        let mut controller = Controller { cap: Some(cap), ends: 1e4, ..Default::default() };
        (0..Tuning::default().samples).for_each(|_| controller.alarm.note_slow_fill(0.0));
        controller
    }

    /// A fill of a shape that usually takes 10 ms.
    pub fn fill(began: f64, millis: f64, admitted_by: AdmittedBy, has_lapsed: bool) -> Evidence {
        let usual = UsualTime { millis: Some(10.0), is_settled: true };
        Evidence { began, at: began + millis, kind: Kind::Filled { usual, has_lapsed }, admitted_by }
    }

    /// A sidecar that could not read it would replace it, and so lift the fleet's cap.
    #[test]
    fn state_with_only_the_first_fields_of_its_version_is_read() {
        let state = br#"1:9:{"quickest":40.0,"ends":5000.0,
            "alarm":{"newest_quick":0.0,"run":null,"slow_fills":8,"disproved":0.0},
            "cap":{"limit":9,"engaged":1.0,"changed":2.0,"slowdown":1.5,"tolerated":1.0,"before_cut":null,
                "round":{"sum_of_logs":0.0,"count":0},"lapsed":0,"is_proven":true,"is_opening":true,"deaths":0}}"#;
        assert_eq!(Controller::decode(state).limit(3.0), Some(9));
    }

    #[test]
    fn only_quick_fills_past_the_cap_make_room_for_its_queue() {
        let limit_after = |millis| {
            let tuning = Tuning::default();
            let (mut controller, fill) =
                (capped(Cap::new(0.0, &tuning)), fill(1.0, millis, AdmittedBy::Overflow, false));
            (0..20).for_each(|_| controller.note(fill, Load { in_use: 90, queued: 10 }, &tuning));
            controller.limit(fill.at)
        };
        assert_eq!([10.0, 200.0].map(limit_after), [Some(93), Some(3)]);
    }

    #[test]
    fn quick_fill_without_a_permit_lifts_the_cap_unless_many_have_been_slow() {
        let limit_after = |slow_fills| {
            let (tuning, load) = (Tuning::default(), Load { in_use: 30, queued: 10 });
            let mut controller = Controller::default();
            let kind = Kind::Overdue { surprise: 4.0 };
            let overdue = Evidence { began: 1.0, at: 26.0, kind, admitted_by: AdmittedBy::NoLimit };
            (0..8).for_each(|_| controller.note(overdue, load, &tuning));
            let [slow, quick] = [(30.0, 40.0), (80.0, 20.0)]
                .map(|(began, millis)| fill(began, millis, AdmittedBy::Overflow, false));
            (0..slow_fills).for_each(|_| controller.note(slow, load, &tuning));
            controller.note(quick, load, &tuning);
            controller.limit(quick.at)
        };
        assert_eq!([2, 8].map(limit_after), [None, Some(3)]);
    }
}
