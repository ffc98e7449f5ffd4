//! What the drill and the benchmark share: throwaway servers, a small client, and Markdown output.
//!
//! The tools use blocking sockets and threads. Their time then goes to the kernel and to `std`,
//! which is always optimised, so a debug build of them can measure a release build of snowshed.

pub mod client;
pub mod machine;
pub mod report;
pub mod server;

use std::{env, process, thread};

use rand::{
    SeedableRng,
    distr::{Distribution, weighted::WeightedIndex},
    rngs::SmallRng,
};

/// The parts named on the command line, or else all the `usual` ones.
pub fn chosen_parts(usual: &[&'static str], opt_in: &[&'static str]) -> Vec<&'static str> {
    let known = [usual, opt_in].concat();
    // `cargo bench` always passes `--bench`. `cargo test --all-targets` passes nothing.
    if env::args().len() == 1 {
        eprintln!("Run this with `cargo bench`, or name some of: {}", known.join(" "));
        process::exit(0);
    }
    let names: Vec<String> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("There is no `{unknown}`. Choose from: {}", known.join(" "));
        process::exit(2);
    }
    if names.is_empty() {
        return usual.to_vec();
    }
    known.into_iter().filter(|part| names.iter().any(|name| name == part)).collect()
}

/// Runs `job` on a thread for each input, and returns the results in the order of the inputs.
pub fn in_parallel<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    job: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    thread::scope(|scope| {
        let threads: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| job(input))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a worker failed")).collect()
    })
}

/// Seeded, so that every run and every contender gets the same requests.
pub fn dice() -> SmallRng {
    SmallRng::seed_from_u64(1)
}

/// Endless draws from `1..=keys`, where key `n` is drawn `1/n` as often as key 1.
pub fn zipf(keys: usize) -> impl Iterator<Item = usize> {
    let weights = WeightedIndex::new((1..=keys).map(|rank| 1.0 / rank as f64)).expect("at least one key");
    weights.sample_iter(dice()).map(|index| index + 1)
}
