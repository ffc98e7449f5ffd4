//! Callers that all miss one key before it is filled.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use super::{Origin, Sidecar, eventually, together};

/// Returns the origin calls made by `callers` spread over `fleet`. A query ends once all others are held.
#[track_caller]
pub fn stampede(fleet: &[Sidecar], callers: usize, key: &str) -> usize {
    let before = held(fleet);
    let origin = Origin::new(|| outlast_crowd(fleet, before + callers - 1));
    let clients = fleet.iter().cycle().take(callers).map(Sidecar::client);
    let rows = together(clients, |mut client| origin.fetch(&mut client, key));
    assert!(rows.iter().all(|row| *row == Origin::row(key)), "{rows:?}");
    origin.calls()
}

/// A query that ends once that many reads are held, and late enough that they do not look like a stream.
#[track_caller]
pub fn outlast_crowd<'a>(fleet: impl IntoIterator<Item = &'a Sidecar> + Copy, reads: usize) {
    let began = Instant::now();
    await_held(fleet, reads);
    sleep((began.elapsed() * 2).min(Duration::from_secs(3)) + Duration::from_millis(50));
}

/// Waits until that many reads have been held since the sidecars started.
#[track_caller]
pub fn await_held<'a>(fleet: impl IntoIterator<Item = &'a Sidecar> + Copy, reads: usize) {
    eventually(|| match held(fleet) {
        found if found >= reads => Ok(()),
        found => Err(format!("{found} reads were held, not {reads}")),
    });
}

fn held<'a>(fleet: impl IntoIterator<Item = &'a Sidecar>) -> usize {
    fleet.into_iter().map(|sidecar| sidecar.stat("reads_held") as usize).sum()
}
