//! `SNOWSHED PROTECT`, `DEGRADE` and `EXPIRE`.

use std::{num::NonZeroU32, time::Duration};

use super::Sidecar;
use crate::{
    cache::Caller,
    operations::{Expiry, Reach, Verb},
    resp::{Request, encode, reply},
};

pub fn verb(request: &Request) -> Option<Verb> {
    match (request.arg_is(1, "protect"), request.arg(3).to_ascii_lowercase().as_slice()) {
        (true, b"on") => Some(Verb::Protect),
        (true, b"off") => Some(Verb::Observe),
        (true, b"reset") => Some(Verb::Reset),
        (false, b"on") => Some(Verb::Degrade),
        (false, b"off") => Some(Verb::Restore),
        _ => None,
    }
}

pub async fn order(sidecar: &Sidecar, rule: &[u8], verb: Verb) -> Vec<u8> {
    match sidecar.operations.orders.give(&String::from_utf8_lossy(rule), verb).await {
        Ok(Reach::Fleet) => reply::OK.into(),
        Ok(Reach::Here(problem)) | Err(problem) => encode::error_reply(format_args!("ERR {problem}")),
    }
}

pub async fn expire(sidecar: &Sidecar, caller: &Caller, request: &Request) -> Vec<u8> {
    let seconds = str::from_utf8(request.arg(4)).ok().and_then(|text| text.parse::<NonZeroU32>().ok());
    let Some(window) = seconds.map(|seconds| Duration::from_secs(seconds.get().into())) else {
        return encode::error_reply("ERR OVER takes a whole number of seconds, at least 1");
    };
    let identity = caller.session.identity();
    let control = sidecar.cache.upstream.control.acting_as(identity.account.credentials.clone());
    let expiry =
        Expiry { pattern: request.arg(2).into(), window, includes_plain: request.arg_is(5, "plain") };
    match sidecar.operations.expiries.run(control, expiry).await {
        Ok(tally) => {
            let counts = [("changed", tally.changed()), ("skipped", tally.skipped())]
                .into_iter()
                .chain(tally.reasons());
            let fields: Vec<_> =
                counts.map(|(name, keys)| (name, encode::integer_reply(keys as i64))).collect();
            encode::map_reply(&fields, identity.resp3)
        }
        Err(problem) => encode::error_reply(format_args!("ERR {problem}")),
    }
}
