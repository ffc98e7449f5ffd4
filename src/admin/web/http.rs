//! The admin port's requests and responses, and the headers that every response carries.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    StatusCode,
    body::Incoming,
    header::{self, HeaderName, HeaderValue},
};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub const TEXT: &str = "text/plain; charset=utf-8";
const HEADERS: [(HeaderName, &str); 4] = [
    // Another page could otherwise frame this one and steer a click onto a button.
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

pub fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = HEADERS.into_iter().chain([(header::CONTENT_TYPE, kind)]);
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn refuse(status: StatusCode, why: impl std::fmt::Display) -> Response {
    respond(status, TEXT, format!("{why}\n"))
}

pub fn allow_only(methods: &'static str) -> Response {
    let mut response = refuse(StatusCode::METHOD_NOT_ALLOWED, format_args!("use {methods}"));
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(methods));
    response
}
