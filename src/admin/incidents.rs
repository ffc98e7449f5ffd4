//! `SNOWSHED DEGRADE` and `SNOWSHED EXPIRE`.

use std::{num::NonZeroU32, time::Duration};

use super::Sidecar;
use crate::{
    cache::Caller,
    operations::Expired,
    resp::{Request, encode, reply},
};

pub async fn degrade(sidecar: &Sidecar, request: &Request) -> Vec<u8> {
    let rule = String::from_utf8_lossy(request.arg(2));
    match sidecar.operations.degrade(&rule, request.arg_is(3, "on")).await {
        Ok(()) => reply::OK.into(),
        Err(problem) => encode::error_reply(format_args!("ERR {problem}")),
    }
}

pub async fn expire(sidecar: &Sidecar, caller: &Caller, request: &Request) -> Vec<u8> {
    let seconds = str::from_utf8(request.arg(4)).ok().and_then(|text| text.parse::<NonZeroU32>().ok());
    let Some(window) = seconds.map(|seconds| Duration::from_secs(seconds.get().into())) else {
        return encode::error_reply("ERR OVER takes a whole number of seconds, at least 1");
    };
    let identity = caller.session.identity();
    let control = sidecar.cache.upstream.control.acting_as(identity.account.credentials.clone());
    match sidecar.operations.expire(control, request.arg(2), window).await {
        Ok(Expired { changed, skipped }) => {
            let start = if identity.resp3 { "%2" } else { "*4" };
            format!("{start}\r\n$7\r\nchanged\r\n:{changed}\r\n$7\r\nskipped\r\n:{skipped}\r\n").into_bytes()
        }
        Err(problem) => encode::error_reply(format_args!("ERR {problem}")),
    }
}
