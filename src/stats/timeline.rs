//! What all rules together did, at three scales of time.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Tally;

pub const DAY: u64 = 86_400;
/// How far back each scale goes, and its step, in seconds.
const SCALES: [(u64, u64); 3] = [(300, 5), (3600, 60), (DAY, 600)];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Point {
    /// When the point's period began, in Unix seconds.
    pub at: u64,
    /// For how much of the period the sidecar was running.
    pub seconds: f64,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Serialize)]
pub struct Series {
    pub span: u64,
    pub step: u64,
    pub points: Vec<Point>,
    /// The last two steps of the finest scale, so that "now" is the same on every scale.
    pub latest: Vec<Point>,
}

#[derive(Default)]
pub struct Timeline([BTreeMap<u64, Point>; SCALES.len()]);

impl Timeline {
    pub fn add(&mut self, new: Point, now: u64) {
        for (points, (span, step)) in self.0.iter_mut().zip(SCALES) {
            // A minute of history is spread over the steps of a finer scale, or it would be a spike there.
            let parts = ((new.seconds / step as f64).round() as u64).clamp(1, span / step);
            for part in (0..parts).filter(|_| new.at + new.seconds as u64 + span >= now) {
                let at = new.at + part * step;
                let tally = new.tally.scaled(part + 1, parts).since(new.tally.scaled(part, parts));
                add_to(points, Point { at: at - at % step, seconds: new.seconds / parts as f64, tally });
            }
            // The clock may also have been set back.
            points.retain(|at, _| (now.saturating_sub(span)..=now).contains(at));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (points, others) in self.0.iter_mut().zip(&other.0) {
            others.values().for_each(|point| add_to(points, *point));
        }
    }

    /// Returns the finest scale that covers `wanted` seconds, or else the longest.
    pub fn series(&self, wanted: u64) -> Series {
        let scale = SCALES.partition_point(|(span, _)| *span < wanted).min(SCALES.len() - 1);
        let (span, step) = SCALES[scale];
        let latest = self.0[0].values().rev().take(2).copied().collect();
        Series { span, step, points: self.0[scale].values().copied().collect(), latest }
    }
}

fn add_to(points: &mut BTreeMap<u64, Point>, new: Point) {
    let point = points.entry(new.at).or_insert(Point { at: new.at, ..Point::default() });
    (point.seconds, point.tally) = (point.seconds + new.seconds, point.tally.plus(new.tally));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(at: u64, seconds: f64, hits: u64) -> Point {
        Point { at, seconds, tally: Tally { hits, ..Tally::default() } }
    }

    #[test]
    fn seconds_add_up_to_steps_and_old_ones_go() {
        let mut timeline = Timeline::default();
        (0..7200).for_each(|now| timeline.add(point(now, 1.0, 3), now));
        let [minutes, hour, day] = [300, 3600, u64::MAX].map(|span| timeline.series(span).points);
        assert_eq!([minutes.len(), hour.len(), day.len()], [60, 60, 12]);
        assert_eq!([minutes[0], hour[0]], [point(6900, 5.0, 15), point(3600, 60.0, 180)]);
    }

    #[test]
    fn history_fills_every_scale_and_never_the_future() {
        let mut timeline = Timeline::default();
        [DAY - 60, DAY + 600].into_iter().for_each(|at| timeline.add(point(at, 60.0, 5), DAY));
        assert_eq!([300, 3600, DAY].map(|span| timeline.series(span).points.len()), [12, 1, 1]);
        assert_eq!(timeline.series(300).points.iter().map(|point| point.tally.hits).sum::<u64>(), 5);
    }
}
