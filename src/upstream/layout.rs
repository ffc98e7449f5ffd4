//! Asks the Sentinels or the Cluster where the primaries are.

use std::{ops::RangeInclusive, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{FromRedisValue, RedisError, RedisResult, Value};
use tokio::time::sleep;

use super::{ControlClient, is_refusal, slot_of};
use crate::config::{Address, Credentials, Topology};

/// Once a Sentinel has answered, how long the rest have. A silent one must not delay a failover.
const STRAGGLERS: Duration = Duration::from_millis(400);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub primaries: Vec<Address>,
    /// In a Cluster, the slots of each primary, by its position.
    pub slots: Vec<(RangeInclusive<u16>, usize)>,
}

impl Layout {
    pub fn one(primary: Address) -> Self {
        Self { primaries: vec![primary], slots: Vec::new() }
    }

    pub fn owner(&self, key: &[u8]) -> &Address {
        let slot = slot_of(key);
        &self.primaries
            [self.slots.iter().find(|(slots, _)| slots.contains(&slot)).map_or(0, |(_, owner)| *owner)]
    }
}

fn problem(text: String) -> RedisError {
    std::io::Error::other(text).into()
}

impl ControlClient {
    /// Asks afresh. The layout has at least one primary.
    pub async fn layout(&self) -> RedisResult<Layout> {
        let layout = match &self.shared.settings.topology {
            Topology::Single(address) => Layout::one(address.clone()),
            Topology::Sentinel { sentinels, name, credentials } => {
                self.ask_sentinels(sentinels, name, credentials).await?
            }
            Topology::Cluster(seeds) => self.ask_cluster(seeds).await?,
        };
        self.shared.layout.replace(Some(layout.clone()));
        Ok(layout)
    }

    /// A Sentinel that has not heard of a failover yet has an older epoch.
    async fn ask_sentinels(
        &self,
        sentinels: &[Address],
        name: &str,
        credentials: &Option<Credentials>,
    ) -> RedisResult<Layout> {
        let control = self.acting_as(credentials.clone()).hurried();
        let mut question = redis::pipe();
        question
            .cmd("SENTINEL")
            .arg("MASTER")
            .arg(name)
            .cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(name);
        let ask = async |sentinel| {
            let (state, (host, port)): (std::collections::HashMap<String, String>, _) =
                control.pipeline_on(sentinel, 0, &question).await?;
            let epoch: Option<u64> = state.get("config-epoch").and_then(|epoch| epoch.parse().ok());
            RedisResult::Ok((epoch, Address::Tcp { host, port }))
        };
        let (mut asking, mut heard) =
            (sentinels.iter().map(ask).collect::<FuturesUnordered<_>>(), Vec::new());
        while !heard.iter().any(Result::is_ok)
            && let Some(answer) = asking.next().await
        {
            heard.push(answer);
        }
        let rest = asking.take_until(sleep(STRAGGLERS));
        heard.extend(rest.collect::<Vec<_>>().await);
        let (answers, errors): (Vec<_>, Vec<_>) = heard.into_iter().partition(Result::is_ok);
        // The order of arrival must not decide a tie, or the primary could change with every round.
        let latest =
            answers.into_iter().flatten().max_by_key(|(epoch, primary)| (*epoch, primary.to_string()));
        latest.map(|(_, primary)| Layout::one(primary)).ok_or_else(|| {
            let why = errors.into_iter().find_map(Result::err).map(|error| error.to_string());
            problem(format!("no Sentinel names a primary for {name:?}: {}", why.unwrap_or_default()))
        })
    }

    async fn ask_cluster(&self, seeds: &[Address]) -> RedisResult<Layout> {
        let mut candidates = self.shared.members.borrow().clone();
        candidates.extend(seeds.iter().filter(|seed| !self.shared.members.borrow().contains(seed)).cloned());
        let mut last_error = problem("no Cluster node was given".into());
        for asked in &candidates {
            let ranges = self.hurried().query_on(asked, 0, redis::cmd("CLUSTER").arg("SLOTS")).await;
            match ranges.and_then(|ranges| read_slots(ranges, asked)) {
                Ok((layout, mut members)) => {
                    // Whoever answered is asked first next time.
                    members.retain(|member| member != asked);
                    members.insert(0, asked.clone());
                    self.shared.members.replace(members);
                    return Ok(layout);
                }
                // Other credentials may do better, so a node that is down must not hide a refusal.
                Err(_) if is_refusal(&last_error) => {}
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }
}

/// The layout, and every node that it names, replicas included.
fn read_slots(ranges: Vec<Vec<Value>>, asked: &Address) -> RedisResult<(Layout, Vec<Address>)> {
    let address = |node: &Value| {
        let fields = node.as_sequence()?;
        let host = Option::<String>::from_redis_value_ref(fields.first()?).ok()?;
        Some(asked.neighbour(&host.unwrap_or_default(), u16::from_redis_value_ref(fields.get(1)?).ok()?))
    };
    let (mut layout, mut members) = (Layout::default(), Vec::new());
    for range in ranges {
        let [first, last, primary, ..] = range.as_slice() else { continue };
        let Some(primary) = address(primary) else { continue };
        let owner = layout.primaries.iter().position(|known| *known == primary).unwrap_or_else(|| {
            layout.primaries.push(primary);
            members.extend(range[2..].iter().filter_map(address));
            layout.primaries.len() - 1
        });
        layout.slots.push((u16::from_redis_value_ref(first)?..=u16::from_redis_value_ref(last)?, owner));
    }
    if layout.primaries.is_empty() {
        Err(problem(format!("{asked} knows of no slots")))
    } else {
        Ok((layout, members))
    }
}
