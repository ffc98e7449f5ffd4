//! Keeps a connection's commands on one key in order, though some are held and some are tried twice.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use crate::{
    cache::{PipelineBatch, Read, Settled},
    command::{Class, Family},
    protect::recent::{KeyId, KeyMap},
};

const MAX_TOUCHED: usize = 4096;

#[derive(Default)]
pub struct Order {
    /// Reads whose first reply has not come.
    pub unanswered_reads: usize,
    /// Most clients never need them.
    tables: Option<Box<Tables>>,
}

#[derive(Default)]
struct Tables {
    /// The last command other than a read on each key, while earlier reads are unanswered.
    touched: KeyMap<u64>,
    last_flush: u64,
    prune_at: usize,
    /// The last command on each key that may have to be sent again.
    tentative: KeyMap<(u64, Option<Family>)>,
    held: BTreeMap<u64, Rc<Read>>,
    held_by_key: BTreeSet<(KeyId, u64)>,
    pipeline_batch: Option<(u64, Rc<PipelineBatch>)>,
}

impl Order {
    fn tables(&mut self) -> &mut Tables {
        self.tables.get_or_insert_default()
    }

    #[inline]
    pub fn has_held_reads(&self) -> bool {
        self.tables.as_ref().is_some_and(|tables| !tables.held.is_empty())
    }

    #[inline]
    pub fn has_tentative(&self) -> bool {
        self.tables.as_ref().is_some_and(|tables| !tables.tentative.is_empty())
    }

    /// Two commands of one family fail alike on an envelope, and are then tried again in order.
    pub fn must_wait(
        &self,
        class: Class,
        family: Option<Family>,
        mut keys: impl Iterator<Item = KeyId>,
    ) -> bool {
        let Some(tables) = &self.tables else { return false };
        let fail_alike = |earlier| family.is_some() && earlier == family;
        matches!(class, Class::Flush | Class::Keys | Class::Scan)
            || keys.any(|key| tables.tentative.get(&key).is_some_and(|(_, earlier)| !fail_alike(*earlier)))
    }

    pub fn note_tentative(&mut self, seq: u64, family: Option<Family>, keys: impl Iterator<Item = KeyId>) {
        self.tables().tentative.extend(keys.map(|key| (key, (seq, family))));
    }

    pub fn note_answered(&mut self, seq: u64, keys: impl Iterator<Item = KeyId>) {
        let tentative = &mut self.tables().tentative;
        for key in keys {
            if tentative.get(&key).is_some_and(|(last, _)| *last == seq) {
                tentative.remove(&key);
            }
        }
    }

    /// A command on this key is being sent, which no earlier read may see.
    pub fn touch(&mut self, key: KeyId, seq: u64, first_open: u64) {
        let has_unanswered_reads = self.unanswered_reads > 0;
        let tables = self.tables();
        if has_unanswered_reads {
            if tables.touched.len() >= tables.prune_at.max(MAX_TOUCHED) {
                tables.touched.retain(|_, seq| *seq > first_open);
                tables.prune_at = tables.touched.len() * 2;
            }
            tables.touched.insert(key, seq);
        }
        while let Some(&(_, held)) = tables.held_by_key.range((key, 0)..=(key, u64::MAX)).next() {
            tables.held_by_key.remove(&(key, held));
            tables.held.get(&held).inspect(|read| read.settle(Settled::Overtaken));
        }
    }

    pub fn touch_all(&mut self, seq: u64) {
        self.tables().last_flush = seq;
        self.settle_all();
    }

    pub fn settle_all(&mut self) {
        self.settle_before(u64::MAX, Settled::Overtaken);
    }

    pub fn settle_before(&self, seq: u64, why: Settled) {
        self.tables.iter().flat_map(|tables| tables.held.range(..seq)).for_each(|(_, read)| read.settle(why));
    }

    pub fn pipeline_batch(&mut self, batch: u64) -> Rc<PipelineBatch> {
        let pipeline_batch = &mut self.tables().pipeline_batch;
        pipeline_batch.take_if(|(known, _)| *known != batch);
        pipeline_batch.get_or_insert_with(|| (batch, Rc::default())).1.clone()
    }

    pub fn hold(&mut self, read: &Rc<Read>, keys: impl Iterator<Item = KeyId>) {
        let (tables, seq) = (self.tables(), read.origin.seq);
        let mut is_overtaken = tables.last_flush > seq;
        for key in keys {
            is_overtaken |= tables.touched.get(&key).is_some_and(|later| *later > seq);
            tables.held_by_key.insert((key, seq));
        }
        if is_overtaken {
            read.settle(Settled::Overtaken);
        }
        tables.held.insert(seq, read.clone());
    }

    /// Says whether earlier reads of its keys are still held.
    pub fn release(&mut self, seq: u64, keys: impl Iterator<Item = KeyId>) -> bool {
        let (tables, mut has_peers) = (self.tables(), false);
        tables.held.remove(&seq);
        for key in keys {
            tables.held_by_key.remove(&(key, seq));
            has_peers |= tables.held_by_key.range((key, 0)..(key, seq)).next().is_some();
        }
        has_peers
    }

    /// Nothing of the client's is under way.
    #[inline]
    pub fn reset(&mut self) {
        self.tables = None;
    }
}
