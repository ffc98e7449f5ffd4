//! The local tier: copies of hot values, served from the sidecar's own memory.

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    rc::Rc,
    time::{Duration, Instant},
};

use quick_cache::{Weighter, unsync};
use smallvec::SmallVec;

use super::{ActiveRule, ActiveRules, Cache, tracker::Trackers};
use crate::{
    command::{Class, Command},
    protect::{
        envelope::{self, Header, Stored},
        ttl,
    },
    resp::{encode, reply},
    upstream::{Account, Batch, Identity, Lane},
};

const STRIPES: usize = 4096;
/// What the table and the allocator add to each copy.
const OVERHEAD: usize = 256;
const MAX_READERS: usize = 8;

/// Who read a value, and how: an ACL may allow `GET` and not `MGET`.
#[derive(Clone, Copy)]
struct Reader<'a> {
    identity: &'a Rc<Identity>,
    class: Class,
}

/// A value as Redis returned it to one reader.
struct Entry {
    account: Rc<Account>,
    db: u32,
    class: Class,
    frame: Rc<[u8]>,
    until: Instant,
}

/// Kept by name alone, because that is all an invalidation says.
type Entries = SmallVec<[Entry; 1]>;

#[derive(Clone)]
struct Bytes;

impl Weighter<Box<[u8]>, Entries> for Bytes {
    fn weight(&self, key: &Box<[u8]>, copies: &Entries) -> u64 {
        (key.len() + copies.iter().map(|copy| copy.frame.len() + OVERHEAD).sum::<usize>()) as u64
    }
}

pub(super) struct NearCache {
    copies: RefCell<unsync::Cache<Box<[u8]>, Entries, Bytes>>,
    /// When a key of each stripe last changed. A reply asked for before then may be out of date.
    changed: Box<[Cell<Instant>]>,
    hasher: foldhash::fast::RandomState,
}

impl NearCache {
    fn stripe(&self, key: &[u8]) -> &Cell<Instant> {
        &self.changed[self.hasher.hash_one(key) as usize % STRIPES]
    }

    pub fn evict(&self, key: &[u8], now: Instant) {
        self.stripe(key).set(now);
        self.copies.borrow_mut().remove(key);
    }

    pub fn clear(&self) {
        let now = Instant::now();
        self.changed.iter().for_each(|stripe| stripe.set(now));
        self.copies.borrow_mut().clear();
    }

    fn get(&self, reader: Reader, key: &[u8], now: Instant) -> Option<Rc<[u8]>> {
        let copies = self.copies.borrow();
        let copy = copies.get(key)?.iter().find(|copy| copy.is_for(reader))?;
        (now < copy.until).then(|| copy.frame.clone())
    }

    fn put(&self, reader: Reader, key: &[u8], frame: Rc<[u8]>, asked: Instant, until: Instant) {
        if self.stripe(key).get() >= asked {
            return;
        }
        let Reader { identity, class } = reader;
        let copy = Entry { account: identity.account.clone(), db: identity.db, class, frame, until };
        let mut all = self.copies.borrow_mut();
        // Replaced in place, a hot key keeps its standing in the cache.
        let mut copies = all.peek_mut(key).map(|mut copies| std::mem::take(&mut *copies)).unwrap_or_default();
        copies.retain(|other| !other.is_for(reader) && asked < other.until);
        copies.truncate(MAX_READERS - 1);
        copies.push(copy);
        all.insert(key.into(), copies);
    }
}

impl Entry {
    fn is_for(&self, Reader { identity, class }: Reader) -> bool {
        (self.db, self.class) == (identity.db, class) && Rc::ptr_eq(&self.account, &identity.account)
    }
}

pub(super) struct LocalTier {
    near_cache: Rc<NearCache>,
    trackers: Trackers,
    epoch: Cell<u64>,
}

impl LocalTier {
    /// `None` unless a rule asks for it.
    pub fn new(rules: &ActiveRules, memory: u64) -> Option<Self> {
        let patterns = rules.iter().filter(|rule| rule.local.is_some()).flat_map(|rule| &rule.patterns);
        let prefixes: Vec<_> = patterns.map(|pattern| pattern.literal_prefix().to_vec()).collect();
        (!prefixes.is_empty()).then(|| {
            let near_cache = Rc::new(NearCache {
                copies: unsync::Cache::with_weighter(memory, Bytes).into(),
                changed: vec![Cell::new(Instant::now()); STRIPES].into(),
                hasher: Default::default(),
            });
            Self { trackers: Trackers::new(prefixes, near_cache.clone()), near_cache, epoch: Cell::new(0) }
        })
    }
}

impl Cache {
    #[inline]
    pub fn has_local_tier(&self) -> bool {
        self.local.borrow().is_some()
    }

    /// What Redis would reply to this read, if there is a copy of every key.
    pub fn read_copies(&self, identity: &Rc<Identity>, command: &Command, now: Instant) -> Option<Rc<[u8]>> {
        let local = self.local.borrow();
        let LocalTier { near_cache, epoch, .. } = local.as_ref()?;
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
        let rules = self.rules();
        command
            .keys()
            .filter_map(|key| rules.find(identity.db, key))
            .for_each(|rule| rule.counters().local_hits.add_one());
        Some(frames)
    }

    /// Keeps the fresh values in Redis's reply to a read that was sent at `asked`.
    pub fn keep_copies(&self, identity: &Rc<Identity>, command: &Command, frames: &[u8], asked: Instant) {
        let values =
            if command.class == Class::Get { Some(reply::Frames(frames)) } else { reply::elements(frames) };
        let (rules, local) = (self.rules(), self.local.borrow());
        for (key, frame) in command.keys().zip(values.into_iter().flatten()) {
            if let Some((rule, local)) = rules.find(identity.db, key).zip(local.as_ref()) {
                self.keep_copy(local, rule, Reader { identity, class: command.class }, key, frame, asked);
            }
        }
    }

    fn keep_copy(
        &self,
        local: &LocalTier,
        rule: &ActiveRule,
        reader: Reader,
        key: &[u8],
        frame: &[u8],
        asked: Instant,
    ) {
        let Some((longest, stored)) = rule.local.zip(reply::bulk(frame)) else { return };
        if ttl::is_counter(stored)
            || !local.trackers.has_watched_since(&self.upstream, reader.identity, key, asked)
        {
            return;
        }
        let until = move |ttl_ms: u64| asked + longest.min(Duration::from_millis(ttl_ms));
        if let Stored::Wrapped(Header { lifetime: Some(lifetime), .. }, _) = envelope::open(stored) {
            let left_ms = lifetime.expire_at.since(self.upstream.time_at(key, asked));
            return local.near_cache.put(reader, key, frame.into(), asked, until(left_ms));
        }
        // Redis reports an expiry only when it gets round to deleting, so the TTL must be known.
        let (upstream, near_cache) = (self.upstream.clone(), local.near_cache.clone());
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

    /// For a write that has run, or may have. Redis's own notice can come after the writer's reply.
    #[inline]
    pub(super) fn evict_copies(&self, command: &Command, now: Instant) {
        match &*self.local.borrow() {
            Some(local) if command.class == Class::Flush => local.near_cache.clear(),
            Some(local) => command.keys().for_each(|key| local.near_cache.evict(key, now)),
            None => {}
        }
    }

    /// What users may do has changed.
    pub fn forget_permissions(&self) {
        self.upstream.forget_capabilities();
        self.local.borrow().as_ref().inspect(|local| local.near_cache.clear());
    }
}
