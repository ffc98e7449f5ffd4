//! Lets a command span a Cluster's slots, by sending one part to each.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{Cache, Caller, TxState};
use crate::{
    command::{Class, Command, Inspect},
    resp::{Request, encode, reply},
    upstream::{Failure, slot_of},
};

/// For each part, which of the command's keys it has.
pub(super) type Parts = Vec<Vec<usize>>;

impl Cache {
    #[inline]
    pub fn spans_slots(&self, command: &Command) -> bool {
        command.positions.len() > 1 && self.upstream.is_cluster() && {
            let slot = slot_of(command.key());
            command.keys().any(|key| slot_of(key) != slot)
        }
    }

    pub(super) fn split(&self, command: &Command) -> Option<Parts> {
        let can_split = match command.class {
            Class::MSet => command.request.arity() % 2 == 1,
            class => matches!(class, Class::MGet | Class::Delete | Class::Inspect(Inspect::Count)),
        };
        (can_split && self.spans_slots(command)).then(|| {
            let mut by_slot = BTreeMap::<_, Vec<_>>::new();
            command
                .keys()
                .enumerate()
                .for_each(|(index, key)| by_slot.entry(slot_of(key)).or_default().push(index));
            by_slot.into_values().collect()
        })
    }
}

impl Caller {
    pub(super) async fn execute_parts(
        &self,
        command: &Command,
        parts: Parts,
        tx_state: TxState,
    ) -> Result<Vec<u8>, Failure> {
        let width = if command.class == Class::MSet { 2 } else { 1 };
        let execute = async |indices: &Vec<usize>| {
            let arguments: Vec<_> = indices
                .iter()
                .flat_map(|index| command.request.args_from(1 + index * width).take(width))
                .collect();
            self.execute_whole(&Command::new(Request::new(command.request.arg(0), arguments)), tx_state).await
        };
        let replies = join_all(parts.iter().map(execute)).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        if let Some(error) = replies.iter().find(|reply| reply::is_error(reply)) {
            return Ok(error.clone());
        }
        Ok(match command.class {
            Class::MSet => reply::OK.into(),
            Class::MGet => {
                let mut values = vec![&[][..]; command.positions.len()];
                for (indices, reply) in parts.iter().zip(&replies) {
                    indices
                        .iter()
                        .zip(reply::elements(reply).into_iter().flatten())
                        .for_each(|(&index, value)| values[index] = value);
                }
                encode::array_reply(&values)
            }
            _ => encode::integer_reply(replies.iter().filter_map(|reply| reply::integer(reply)).sum()),
        })
    }
}
