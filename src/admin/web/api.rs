//! What the dashboard asks for.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use hyper::StatusCode;
use serde::Serialize;
use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};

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
    upstream::{Upstream, past_a_dead_connection},
};

const HOT_KEYS: usize = 10;
const SHAPES: usize = 20;
/// However many dashboards are open, Redis is surveyed no more often than this.
const SURVEY_LIFE: Duration = Duration::from_secs(5);
const PING_LIFE: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Api {
    pub sidecar: Rc<Sidecar>,
    pub token: Token,
    pub survey: Memo<Survey>,
    pub is_redis_answering: Memo<bool>,
}

/// An answer from Redis that all open dashboards share.
#[derive(Default)]
pub struct Memo<T>(Mutex<Option<(Instant, T)>>);

impl<T: Clone> Memo<T> {
    async fn get(&self, life: Duration, ask: impl Future<Output = T>) -> T {
        let mut last = self.0.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(taken, _)| taken.elapsed() < life) {
            return answer.clone();
        }
        let answer = ask.await;
        *last = Some((Instant::now(), answer.clone()));
        answer
    }

    pub async fn forget(&self) {
        self.0.lock().await.take();
    }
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
        let is_answering = self.is_redis_answering.get(PING_LIFE, is_answering(&cache.upstream)).await;
        let state = State {
            version: env!("CARGO_PKG_VERSION"),
            now: unix_seconds(),
            uptime: sidecar.started.elapsed().as_secs(),
            stage: sidecar.stage.get(),
            clients: sidecar.clients.get(),
            upstream_connections: cache.upstream.connections(),
            is_redis_up: is_answering && !cache.upstream.is_any_down(),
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
        json(self.survey.get(SURVEY_LIFE, Survey::take(&self.sidecar.cache)).await).await
    }
}

/// The sidecar itself notices no outage while it is idle, and waits for a frozen Redis as a direct client would.
async fn is_answering(upstream: &Upstream) -> bool {
    let (routes, ping) = (upstream.routes(), redis::cmd("PING"));
    let pings = routes
        .primaries
        .iter()
        .map(|node| past_a_dead_connection(|| upstream.control.query_on::<()>(&node.address, 0, &ping)));
    // A refusal is an answer too.
    let are_answers = |outcomes: Vec<redis::RedisResult<()>>| {
        !outcomes.iter().any(|it| it.as_ref().is_err_and(|error| error.is_io_error()))
    };
    timeout(PING_TIMEOUT, join_all(pings)).await.is_ok_and(are_answers)
}

async fn json(value: impl Serialize + Send + 'static) -> Response {
    match spawn_blocking(move || serde_json::to_vec(&value)).await {
        Ok(Ok(body)) => respond(StatusCode::OK, "application/json", body),
        _ => refuse(StatusCode::INTERNAL_SERVER_ERROR, "the figures could not be encoded"),
    }
}
