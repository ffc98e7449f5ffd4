//! Lets a command span a Cluster's slots, by sending one part to each.

use std::collections::BTreeMap;

use crate::{
    command::{Class, Command, Inspect},
    resp::{Request, encode, reply},
    upstream::{Upstream, slot_of},
};

pub const CROSS_SLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";

#[inline]
pub fn spans_slots(upstream: &Upstream, command: &Command) -> bool {
    command.positions.len() > 1 && upstream.is_cluster() && {
        let slot = slot_of(command.key());
        command.keys().any(|key| slot_of(key) != slot)
    }
}

pub struct Split<'a> {
    command: &'a Command,
    /// For each part, which of the command's keys it has.
    parts: Vec<Vec<usize>>,
}

impl<'a> Split<'a> {
    /// Splits the command by slot, unless it has to be sent whole.
    pub fn of(upstream: &Upstream, command: &'a Command) -> Option<Self> {
        let can_split = match command.class {
            Class::MSet => command.request.arity() % 2 == 1,
            class => matches!(class, Class::MGet | Class::Delete | Class::Inspect(Inspect::Count)),
        };
        if !can_split || !spans_slots(upstream, command) {
            return None;
        }
        let mut by_slot = BTreeMap::<_, Vec<_>>::new();
        for (index, key) in command.keys().enumerate() {
            by_slot.entry(slot_of(key)).or_default().push(index);
        }
        Some(Self { command, parts: by_slot.into_values().collect() })
    }

    pub fn parts(&self) -> impl Iterator<Item = Command> {
        let (request, width) = (&self.command.request, if self.command.class == Class::MSet { 2 } else { 1 });
        self.parts.iter().map(move |indices| {
            let arguments: Vec<_> =
                indices.iter().flat_map(|index| request.args_from(1 + index * width).take(width)).collect();
            Command::new(Request::new(request.arg(0), arguments))
        })
    }

    /// The command's reply, from those of its parts.
    pub fn merge(&self, replies: &[Vec<u8>]) -> Vec<u8> {
        if let Some(error) = replies.iter().find(|reply| reply::is_error(reply)) {
            return error.clone();
        }
        match self.command.class {
            Class::MSet => reply::OK.into(),
            Class::MGet => {
                let mut values = vec![&[][..]; self.command.positions.len()];
                for (indices, reply) in self.parts.iter().zip(replies) {
                    for (&index, value) in indices.iter().zip(reply::elements(reply).into_iter().flatten()) {
                        values[index] = value;
                    }
                }
                encode::array_reply(&values)
            }
            _ => encode::integer_reply(replies.iter().filter_map(|reply| reply::integer(reply)).sum()),
        }
    }
}
