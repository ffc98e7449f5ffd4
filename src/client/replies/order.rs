//! Keeps a connection's commands on one key in order, though some are held and some are tried twice.

use crate::{
    command::{Class, Family},
    protect::{
        held_queue::LaterWrites,
        recent::{KeyId, KeyMap},
    },
};

#[derive(Default)]
pub struct Order {
    /// Reads whose first reply has not come.
    pub unanswered_reads: usize,
    /// Most clients never need them.
    tables: Option<Box<Tables>>,
}

#[derive(Default)]
struct Tables {
    later_writes: LaterWrites,
    /// The last command on each key that may have to be sent again.
    tentative: KeyMap<(u64, Option<Family>)>,
}

impl Order {
    fn tables(&mut self) -> &mut Tables {
        self.tables.get_or_insert_default()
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
        if self.unanswered_reads > 0 {
            self.tables().later_writes.note_write(key, seq, first_open);
        }
    }

    pub fn touch_all(&mut self, seq: u64) {
        self.tables().later_writes.note_flush(seq);
    }

    /// Whether a later command on one of the read's keys was sent before its first reply came.
    pub fn is_overtaken(&self, read: u64, keys: &[KeyId]) -> bool {
        self.tables.as_ref().is_some_and(|tables| tables.later_writes.overtake(read, keys))
    }

    /// Nothing of the client's is under way.
    #[inline]
    pub fn reset(&mut self) {
        self.tables = None;
    }
}
