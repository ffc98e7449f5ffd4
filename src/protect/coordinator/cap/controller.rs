//! `max_fills = "auto"`: once the alarm has gone off, finds the number of fills that keeps the database quick.
//!
//! The state is the fleet's. It is kept in Redis, and each sidecar folds its own evidence into it. Times
//! are milliseconds on Redis's clock.

use serde::{Deserialize, Serialize};

use super::{alarm::Alarm, mean::Mean};
use crate::protect::coordinator::tuning::Tuning;

/// What became of a nil that was given at `began`.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub began: f64,
    pub at: f64,
    pub kind: Kind,
    pub admitted_by: AdmittedBy,
}

/// How a read came by its nil.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdmittedBy {
    /// The read's sidecar knew of no limit.
    NoLimit,
    /// There was room for it under the limit, so its fill shows how the database does at that limit.
    Permit,
    /// The read had run out of patience, and was let through without room.
    Overflow,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// The fill has not come in its usual time, which is this surprising for its shape.
    Overdue {
        surprise: f64,
    },
    Filled {
        usual: UsualTime,
        has_lapsed: bool,
    },
    /// The permit has run out with no fill.
    Lapsed,
}

/// How long a shape's fills take in a database that is not crowded, as far as one sidecar knows.
#[derive(Clone, Copy, Debug)]
pub struct UsualTime {
    pub millis: Option<f64>,
    pub is_settled: bool,
}

/// The fleet's permits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_use: usize,
    pub queued: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Controller {
    /// The baseline for shapes that have none.
    quickest: Option<f64>,
    pub alarm: Alarm,
    cap: Option<Cap>,
    /// Until when the state is worth keeping in Redis.
    pub ends: f64,
}

/// A fleet is upgraded one sidecar at a time, so a field that is added here needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Cap {
    limit: usize,
    engaged: f64,
    /// When the limit took effect. Only fills that began since then say anything about it.
    changed: f64,
    /// How many times longer than usual fills are taking.
    slowdown: f64,
    /// The slowdown that fewer fills did not cure.
    tolerated: f64,
    /// The slowdowns under the higher limit before the last cut, and in this round.
    before_cut: Option<Mean>,
    round: Mean,
    lapsed: usize,
    /// How many fills have come back past the cap while they kept this round from ending.
    #[serde(default)]
    overflowed: usize,
    /// Whether a whole round of fills has been seen.
    is_proven: bool,
    /// Whether some round has ended with no permit lapsed, which is rare during a scan.
    #[serde(default)]
    has_full_round: bool,
    /// Whether raising the limit has so far made fills no slower, as in TCP's slow start.
    is_opening: bool,
    /// Among recent reads that were let past the cap, the number whose fills never came, less the number
    /// whose fills did.
    deaths: i32,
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

    /// The nils of a scan go unanswered just as killed queries do, so this needs a confirmed alarm.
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
        // without a permit, and the alarm has not been confirmed.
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

impl Cap {
    fn new(now: f64, tuning: &Tuning) -> Self {
        Self {
            limit: tuning.growth,
            engaged: now,
            changed: now,
            slowdown: tuning.growth as f64,
            tolerated: 1.0,
            before_cut: Some(Mean::default()),
            round: Mean::default(),
            lapsed: 0,
            overflowed: 0,
            is_proven: false,
            has_full_round: false,
            is_opening: true,
            deaths: 0,
        }
    }

    /// Takes in a fill with its slowdown, or a permit that has lapsed. Says whether the cap is to stay.
    fn note(
        &mut self,
        evidence: Evidence,
        slowdown: Option<f64>,
        load: Load,
        has_slow_fill: bool,
        tuning: &Tuning,
    ) -> bool {
        let has_lapsed = matches!(evidence.kind, Kind::Filled { has_lapsed: true, .. });
        let most = tuning.samples as i32;
        let deaths = match (evidence.admitted_by, slowdown) {
            // Until fills under the limit have come back, the database may just be slower than a lease.
            (AdmittedBy::Overflow, None) => i32::from(self.is_proven && evidence.began >= self.changed),
            // A fill that was given up for dead was only slow.
            _ if has_lapsed => -1,
            // Once most of these queries have timed out, the rest succeed only because the load has gone, so
            // they do not show a recovery. The margin keeps a few stray writes from undoing that.
            (AdmittedBy::Overflow, Some(_)) if self.deaths < most / 2 => -1,
            // Where even a permit leads to no fill, rows are missing.
            (AdmittedBy::Permit, None) => -1,
            _ => 0,
        };
        self.deaths = self.deaths.saturating_add(deaths).clamp(-most / 2, most);
        if evidence.admitted_by == AdmittedBy::Overflow {
            slowdown.into_iter().for_each(|slowdown| self.note_overflow(slowdown, load, tuning));
            return true;
        } else if !self.is_proven {
            // How many fills the database had been given becomes known only as sidecars report them.
            // With no baseline, only a low limit shows how quick a fill can be.
            if matches!(evidence.kind, Kind::Filled { usual, .. } if usual.is_settled) {
                self.limit = self.limit.max(load.in_use / tuning.samples as usize);
            }
            // A write that comes long after its nil may be no fill at all, so no single one counts in full.
            let most = self.slowdown * tuning.slow_factor;
            self.slowdown = self.slowdown.max(slowdown.unwrap_or_default().min(most));
        }
        let is_in_round = match has_lapsed {
            // A late fill that began under a lower limit counts against this one, but not one from before a cut.
            true => {
                self.is_proven && evidence.began >= self.before_cut.map_or(self.engaged, |_| self.changed)
            }
            false => evidence.admitted_by == AdmittedBy::Permit && evidence.began >= self.changed,
        };
        let is_swamped = self.is_swamped(load);
        match (slowdown, &mut self.before_cut) {
            (Some(slowdown), Some(before)) if !is_in_round && evidence.at >= self.engaged => {
                before.add(slowdown)
            }
            _ if !is_in_round || is_swamped => {}
            (Some(slowdown), _) => self.round.add(slowdown),
            (None, _) => self.lapsed = self.lapsed.saturating_add(1),
        }
        if !self.is_round_over(tuning) {
            return true;
        }
        // A slow fill has come, so the first permits have probably lapsed because they were too short.
        let growth = tuning.growth as f64;
        if has_slow_fill && !self.is_proven && self.round.count == 0 && self.slowdown <= growth.powi(3) {
            (self.slowdown, self.lapsed) = (self.slowdown * growth, 0);
            return true;
        }
        // If not even a few queries lead to fills, the nils are for missing rows.
        let is_of_use =
            self.is_proven || self.round.count > 0 || self.before_cut.and_then(Mean::get).is_some();
        self.end_round(evidence, load, tuning);
        is_of_use
    }

    /// Whether most fills have gone past the cap. Those that share the database with them say nothing of the limit.
    fn is_swamped(&self, load: Load) -> bool {
        load.in_use > self.limit.saturating_mul(2)
    }

    fn is_round_over(&self, tuning: &Tuning) -> bool {
        let needed = match self.round.count {
            // Permits also lapse under a limit that is far too high, and those fills need time to come.
            0 if self.is_proven => self.limit.saturating_mul(2),
            // The first fills to come back are the quickest, so a large limit is not judged by a few.
            _ => self.limit.min(tuning.samples as usize).max(self.limit / 2),
        };
        self.round.count.saturating_add(self.lapsed) >= needed
    }

    /// Fills that went past the cap may use up the limit, so that no permit is granted and no round ends.
    /// A quick one shows that the database has room for all of them, so the limit moves toward their number.
    fn note_overflow(&mut self, slowdown: f64, load: Load, tuning: &Tuning) {
        if self.is_swamped(load) {
            self.overflowed = self.overflowed.saturating_add(1);
            if self.is_slow_but_keeping_up(slowdown, load, tuning) {
                (self.tolerated, self.is_opening, self.overflowed) = (slowdown, true, 0);
            }
        }
        if slowdown < tuning.slow_factor.sqrt() * self.tolerated && load.in_use >= self.limit {
            self.limit = self.limit.saturating_mul(2).min(load.in_use.saturating_add(tuning.growth));
            self.slowdown = (self.slowdown * slowdown).sqrt();
        }
    }

    /// Whether as many fills have come back past the cap as are running, at the slow pace of those under the limit.
    /// The database then copes with all of its load, and the queue only adds delay.
    fn is_slow_but_keeping_up(&self, slowdown: f64, load: Load, tuning: &Tuning) -> bool {
        // After a cut, the known pace is that of a crowd. It is accepted only if no further cut is possible.
        let is_pace_known = self.is_opening || self.limit <= tuning.growth;
        let same_pace = tuning.slow_factor * self.tolerated..tuning.slow_factor.sqrt() * self.slowdown;
        let keeps_up = self.overflowed >= load.in_use.max(tuning.samples as usize) && self.deaths <= 0;
        is_pace_known && same_pace.contains(&slowdown) && keeps_up
    }

    /// Sets the next limit from how slow the fills were under this one, of which `last` ended the round.
    fn end_round(&mut self, last: Evidence, load: Load, tuning: &Tuning) {
        let (round, before_cut) = (std::mem::take(&mut self.round), self.before_cut.take());
        let (slowdown, margin) = (round.get().unwrap_or(self.tolerated), tuning.slow_factor.sqrt());
        let is_no_quicker = before_cut.and_then(Mean::get).is_some_and(|before| slowdown * margin > before);
        let is_low = self.limit <= if is_no_quicker { tuning.samples as usize } else { tuning.growth };
        if slowdown >= tuning.slow_factor * self.tolerated && is_low {
            // The database is slow, and not crowded.
            (self.tolerated, self.is_opening) = (slowdown, true);
        } else if is_no_quicker && slowdown < tuning.slow_factor * margin {
            // A pace that is near the threshold would otherwise be cut again and again, to no effect.
            self.tolerated = slowdown;
        }
        self.tolerated = self.tolerated.min(slowdown).max(1.0);
        let limit = if slowdown >= tuning.slow_factor * self.tolerated {
            // In a crowded database, the slowdown is in proportion to the number of fills.
            (self.is_opening, self.before_cut) = (false, Some(round));
            ((self.limit as f64 * self.tolerated * margin / slowdown) as usize).max(tuning.growth)
        } else if load.queued == 0 {
            self.limit
        } else if slowdown < margin * self.tolerated && (self.is_opening || round.count == 0) {
            self.limit.saturating_mul(tuning.growth)
        } else {
            self.limit.saturating_add(self.limit.div_ceil(tuning.samples as usize))
        };
        if limit > self.limit {
            self.changed = last.at;
        } else if limit < self.limit {
            // Permits that were granted before the cut are still being handed out, into the same crowd.
            self.changed = last.at + (last.at - last.began) / 2.0;
        }
        self.has_full_round |= self.lapsed == 0;
        (self.limit, self.slowdown, self.is_proven) = (limit, slowdown, true);
        (self.lapsed, self.overflowed) = (0, 0);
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
mod tests {
    use super::*;

    /// A controller whose alarm has been confirmed.
    fn capped(cap: Cap) -> Controller {
        let mut controller = Controller { cap: Some(cap), ends: 1e4, ..Default::default() };
        (0..Tuning::default().samples).for_each(|_| controller.alarm.note_slow_fill(0.0));
        controller
    }

    /// A fill of a shape that usually takes 10 ms.
    fn fill(began: f64, millis: f64, admitted_by: AdmittedBy, has_lapsed: bool) -> Evidence {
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

    /// After a cut, that pace came from a crowd, and tolerating it would let a larger one in.
    #[test]
    fn slow_fills_past_the_cap_open_it_unless_it_can_be_cut_further() {
        let limit_after = |(limit, is_opening)| {
            let (tuning, fill) = (Tuning::default(), fill(1.0, 295.0, AdmittedBy::Overflow, false));
            let mut controller = capped(Cap { limit, is_opening, slowdown: 20.0, ..Cap::new(0.0, &tuning) });
            (0..50).for_each(|_| controller.note(fill, Load { in_use: 40, queued: 10 }, &tuning));
            controller.limit(fill.at)
        };
        assert_eq!([(9, true), (3, false), (9, false)].map(limit_after), [43, 43, 9].map(Some));
    }

    /// They would make the lower limit seem no quicker, so that the database is taken for slow and the cap opens.
    #[test]
    fn fills_from_the_crowd_before_a_cut_do_not_judge_the_lower_limit() {
        let (tuning, load) = (Tuning::default(), Load { in_use: 6, queued: 10 });
        let late = fill(2.0, 150.0, AdmittedBy::NoLimit, true);
        let just_granted = fill(101.0, 85.0, AdmittedBy::Permit, false);
        for straggler in [late, just_granted] {
            let mut controller = capped(Cap { limit: 27, is_proven: true, ..Cap::new(0.0, &tuning) });
            (0..13).for_each(|_| controller.note(fill(1.0, 85.0, AdmittedBy::Permit, false), load, &tuning));
            assert_eq!(controller.limit(100.0), Some(6));
            (0..6).for_each(|_| controller.note(straggler, load, &tuning));
            assert_eq!(controller.limit(200.0), Some(6), "{straggler:?}");
        }
    }
}
