//! Chooses the seeds of an experiment, and spreads its runs over the machine's cores.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

/// The seeds that `SEED` lists, or else `SEEDS` of them from `first` on, which is `count` unless it is set.
pub fn seeds(first: u64, count: u64) -> Vec<u64> {
    match std::env::var("SEED") {
        Ok(list) => {
            list.split(',').map(|seed| seed.trim().parse().expect("SEED must list numbers")).collect()
        }
        Err(_) => (first..first + setting("SEEDS").unwrap_or(count)).collect(),
    }
}

/// A number from the environment.
pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Gives the results in the order of `jobs`.
pub fn in_parallel<J: Sync, T: Send>(jobs: &[J], run: impl Fn(&J) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indexes.map_while(|index| Some((index, run(jobs.get(index)?)))).collect::<Vec<_>>()
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a run has panicked")).collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
