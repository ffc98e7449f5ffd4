//! The dashboard's buttons. Each answers with a sentence for the operator.

use std::{num::NonZeroU32, rc::Rc, time::Duration};

use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use serde::Deserialize;
use tokio::{task::spawn_local, time::timeout};

use super::{
    access,
    api::Api,
    http::{REQUEST_TIMEOUT, Request, Response, TEXT, refuse, respond},
};
use crate::operations::{Expiry, Reach, Verb};

const LARGEST_ORDER: usize = 16 * 1024;
const DEGRADE: &str = "/api/degrade";
const EXPIRE: &str = "/api/expire";
const PROTECT: &str = "/api/protect";
const STOP_WARMING: &str = "/api/stop-warming";
pub const PATHS: [&str; 5] = [DEGRADE, EXPIRE, PROTECT, STOP_WARMING, "/api/warm"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Degrade {
    rule: String,
    on: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Protect {
    rule: String,
    /// Null lets the settings decide again.
    #[serde(deserialize_with = "Option::deserialize")]
    on: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expire {
    pattern: String,
    seconds: NonZeroU32,
    #[serde(default)]
    plain: bool,
}

enum Order {
    Rule(String, Verb),
    Expire(Expire),
    Warm,
    StopWarming,
}

pub async fn perform(api: &Rc<Api>, request: Request) -> Response {
    if let Some(refusal) = access::refusal(&api.sidecar, &request) {
        return refusal;
    }
    let order = match Order::read(request).await {
        Ok(order) => order,
        Err(why) => return refuse(StatusCode::BAD_REQUEST, why),
    };
    // The order runs in a task of its own, so that closing the page does not leave it half done.
    match spawn_local(order.carry_out(api.clone())).await {
        Ok(Ok((status, report))) => respond(status, TEXT, report + "\n"),
        Ok(Err(why)) => refuse(StatusCode::CONFLICT, why),
        Err(error) => refuse(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

impl Order {
    async fn read(request: Request) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let (head, body) = request.into_parts();
        let body = timeout(REQUEST_TIMEOUT, Limited::new(body, LARGEST_ORDER).collect()).await??.to_bytes();
        Ok(match head.uri.path() {
            DEGRADE => {
                let Degrade { rule, on } = serde_json::from_slice(&body)?;
                Self::Rule(rule, if on { Verb::Degrade } else { Verb::Restore })
            }
            PROTECT => {
                let Protect { rule, on } = serde_json::from_slice(&body)?;
                Self::Rule(rule, on.map_or(Verb::Reset, |on| if on { Verb::Protect } else { Verb::Observe }))
            }
            STOP_WARMING => Self::StopWarming,
            EXPIRE => Self::Expire(serde_json::from_slice(&body)?),
            _ => Self::Warm,
        })
    }

    /// `202 Accepted` is for an order that has not had its whole effect.
    async fn carry_out(self, api: Rc<Api>) -> Result<(StatusCode, String), String> {
        let operations = &api.sidecar.operations;
        Ok(match self {
            Self::Rule(rule, verb) => {
                let state = match verb {
                    Verb::Degrade => "The rule is degraded",
                    Verb::Restore => "The rule is restored",
                    Verb::Protect => "Protection is switched on",
                    Verb::Observe => "Protection is switched off",
                    Verb::Reset => "The settings decide again",
                };
                match operations.orders.give(&rule, verb).await? {
                    Reach::Fleet => (StatusCode::OK, format!("{state} on every sidecar.")),
                    Reach::Here(problem) => {
                        tracing::warn!("{problem}");
                        let report = format!(
                            "{state} on this sidecar. The others follow once Redis takes the order; the log says why it has not."
                        );
                        (StatusCode::ACCEPTED, report)
                    }
                }
            }
            Self::Expire(Expire { pattern, seconds, plain }) => {
                let window = Duration::from_secs(seconds.get().into());
                let expiry = Expiry { pattern: pattern.into(), window, includes_plain: plain };
                let tally =
                    operations.expiries.run(api.sidecar.cache.upstream.control.clone(), expiry).await?;
                api.survey.forget().await;
                let is_whole = tally.changed() > 0 && !tally.has_left_plain_keys();
                (
                    if is_whole { StatusCode::OK } else { StatusCode::ACCEPTED },
                    format!("Matching keys: {tally}."),
                )
            }
            Self::StopWarming if operations.warmer.stop(true) => {
                (StatusCode::OK, "The warm-up is stopped.".into())
            }
            Self::StopWarming => return Err("this sidecar has no warm-up under way".into()),
            Self::Warm => {
                operations.warmer.start(false)?;
                (StatusCode::OK, "The warm-up has begun. Its progress is at the top of the page.".into())
            }
        })
    }
}
