//! Judges whether a shape holds cached copies, and so is safe to protect. Without proof, the answer is no.

use super::{names, sample::Shape, secrets};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Safety {
    /// The shape's keys are missed, computed, stored and read back.
    Cached,
    /// The shape shows a sign that logins, locks, counters or queues have. The text gives the sign, and does
    /// not guess at its cause.
    Unsafe(String),
    /// Nothing shows what the shape holds. The text says which evidence is lacking.
    Unproven(&'static str),
}

impl Safety {
    pub fn of(shape: &Shape) -> Self {
        // Django names these keys itself, so only the name is judged. Their use would mislead, because Django
        // writes a page and its header together, whichever of the two has missed.
        if shape.may_be_from("django") && shape.counts.reads > 0 {
            return danger_in_name(shape).map_or(Self::Cached, Self::Unsafe);
        }
        let danger = danger_in_name(shape).or_else(|| danger_in_use(shape).map(String::from));
        danger.map(Self::Unsafe).or(lack_of_proof(shape).map(Self::Unproven)).unwrap_or(Self::Cached)
    }
}

fn danger_in_name(shape: &Shape) -> Option<String> {
    if shape.has_a_harmless_word() {
        return None;
    }
    let word = shape.word.as_deref().or_else(|| secrets::suspicious_word(&shape.name))?;
    Some(format!("has the word '{}' in its name", word.escape_default()))
}

fn danger_in_use(shape: &Shape) -> Option<&'static str> {
    let counts = &shape.counts;
    // A cache sees a few of these: a fill that began before the sample, or an update written through.
    let is_common = |count: u64| count > 0 && count * 10 >= counts.fills;
    let is_most_writes = |count: u64| count > 0 && count * 2 >= counts.writes;
    let is_django = names::django_prefix_len(&shape.name) > 0 || is_most_writes(counts.pickles);
    let fills_with_nx = is_django || shape.may_be_from("wordpress");
    // A cache with a time-to-idle makes its misses with `GETEX` too.
    let renewals = counts.renewals + if counts.sliding_misses == 0 { counts.sliding_hits } else { 0 };
    [
        (counts.queue_commands > 0, "is used with list, stream or pop commands"),
        (counts.increments > 0, "is incremented"),
        (counts.script_calls > 0, "is used by scripts"),
        (counts.structure_commands > 0, "is not a plain string or hash, so snowshed cannot share its fills"),
        (counts.takes > 0, "is read with GETDEL or GETSET"),
        (is_common(counts.claims) || counts.nx_fills > 0 && !fills_with_nx, "is written with SET NX"),
        (is_most_writes(counts.numbers), "holds numbers or booleans"),
        (is_most_writes(counts.releases), "is soon deleted again by whoever writes it"),
        (is_common(counts.rewrites), "is written again after a hit"),
        (is_common(renewals), "has its TTL renewed"),
    ]
    .into_iter()
    .find_map(|(applies, why)| applies.then_some(why))
}

fn lack_of_proof(shape: &Shape) -> Option<&'static str> {
    let counts = &shape.counts;
    [
        (counts.reads == 0, "was never read"),
        (
            counts.unasked_writes > 2 * (counts.fills + counts.duplicate_fills),
            "is written with no miss before",
        ),
        (
            counts.fills == 0 && counts.hits == 0,
            "misses and is never filled; if these are rows that do not exist, see `absent`",
        ),
        (counts.fills == 0, "was never seen to be filled; sample for longer than its TTL"),
        (counts.hits + counts.duplicate_fills == 0, "was filled but never read back; sample for longer"),
        (!names::is_named(&shape.name), "has no name that a pattern could select; give its keys a prefix"),
    ]
    .into_iter()
    .find_map(|(applies, why)| applies.then_some(why))
}
