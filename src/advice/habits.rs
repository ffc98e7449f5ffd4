//! Finds the application's habits that limit what a rule can gain, such as small pools and deletes by tag.

use std::collections::BTreeSet;

use super::sample::{Sample, Shape};

/// Fewer callers at once than this fit in any pool.
const LEAST_CROWD: usize = 5;

pub fn of_shape(shape: &Shape) -> Option<String> {
    if shape.is_on_shared_connections() {
        return Some(
            "is read on shared connections, where a held read delays other replies for up to `max_stall`"
                .into(),
        );
    }
    let connections = shape.queries.iter().map(|query| query.connection).collect::<BTreeSet<_>>().len();
    let callers = most_at_once(shape);
    (callers >= LEAST_CROWD && callers > connections).then(|| {
        format!(
            "had {callers} callers at once on a pool of {connections} connections. A held read keeps its \
             connection: that is fine if the pool can grow to {callers}; if not, set `max_held` below its limit"
        )
    })
}

/// Returns the most queries that were under way together for one key. Queries for different keys are not
/// added up, because one caller may have made them all.
fn most_at_once(shape: &Shape) -> usize {
    let filled = shape.queries.iter().filter_map(|query| Some((query, query.took?)));
    let mut steps: Vec<_> = filled
        .flat_map(|(query, took)| [(query.key, query.at, 1), (query.key, query.at + took, -1)])
        .collect();
    steps.sort_unstable();
    let levels = steps.iter().scan(0_isize, |level, (.., step)| {
        *level += step;
        Some(*level)
    });
    levels.max().unwrap_or(0).max(0) as usize
}

pub fn of_application(sample: &Sample) -> impl Iterator<Item = String> {
    let has_deletes = sample.shapes.iter().any(|shape| shape.counts.deletes > 0);
    let has_tags = sample.shapes.iter().any(|shape| shape.counts.taggings > 0);
    let habits = [(has_tags, "tag"), (sample.pattern_searches > 0 && has_deletes, "pattern")];
    habits.into_iter().filter(|(is_seen, _)| *is_seen).map(|(_, means)| {
        format!(
            "Keys seem to be deleted by {means}. That passes over a key that is being filled, so an old row can \
             be stored, as on plain Redis, and `fence` cannot prevent it."
        )
    })
}
