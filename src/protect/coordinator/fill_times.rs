//! How long fills have been taking.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::tuning::Tuning;

/// The recent fill time of a shape or a rule, smoothed as TCP smooths its round-trip time.
#[derive(Clone, Copy, Debug, Default)]
pub struct FillTimes {
    mean: Duration,
    deviation: Duration,
    count: u32,
}

impl FillTimes {
    /// Starts from another sidecar's [`Self::typical`] and [`Self::slow`].
    pub(super) fn adopted(typical: Duration, slow: Duration) -> Self {
        Self { mean: typical, deviation: slow.saturating_sub(typical) / 2, count: 1 }
    }

    pub(super) fn record(&mut self, took: Duration, tuning: &Tuning) {
        self.count = (self.count + 1).min(tuning.samples);
        let error = if self.count == 1 { took / tuning.samples } else { took.abs_diff(self.mean) };
        let blend = |old: Duration, new: Duration| (old * (self.count - 1) + new) / self.count;
        (self.mean, self.deviation) = (blend(self.mean, took), blend(self.deviation, error));
    }

    /// The mean plus so many deviations, or `None` if no fill has been seen.
    pub fn plus_deviations(&self, deviations: u32) -> Option<Duration> {
        (self.count > 0).then(|| self.mean + self.deviation * deviations)
    }

    pub fn typical(&self) -> Option<Duration> {
        self.plus_deviations(0)
    }

    /// About the ninety-fifth percentile.
    pub fn slow(&self) -> Option<Duration> {
        self.plus_deviations(2)
    }
}

/// What is normal for a shape or a rule over minutes. The cap measures crowding against it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Baseline {
    /// The mean logarithm of the fill time in seconds, which one very slow fill hardly moves.
    mean_log: f64,
    fills: u32,
    /// When the first fill and the last were recorded, and the quickest of all.
    span: Option<(Instant, Instant)>,
    quickest: Duration,
    is_settled: bool,
    /// Whether the last fill ran under the automatic cap.
    was_capped: bool,
    /// The share of nils whose fill was overdue or never came, and how many nils that rests on.
    overdue_share: f64,
    nils: u32,
}

impl Baseline {
    pub fn usual(&self) -> Option<Duration> {
        let mean = Duration::from_secs_f64(self.mean_log.exp());
        (self.fills > 0).then_some(if self.is_settled { mean } else { self.quickest })
    }

    /// The fills of a sidecar's first seconds may all have come from a crowded database. Until there are
    /// others, the quickest stands for what is usual.
    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub(super) fn record(&mut self, took: Duration, is_capped: bool, now: Instant, tuning: &Tuning) {
        self.quickest = if self.fills == 0 { took } else { self.quickest.min(took) };
        // The fills that led up to the cap were crowded, so the first mean leaves them out.
        if !std::mem::replace(&mut self.was_capped, is_capped) && is_capped && !self.is_settled {
            self.fills = 0;
        }
        self.fills = self.fills.saturating_add(1);
        let (first, last) = self.span.unwrap_or((now, now));
        self.span = Some((first, now));
        // After the first seconds, two fills are enough, since a sidecar in a large fleet may see few in a minute.
        self.is_settled |= self.fills > 1 && now >= first + tuning.cap_recheck;
        let pause = now - last;
        let by_time = pause.div_duration_f64(tuning.settling).min(1.0 / f64::from(tuning.samples));
        let by_count = if self.fills <= tuning.samples.pow(2) { 1.0 / f64::from(self.fills) } else { 0.0 };
        let sample = took.max(Duration::from_micros(1)).as_secs_f64().ln();
        self.mean_log += (sample - self.mean_log) * by_time.max(by_count);
    }

    /// Starts from another sidecar's [`Self::usual`], unless enough fills have been seen here.
    pub(super) fn adopt(&mut self, usual: Duration, tuning: &Tuning) {
        if !self.is_settled {
            (self.mean_log, self.fills, self.is_settled) = (usual.as_secs_f64().ln(), tuning.samples, true);
        }
    }

    pub(super) fn note_outcome(&mut self, was_overdue: bool, tuning: &Tuning) {
        self.nils = (self.nils + 1).min(tuning.samples.pow(2));
        let weight = 1.0 / f64::from(self.nils + tuning.samples);
        self.overdue_share += (f64::from(u8::from(was_overdue)) - self.overdue_share) * weight;
    }

    /// How unusual an overdue fill is here. Where rows are often missing, one means next to nothing, but
    /// never quite nothing, or a database that returns no fill at all would go unnoticed.
    pub(super) fn surprise(&self, tuning: &Tuning) -> f64 {
        let least = 1.0 / f64::from(tuning.samples.pow(3));
        if self.fills == 0 {
            // With no fill to compare it with, it takes a large crowd of them to mean anything.
            return (-self.overdue_share.ln()).clamp(least, tuning.slow_factor / f64::from(tuning.samples));
        }
        (-self.overdue_share.ln()).clamp(least, tuning.surprise_to_report)
    }

    pub(super) fn has_outcomes(&self, tuning: &Tuning) -> bool {
        self.nils >= tuning.samples
    }
}

/// The last few fills of all rules, which `slow_fill` is compared with.
#[derive(Default)]
pub struct RecentFills {
    fills: VecDeque<(Instant, Duration)>,
}

impl RecentFills {
    const SAMPLES: usize = 9;
    /// Degraded rules cause no fills, so the verdict has to lapse by itself.
    const MEMORY: Duration = Duration::from_secs(5);

    pub(super) fn record(&mut self, took: Duration, now: Instant) {
        if self.fills.len() == Self::SAMPLES {
            self.fills.pop_front();
        }
        self.fills.push_back((now, took));
    }

    /// Whether at least half of the recent fills took longer than the limit.
    pub fn are_slower_than(&self, limit: Duration, now: Instant) -> bool {
        let recent = self.fills.iter().filter(|(ended, _)| now < *ended + Self::MEMORY);
        let slow = recent.clone().filter(|(_, took)| *took > limit).count();
        slow > 0 && slow * 2 >= recent.count()
    }
}
