//! The holding policy, which has four parts: a probe timer, credit, patience, and a signal for a
//! slow database. docs/holding.md explains each.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::{
    credit::Credit,
    interface::{Fill, HoldEnd, HoldPolicy, Lateness, Situation, Waiter},
    library::Library,
    patience::{Patience, patience_under},
    pool::{FruitlessWait, Pool},
};
use crate::protect::{
    coordinator::{
        account::Reason,
        fill_times::FillTimes,
        ids::{RuleId, ShapeId},
        settings::Settings,
        tuning::Tuning,
    },
    recent::KeyId,
};

pub struct Adaptive {
    tuning: Tuning,
    patience: HashMap<Library, Patience>,
    pools: HashMap<Library, Pool>,
    credit: HashMap<(Payer, Library, Situation), Credit>,
    lateness: HashMap<RuleId, LateFills>,
    /// For each shape, whether its last filler read the key a second time before it wrote.
    reads_twice: HashMap<ShapeId, bool>,
    /// For each shape, a subject that nobody has written since a read of it was let go for a late fill, and
    /// when that was. Its row is probably missing, so others of the shape may be too.
    missing_rows: HashMap<ShapeId, (KeyId, Instant)>,
}

/// Whose credit a hold uses. Shapes that have never been filled share their rule's, so that a random
/// name gains nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Payer {
    Shape(ShapeId),
    Rule(RuleId),
}

/// Tells a slow database, where fills in general are late, from a missing row, where only one is.
#[derive(Default)]
struct LateFills {
    /// The last two subjects whose fills were seen to be late, and when.
    latest: [Option<(KeyId, Instant)>; 2],
    /// When the newest fill that came in time began.
    newest_timely: Option<Instant>,
}

impl LateFills {
    fn note(&mut self, subject: KeyId, now: Instant) {
        if self.latest[0].is_none_or(|(known, _)| known != subject) {
            self.latest[1] = self.latest[0];
        }
        self.latest[0] = Some((subject, now));
    }

    /// Whether another fill has been begun since this one, and done in time.
    fn has_overtaken(&self, fill: &Fill) -> bool {
        self.newest_timely.is_some_and(|began| began >= fill.started)
    }

    /// Whether, since this fill began, another has been late and none has been begun and done in time.
    fn suggest_a_slow_database(&self, fill: &Fill) -> bool {
        !self.has_overtaken(fill)
            && self.latest.iter().flatten().any(|(other, at)| *other != fill.subject && *at > fill.started)
    }
}

impl Adaptive {
    pub fn new(tuning: Tuning) -> Self {
        let (patience, pools, credit, lateness, reads_twice, missing_rows) = Default::default();
        Self { tuning, patience, pools, credit, lateness, reads_twice, missing_rows }
    }

    fn credit(&mut self, fill: &Fill, library: Library, situation: Situation) -> &mut Credit {
        let is_known = fill.times.typical().is_some();
        let payer = if is_known { Payer::Shape(fill.shape) } else { Payer::Rule(fill.shape.rule) };
        // A first fill shows that the shape's keys are cached copies, so its ordinary credit starts afresh.
        // It says nothing about reads in other situations, which inherit their rule's credit.
        let inherited = self.credit.get(&(Payer::Rule(fill.shape.rule), library, situation)).copied();
        let first =
            inherited.filter(|_| situation != Situation::Ordinary).unwrap_or(Credit::new(&self.tuning));
        self.credit.entry((payer, library, situation)).or_insert(first)
    }

    fn is_pool_full(&self, waiter: &Waiter, now: Instant) -> bool {
        let most = self.pools.get(&waiter.library).and_then(|pool| pool.most_waiting(now));
        most.is_some_and(|most| waiter.waiting >= most)
    }

    /// Slowness is only a guess, so waiting on account of it has a budget of its own.
    fn is_database_slow(&mut self, fill: &Fill, now: Instant) -> bool {
        fill.times.typical().is_some()
            && self.lateness.get(&fill.shape.rule).is_some_and(|late| late.suggest_a_slow_database(fill))
            && !self.credit(fill, Library::default(), Situation::SlowDatabase).is_paused(now)
    }

    /// The credit that decides about this waiter, and that its hold is booked to.
    fn credit_of(&mut self, waiter: &Waiter, fill: &Fill, now: Instant) -> &mut Credit {
        let is_late = now >= fill.started + self.late_after(fill, now);
        if is_late && self.is_database_slow(fill, now) {
            self.credit(fill, Library::default(), Situation::SlowDatabase)
        } else {
            let is_own = waiter.situation == Situation::FirstRepeat;
            self.credit(
                fill,
                waiter.library,
                if is_own { Situation::OwnConnection } else { waiter.situation },
            )
        }
    }
}

impl HoldPolicy for Adaptive {
    fn patience(&self, settings: &Settings, library: Library, now: Instant) -> Option<Duration> {
        let observed = self.patience.get(&library).and_then(|it| it.observed_timeout(now));
        patience_under(settings, library.timeout().into_iter().chain(observed).min(), &self.tuning)
    }

    fn note_miss(&mut self, library: Library, is_repeat: bool, now: Instant) {
        self.pools.entry(library).or_default().note_use(is_repeat, now, &self.tuning);
    }

    fn judge_queued(&mut self, waiter: &Waiter, times: FillTimes, now: Instant) -> Option<Instant> {
        let fill_time = times.typical().unwrap_or(self.tuning.unknown_patience / 2);
        match self.is_pool_full(waiter, now) {
            true => None,
            false => self.pools.entry(waiter.library).or_default().bear_silence(
                waiter.waiting,
                fill_time,
                now,
                &self.tuning,
            ),
        }
    }

    fn judge(&mut self, waiter: &Waiter, fill: &Fill, now: Instant) -> Result<Instant, Reason> {
        let pool = self.pools.get(&waiter.library).filter(|_| waiter.situation.is_on_fillers_connection());
        let may_be_the_filler = match waiter.situation {
            Situation::FirstRepeat if self.reads_twice.get(&fill.shape) != Some(&false) => true,
            _ => pool.is_some_and(|pool| pool.is_alone(now)),
        };
        // A read that was held here, or queued for a permit, would take the one connection that the fill could use.
        let is_in_the_way =
            fill.settings.wait.is_none() && pool.is_some_and(|pool| pool.is_draining(fill.subject, now));
        if (may_be_the_filler || is_in_the_way) && !waiter.is_held {
            return Err(Reason::OwnFill);
        }
        // While the database is crowded, every duplicate query harms all the others.
        let is_free = fill.crowded_time.is_some() && waiter.situation == Situation::Ordinary;
        if !waiter.is_held && !is_free && self.credit_of(waiter, fill, now).is_paused(now) {
            return Err(if waiter.situation.is_on_fillers_connection() {
                Reason::OwnFill
            } else {
                Reason::NoFill
            });
        }
        if !waiter.is_held && fill.settings.wait.is_none() && self.is_pool_full(waiter, now) {
            return Err(Reason::PoolFull);
        }
        let (tuning, expected) = (self.tuning, fill.times.plus_deviations(1));
        let known = self.patience(fill.settings, waiter.library, now);
        let patience = match (known, expected) {
            (Some(chosen), _) if fill.settings.wait.is_some() => chosen,
            _ if fill.crowded_time.is_some() => {
                known.unwrap_or(Library::USUAL_TIMEOUT.mul_f64(tuning.timeout_share))
            }
            (Some(known), Some(_)) => {
                self.patience.entry(waiter.library).or_default().allow(waiter.arrived, known, &tuning)
            }
            _ => known.map_or(tuning.unknown_patience, |known| known.min(tuning.unknown_patience)),
        };
        let comes = now.max(fill.started + expected.unwrap_or_default());
        if waiter.stalled_since.is_some_and(|since| comes >= since + fill.settings.max_stall) {
            Err(Reason::SharedConnection)
        } else if comes >= waiter.arrived + patience {
            Err(Reason::ClientTimeout)
        } else {
            Ok(waiter.arrived + patience)
        }
    }

    fn late_after(&self, fill: &Fill, _: Instant) -> Duration {
        let learned = fill.times.plus_deviations(self.tuning.deviations).map(|time| time + self.tuning.noise);
        let unknown = fill.settings.wait.unwrap_or(self.tuning.unknown_patience) / 2;
        let chosen = fill.settings.lease.map(|lease| lease / 2);
        chosen.or(learned).unwrap_or(unknown).max(fill.crowded_time.unwrap_or(self.tuning.noise))
    }

    fn on_late(&mut self, fill: &Fill, is_filler_waiting: bool, now: Instant) -> Lateness {
        let late = self.lateness.entry(fill.shape.rule).or_default();
        late.note(fill.subject, now);
        // One shape may hold both quick queries and slow ones. With no sign of a missing row, the rounds
        // of probes are therefore spread over most of the time that an unknown fill would be given.
        let round = fill.nils.max(1).ilog2();
        let spread = self.tuning.unknown_patience / self.tuning.samples * (2 + round);
        let is_recent = |(_, at): &(KeyId, Instant)| *at < fill.started && now < *at + self.tuning.memory;
        let may_be_missing = late.has_overtaken(fill)
            || is_filler_waiting
            || self.missing_rows.get(&fill.shape).is_some_and(is_recent);
        let is_excused = !may_be_missing && fill.settings.lease.is_none() && now < fill.started + spread;
        if is_excused || self.is_database_slow(fill, now) {
            Lateness::Wait
        } else if round >= self.tuning.probe_rounds {
            Lateness::GiveUp
        } else {
            Lateness::Probe
        }
    }

    fn note_hold(&mut self, waiter: &Waiter, fill: &Fill, end: HoldEnd, now: Instant) -> Option<Instant> {
        let (tuning, age) = (self.tuning, now - waiter.arrived);
        let patience = self.patience.entry(waiter.library).or_default();
        match end {
            HoldEnd::HungUp(_) => patience.note_hang_up(age, now, &tuning),
            HoldEnd::Value | HoldEnd::Nil(_) => patience.note_survived(age),
            HoldEnd::NeverFilled => {}
        }
        let late_after = self.late_after(fill, now);
        if let HoldEnd::Nil(waited) = end {
            if !waited.is_zero() && now >= fill.started + late_after {
                // An older entry has had longer to be proved wrong, so it is kept until it lapses.
                let known = self.missing_rows.entry(fill.shape).or_insert((fill.subject, now));
                if now >= known.1 + tuning.memory {
                    *known = (fill.subject, now);
                }
            }
            let (subject, waiting) = (fill.subject, waiter.waiting);
            let was_on_fillers_connection = waiter.situation.is_on_fillers_connection();
            let wait = FruitlessWait { subject, waited, was_on_fillers_connection, waiting, late_after };
            self.pools.entry(waiter.library).or_default().note_fruitless_wait(wait, now, &tuning);
        }
        let unit = fill.settings.wait.map_or(late_after, |wait| wait.min(late_after)).max(tuning.noise);
        let credit = self.credit_of(waiter, fill, now);
        match end {
            HoldEnd::Value => credit.earn(&tuning),
            HoldEnd::NeverFilled => return credit.spend(tuning.most_credit, now, &tuning),
            _ if fill.crowded_time.is_some() && waiter.situation == Situation::Ordinary => {}
            HoldEnd::Nil(wasted) | HoldEnd::HungUp(wasted) => {
                return credit.spend(wasted.div_duration_f64(unit), now, &tuning);
            }
        }
        None
    }

    fn note_write(&mut self, fill: &Fill, is_duplicate: bool, now: Instant) {
        let tuning = self.tuning;
        self.pools.values_mut().for_each(|pool| pool.note_use(false, now, &tuning));
        // In a crowded database, fills are late for a better reason than a full pool.
        if fill.crowded_time.is_none() {
            self.pools
                .values_mut()
                .for_each(|pool| pool.note_write(fill.subject, is_duplicate, now, &tuning));
        }
        if is_duplicate || self.missing_rows.get(&fill.shape).is_some_and(|(it, _)| *it == fill.subject) {
            self.missing_rows.remove(&fill.shape);
        }
        if !is_duplicate {
            return;
        } else if fill.was_repeated {
            self.reads_twice.insert(fill.shape, false);
        }
        // A hold would have saved this query, so it earns the same credit.
        for library in self.patience.keys().copied().collect::<Vec<_>>() {
            self.credit(fill, library, Situation::Ordinary).earn(&tuning);
            self.credit(fill, library, Situation::OwnConnection).earn(&tuning);
        }
    }

    fn reads_twice(&self, shape: ShapeId) -> bool {
        self.reads_twice.get(&shape) == Some(&true)
    }

    fn note_fill(&mut self, fill: &Fill, took: Duration, now: Instant) {
        if fill.is_own {
            self.reads_twice.insert(fill.shape, fill.was_repeated);
        }
        let is_late = took > self.late_after(fill, now);
        if !is_late && fill.times.typical().is_some() {
            let tuning = self.tuning;
            for library in self.pools.keys().copied().collect::<Vec<_>>() {
                self.credit(fill, library, Situation::Ordinary).accrue(now, &tuning);
            }
        }
        let late = self.lateness.entry(fill.shape.rule).or_default();
        if !is_late {
            late.newest_timely = late.newest_timely.max(now.checked_sub(took));
        } else if fill.times.typical().is_some() {
            late.note(fill.subject, now);
        }
    }
}
