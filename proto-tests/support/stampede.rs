//! Callers that all miss one key before it is filled.

use super::{Origin, Sidecar, eventually, together};

/// Returns the origin calls made by `callers` spread over `fleet`. A query ends once all others are held.
#[track_caller]
pub fn stampede(fleet: &[Sidecar], callers: usize, key: &str) -> usize {
    let before = held(fleet);
    let origin = Origin::new(|| await_held(fleet, before + callers - 1));
    let clients = fleet.iter().cycle().take(callers).map(Sidecar::client);
    let rows = together(clients, |mut client| origin.fetch(&mut client, key));
    assert!(rows.iter().all(|row| *row == Origin::row(key)), "{rows:?}");
    origin.calls()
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
