//! What one sidecar has learned about a rule, in a form that another can start from.

use std::time::{Duration, Instant};

use super::{knowledge::Knowledge, library::Library, shapes::RuleId};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// By its name. The figures are its typical, slow and usual fill times, how often its callers read
    /// again, and 1 if it has missing rows.
    Shape(Vec<u8>),
    /// The limit that hang-ups have set, the longest hold that was survived, one more than the most
    /// reads that may wait, and the seconds that the first and the third have left.
    Library(Library),
}

/// Times are in microseconds, and zero is "not known".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures(pub [u64; 5]);

impl Figures {
    /// By more than fills vary from one to the next.
    pub fn differ_from(self, other: Self) -> bool {
        self.0.into_iter().zip(other.0).any(|(a, b)| a.max(b) / 2 > a.min(b) || (a == 0) != (b == 0))
    }
}

/// No figure from another sidecar is believed beyond this.
const LONGEST: Duration = Duration::from_secs(3600);

pub fn of_rule(known: &Knowledge, rule: RuleId, now: Instant) -> impl Iterator<Item = (Topic, Figures)> {
    let micros = |time: Option<Duration>| time.map_or(0, |time| time.as_micros() as u64);
    let shapes = known.shapes.rule(rule).iter().map(move |shape| {
        let [typical, slow, usual] =
            [shape.fills.typical(), shape.fills.slow(), shape.fills.usual()].map(micros);
        let figures = [typical, slow, usual, shape.repeats().into(), shape.has_missing_rows(now).into()];
        (Topic::Shape(shape.name.clone()), Figures(figures))
    });
    let libraries = Library::all().map(move |library| {
        let patience = known.patience(library);
        let (limit, limit_left) = patience.limit_to_share(now).unzip();
        let (most, most_left) = patience.max_waiting_to_share(now).unzip();
        let [limit_left, most_left] = [limit_left, most_left].map(|left| left.map_or(0, |it| it.as_secs()));
        let (survived, room) = (Some(patience.survived(now)), most.map_or(0, |most| most as u64 + 1));
        (Topic::Library(library), Figures([micros(limit), micros(survived), room, limit_left, most_left]))
    });
    shapes.chain(libraries)
}

/// Of a shape that has had fills here, another sidecar's word counts as one more.
pub fn learn(known: &mut Knowledge, rule: RuleId, topic: &Topic, Figures(figures): Figures, now: Instant) {
    let times = figures.map(|micros| (micros > 0).then(|| Duration::from_micros(micros).min(LONGEST)));
    match (topic, times) {
        (Topic::Shape(name), [typical, slow, usual, ..]) => {
            let Some(shape) = known.shapes.rule_mut(rule).hear_of(name) else { return };
            shape.adopt_repeats(figures[3].try_into().unwrap_or(u32::MAX), now);
            if figures[4] > 0 && !shape.has_missing_rows(now) {
                shape.note_missing_row(now);
            }
            let (fills, Some(typical)) = (&mut shape.fills, typical) else { return };
            if let Some(slow) = slow.filter(|_| fills.typical().is_none()) {
                fills.record(slow);
                fills.record(typical);
            }
            fills.record(typical);
            if let Some(usual) = usual.filter(|_| fills.usual().is_none()) {
                fills.record_usual(usual, now);
            }
            // In a large fleet, a sidecar sees too few fills of its own to notice.
            if fills.is_slow(typical) {
                known.shapes.rule_mut(rule).slow_fill_at = Some(now);
            }
        }
        (Topic::Library(library), [limit, survived, ..]) => {
            let patience = known.patience_mut(*library);
            let [.., room, limit_left, most_left] = figures;
            if let Some(limit) = limit {
                patience.adopt_limit(limit, Duration::from_secs(limit_left), now);
            }
            patience.note_survived(survived.unwrap_or_default(), now);
            if let Some(most) = room.checked_sub(1) {
                patience.adopt_max_waiting(most as usize, Duration::from_secs(most_left), now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protect::rules::Rule;

    const MINUTE: Duration = Duration::from_secs(60);

    fn sidecar() -> (Knowledge, RuleId) {
        let mut known = Knowledge::new();
        let rule = known.shapes.define("all", (&Rule::with_defaults("*")).into());
        (known, rule)
    }

    fn cuts(known: &Knowledge, now: Instant) -> (Option<Duration>, Option<usize>) {
        let patience = known.patience(Library::default());
        (patience.limit(now), patience.max_waiting(now))
    }

    #[test]
    fn a_cut_ends_on_time_however_often_it_is_passed_on() {
        let (start, (mut known, rule)) = (Instant::now(), sidecar());
        known.patience_mut(Library::default()).note_hang_up(Duration::from_secs(1), start);
        known.patience_mut(Library::default()).note_full_pool(8, start);
        for minute in 1..12 {
            let (now, (mut next, _)) = (start + MINUTE * minute, sidecar());
            of_rule(&known, rule, now).for_each(|(topic, it)| learn(&mut next, rule, &topic, it, now));
            known = next;
            let in_force = ((minute < 2).then_some(Duration::from_millis(800)), (minute < 10).then_some(4));
            assert_eq!(cuts(&known, now), in_force, "after {minute} minutes");
        }
    }

    #[test]
    fn extreme_figures_do_no_lasting_harm() {
        let (now, (mut known, rule)) = (Instant::now(), sidecar());
        let figures = Figures([1, u64::MAX, 1, u64::MAX, u64::MAX]);
        learn(&mut known, rule, &Topic::Library(Library::default()), figures, now);
        assert_eq!([now, now + MINUTE * 10].map(|now| cuts(&known, now)), [(None, Some(0)), (None, None)]);
    }

    #[test]
    fn shapes_that_are_only_heard_of_keep_out_none_that_is_read() {
        let (now, (mut known, rule)) = (Instant::now(), sidecar());
        let slugs = (1..1000).map(|n| format!("{n:o}").bytes().map(|digit| digit - b'0' + b'p').collect());
        for name in [b"{other}".to_vec()].into_iter().chain(slugs) {
            let micros = if name == b"{other}" { 1000 } else { 9000 };
            learn(&mut known, rule, &Topic::Shape(name), Figures([micros, micros, micros, 0, 0]), now);
        }
        let shape = known.shapes.of_key(rule, b"post:1", now);
        assert_eq!(known.shapes.get(shape).name, b"post:{n}");
        let others = known.shapes.rule(rule).iter().filter(|shape| shape.name == b"{other}");
        let times: Vec<_> = others.map(|shape| shape.fills.typical()).collect();
        assert_eq!(times, [Some(Duration::from_millis(1))]);
    }
}
