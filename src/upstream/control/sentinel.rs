//! Asks the Sentinels for the primary, and asks the servers themselves when the Sentinels disagree.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use futures_util::{
    StreamExt,
    future::{join_all, select_ok},
    stream::FuturesUnordered,
};
use redis::{FromRedisValue, RedisResult, Value};
use tokio::time::{sleep, timeout};

use super::{
    direct::DirectClient,
    errors::{is_refusal, problem, retry_if_dropped},
};
use crate::config::{Address, Credentials};

/// Once a Sentinel has answered, how long the rest have. A silent one must not delay a failover.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(400);

/// A primary and its epoch. A Sentinel that has not heard of a failover yet has an older one.
type Opinion = (u64, Address);

/// What a server says that it is, in order from the least to the most fit to be followed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Replica,
    Unreachable,
    /// A server that refuses to say counts as a primary too, since the Sentinels are then believed.
    Primary,
}

#[derive(Default)]
pub struct Sentinels {
    pub credentials: RefCell<Option<Credentials>>,
    /// The primary that the Sentinels were last believed about.
    followed: RefCell<Option<Opinion>>,
}

impl Sentinels {
    /// Of the primaries that the Sentinels name, returns the one with the best role and then the highest epoch.
    pub async fn primary(
        &self,
        client: &DirectClient,
        sentinels: &[Address],
        name: &str,
    ) -> RedisResult<Address> {
        let mut opinions = self.opinions(client, sentinels, name).await?;
        let is_complete = opinions.len() == sentinels.len();
        // The order of arrival must not decide a tie, or the primary could change with every round.
        opinions.sort_by_cached_key(|(epoch, primary)| (*epoch, primary.to_string()));
        opinions.dedup();
        let (followed, named) = (self.followed.borrow().clone(), opinions.clone());
        if let Some(followed) = followed.filter(|it| named.iter().all(|(_, primary)| *primary != it.1)) {
            // No Sentinel names the primary that is being followed. One that was silent this time may still do
            // so, and then it keeps the rank of its epoch. If all have answered, it ranks last.
            let rank = if is_complete { 0 } else { named.partition_point(|(epoch, _)| *epoch < followed.0) };
            opinions.insert(rank, followed);
        }
        let is_disputed = opinions.windows(2).any(|pair| pair[0].1 != pair[1].1);
        let judge = async |opinion: &Opinion| {
            let role = if is_disputed { role_of(client, &opinion.1).await } else { Role::Primary };
            // A new primary that is slow to answer must not lose to an old one that has yet to be demoted.
            let is_newest =
                named.contains(opinion) && opinions.iter().all(|it| it == opinion || it.0 < opinion.0);
            (if role == Role::Unreachable && is_newest { Role::Primary } else { role }, opinion.clone())
        };
        let best = join_all(opinions.iter().map(judge)).await.into_iter().max_by_key(|(role, _)| *role);
        let (_, chosen) = best.ok_or_else(|| problem("no Sentinel was given".into()))?;
        self.followed.replace(Some(chosen.clone()));
        Ok(chosen.1)
    }

    /// The first Sentinel to answer is believed, since each replica is asked about itself afterwards.
    pub async fn replicas(
        &self,
        client: &DirectClient,
        sentinels: &[Address],
        name: &str,
    ) -> RedisResult<Vec<Address>> {
        let control = self.log_in(client);
        let mut question = redis::cmd("SENTINEL");
        question.arg("REPLICAS").arg(name);
        let ask =
            |sentinel| Box::pin(control.query_on::<Vec<HashMap<String, String>>>(sentinel, 0, &question));
        let address = |fields: &HashMap<String, String>| {
            Some(Address::Tcp { host: fields.get("ip")?.clone(), port: fields.get("port")?.parse().ok()? })
        };
        let (replicas, _) = select_ok(sentinels.iter().map(ask)).await?;
        Ok(replicas.iter().filter_map(address).collect())
    }

    fn log_in(&self, client: &DirectClient) -> DirectClient {
        DirectClient { credentials: self.credentials.borrow().clone(), ..client.hurried() }
    }

    /// What each Sentinel says that answers in time. It is an error if none does.
    async fn opinions(
        &self,
        client: &DirectClient,
        sentinels: &[Address],
        name: &str,
    ) -> RedisResult<Vec<Opinion>> {
        let control = self.log_in(client);
        let mut question = redis::pipe();
        for subject in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            question.cmd("SENTINEL").arg(subject).arg(name);
        }
        let ask = async |sentinel| {
            let (state, (host, port)): (HashMap<String, String>, _) =
                control.pipeline_on(sentinel, 0, &question).await?;
            let epoch = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
            RedisResult::Ok((epoch.unwrap_or(0), Address::Tcp { host, port }))
        };
        let (mut asking, mut why) = (sentinels.iter().map(ask).collect::<FuturesUnordered<_>>(), None);
        while let Some(answer) = asking.next().await {
            match answer {
                Ok(first) => {
                    let rest: Vec<_> = asking.take_until(sleep(STRAGGLER_TIMEOUT)).collect().await;
                    return Ok(rest.into_iter().flatten().chain([first]).collect());
                }
                Err(error) => why = why.or(Some(error.to_string())),
            }
        }
        Err(problem(format!("no Sentinel names a primary for {name:?}: {}", why.unwrap_or_default())))
    }
}

/// Asks with `HELLO`, which gives the role as `ROLE` does but needs no permission.
async fn role_of(client: &DirectClient, node: &Address) -> Role {
    let mut question = redis::cmd("HELLO");
    question.arg(2);
    let answer = retry_if_dropped(|| client.query_on::<HashMap<String, Value>>(node, 0, &question));
    match timeout(STRAGGLER_TIMEOUT, answer).await {
        Ok(Ok(fields)) => match fields.get("role").and_then(|it| String::from_redis_value_ref(it).ok()) {
            Some(role) if role != "master" => Role::Replica,
            _ => Role::Primary,
        },
        Ok(Err(error)) if is_refusal(&error) => Role::Primary,
        _ => Role::Unreachable,
    }
}
