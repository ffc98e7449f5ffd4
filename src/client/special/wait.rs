//! `WAIT` and `WAITAOF`, which only mean something on the connection that carried the writes.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::{
    client::connection::{Client, Outcome},
    command::Command,
    resp::{self, Request, encode, reply},
    upstream::{Batch, Failure, Link},
};

/// Other clients may have written on the same connection, and must get their turn to wait on it.
const TURN: Duration = Duration::from_millis(50);

pub async fn for_replicas(client: &Client, command: &Command) -> Outcome {
    let (links, request) = (client.session().links_to_wait_on().await, &command.request);
    client.is_blocked.set(true);
    let numbers: Option<Vec<_>> =
        request.args_from(1).map(|number| u64::try_from(resp::integer(number)?).ok()).collect();
    let Some((&timeout_ms, wanted)) =
        numbers.as_ref().and_then(|numbers| numbers.split_last()).filter(|_| !links.is_empty())
    else {
        return client.forward(command).await;
    };
    let deadline = Instant::now().checked_add(Duration::from_millis(timeout_ms)).filter(|_| timeout_ms > 0);
    links.iter().for_each(|link| client.upstream().logins.withdraw(link));
    let replies = join_all(links.iter().map(|link| wait_on(link, request, wanted, deadline))).await;
    let replies = replies.into_iter().collect::<Result<Vec<_>, _>>()?;
    if let Some(error) = replies.iter().find(|reply| reply::is_error(reply)) {
        return Ok(error.clone());
    }
    let fewest =
        |position| replies.iter().filter_map(|reply| counts(reply).get(position).copied()).min().unwrap_or(0);
    let fewest: Vec<_> = (0..wanted.len()).map(|position| encode::integer_reply(fewest(position))).collect();
    Ok(if command.is("wait") { fewest.concat() } else { encode::array_reply(&fewest) })
}

fn counts(reply: &[u8]) -> Vec<i64> {
    reply::elements(reply).unwrap_or(reply::Frames(reply)).filter_map(reply::integer).collect()
}

async fn wait_on(link: &Link, request: &Request, wanted: &[u64], deadline: Option<Instant>) -> Outcome {
    if !link.is_open() {
        return Err(Failure::not_sent("the connection that carried the last write has closed"));
    }
    loop {
        let left =
            deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let turn_ms = (left.min(TURN).as_millis() + 1).to_string();
        let arguments: Vec<_> =
            request.args_from(0).take(request.arity() - 1).chain([turn_ms.as_bytes()]).collect();
        let reply = link.call(&Batch::of(&arguments)).await?;
        if left <= TURN || counts(&reply).iter().zip(wanted).all(|(got, wanted)| *got as u64 >= *wanted) {
            return Ok(reply);
        }
    }
}
