//! A subject is what a read has missed: a key, or one field of a hash. This file asks Redis whether it is there.

use std::{rc::Rc, time::Instant};

use crate::{
    cache::rules::ActiveRule,
    protect::{
        coordinator::Presence,
        envelope::{self, Header, Stored},
        own_keys,
        recent::KeyId,
    },
    resp::reply,
    upstream::{Batch, Identity, Upstream},
};

#[derive(Clone, Copy)]
pub enum Target<F> {
    String,
    Hash,
    /// A field of a hash that exists.
    Field(F),
}

/// The name from which a field's shape is taken.
pub fn field_name(key: &[u8], field: &[u8]) -> Vec<u8> {
    [key, b" ", field].concat()
}

pub struct Subject {
    pub id: KeyId,
    /// The name of its lease's record, which starts with its key.
    pub lease: Vec<u8>,
    key_len: usize,
    pub target: Target<Box<[u8]>>,
    pub rule: Rc<ActiveRule>,
    /// The identity of one of its readers. It is used only for the record and the subject's presence.
    pub identity: Rc<Identity>,
}

impl Subject {
    pub fn new(
        id: KeyId,
        key: &[u8],
        target: Target<&[u8]>,
        rule: Rc<ActiveRule>,
        identity: Rc<Identity>,
        in_cluster: bool,
    ) -> Self {
        let (target, lease) = match target {
            Target::String => (Target::String, own_keys::lease_name(key, in_cluster)),
            Target::Hash => (Target::Hash, own_keys::lease_name(key, in_cluster)),
            Target::Field(it) => (Target::Field(it.into()), own_keys::field_lease_name(key, it, in_cluster)),
        };
        Self { id, lease, key_len: key.len(), target, rule, identity }
    }

    pub fn key(&self) -> &[u8] {
        &self.lease[..self.key_len]
    }

    pub fn is_string(&self) -> bool {
        matches!(self.target, Target::String)
    }

    /// Appends the commands that show whether the subject is there.
    pub fn and_check_presence(&self, batch: Batch) -> Batch {
        match &self.target {
            Target::String => batch.and(&[b"GET", self.key()]),
            Target::Hash => batch.and(&[b"EXISTS", self.key()]),
            Target::Field(field) => batch.and(&[b"HEXISTS", self.key(), field]).and(&[b"EXISTS", self.key()]),
        }
    }

    /// Takes the replies to [`Self::and_check_presence`] from the front of `frames`. A value that is due counts as absent.
    pub fn presence_in(&self, frames: &mut reply::Frames, upstream: &Upstream) -> Presence {
        let answer = frames.take_frames(if matches!(self.target, Target::Field(_)) { 2 } else { 1 });
        let needs_a_fill = |header: Header| {
            header.is_due(upstream.time_at(self.key(), Instant::now()))
                || header.lifetime.is_some_and(|it| self.rule.is_outdated(self.identity.db, self.key(), &it))
        };
        match reply::bulk(answer).map(envelope::open) {
            Some(Stored::Wrapped(header, _)) if needs_a_fill(header) => Presence::Absent,
            Some(_) => Presence::Present,
            None if answer.starts_with(b":1\r\n") => Presence::Present,
            // The field's whole hash has gone, so the fill under way may carry an old row.
            None if answer == b":0\r\n:0\r\n" => Presence::OtherType,
            None if reply::has_code(answer, "WRONGTYPE") => Presence::OtherType,
            None => Presence::Absent,
        }
    }
}
