//! The admin port: metrics, probes and the dashboard.
//!
//! This folder owns the HTTP server and the dashboard's page. It reads the [`Sidecar`]'s state, and changes
//! something only in `actions`, which needs the admin token.

mod access;
mod actions;
mod api;
mod http;

use std::{collections::VecDeque, convert::Infallible, io, rc::Rc};

use hyper::{Method, StatusCode, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::encoding::prometheus_text;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

pub use self::access::LINK_LOG_TARGET;
use self::{
    api::Api,
    http::{REQUEST_TIMEOUT, Request, Response, TEXT, allow_only, refuse, respond},
};
use super::{Sidecar, Stage, metrics::Snapshot};
use crate::{config::Address, listener::Listener};

/// Past this many connections the oldest is closed, so that idle ones cannot shut a probe out.
const MAX_CONNECTIONS: usize = 128;
const LARGEST_HEAD: usize = 32 * 1024;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/actions.js", SCRIPT, include_str!("page/actions.js")),
    ("/api.js", SCRIPT, include_str!("page/api.js")),
    ("/chart.js", SCRIPT, include_str!("page/chart.js")),
    ("/fleet.js", SCRIPT, include_str!("page/fleet.js")),
    ("/main.js", SCRIPT, include_str!("page/main.js")),
    ("/notices.js", SCRIPT, include_str!("page/notices.js")),
    ("/redis.js", SCRIPT, include_str!("page/redis.js")),
    ("/states.js", SCRIPT, include_str!("page/states.js")),
    ("/tables.js", SCRIPT, include_str!("page/tables.js")),
    ("/text.js", SCRIPT, include_str!("page/text.js")),
    ("/traffic.js", SCRIPT, include_str!("page/traffic.js")),
];

/// Binds the port, and serves it for as long as the process runs.
pub async fn start(sidecar: Rc<Sidecar>, address: &Address) -> io::Result<()> {
    let listener = Listener::bind(address).await?;
    access::announce(&sidecar, &listener.address);
    spawn_local(accept(
        listener,
        Rc::new(Api { sidecar, survey: Default::default(), fleet: Default::default() }),
    ));
    Ok(())
}

async fn accept(listener: Listener, api: Rc<Api>) {
    let (mut http, mut connections) = (http1::Builder::new(), VecDeque::<JoinHandle<_>>::new());
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(LARGEST_HEAD)
        .half_close(true);
    loop {
        let (stream, api) = (listener.accept().await.stream, api.clone());
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front().inspect(JoinHandle::abort);
        }
        let service = service_fn(move |request| {
            let api = api.clone();
            async move { Ok::<_, Infallible>(route(&api, request).await) }
        });
        connections.push_back(spawn_local(http.serve_connection(TokioIo::new(stream), service)));
    }
}

async fn route(api: &Rc<Api>, request: Request) -> Response {
    // Pipelined requests must not keep the thread from Redis's clients.
    tokio::task::yield_now().await;
    let path = request.uri().path();
    if actions::PATHS.contains(&path) {
        return if request.method() == Method::POST {
            actions::perform(api, request).await
        } else {
            allow_only("POST")
        };
    } else if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return allow_only("GET, HEAD");
    }
    match (path, api.sidecar.stage.get()) {
        ("/healthz", _) | ("/readyz", Stage::Ready) => respond(StatusCode::OK, TEXT, "ok\n"),
        ("/readyz", Stage::Starting) => refuse(StatusCode::SERVICE_UNAVAILABLE, "Redis has not answered yet"),
        ("/readyz", Stage::Draining) => refuse(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
        ("/metrics", _) => {
            let snapshot = Snapshot::of(&api.sidecar);
            match spawn_blocking(|| snapshot.into_text()).await {
                Ok(Ok(text)) => respond(StatusCode::OK, prometheus_text::CONTENT_TYPE, text),
                _ => refuse(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be encoded"),
            }
        }
        ("/api/state", _) => api.state(&request).await,
        ("/api/fleet", _) => api.fleet(&request).await,
        ("/api/redis", _) => api.redis(&request).await,
        _ => match FILES.iter().find(|(name, ..)| *name == path) {
            Some((_, kind, content)) => respond(StatusCode::OK, kind, *content),
            None => refuse(StatusCode::NOT_FOUND, "not found; try /, /metrics, /healthz or /readyz"),
        },
    }
}
