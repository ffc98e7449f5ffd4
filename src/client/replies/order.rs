//! Keeps a connection's commands on one key in order, though some are held and some are tried twice.
//!
//! A command is *tentative* while it may turn out to need a second try, because it could meet an envelope
//! or a Cluster's redirect, or while it may find an outdated value that then has to be removed.
//! A later command on one of its keys waits for its reply.

use crate::{
    command::{Class, Family},
    protect::{
        held_queue::LaterWrites,
        recent::{KeyId, KeyMap},
    },
};

/// Two tentative commands of the same kind on a key fail alike, and are then tried again in order. So the
/// second need not wait for the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryKind {
    /// An envelope fails every command of a family.
    Family(Family),
    /// A value that `invalidated_by` has outdated makes no difference to a read or an overwrite, whether it
    /// has been removed yet or not.
    Outdated,
    /// A moving slot redirects every command or transaction that has the same keys. This is a hash of them.
    SameKeys(u64),
}

#[derive(Default)]
pub struct Order {
    /// How many reads have not had their first reply.
    pub unanswered_reads: usize,
    /// Most clients never need the tables.
    tables: Option<Box<Tables>>,
}

#[derive(Default)]
struct Tables {
    later_writes: LaterWrites,
    /// The last tentative command on each key.
    tentative: KeyMap<(u64, Option<RetryKind>)>,
    /// Whether a transaction that can wait for a fill may still be under way.
    has_reading_transaction: bool,
}

impl Order {
    fn tables(&mut self) -> &mut Tables {
        self.tables.get_or_insert_default()
    }

    #[inline]
    pub fn has_tentative(&self) -> bool {
        self.tables.as_ref().is_some_and(|tables| !tables.tentative.is_empty())
    }

    /// Whether the command has to wait for a tentative one.
    pub fn must_wait(
        &self,
        class: Class,
        kind: Option<RetryKind>,
        mut keys: impl Iterator<Item = KeyId>,
    ) -> bool {
        let Some(tables) = &self.tables else { return false };
        let fails_alike = |earlier| kind.is_some() && earlier == kind;
        matches!(class, Class::Flush | Class::Keys | Class::Scan)
            || keys.any(|key| tables.tentative.get(&key).is_some_and(|(_, earlier)| !fails_alike(*earlier)))
    }

    pub fn note_tentative(&mut self, seq: u64, kind: Option<RetryKind>, keys: impl Iterator<Item = KeyId>) {
        self.tables().tentative.extend(keys.map(|key| (key, (seq, kind))));
    }

    pub fn note_answered(&mut self, seq: u64, keys: impl Iterator<Item = KeyId>) {
        let tentative = &mut self.tables().tentative;
        for key in keys {
            if tentative.get(&key).is_some_and(|(last, _)| *last == seq) {
                tentative.remove(&key);
            }
        }
    }

    pub fn note_reading_transaction(&mut self) {
        self.tables().has_reading_transaction = true;
    }

    #[inline]
    pub fn has_reading_transaction(&self) -> bool {
        self.tables.as_ref().is_some_and(|tables| tables.has_reading_transaction)
    }

    /// Notes that a command on this key is being sent, whose effect no earlier read may see.
    pub fn note_write(&mut self, key: KeyId, seq: u64, first_open: u64) {
        if self.unanswered_reads > 0 {
            self.tables().later_writes.note_write(key, seq, first_open);
        }
    }

    /// As [`Self::note_write`], for every key.
    pub fn note_flush(&mut self, seq: u64) {
        if self.unanswered_reads > 0 {
            self.tables().later_writes.note_flush(seq);
        }
    }

    /// Whether a later command on one of the read's keys was sent before its first reply came.
    pub fn is_overtaken(&self, read: u64, keys: &[KeyId]) -> bool {
        self.tables.as_ref().is_some_and(|tables| tables.later_writes.overtake(read, keys))
    }

    /// Forgets everything, once none of the client's commands is under way.
    #[inline]
    pub fn reset(&mut self) {
        self.tables = None;
    }
}
