//! `SNOWSHED SAMPLE`: what `snowshed advise` and `snowshed doctor` ask the sidecar.

use std::time::{Duration, Instant};

use crate::{
    advice::LONGEST_SAMPLE,
    cache::Caller,
    resp::{self, encode},
};

/// How soon sampling stops once its client has left.
const TICK: Duration = Duration::from_millis(50);

pub async fn take(caller: &Caller, milliseconds: &[u8]) -> Vec<u8> {
    let length = resp::integer(milliseconds).and_then(|ms| ms.try_into().ok()).map(Duration::from_millis);
    let Some(length) = length.filter(|length| *length <= LONGEST_SAMPLE) else {
        return encode::error_reply(format_args!(
            "ERR expected 0 to {} milliseconds",
            LONGEST_SAMPLE.as_millis()
        ));
    };
    let began = Instant::now();
    let Some(sampling) = caller.cache.samplers.start(began) else {
        return encode::error_reply("ERR too many samples are being taken; try again when one has ended");
    };
    if !length.is_zero() {
        tracing::info!("sampling keys for {}", humantime::format_duration(length));
    }
    while began.elapsed() < length && !caller.has_left.get() {
        tokio::time::sleep(TICK.min(length.saturating_sub(began.elapsed()))).await;
    }
    match serde_json::to_vec(&sampling.finish(
        &caller.cache.rules(),
        &caller.cache.misses.coordinator(),
        Instant::now(),
    )) {
        Ok(json) => encode::bulk_reply(&json),
        Err(error) => encode::error_reply(format_args!("ERR {error}")),
    }
}
