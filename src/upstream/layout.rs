//! Asks the Sentinels or the Cluster where the primaries are.

use std::{collections::HashMap, ops::RangeInclusive};

use redis::{FromRedisValue, RedisError, RedisResult, Value};

use super::{ControlClient, is_refusal, slot_of};
use crate::config::{Address, Topology};

/// What a Cluster that prefers host names calls a node that has none.
pub(super) const UNKNOWN_HOST: &str = "?";

/// How many nodes are asked for a primary's replicas before that is given up for the moment.
const WITNESSES: usize = 3;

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

pub(super) fn problem(text: String) -> RedisError {
    std::io::Error::other(text).into()
}

impl ControlClient {
    /// Asks afresh. The layout has at least one primary.
    pub async fn layout(&self) -> RedisResult<Layout> {
        let layout = match &self.shared.topology {
            Topology::Single(address) => Layout::one(address.clone()),
            Topology::Sentinel { sentinels, name, .. } => {
                Layout::one(self.ask_sentinels(sentinels, name).await?)
            }
            Topology::Cluster(seeds) => self.ask_cluster(seeds).await?,
        };
        self.shared.layout.replace(Some(layout.clone()));
        Ok(layout)
    }

    /// The servers that the Sentinels or the Cluster take for this primary's replicas.
    pub async fn replicas_of(&self, primary: &Address) -> RedisResult<Vec<Address>> {
        if let Topology::Sentinel { sentinels, name, .. } = &self.shared.topology {
            return self.ask_sentinels_for_replicas(sentinels, name).await;
        }
        let (control, members) = (self.hurried(), self.shared.members.borrow().clone());
        let mut outcome = Ok(Vec::new());
        for asked in members.iter().filter(|member| *member != primary).take(WITNESSES) {
            let ranges = control.query_on(asked, 0, redis::cmd("CLUSTER").arg("SLOTS")).await;
            outcome = ranges.map(|ranges: Vec<Vec<Value>>| {
                let servers = |range: &Vec<Value>| {
                    range.iter().skip(2).filter_map(|it| address_of(it, asked)).collect()
                };
                let shard = ranges.iter().map(servers).find(|it: &Vec<_>| it.first() == Some(primary));
                shard.into_iter().flatten().skip(1).collect()
            });
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// One slot of each primary that the Cluster has declared failed, by the node that answered last.
    pub(super) async fn failed_slots(&self) -> RedisResult<Vec<u16>> {
        let Some(witness) = self.shared.members.borrow().first().cloned() else { return Ok(Vec::new()) };
        let table: String = self.hurried().query_on(&witness, 0, redis::cmd("CLUSTER").arg("NODES")).await?;
        let first_slot = |line: &str| {
            let mut fields = line.split(' ');
            fields.nth(2)?.split(',').find(|flag| *flag == "fail")?;
            fields.nth(5)?.split('-').next()?.parse().ok()
        };
        Ok(table.lines().filter_map(first_slot).collect())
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

/// Reads one node of the reply that `asked` gave to `CLUSTER SLOTS`.
fn address_of(node: &Value, asked: &Address) -> Option<Address> {
    let fields = node.as_sequence()?;
    let mut host = Option::<String>::from_redis_value_ref(fields.first()?).ok()?.unwrap_or_default();
    if host == UNKNOWN_HOST {
        let details = fields.get(3).and_then(|it| HashMap::<String, String>::from_redis_value_ref(it).ok());
        host = details.and_then(|mut details| details.remove("ip")).unwrap_or_default();
    }
    Some(asked.neighbour(&host, u16::from_redis_value_ref(fields.get(1)?).ok()?))
}

/// The layout, and every node that it names, replicas included.
fn read_slots(ranges: Vec<Vec<Value>>, asked: &Address) -> RedisResult<(Layout, Vec<Address>)> {
    let address = |node: &Value| address_of(node, asked);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_with_no_host_name_is_reached_by_its_address() {
        let text = |text: &str| Value::BulkString(text.into());
        let range = |slot, host| {
            let details = Value::Array(vec![text("ip"), text("10.0.0.2")]);
            vec![
                Value::Int(slot),
                Value::Int(slot),
                Value::Array(vec![text(host), Value::Int(6379), text("id"), details]),
            ]
        };
        let asked = Address::Tcp { host: "seed".into(), port: 6379 };
        let (layout, _) = read_slots(vec![range(0, "named"), range(1, "?"), range(2, "")], &asked).unwrap();
        let primaries: Vec<_> = layout.primaries.iter().map(Address::to_string).collect();
        assert_eq!(primaries, ["named:6379", "10.0.0.2:6379", "seed:6379"]);
    }
}
