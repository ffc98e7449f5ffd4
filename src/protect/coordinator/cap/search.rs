//! Finds, round by round, the number of fills that keeps the database quick. Times are milliseconds on Redis's clock.

use serde::{Deserialize, Serialize};

use super::{
    evidence::{AdmittedBy, Evidence, Kind, Load},
    mean::Mean,
};
use crate::protect::coordinator::tuning::Tuning;

/// A fleet is upgraded one sidecar at a time, so a field that is added here needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cap {
    pub limit: usize,
    pub engaged: f64,
    /// When the limit took effect. Only fills that began since then say anything about it.
    changed: f64,
    /// How many times longer than usual fills are taking.
    pub slowdown: f64,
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
    pub is_proven: bool,
    /// Whether some round has ended with no permit lapsed, which is rare during a scan.
    #[serde(default)]
    pub has_full_round: bool,
    /// Whether raising the limit has so far made fills no slower, as in TCP's slow start.
    is_opening: bool,
    /// Among recent reads that were let past the cap, the number whose fills never came, less the number
    /// whose fills did.
    pub deaths: i32,
}

impl Cap {
    pub fn new(now: f64, tuning: &Tuning) -> Self {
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
    pub fn note(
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

#[cfg(test)]
mod tests {
    use super::{
        super::controller::tests::{capped, fill},
        *,
    };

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
