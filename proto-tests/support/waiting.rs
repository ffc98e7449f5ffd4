//! Ordering by what is observed, not by the clock.

use std::{
    panic::resume_unwind,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

/// How long anything may take before a test fails. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Polls until `attempt` succeeds, and fails the test with its last error if it never does.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(why) => assert!(Instant::now() < deadline, "gave up waiting: {why}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(|| condition().then_some(()).ok_or_else(|| what.to_owned()));
}

/// Runs `job` on every input, each on its own thread, starting at the same moment.
pub fn together<I: Send, T: Send>(
    inputs: impl IntoIterator<Item = I>,
    job: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let inputs: Vec<I> = inputs.into_iter().collect();
    let gate = Barrier::new(inputs.len());
    let run = |input| {
        gate.wait();
        job(input)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| run(input))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}
