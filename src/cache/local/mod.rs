//! The local tier: copies of hot values, served from the sidecar's own memory.
//!
//! This part owns the copies, and the connections on which Redis reports changes to them. The rest of the
//! sidecar sees only [`LocalTier`].

mod near_cache;
mod tracker;

use std::{
    cell::Cell,
    rc::Rc,
    time::{Duration, Instant},
};

use self::{
    near_cache::{NearCache, Reader},
    tracker::Trackers,
};
use crate::{
    cache::rules::{ActiveRule, ActiveRules},
    command::{Class, Command},
    protect::{
        envelope::{self, Header, Stored},
        ttl,
    },
    resp::{encode, reply},
    upstream::{Batch, Identity, Lane, Upstream},
};

pub struct LocalTier {
    upstream: Rc<Upstream>,
    rules: Rc<ActiveRules>,
    near_cache: Rc<NearCache>,
    trackers: Trackers,
    epoch: Cell<u64>,
}

impl LocalTier {
    /// Starts the local tier, if a rule asks for one.
    pub(super) fn new(upstream: &Rc<Upstream>, rules: &Rc<ActiveRules>, memory: u64) -> Option<Self> {
        let patterns = rules.iter().filter(|rule| rule.local.is_some()).flat_map(|rule| &rule.patterns);
        let prefixes: Vec<_> = patterns.map(|pattern| pattern.literal_prefix().to_vec()).collect();
        (!prefixes.is_empty()).then(|| {
            let near_cache = Rc::new(NearCache::new(memory));
            let trackers = Trackers::new(prefixes, near_cache.clone());
            Self {
                upstream: upstream.clone(),
                rules: rules.clone(),
                near_cache,
                trackers,
                epoch: Cell::new(0),
            }
        })
    }

    /// What Redis would reply to this read, if there is a copy of every key.
    pub fn read(&self, identity: &Rc<Identity>, command: &Command, now: Instant) -> Option<Rc<[u8]>> {
        let Self { rules, near_cache, epoch, .. } = self;
        // A key's new primary has not been reporting its changes.
        if epoch.replace(self.upstream.epoch()) != self.upstream.epoch() {
            near_cache.clear();
        }
        let reader = Reader { identity, class: command.class };
        let frames = match (command.class, command.request.arity()) {
            (Class::Get, 2) => near_cache.get(reader, command.key(), now)?,
            (Class::MGet, 2..) => encode::array_reply(
                &command.keys().map(|key| near_cache.get(reader, key, now)).collect::<Option<Vec<_>>>()?,
            )
            .into(),
            _ => return None,
        };
        command
            .keys()
            .filter_map(|key| rules.find(identity.db, key))
            .for_each(|rule| rule.counters().local_hits.add_one());
        Some(frames)
    }

    /// Keeps the fresh values in Redis's reply to a read that was sent at `asked`.
    pub fn keep(&self, identity: &Rc<Identity>, command: &Command, frames: &[u8], asked: Instant) {
        let values =
            if command.class == Class::Get { Some(reply::Frames(frames)) } else { reply::elements(frames) };
        for (key, frame) in command.keys().zip(values.into_iter().flatten()) {
            if let Some(rule) = self.rules.find(identity.db, key) {
                self.keep_copy(rule, Reader { identity, class: command.class }, key, frame, asked);
            }
        }
    }

    fn keep_copy(&self, rule: &ActiveRule, reader: Reader, key: &[u8], frame: &[u8], asked: Instant) {
        let Some((longest, stored)) = rule.local.zip(reply::bulk(frame)) else { return };
        if ttl::is_counter(stored)
            || !self.trackers.has_watched_since(&self.upstream, reader.identity, key, asked)
        {
            return;
        }
        let until = move |ttl_ms: u64| asked + longest.min(Duration::from_millis(ttl_ms));
        if let Stored::Wrapped(Header { lifetime: Some(lifetime), .. }, _) = envelope::open(stored) {
            let left_ms = lifetime.expire_at.since(self.upstream.time_at(key, asked));
            return self.near_cache.put(reader, key, frame.into(), asked, until(left_ms));
        }
        // Redis reports an expiry only when it gets round to deleting, so the TTL must be known.
        let (upstream, near_cache) = (self.upstream.clone(), self.near_cache.clone());
        let (identity, class) = (reader.identity.clone(), reader.class);
        let (key, frame) = (key.to_vec(), Rc::from(frame));
        tokio::task::spawn_local(async move {
            let ttl =
                upstream.exchange(&identity, Lane::Reads, Some(&key), &Batch::of(&[b"PTTL", &key])).await;
            if let Some(ttl_ms @ -1..) = ttl.ok().and_then(|ttl| reply::integer(&ttl)) {
                near_cache.put(
                    Reader { identity: &identity, class },
                    &key,
                    frame,
                    asked,
                    until(ttl_ms.try_into().unwrap_or(u64::MAX)),
                );
            }
        });
    }

    /// Drops the copies of what a write has changed, or may have. Redis's own notice can come after the reply.
    pub(super) fn evict(&self, command: &Command, now: Instant) {
        if command.class == Class::Flush {
            self.clear();
        }
        command.keys().for_each(|key| self.near_cache.evict(key, now));
    }

    pub(super) fn clear(&self) {
        self.near_cache.clear();
    }
}
