//! Tells apart the errors that call for another connection and those that call for another user.

use redis::{ErrorKind, RedisError, RedisResult};

/// A pooled connection whose end has not reached this host yet is found dead only by using it.
pub async fn past_a_dead_connection<T, F: Future<Output = RedisResult<T>>>(
    work: impl Fn() -> F,
) -> RedisResult<T> {
    match work().await {
        Err(error) if error.is_connection_dropped() => work().await,
        outcome => outcome,
    }
}

pub fn is_refusal(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOPERM" | "NOAUTH" | "WRONGPASS"))
}

pub fn problem(text: String) -> RedisError {
    std::io::Error::other(text).into()
}
