//! `snowshed unwrap`: the last step before applications talk to Redis directly again.

use std::io::{self, Write};

use super::{progress, runtime::Outcome};
use crate::{
    config::Settings,
    operations::unwrap::{Unwrapped, unwrap},
    upstream::{ControlClient, is_refusal},
};

const WHOSE_PERMISSIONS: &str = "; give a user who may run INFO, SCAN and EVAL on these keys in --upstream, \
    or narrow them with --match";

pub async fn run(settings: Settings, pattern: &[u8]) -> Outcome {
    let (control, bar) = (ControlClient::new(&settings.upstream)?, progress::bar("{percent}%"));
    let outcome = unwrap(&control, pattern, |seen, size| {
        bar.set_length(size);
        bar.set_position(seen);
    });
    let outcome = outcome.await;
    bar.finish_and_clear();
    let explain = |error| format!("{error}{}", if is_refusal(&error) { WHOSE_PERMISSIONS } else { "" });
    let Unwrapped { unwrapped, recent, expired, magic, failed, first_failure } =
        outcome.map_err(|error| format!("cannot go through Redis's keys: {}", explain(error)))?;

    writeln!(io::stdout(), "unwrapped {unwrapped} keys, and deleted {expired} that had expired")?;
    if magic > 0 {
        tracing::warn!("{magic} values themselves start like an envelope, and so stay in one");
    }
    if recent > 0 {
        tracing::warn!(
            "a sidecar still writes envelopes ({recent} since this began); give every rule `stale = \"0s\"` and run this again"
        );
    }
    first_failure.map_or(Ok(()), |error| {
        Err(format!("{failed} keys were left as they are: {}", explain(error)).into())
    })
}
