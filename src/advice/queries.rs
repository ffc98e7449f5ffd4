//! Pairs one key's misses with the writes that answer them.

use std::{collections::VecDeque, time::Duration};

use super::sample::{Query, Shape};

/// How many misses a write looks through for one of its own connection.
const MAX_SEARCHED: usize = 256;

/// One key's unanswered misses, as positions in its shape's queries, with the oldest first.
#[derive(Default)]
pub struct Unanswered(VecDeque<usize>);

impl Unanswered {
    pub fn forget(&mut self) {
        self.0.clear();
    }

    pub fn add(&mut self, query: Query, shape: &mut Shape) {
        // One caller has no reason to ask twice in one pipeline, so a twin shows that the connection is
        // shared.
        let is_twin = |last: &Query| (last.at, last.connection) == (query.at, query.connection);
        shape.counts.twin_reads +=
            u64::from(self.0.back().is_some_and(|last| is_twin(&shape.queries[*last])));
        self.0.push_back(shape.queries.len());
        shape.queries.push(query);
    }

    /// Pairs a write with a miss of its own connection, or else with the oldest, since a pool may send the
    /// write on any connection.
    pub fn answer(&mut self, connection: u64, at: Duration, shape: &mut Shape) {
        let own = self.0.iter().take(MAX_SEARCHED).position(|it| shape.queries[*it].connection == connection);
        if let Some(position) = self.0.remove(own.unwrap_or(0)) {
            let query = &mut shape.queries[position];
            query.took = Some(at.saturating_sub(query.at));
        }
    }
}
