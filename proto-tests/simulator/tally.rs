//! What a run's readers and its database went through.

use std::{fmt, time::Duration};

use crate::keys::Key;

#[derive(Clone, Default)]
pub struct Tally {
    /// How long each request took.
    pub times: Vec<Duration>,
    pub queries: usize,
    /// The queries that could have been merged with another. See [`Duplicates`].
    pub duplicates: usize,
    pub failed: usize,
    /// The requests that got a row whose change had been acknowledged before they began.
    pub old: usize,
}

impl Tally {
    pub fn quantile(&self, share: f64) -> Duration {
        let mut times = self.times.clone();
        *times.select_nth_unstable((self.times.len() as f64 * share) as usize).1
    }

    pub fn p99(&self) -> Duration {
        self.quantile(0.99)
    }

    /// What share of the requests `count` is.
    pub fn share(&self, count: usize) -> f64 {
        count as f64 / self.times.len() as f64
    }
}

impl fmt::Debug for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { times, queries, duplicates, failed, old } = self;
        let (reads, p50, p99) = (times.len(), self.quantile(0.5), self.p99());
        write!(out, "{reads} reads, {queries} queries, {duplicates} duplicates, ")?;
        write!(out, "{failed} failed, {old} old, p50 {p50:.1?}, p99 {p99:.1?}")
    }
}

/// Finds the queries that waiting would have saved. A query is such a duplicate if every row that it loads
/// is cached, in the same version, by a query that began earlier, before its own read would have timed out.
#[derive(Default)]
pub struct Duplicates {
    /// In the order in which they began.
    queries: Vec<Candidate>,
    /// For each version of a row, the queries that loaded it and that no earlier query has yet covered.
    open: foldhash::HashMap<(Key, u32), Vec<usize>>,
}

struct Candidate {
    rows_left: usize,
    deadline: Duration,
    tally: usize,
}

impl Duplicates {
    /// Gives the query's number. Its read would have timed out at `deadline`.
    pub fn note_query(&mut self, rows: &[(Key, u32)], deadline: Duration, tally: usize) -> usize {
        rows.iter().for_each(|row| self.open.entry(*row).or_default().push(self.queries.len()));
        self.queries.push(Candidate { rows_left: rows.len(), deadline, tally });
        self.queries.len() - 1
    }

    pub fn note_cached(&mut self, query: usize, row: (Key, u32), now: Duration, tallies: &mut [Tally]) {
        let Some(open) = self.open.get_mut(&row) else { return };
        for later in open.split_off(open.partition_point(|other| *other <= query)) {
            let later = &mut self.queries[later];
            if now <= later.deadline {
                later.rows_left -= 1;
                tallies[later.tally].duplicates += usize::from(later.rows_left == 0);
            }
        }
    }
}

#[test]
fn duplicate_is_a_later_query_whose_rows_are_all_cached_in_time() {
    let (mut duplicates, mut tallies) = (Duplicates::default(), vec![Tally::default(); 6]);
    let (row, newer, other) = ((Key::post(1), 0), (Key::post(1), 1), (Key::post(2), 0));
    let queries = [(&[row][..], 9), (&[row], 9), (&[row], 9), (&[row], 1), (&[newer], 9), (&[row, other], 9)];
    for (tally, (rows, deadline)) in queries.into_iter().enumerate() {
        duplicates.note_query(rows, Duration::from_secs(deadline), tally);
    }
    duplicates.note_cached(1, row, Duration::from_secs(2), &mut tallies);
    assert_eq!(tallies.iter().map(|tally| tally.duplicates).collect::<Vec<_>>(), [0, 0, 1, 0, 0, 0]);
}
