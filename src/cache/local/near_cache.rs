//! The local tier's copies, in bounded memory.

use std::{
    cell::{Cell, RefCell},
    hash::BuildHasher,
    rc::Rc,
    time::Instant,
};

use quick_cache::{Weighter, unsync};
use smallvec::SmallVec;

use crate::{
    command::Class,
    upstream::{Account, Identity},
};

const STRIPES: usize = 4096;
/// What the table and the allocator add to each copy.
const OVERHEAD: usize = 256;
const MAX_READERS: usize = 8;

/// Who read a value, and how: an ACL may allow `GET` and not `MGET`.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub identity: &'a Rc<Identity>,
    pub class: Class,
}

/// A value as Redis returned it to one reader.
struct Entry {
    account: Rc<Account>,
    db: u32,
    class: Class,
    frame: Rc<[u8]>,
    until: Instant,
}

/// A key's copies. They are found by its name alone, because that is all that an invalidation says.
type Entries = SmallVec<[Entry; 1]>;

#[derive(Clone)]
struct Bytes;

impl Weighter<Box<[u8]>, Entries> for Bytes {
    fn weight(&self, key: &Box<[u8]>, copies: &Entries) -> u64 {
        (key.len() + copies.iter().map(|copy| copy.frame.len() + OVERHEAD).sum::<usize>()) as u64
    }
}

pub struct NearCache {
    copies: RefCell<unsync::Cache<Box<[u8]>, Entries, Bytes>>,
    /// When a key of each stripe last changed. A reply asked for before then may be out of date.
    changed: Box<[Cell<Instant>]>,
    hasher: foldhash::fast::RandomState,
}

impl NearCache {
    pub fn new(memory: u64) -> Self {
        Self {
            copies: unsync::Cache::with_weighter(memory, Bytes).into(),
            changed: vec![Cell::new(Instant::now()); STRIPES].into(),
            hasher: Default::default(),
        }
    }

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

    pub fn get(&self, reader: Reader, key: &[u8], now: Instant) -> Option<Rc<[u8]>> {
        let copies = self.copies.borrow();
        let copy = copies.get(key)?.iter().find(|copy| copy.is_for(reader))?;
        (now < copy.until).then(|| copy.frame.clone())
    }

    pub fn put(&self, reader: Reader, key: &[u8], frame: Rc<[u8]>, asked: Instant, until: Instant) {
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
