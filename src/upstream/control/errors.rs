//! Tells apart the errors that call for another connection and those that call for another user.

use redis::{ErrorKind, RedisError, RedisResult};

/// Tries the work a second time if its connection drops. A pooled connection may have been closed by the
/// server without this host having heard of it yet.
pub async fn retry_if_dropped<T, F: Future<Output = RedisResult<T>>>(work: impl Fn() -> F) -> RedisResult<T> {
    match work().await {
        Err(error) if error.is_connection_dropped() => work().await,
        outcome => outcome,
    }
}

/// Whether Redis refused the user, so that another user might succeed.
pub fn is_refusal(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOPERM" | "NOAUTH" | "WRONGPASS"))
}

pub fn problem(text: String) -> RedisError {
    std::io::Error::other(text).into()
}
