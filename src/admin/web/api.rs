//! What the dashboard asks for.

use std::{
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use hyper::StatusCode;
use serde::Serialize;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{
    access,
    http::{Request, Response, refuse, respond},
};
use crate::{
    admin::{
        Sidecar, Stage,
        fleet::{self, Member, View},
        monitor::unix_seconds,
        survey::Survey,
        tables::{self, Row},
    },
    operations::warm::WarmUp,
    stats::{Series, Tally},
};

const HOT_KEYS: usize = 10;
const SHAPES: usize = 20;
const MEMBERS: usize = 25;
/// However many dashboards are open, Redis is asked for a survey or the fleet no more often than this.
const ANSWER_LIFE: Duration = Duration::from_secs(5);

pub struct Api {
    pub sidecar: Rc<Sidecar>,
    pub survey: Cached<Survey>,
    pub fleet: Cached<Fleet>,
}

/// An answer that took work in Redis, which is kept for the next dashboard that asks.
#[derive(Default)]
pub struct Cached<T>(Mutex<Option<(Instant, Arc<T>)>>);

impl<T> Cached<T> {
    async fn get(&self, fetch: impl AsyncFnOnce() -> T) -> Arc<T> {
        let mut last = self.0.lock().await;
        match &*last {
            Some((taken, answer)) if taken.elapsed() < ANSWER_LIFE => answer.clone(),
            _ => {
                let answer = Arc::new(fetch().await);
                last.insert((Instant::now(), answer)).1.clone()
            }
        }
    }

    pub async fn forget(&self) {
        self.0.lock().await.take();
    }
}

/// A summary of the fleet, whose size does not grow with the number of sidecars.
#[derive(Default, Serialize)]
pub struct Fleet {
    running: usize,
    in_trouble: usize,
    failed_reloads: usize,
    gone: usize,
    with_other_rules: usize,
    totals: Tally,
    /// The first few members, with those that need attention first.
    members: Vec<Row>,
    comparisons: Vec<Row>,
    /// Why the view may be incomplete.
    problem: Option<String>,
}

impl Fleet {
    fn of(sidecar: &Sidecar, view: &View, problem: Option<String>) -> Self {
        Self {
            running: view.count(|member| !member.is_gone),
            in_trouble: view.count(Member::is_in_trouble),
            failed_reloads: view.count(Member::has_failed_to_reload),
            gone: view.count(|member| member.is_gone),
            with_other_rules: view.count(|member| member.has_other_rules),
            totals: Tally::by_name(|counter| view.total(counter)),
            members: view.0.iter().take(MEMBERS).map(tables::member).collect(),
            comparisons: tables::comparisons(&sidecar.cache, view),
            problem,
        }
    }
}

/// The dashboard's main figures. Without the token, they tell no more than `/metrics` does.
#[derive(Serialize)]
struct State {
    version: &'static str,
    now: u64,
    uptime: u64,
    stage: Stage,
    clients: usize,
    upstream_connections: usize,
    is_redis_up: bool,
    /// A recent flush or restart, and the seconds since it was noticed.
    loss: Option<(&'static str, u32)>,
    slow_fill_ms: Option<u128>,
    breaker: &'static str,
    is_unlocked: bool,
    can_warm: bool,
    warm_up: Option<WarmUp>,
    listen: Option<String>,
    name: Option<String>,
    has_failed_to_reload: bool,
    timeline: Series,
    rules: Vec<Row>,
    shapes: Vec<Row>,
    hot_keys: Vec<Row>,
    slow_fills: Vec<Row>,
}

impl Api {
    pub async fn state(&self, request: &Request) -> Response {
        let (sidecar, cache, is_unlocked) =
            (&self.sidecar, &self.sidecar.cache, access::has_token(&self.sidecar, request));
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
            loss: cache.telemetry.redis_events.latest_loss().map(|(loss, age)| (loss.name(), age)),
            slow_fill_ms: sidecar.settings().slow_fill.map(|limit| limit.as_millis()),
            breaker: sidecar.breaker(),
            is_unlocked,
            can_warm: sidecar.operations.warmer.is_set_up(),
            warm_up: sidecar.operations.warmer.progress().filter(|_| is_unlocked),
            listen: is_unlocked.then(|| sidecar.settings().listen.as_seen_from_here().to_string()),
            name: is_unlocked.then(|| sidecar.membership.name.clone()),
            has_failed_to_reload: sidecar.membership.has_failed_to_reload(),
            timeline: sidecar.monitor.timeline.borrow().series(span.unwrap_or(0)),
            rules: tables::rules(cache, is_unlocked),
            shapes: if is_unlocked { tables::accounts(cache, SHAPES) } else { Vec::new() },
            hot_keys: if is_unlocked { tables::hot_keys(cache, HOT_KEYS) } else { Vec::new() },
            slow_fills: if is_unlocked { tables::slow_fills(cache) } else { Vec::new() },
        };
        json(Arc::new(state)).await
    }

    pub async fn redis(&self, request: &Request) -> Response {
        if let Some(refusal) = access::refusal(&self.sidecar, request) {
            return refusal;
        }
        json(self.survey.get(async || Survey::take(&self.sidecar.cache).await).await).await
    }

    pub async fn fleet(&self, request: &Request) -> Response {
        if let Some(refusal) = access::refusal(&self.sidecar, request) {
            return refusal;
        }
        let sidecar = &self.sidecar;
        let read = async || match fleet::view(sidecar).await {
            Ok(view) => Fleet::of(sidecar, &view, sidecar.membership.problem.borrow().clone()),
            Err(error) => Fleet::of(sidecar, &fleet::view_of_itself(sidecar), Some(error.to_string())),
        };
        json(self.fleet.get(read).await).await
    }
}

async fn json<T: Serialize + Send + Sync + 'static>(value: Arc<T>) -> Response {
    match spawn_blocking(move || serde_json::to_vec(&*value)).await {
        Ok(Ok(body)) => respond(StatusCode::OK, "application/json", body),
        _ => refuse(StatusCode::INTERNAL_SERVER_ERROR, "the figures could not be encoded"),
    }
}
