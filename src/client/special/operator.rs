//! `INFO snowshed` and `SNOWSHED`. Redis decides who may use them, and an operator needs them most while
//! Redis is in trouble, so its last decision stands when it does not answer.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use crate::{
    client::connection::{Client, Outcome},
    command::{Class, Command},
    resp::encode,
    upstream::{Batch, Failure},
};

/// How long somebody whom Redis has allowed before waits for it to say so again.
const PATIENCE: Duration = Duration::from_secs(1);

pub fn is_for_the_sidecar(command: &Command) -> bool {
    command.class == Class::Snowshed || asks_only_for_our_info(command)
}

/// Whether the command needs nothing from Redis but its permission.
#[inline]
pub fn asks_only_for_our_info(command: &Command) -> bool {
    command.class == Class::Info && command.request.arity() == 2 && command.request.arg_is(1, "snowshed")
}

/// Redis's part of the reply, which is empty. The sidecar's section is added later, as to any `INFO`.
pub async fn info(client: &Client, command: &Command) -> Outcome {
    let was_allowed = client.identity().account.rights.may_see_info.get();
    let answer = timeout(patience(was_allowed), client.forward(command)).await;
    answer.unwrap_or_else(|_| Err(Failure::not_sent("it does not answer")))
}

/// What stands for Redis's part of `INFO` while it is away.
pub fn info_from_memory(client: &Client, command: &Command) -> Option<Vec<u8>> {
    let (identity, request) = (client.identity(), &command.request);
    if command.class != Class::Info
        || !identity.account.is_authenticated(Instant::now())
        || !identity.account.rights.may_see_info.get()
    {
        return None;
    }
    let text = if (1..request.arity()).any(|at| request.arg_is(at, "snowshed")) {
        String::new()
    } else {
        // Some libraries are not ready until they get this, and `on_outage = "miss"` has to serve them.
        client
            .upstream()
            .is_breaker_open(None)
            .then(|| format!("# Server\r\nredis_version:{}\r\n", client.shared.redis_version.borrow()))?
    };
    Some(encode::text_reply(text.as_bytes(), identity.resp3))
}

pub async fn administer(client: &Client, command: &Command) -> Outcome {
    let account = client.identity().account.clone();
    let (rights, ask) = (&account.rights, async |question: &Batch| client.ask(question).await);
    let features = client.upstream().features();
    let verdict = rights.ask_to_administer(&features, ask);
    match timeout(patience(rights.may_administer.get()), verdict).await {
        Ok(Err(failure)) if failure.locks_out() || !rights.may_administer.get() => Err(failure),
        Ok(Ok(Err(refusal))) if !rights.may_administer.get() => Ok(refusal),
        Err(_) if !rights.may_administer.get() => Err(Failure::not_sent("it does not answer")),
        _ => Ok(client.shared.console.clone().command(&client.caller, &command.request).await),
    }
}

fn patience(was_allowed: bool) -> Duration {
    if was_allowed { PATIENCE } else { Duration::MAX }
}
