//! Asks a Cluster's nodes about its primaries, their replicas and their failures.

use std::{cell::RefCell, collections::HashMap};

use redis::{FromRedisValue, RedisResult, Value};

use super::{
    direct::DirectClient,
    errors::{is_refusal, problem},
    layout::{Layout, UNKNOWN_HOST},
};
use crate::config::Address;

/// How many nodes are asked for a primary's replicas before that is given up for the moment.
const MAX_ASKED: usize = 3;

#[derive(Default)]
pub struct Cluster {
    /// Every node of the latest layout, replicas included. The one that gave the layout comes first.
    members: RefCell<Vec<Address>>,
}

impl Cluster {
    pub async fn replicas_of(&self, client: &DirectClient, primary: &Address) -> RedisResult<Vec<Address>> {
        let (control, members) = (client.hurried(), self.members.borrow().clone());
        let mut outcome = Ok(Vec::new());
        for asked in members.iter().filter(|member| *member != primary).take(MAX_ASKED) {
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

    /// Returns one slot of each primary that has been declared failed, according to the node that answered last.
    pub async fn failed_slots(&self, client: &DirectClient) -> RedisResult<Vec<u16>> {
        let Some(asked) = self.members.borrow().first().cloned() else { return Ok(Vec::new()) };
        let table: String = client.hurried().query_on(&asked, 0, redis::cmd("CLUSTER").arg("NODES")).await?;
        let first_slot = |line: &str| {
            let mut fields = line.split(' ');
            fields.nth(2)?.split(',').find(|flag| *flag == "fail")?;
            fields.nth(5)?.split('-').next()?.parse().ok()
        };
        Ok(table.lines().filter_map(first_slot).collect())
    }

    pub async fn layout(&self, client: &DirectClient, seeds: &[Address]) -> RedisResult<Layout> {
        let mut candidates = self.members.borrow().clone();
        candidates.extend(seeds.iter().filter(|seed| !self.members.borrow().contains(seed)).cloned());
        let mut last_error = problem("no Cluster node was given".into());
        for asked in &candidates {
            let ranges = client.hurried().query_on(asked, 0, redis::cmd("CLUSTER").arg("SLOTS")).await;
            match ranges.and_then(|ranges| read_slots(ranges, asked)) {
                Ok((layout, mut members)) => {
                    // Whoever answered is asked first next time.
                    members.retain(|member| member != asked);
                    members.insert(0, asked.clone());
                    self.members.replace(members);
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
