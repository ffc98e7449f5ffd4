//! Who may see key names and press buttons.
//!
//! The token travels only in the `Authorization` header. A browser never adds that by itself, and does not
//! let another site's page send it here, so a forged request cannot use the operator's login.

use hyper::{
    StatusCode,
    header::{self, HeaderValue},
};
use subtle::ConstantTimeEq;

use super::http::{Request, Response, refuse};
use crate::{
    admin::Sidecar,
    config::{Address, Secret},
};

/// This target is logged whatever `RUST_LOG` says, since there is no other way to learn a random token.
pub const LINK_LOG_TARGET: &str = "snowshed::link";

/// Takes the configured token or makes one, and logs where the dashboard is.
pub fn announce(sidecar: &Sidecar, address: &Address) {
    let link = match address.as_seen_from_here() {
        tcp @ Address::Tcp { .. } => format!("http://{tcp}/"),
        unix => format!("{unix} at /"),
    };
    let mut token = sidecar.settings().admin_token.clone();
    if token.is_some() {
        tracing::info!("the dashboard is on {link}");
    } else {
        let random = hex::encode(rand::random::<[u8; 16]>());
        // A fragment is not sent, so it stays out of the logs of any proxy on the way.
        tracing::info!(target: LINK_LOG_TARGET, "the dashboard is on {link}#token={random}");
        token = Some(Secret(random.into_bytes()));
    }
    sidecar.secrets.admin_token.replace(token);
}

pub fn has_token(sidecar: &Sidecar, request: &Request) -> bool {
    let token = sidecar.secrets.admin_token.borrow();
    let credentials = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    credentials.and_then(|credentials| credentials.split_once(' ')).is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer")
            && token.as_ref().is_some_and(|token| given.trim().as_bytes().ct_eq(&token.0).into())
    })
}

/// The answer to a request that lacks the token, or that a browser says another site made.
pub fn refusal(sidecar: &Sidecar, request: &Request) -> Option<Response> {
    if request.headers().get("sec-fetch-site").is_some_and(|site| site != "same-origin") {
        return Some(refuse(StatusCode::FORBIDDEN, "only the dashboard's own page may ask this"));
    }
    (!has_token(sidecar, request)).then(|| {
        let mut response = refuse(StatusCode::UNAUTHORIZED, "this needs the admin token");
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        response
    })
}
