//! What the dashboard asks for.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use hyper::StatusCode;
use serde::Serialize;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{Request, Response, Token, refuse, respond};
use crate::{
    admin::{
        Sidecar, Stage,
        monitor::unix_seconds,
        survey::Survey,
        tables::{self, Row},
    },
    operations::warm::WarmUp,
    stats::Series,
};

const HOT_KEYS: usize = 10;
const SHAPES: usize = 20;
/// However many dashboards are open, Redis is surveyed no more often than this.
const SURVEY_LIFE: Duration = Duration::from_secs(5);

pub struct Api {
    pub sidecar: Rc<Sidecar>,
    pub token: Token,
    pub survey: Mutex<Option<(Instant, Survey)>>,
}

/// Without the token, it tells no more than `/metrics` does.
#[derive(Serialize)]
struct State {
    version: &'static str,
    now: u64,
    uptime: u64,
    stage: Stage,
    clients: usize,
    upstream_connections: usize,
    is_redis_up: bool,
    breaker: &'static str,
    is_unlocked: bool,
    can_warm: bool,
    warm_up: Option<WarmUp>,
    listen: Option<String>,
    timeline: Series,
    rules: Vec<Row>,
    shapes: Vec<Row>,
    hot_keys: Vec<Row>,
    slow_fills: Vec<Row>,
}

impl Api {
    pub async fn state(&self, request: &Request) -> Response {
        let (sidecar, cache, is_unlocked) = (&self.sidecar, &self.sidecar.cache, self.token.is_in(request));
        let span = request.uri().query().and_then(|query| query.strip_prefix("span=")?.parse().ok());
        cache.upstream.counters.dashboard_refreshes.add_one();
        let state = State {
            version: env!("CARGO_PKG_VERSION"),
            now: unix_seconds(),
            uptime: sidecar.started.elapsed().as_secs(),
            stage: sidecar.stage.get(),
            clients: sidecar.clients.get(),
            upstream_connections: cache.upstream.connections(),
            is_redis_up: !cache.upstream.is_any_down(),
            breaker: sidecar.breaker(),
            is_unlocked,
            can_warm: sidecar.settings().warm.is_some(),
            warm_up: sidecar.operations.warm_up().filter(|_| is_unlocked),
            listen: is_unlocked.then(|| sidecar.settings().listen.as_seen_from_here().to_string()),
            timeline: sidecar.monitor.timeline.borrow().series(span.unwrap_or(0)),
            rules: tables::rules(cache, is_unlocked),
            shapes: if is_unlocked { tables::shapes(cache, SHAPES) } else { Vec::new() },
            hot_keys: if is_unlocked { tables::hot_keys(cache, HOT_KEYS) } else { Vec::new() },
            slow_fills: if is_unlocked { tables::slow_fills(cache) } else { Vec::new() },
        };
        json(state).await
    }

    pub async fn redis(&self, request: &Request) -> Response {
        if let Some(refusal) = self.token.refusal(request) {
            return refusal;
        }
        let mut last = self.survey.lock().await;
        let (taken, survey) = match last.take().filter(|(taken, _)| taken.elapsed() < SURVEY_LIFE) {
            Some(recent) => recent,
            None => {
                let survey = Survey::take(&self.sidecar.cache).await;
                (Instant::now(), survey)
            }
        };
        *last = Some((taken, survey.clone()));
        json(survey).await
    }
}

async fn json(value: impl Serialize + Send + 'static) -> Response {
    match spawn_blocking(move || serde_json::to_vec(&value)).await {
        Ok(Ok(body)) => respond(StatusCode::OK, "application/json", body),
        _ => refuse(StatusCode::INTERNAL_SERVER_ERROR, "the figures could not be encoded"),
    }
}
