//! One command's place in the queue of replies, and the buffers that idle clients share.

use std::{cell::RefCell, collections::VecDeque};

use super::pending::{FastGet, FastSet, Pending};
use crate::resp::Output;

const MAX_SPARES: usize = 128;
const LARGEST_SPARE_BYTES: usize = 64 << 10;
const LARGEST_SPARE_ENTRIES: usize = 128;

pub enum Progress {
    OnTheWire(Box<Pending>),
    FastGet(FastGet),
    FastSet(FastSet),
    /// The entry stands for the `MULTI` and the queued commands of the `EXEC` behind it, which is on the wire.
    Queued,
    /// A barrier command, a retry or a held read will fill the entry.
    Unfilled,
    Ready(Output),
}

pub struct Entry {
    pub progress: Progress,
    /// Whether the reply is dropped, because the client asked for that or has lost an earlier one.
    pub is_muted: bool,
}

/// The buffers that idle clients have handed back. The last one in is still in the CPU's cache.
#[derive(Default)]
pub struct Spares {
    entries: RefCell<Vec<VecDeque<Entry>>>,
    outputs: RefCell<Vec<Vec<u8>>>,
}

impl Spares {
    #[inline]
    pub(super) fn take_entries(&self) -> VecDeque<Entry> {
        self.entries.borrow_mut().pop().unwrap_or_default()
    }

    #[inline]
    pub(super) fn take_output(&self) -> Vec<u8> {
        self.outputs.borrow_mut().pop().unwrap_or_default()
    }

    /// Keeps an idle client's empty buffers, unless they have grown large.
    #[inline]
    pub(super) fn hand_back(&self, output: Vec<u8>, entries: VecDeque<Entry>) {
        if (1..=LARGEST_SPARE_BYTES).contains(&output.capacity()) {
            keep(&self.outputs, output);
        }
        if (1..=LARGEST_SPARE_ENTRIES).contains(&entries.capacity()) {
            keep(&self.entries, entries);
        }
    }
}

#[inline]
fn keep<T>(spares: &RefCell<Vec<T>>, buffer: T) {
    let mut spares = spares.borrow_mut();
    if spares.len() < MAX_SPARES {
        spares.push(buffer);
    }
}
