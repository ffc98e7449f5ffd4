//! What one sidecar has learned about a rule, in a form that another can start from.

use std::time::{Duration, Instant};

use super::{knowledge::Knowledge, library::Library, shapes::RuleId};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// By its name. The figures are its typical, slow and usual fill times, how often its callers read
    /// again, and 1 if it has missing rows.
    Shape(Vec<u8>),
    /// The limit that hang-ups have set, the longest hold that was survived, and one more than the most
    /// reads that may wait.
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
        let room = patience.settled_max_waiting(now).map_or(0, |most| most as u64 + 1);
        (
            Topic::Library(library),
            Figures([micros(patience.limit(now)), micros(Some(patience.survived(now))), room, 0, 0]),
        )
    });
    shapes.chain(libraries)
}

/// Of a shape that has had fills here, another sidecar's word counts as one more.
pub fn learn(known: &mut Knowledge, rule: RuleId, topic: &Topic, Figures(figures): Figures, now: Instant) {
    let times = figures.map(|micros| (micros > 0).then(|| Duration::from_micros(micros).min(LONGEST)));
    match (topic, times) {
        (Topic::Shape(name), [typical, slow, usual, ..]) => {
            let shape = known.shapes.of_key(rule, name, now);
            let shape = known.shapes.get_mut(shape);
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
            if let Some(limit) = limit.filter(|limit| patience.limit(now).is_none_or(|own| *limit < own)) {
                patience.limit_to(limit, now);
            }
            patience.note_survived(survived.unwrap_or_default(), now);
            let most = figures[2].checked_sub(1).map(|most| most as usize);
            if let Some(most) = most.filter(|most| patience.max_waiting(now).is_none_or(|own| *most < own)) {
                patience.cap_waiting(most, now);
            }
        }
    }
}
