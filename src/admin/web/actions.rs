//! The dashboard's buttons. Each answers with a sentence for the operator.

use std::{num::NonZeroU32, rc::Rc, time::Duration};

use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use serde::Deserialize;
use tokio::{task::spawn_local, time::timeout};

use super::{Api, REQUEST_TIMEOUT, Request, Response, TEXT, refuse, respond};
use crate::operations::{Expired, warm::Warmed};

const LARGEST_ORDER: usize = 16 * 1024;
const DEGRADE: &str = "/api/degrade";
const EXPIRE: &str = "/api/expire";
pub const PATHS: [&str; 3] = [DEGRADE, EXPIRE, "/api/warm"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Degrade {
    rule: String,
    on: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expire {
    pattern: String,
    seconds: NonZeroU32,
}

enum Order {
    Degrade(Degrade),
    Expire(Expire),
    Warm,
}

pub async fn perform(api: &Rc<Api>, request: Request) -> Response {
    if let Some(refusal) = api.token.refusal(&request) {
        return refusal;
    }
    let order = match Order::read(request).await {
        Ok(order) => order,
        Err(why) => return refuse(StatusCode::BAD_REQUEST, why),
    };
    // A task of its own, so that closing the page does not leave it half done.
    match spawn_local(order.carry_out(api.clone())).await {
        Ok(Ok(report)) => respond(StatusCode::OK, TEXT, report + "\n"),
        Ok(Err(why)) => refuse(StatusCode::CONFLICT, why),
        Err(error) => refuse(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

impl Order {
    async fn read(request: Request) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let (head, body) = request.into_parts();
        let body = timeout(REQUEST_TIMEOUT, Limited::new(body, LARGEST_ORDER).collect()).await??.to_bytes();
        Ok(match head.uri.path() {
            DEGRADE => Self::Degrade(serde_json::from_slice(&body)?),
            EXPIRE => Self::Expire(serde_json::from_slice(&body)?),
            _ => Self::Warm,
        })
    }

    async fn carry_out(self, api: Rc<Api>) -> Result<String, String> {
        let operations = &api.sidecar.operations;
        match self {
            Self::Degrade(Degrade { rule, on }) => {
                operations.degrade(&rule, on).await?;
                Ok(format!("The rule is {} on every sidecar.", if on { "degraded" } else { "restored" }))
            }
            Self::Expire(Expire { pattern, seconds }) => {
                let (control, window) = (api.sidecar.cache.upstream.control.clone(), seconds.get().into());
                let Expired { changed, skipped } =
                    operations.expire(control, pattern.as_bytes(), Duration::from_secs(window)).await?;
                api.survey.lock().await.take();
                Ok(format!("Keys changed: {changed}. Skipped: {skipped}."))
            }
            Self::Warm => match operations.warm().await? {
                Warmed { requested, failed: 0 } => Ok(format!("Pages requested: {requested}.")),
                Warmed { requested, failed } => {
                    Err(format!("{failed} of {requested} pages failed; the log says why"))
                }
            },
        }
    }
}
