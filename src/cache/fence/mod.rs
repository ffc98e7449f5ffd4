//! Carries out `fence`: marks each change in Redis, and has a script delete the writes that are in doubt.
//!
//! [`Fence`] decides which writes those may be. This part owns that state and the marks in Redis. The rest of
//! the cache calls only [`Fencer`], and sends the [`Fencing`] that it gives for a write.

use std::{
    cell::RefCell,
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;

use crate::{
    cache::{
        context::Context,
        expiry::history::KeyHistory,
        miss::driver::MissDriver,
        rules::{ActiveRule, ActiveRules},
        scripts::{self, Call},
    },
    command::{Class, Command, KeyEffect, SetForm},
    protect::{
        fence::{Check, Fence},
        own_keys,
    },
    resp::{encode, reply},
    upstream::{Batch, Identity, Lane, Upstream},
};

/// What `fence.lua` replies when it has deleted a write.
pub const DROPPED: &[u8] = b"+FENCED\r\n";
/// A write with more arguments is not run by the script. Lua can pass on about twice as many.
const MAX_ARGUMENTS: usize = 4000;

/// The sidecar's memory of the nils that it has given for fenced keys.
#[derive(Default)]
pub struct FenceState {
    nils: RefCell<Fence>,
    hasher: foldhash::quality::RandomState,
}

impl FenceState {
    pub fn note_flush(&self, now: Instant) {
        self.nils.borrow_mut().note_flush(now);
    }

    pub fn sweep(&self, now: Instant) {
        self.nils.borrow_mut().sweep(now);
    }
}

#[derive(Clone, Copy)]
pub struct Fencer<'c> {
    pub(super) state: &'c FenceState,
    pub(super) upstream: &'c Rc<Upstream>,
    pub(super) history: &'c KeyHistory,
    pub(super) misses: &'c MissDriver,
}

/// What a write needs under its keys' rules.
#[derive(Clone)]
pub struct Fencing {
    pub marks: Vec<Mark>,
    pub checks: Option<Checks>,
}

/// Tells the fleet that a key is being changed.
#[derive(Clone)]
pub struct Mark {
    /// The key's position in its command.
    pub at: u32,
    name: Vec<u8>,
    number: u64,
    lease: Duration,
    /// Whether the mark keeps the number before it, which takes a script. A fill that follows in the same
    /// batch has to see past this mark.
    keeps_last: bool,
}

/// The arguments of `fence.lua` that come before the command.
#[derive(Clone)]
pub struct Checks {
    arguments: Vec<Vec<u8>>,
    pub call: Call,
}

impl Fencer<'_> {
    pub fn plan(self, command: &Command, rules: &ActiveRules, context: &Context) -> Fencing {
        let (mut marks, mut checks, nils) = (Vec::new(), Vec::new(), self.state.nils.borrow());
        // The commands that a client sends together are planned at one time, so they share this number.
        let number = self.state.hasher.hash_one((context.connection, context.now)) | 1;
        for (place, at, rule) in fenced_keys(command, rules, context, self.upstream) {
            let key = command.request.arg(at as usize);
            let id = self.history.id(context.db, key);
            let (check, mark) = (nils.check(id, context.now), self.mark(rule, key, number, context.now));
            let seen = match check {
                _ if !may_be_fill(command, rule) => None,
                Check::Change => None,
                Check::Fill { mark } if !nils.is_flushed(id, context.now) => Some(mark.to_string()),
                Check::Fill { .. } | Check::Surplus => Some("none".into()),
            };
            checks.extend(
                seen.iter()
                    .flat_map(|seen| [place.to_string().into(), mark.name.clone(), seen.clone().into()]),
            );
            // So late a write may be an update that follows a failed fill.
            let has_nil = matches!(check, Check::Fill { .. });
            if seen.is_none() || !has_nil || nils.is_late(id, context.now) {
                marks.push(Mark { at, keeps_last: has_nil, ..mark });
            }
        }
        let checks = (!checks.is_empty()).then(|| {
            let start = [number, checks.len() as u64 / 3].map(|it| it.to_string().into_bytes());
            Checks { arguments: start.into_iter().chain(checks).collect(), call: Call::Whole }
        });
        Fencing { marks, checks }
    }

    fn mark(self, rule: &ActiveRule, key: &[u8], number: u64, now: Instant) -> Mark {
        let name = own_keys::mark_name(key, self.upstream.is_cluster());
        Mark { at: 0, name, number, lease: self.misses.lease_length(rule, key, now), keeps_last: false }
    }

    /// Appends a mark for a change that is none of this client's commands.
    pub fn and_mark(self, batch: Batch, rule: &ActiveRule, key: &[u8]) -> Batch {
        self.mark(rule, key, rand::random::<u64>() | 1, Instant::now()).add_to(batch)
    }

    /// Reads the marks of keys whose reader is about to be told nil. A mark that cannot be read counts as
    /// none, so that any mark puts the fill in doubt.
    pub async fn note_nils(self, keys: &[(Rc<ActiveRule>, Box<[u8]>)], by: &Identity) {
        let note = async |(rule, key): &(Rc<ActiveRule>, Box<[u8]>)| {
            let get = Batch::of(&[b"GET", &own_keys::mark_name(key, self.upstream.is_cluster())]);
            let mark = self.upstream.exchange(by, Lane::Reads, Some(key), &get).await.unwrap_or_default();
            let (id, now) = (self.history.id(by.db, key), Instant::now());
            let lease = self.misses.lease_length(rule, key, now);
            self.state.nils.borrow_mut().note_nil(id, number_in(&mark).unwrap_or(0), lease, now);
        };
        join_all(keys.iter().map(note)).await;
    }

    /// Takes in Redis's reply to a write. Two writes that were on their way together may both have been
    /// taken for the answer to one nil, and then the key is deleted now.
    pub fn note_write(
        self,
        command: &Command,
        reply: &[u8],
        rules: &ActiveRules,
        by: &Identity,
        context: &Context,
    ) {
        let is_acknowledged = matches!(reply, reply::OK | b":1\r\n");
        let was_stored = is_acknowledged || reply == DROPPED && command.positions.len() > 1;
        let fills = fenced_keys(command, rules, context, self.upstream)
            .filter(|(.., rule)| may_be_fill(command, rule));
        for (_, at, rule) in fills.filter(|_| !reply::is_error(reply)) {
            let key = command.request.arg(at as usize);
            let id = self.history.id(context.db, key);
            let is_surplus = self.state.nils.borrow_mut().note_write(id, was_stored, context.now);
            if is_surplus || reply == DROPPED {
                rule.counters().fills_fenced.add_one();
            }
            if is_surplus && let Some(node) = self.upstream.node_for(Some(key)) {
                let batch = self.and_mark(Batch::default(), rule, key);
                let identity = self.upstream.identity(&by.account, context.db, by.resp3);
                identity.link(&node, Lane::Main).post(&batch.and(&[b"DEL", key]));
            }
        }
    }
}

/// The fenced keys that the command may change as strings: each one's place among the keys, counted from
/// one, its position in the command, and its rule.
fn fenced_keys<'a>(
    command: &'a Command,
    rules: &'a ActiveRules,
    context: &Context,
    upstream: &Upstream,
) -> impl Iterator<Item = (usize, u32, &'a Rc<ActiveRule>)> + use<'a> {
    let (db, effect) = (context.db, command.effect(|| upstream.time_at(command.key(), context.now).0));
    let is_change = command.writes
        && !matches!(command.class, Class::Typed | Class::Hash(_) | Class::Blocking)
        && !matches!(effect, None | Some(KeyEffect::Lookup));
    let keys = (1..).zip(&command.positions).zip(command.keys()).filter(move |_| is_change);
    keys.filter_map(move |((place, at), key)| {
        // A key of `invalidated_by` is no cached copy.
        let rule = rules
            .find(db, key)
            .filter(|rule| rule.fence && rules.invalidated_by(db, key).next().is_none())?;
        Some((place, *at, rule))
    })
}

/// A lock must be held if it is acknowledged, so `SET NX` is a fill only where the rule says so.
fn may_be_fill(command: &Command, rule: &ActiveRule) -> bool {
    command.request.arity() <= MAX_ARGUMENTS
        && match command.effect(|| 0) {
            Some(KeyEffect::Store) => true,
            Some(KeyEffect::Add) => rule.fill_nx,
            _ => false,
        }
}

fn number_in(mark: &[u8]) -> Option<u64> {
    str::from_utf8(reply::bulk(mark)?).ok()?.strip_prefix("1:")?.split(':').next()?.parse().ok()
}

impl Fencing {
    /// Whether the command stores a value that is no fill, and so puts the fill under way in doubt.
    pub fn is_overwrite(&self, command: &Command) -> bool {
        self.checks.is_none() && !self.marks.is_empty() && command.effect(|| 0) == Some(KeyEffect::Store)
    }

    pub fn needs_scripts(&self) -> bool {
        self.checks.is_some() || self.marks.iter().any(|mark| mark.keeps_last)
    }

    /// Says how the user may call scripts, if at all. Without them a write leaves marks, but is not checked.
    pub fn use_scripts(&mut self, call: Option<Call>) {
        self.marks.iter_mut().for_each(|mark| mark.keeps_last &= call.is_some());
        self.checks = self.checks.take().zip(call).map(|(checks, call)| Checks { call, ..checks });
    }
}

impl Mark {
    pub fn add_to(&self, mut batch: Batch) -> Batch {
        let out = &mut batch.bytes;
        let (number, lease) = (self.number.to_string(), self.lease.as_millis().max(1).to_string());
        if self.keeps_last {
            let arguments = [number.as_bytes(), lease.as_bytes()];
            scripts::MARK.write(out, Call::Whole, [&self.name[..]].into_iter(), &arguments);
        } else {
            let mark = format!("1:{number}:{number}");
            encode::command(out, &[b"SET", &self.name, mark.as_bytes(), b"PX", lease.as_bytes()]);
        }
        batch.frames += 1;
        batch
    }
}

impl Checks {
    /// Appends the script that runs the command, which would be sent as `written` without a fence.
    pub fn write(&self, out: &mut Vec<u8>, command: &Command, written: &[u8]) {
        let inner = reply::elements(written).into_iter().flatten().filter_map(reply::bulk);
        let arguments: Vec<_> = self.arguments.iter().map(Vec::as_slice).chain(inner).collect();
        scripts::FENCE.write(out, self.call, command.keys(), &arguments);
    }
}

/// What the client is told of a write that was deleted.
#[inline]
pub fn acknowledgement(command: &Command, reply: &[u8]) -> Option<Vec<u8>> {
    match command.class {
        _ if reply != DROPPED => None,
        Class::Set(SetForm::SetNx) | Class::MSetNx | Class::MSetEx => Some(encode::integer_reply(1)),
        Class::Set(_) | Class::MSet => Some(reply::OK.into()),
        _ => None,
    }
}
