//! `fence`: a fill that answers a nil from before a delete or an overwrite is acknowledged, and not stored.

use std::rc::Rc;

use super::{
    context::Context,
    history::KeyHistory,
    rules::ActiveRules,
    scripts::{self, Call},
};
use crate::{
    command::{Class, Command, HashOp, KeyEffect, SetForm},
    protect::{
        coordinator::{Coordinator, Fence},
        own_keys,
    },
    resp::{encode, reply},
};

/// What `fence.lua` replies when it has dropped a fill.
pub const DROPPED: &[u8] = b"+FENCED\r\n";
/// Lua can pass on about twice as many.
const MAX_ARGUMENTS: usize = 4000;

/// What a write needs under its keys' rules.
pub enum Fencing {
    Nothing,
    /// It answers no nil here, so any fill under way is older than it.
    Voids,
    Checks(Checks),
}

/// The arguments of `fence.lua` that come before the command.
#[derive(Clone)]
pub struct Checks(Rc<[Vec<u8>]>);

pub fn fencing(
    command: &Command,
    rules: &ActiveRules,
    coordinator: &Coordinator,
    history: &KeyHistory,
    context: &Context,
    in_cluster: bool,
) -> Fencing {
    let (effect, db) = (command.effect(|| 0), context.db);
    // A lock must be taken if it is acknowledged, and a change of `invalidated_by` is no cached copy.
    let is_fenced = |key: &[u8]| {
        let applies = |fill_nx| effect == Some(KeyEffect::Store) || effect == Some(KeyEffect::Add) && fill_nx;
        rules.find(db, key).is_some_and(|rule| rule.fence && applies(rule.fill_nx))
            && rules.invalidated_by(db, key).next().is_none()
    };
    let (mut checks, mut fills, mut are_all_late) = (vec![Vec::new()], 0, true);
    for (place, key) in (1_i32..).zip(command.keys()).filter(|(_, key)| is_fenced(key)) {
        let fields = command.fields().map(|field| (history.field_id(db, key, field), Some(field)));
        for (subject, field) in fields.chain([(history.id(db, key), None)]) {
            let (fence, is_late) = coordinator.fence(subject, context.connection, context.now);
            let epoch = match fence {
                Fence::Store => continue,
                Fence::NotAFill => String::new(),
                Fence::StoreIf(epoch) => epoch.to_string(),
                Fence::Replace => "any".into(),
                Fence::Drop => "none".into(),
            };
            fills += usize::from(!epoch.is_empty());
            are_all_late &= is_late || epoch.is_empty();
            let (place, lease) = match field {
                Some(field) => (-place, own_keys::field_lease_name(key, field, in_cluster)),
                None => (place, own_keys::lease_name(key, in_cluster)),
            };
            checks.extend([format!("{place}").into(), lease, epoch.into()]);
        }
    }
    let is_one_write = command.positions.len() == 1 || command.class == Class::MSet;
    if fills == 0 || !is_one_write || command.request.arity() > MAX_ARGUMENTS {
        return if fills == 0 && checks.len() > 1 { Fencing::Voids } else { Fencing::Nothing };
    }
    checks[0] = (checks.len() / 3).to_string().into();
    // So late a write may be no fill at all, and then the value that it was to replace must not stay.
    checks.push((if are_all_late { "1" } else { "0" }).into());
    Fencing::Checks(Checks(checks.into()))
}

impl Checks {
    /// `written` is the command as it would be sent without a fence.
    pub fn write(&self, out: &mut Vec<u8>, call: Call, command: &Command, written: &[u8]) {
        let inner = reply::elements(written).into_iter().flatten().filter_map(reply::bulk);
        let arguments: Vec<_> = self.0.iter().map(Vec::as_slice).chain(inner).collect();
        scripts::FENCE.write(out, call, command.keys(), &arguments);
    }
}

/// What the client is told of a fill that was dropped.
#[inline]
pub fn acknowledgement(command: &Command, reply: &[u8]) -> Option<Vec<u8>> {
    if reply != DROPPED {
        return None;
    }
    match command.class {
        Class::Hash(HashOp::Store) if command.is("hset") => {
            Some(encode::integer_reply(command.fields().count() as i64))
        }
        Class::Set(SetForm::SetNx) | Class::MSetNx | Class::MSetEx | Class::Hash(HashOp::Add) => {
            Some(encode::integer_reply(1))
        }
        Class::Set(_) | Class::MSet | Class::Hash(_) => Some(reply::OK.into()),
        _ => None,
    }
}
