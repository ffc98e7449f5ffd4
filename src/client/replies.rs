//! A client's replies, in the order of its commands, whatever order they are ready in.

use std::{cell::RefCell, collections::VecDeque, time::Instant};

use super::express::Brief;
use crate::{
    cache::{Plan, Setting},
    command::Command,
    protect::lease::Origin,
    upstream::Failure,
};

/// With this much unread, or waiting its turn, no more of the client's commands are sent.
const MOST_BUFFERED: usize = 1 << 20;
const MOST_SLOTS: usize = 1 << 16;
const FIRST_WINDOW: usize = 16;
const WIDEST_WINDOW: usize = 512;
const MOST_SPARES: usize = 128;
const LARGEST_SPARE_BYTES: usize = 64 << 10;
const LARGEST_SPARE_SLOTS: usize = 128;

/// A command that has been sent.
pub struct Pending {
    pub command: Command,
    pub plan: Plan,
    pub origin: Origin,
    pub setting: Setting,
    pub sent: Instant,
}

enum Progress {
    OnTheWire(Box<Pending>),
    Brief(Brief),
    /// To be finished step by step: it was redirected or recalled, met an envelope, or failed.
    Unfinished(Box<Pending>, Option<Failure>),
    /// An errand or a held read will fill it.
    InHand,
    Ready(Vec<u8>),
}

struct Slot {
    progress: Progress,
    is_muted: bool,
}

/// The buffers that idle clients have handed back. The last one in is still in the CPU's cache.
#[derive(Default)]
pub struct Spares {
    slots: RefCell<Vec<VecDeque<Slot>>>,
    out: RefCell<Vec<Vec<u8>>>,
}

#[derive(Default)]
pub struct Replies {
    slots: VecDeque<Slot>,
    out: Vec<u8>,
    /// The number of the first slot, which is also how many replies have gone out.
    first: u64,
    written: usize,
    parked_bytes: usize,
    on_the_wire: usize,
    /// Of those, the ones that must not be sent twice.
    unrepeatable: usize,
    unfinished: usize,
    /// How much wider than at first the window of commands in flight has become. May be negative.
    widened: isize,
    /// Pushes, each with the slot that it follows.
    pushes: VecDeque<(u64, Vec<u8>)>,
    /// Replies that wait behind an earlier one, and since when.
    blocked: VecDeque<(u64, Instant)>,
}

impl Replies {
    #[inline]
    pub fn sent(&self) -> u64 {
        self.first
    }

    #[inline]
    pub fn next_seq(&self) -> u64 {
        self.first + self.slots.len() as u64
    }

    #[inline]
    pub fn on_the_wire(&self) -> usize {
        self.on_the_wire
    }

    pub fn only_reads_are_on_the_wire(&self) -> bool {
        self.unrepeatable == 0
    }

    #[inline]
    pub fn has_unfinished(&self) -> bool {
        self.unfinished > 0
    }

    #[inline]
    pub fn unwritten(&self) -> &[u8] {
        &self.out[self.written..]
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.unwritten().len() >= MOST_BUFFERED
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.slots.is_empty() && self.out.is_empty()
    }

    /// A shared connection cannot be left unread, so what a client may ask of it is bounded in advance.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.on_the_wire < FIRST_WINDOW.saturating_add_signed(self.widened)
            && self.unwritten().len() + self.parked_bytes < MOST_BUFFERED
            && self.slots.len() < MOST_SLOTS
    }

    #[inline]
    pub fn has_open_slots(&self) -> bool {
        !self.slots.is_empty()
    }

    /// For a command that an errand or the sidecar itself will answer.
    pub fn open(&mut self, is_muted: bool, spares: &Spares) {
        self.append(Progress::InHand, is_muted, spares);
    }

    pub fn open_on_the_wire(&mut self, pending: Box<Pending>, is_muted: bool, spares: &Spares) {
        self.on_the_wire += 1;
        self.unrepeatable += usize::from(!pending.command.is_repeatable());
        self.append(Progress::OnTheWire(pending), is_muted, spares);
    }

    #[inline(always)]
    pub fn open_brief(&mut self, brief: Brief, is_muted: bool, spares: &Spares) {
        self.on_the_wire += 1;
        self.unrepeatable += usize::from(!brief.is_get());
        self.append(Progress::Brief(brief), is_muted, spares);
    }

    #[inline(always)]
    fn append(&mut self, progress: Progress, is_muted: bool, spares: &Spares) {
        if self.slots.capacity() == 0 {
            self.slots = spares.slots.borrow_mut().pop().unwrap_or_default();
        }
        self.slots.push_back(Slot { progress, is_muted });
    }

    /// A reply is about to be written.
    #[inline(always)]
    pub fn prepare(&mut self, spares: &Spares) {
        if self.out.capacity() == 0 {
            self.out = spares.out.borrow_mut().pop().unwrap_or_default();
        }
    }

    #[inline]
    fn slot(&mut self, seq: u64) -> Option<&mut Slot> {
        self.slots.get_mut(seq.checked_sub(self.first)? as usize)
    }

    pub fn set_muted(&mut self, seq: u64, is_muted: bool) {
        if let Some(slot) = self.slot(seq) {
            slot.is_muted = is_muted;
        }
    }

    /// Takes in hand a command whose reply of `size` bytes has come.
    pub fn arrived(&mut self, connection: u64, seq: u64, size: usize) -> Option<Box<Pending>> {
        let pending = match std::mem::replace(&mut self.slot(seq)?.progress, Progress::InHand) {
            Progress::OnTheWire(pending) => pending,
            Progress::Brief(brief) => brief.in_full(connection, seq)?,
            _ => return None,
        };
        self.note_arrival(pending.command.is_repeatable(), size);
        Some(pending)
    }

    #[inline(always)]
    fn note_arrival(&mut self, is_repeatable: bool, size: usize) {
        self.on_the_wire -= 1;
        self.unrepeatable -= usize::from(!is_repeatable);
        let affordable =
            if size <= MOST_BUFFERED / WIDEST_WINDOW { WIDEST_WINDOW } else { (MOST_BUFFERED / size).max(1) };
        self.widened = (self.widened + 1).min(affordable as isize - FIRST_WINDOW as isize);
    }

    /// If the command is brief and next in line, lets `write` append its reply, or decline to.
    #[inline(always)]
    pub fn answer_first(
        &mut self,
        seq: u64,
        size: usize,
        write: impl FnOnce(&Brief, &mut Vec<u8>) -> bool,
    ) -> bool {
        let Some(Slot { progress: Progress::Brief(brief), is_muted: false }) = self.slots.front() else {
            return false;
        };
        if seq != self.first || !write(brief, &mut self.out) {
            return false;
        }
        self.note_arrival(brief.is_get(), size);
        self.advance();
        self.release_parked();
        true
    }

    pub fn leave_unfinished(&mut self, pending: Box<Pending>, failure: Option<Failure>) {
        if let Some(slot) = self.slot(pending.origin.seq) {
            slot.progress = Progress::Unfinished(pending, failure);
            self.unfinished += 1;
        }
    }

    pub fn take_unfinished(&mut self) -> Vec<(Box<Pending>, Option<Failure>)> {
        let slots = self.slots.iter_mut().filter(|slot| matches!(slot.progress, Progress::Unfinished(..)));
        let take = |slot: &mut Slot| match std::mem::replace(&mut slot.progress, Progress::InHand) {
            Progress::Unfinished(pending, failure) => Some((pending, failure)),
            _ => None,
        };
        slots.take(std::mem::take(&mut self.unfinished)).filter_map(take).collect()
    }

    /// `write` appends the reply and returns true, or appends nothing and leaves the slot in hand.
    /// `ready_at` is given for a reply that earlier held reads should not keep waiting.
    #[inline]
    pub fn fill(
        &mut self,
        seq: u64,
        ready_at: Option<Instant>,
        write: impl FnOnce(&mut Vec<u8>) -> bool,
    ) -> bool {
        let Some(is_muted) = self.slot(seq).map(|slot| slot.is_muted) else { return true };
        if seq == self.first && !is_muted {
            if !write(&mut self.out) {
                return false;
            }
            self.advance();
        } else {
            let mut reply = Vec::new();
            if !write(&mut reply) {
                return false;
            }
            self.park(seq, if is_muted { Vec::new() } else { reply }, ready_at);
        }
        self.release_parked();
        true
    }

    #[inline(always)]
    fn release_parked(&mut self) {
        while let Some(Slot { progress: Progress::Ready(reply), .. }) = self.slots.front() {
            self.parked_bytes -= reply.len();
            self.out.extend_from_slice(reply);
            self.advance();
        }
    }

    fn park(&mut self, seq: u64, reply: Vec<u8>, ready_at: Option<Instant>) {
        self.parked_bytes += reply.len();
        if let Some(now) = ready_at.filter(|_| !reply.is_empty()) {
            self.note_blocked(seq, now);
        }
        if let Some(slot) = self.slot(seq) {
            slot.progress = Progress::Ready(reply);
        }
    }

    fn note_blocked(&mut self, seq: u64, now: Instant) {
        if self.blocked.back().is_none_or(|(last, _)| *last < seq) {
            self.blocked.push_back((seq, now));
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.slots.pop_front();
        while let Some((_, push)) = self.pushes.pop_front_if(|(after, _)| *after <= self.first) {
            self.out.extend_from_slice(&push);
        }
        self.first += 1;
        while self.blocked.pop_front_if(|(seq, _)| *seq <= self.first).is_some() {}
    }

    /// The reply that has waited longest behind another.
    #[inline]
    pub fn longest_blocked(&self) -> Option<(u64, Instant)> {
        self.blocked.front().copied()
    }

    pub fn forget_longest_blocked(&mut self) {
        self.blocked.pop_front();
    }

    /// An invalidation must not overtake the value that it is about, so a push follows every
    /// reply that Redis has already given, except to a command that is blocked.
    pub fn push(&mut self, frame: &[u8], last_is_blocked: bool) {
        let mut answered = self.slots.iter().take(self.slots.len().saturating_sub(last_is_blocked.into()));
        match answered.rposition(|slot| !matches!(slot.progress, Progress::OnTheWire(_) | Progress::Brief(_)))
        {
            Some(position) => {
                let after = self.first + position as u64;
                self.pushes.push_back((after, frame.into()));
                self.note_blocked(after + 1, Instant::now());
            }
            None => self.out.extend_from_slice(frame),
        }
    }

    #[inline]
    pub fn mark_written(&mut self, size: usize, spares: &Spares) {
        self.written += size;
        let out = &mut self.out;
        if self.written == out.len() || self.written > MOST_BUFFERED.max(out.len() / 2) {
            out.drain(..std::mem::take(&mut self.written));
            out.shrink_to(MOST_BUFFERED * 2);
        }
        if self.is_idle() {
            let (out, slots) = (std::mem::take(&mut self.out), std::mem::take(&mut self.slots));
            hand_back(&spares.out, (1..=LARGEST_SPARE_BYTES).contains(&out.capacity()).then_some(out));
            hand_back(&spares.slots, (1..=LARGEST_SPARE_SLOTS).contains(&slots.capacity()).then_some(slots));
        }
    }
}

#[inline]
fn hand_back<T>(spares: &RefCell<Vec<T>>, buffer: Option<T>) {
    let mut spares = spares.borrow_mut();
    if let Some(buffer) = buffer.filter(|_| spares.len() < MOST_SPARES) {
        spares.push(buffer);
    }
}
