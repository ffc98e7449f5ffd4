//! A client's replies, in the order of its commands, whatever order they are ready in.

use std::{cell::RefCell, collections::VecDeque, time::Instant};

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
const LARGEST_SPARE: (usize, usize) = (64 << 10, 128);

/// A command that has been sent.
#[derive(Clone)]
pub struct Pending {
    pub command: Command,
    pub plan: Plan,
    pub origin: Origin,
    pub setting: Setting,
    pub sent: Instant,
}

#[expect(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum Progress {
    OnTheWire(Pending),
    /// To be finished step by step: it was redirected or recalled, met an envelope, or failed.
    Unfinished(Box<(Pending, Option<Failure>)>),
    /// An errand or a held read will fill it.
    InHand,
    Ready(Vec<u8>),
}

struct Slot {
    progress: Progress,
    is_muted: bool,
}

#[derive(Default)]
struct Buffers {
    slots: VecDeque<Slot>,
    out: Vec<u8>,
}

/// The buffers that idle clients have handed back.
#[derive(Default)]
pub struct Spares(RefCell<Vec<Buffers>>);

#[derive(Default)]
pub struct Replies {
    buffers: Buffers,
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
        self.first + self.buffers.slots.len() as u64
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
        &self.buffers.out[self.written..]
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.unwritten().len() >= MOST_BUFFERED
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.buffers.slots.is_empty() && self.buffers.out.is_empty()
    }

    /// A shared connection cannot be left unread, so what a client may ask of it is bounded in advance.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.on_the_wire < FIRST_WINDOW.saturating_add_signed(self.widened)
            && self.unwritten().len() + self.parked_bytes < MOST_BUFFERED
            && self.buffers.slots.len() < MOST_SLOTS
    }

    /// For a command that an errand or the sidecar itself will answer.
    pub fn open(&mut self, is_muted: bool, spares: &Spares) {
        self.make_room(spares);
        self.buffers.slots.push_back(Slot { progress: Progress::InHand, is_muted });
    }

    #[inline(always)]
    pub fn open_on_the_wire(&mut self, pending: Pending, is_muted: bool, spares: &Spares) {
        self.make_room(spares);
        self.on_the_wire += 1;
        self.unrepeatable += usize::from(!pending.command.is_repeatable());
        self.buffers.slots.push_back(Slot { progress: Progress::OnTheWire(pending), is_muted });
    }

    #[inline(always)]
    fn make_room(&mut self, spares: &Spares) {
        if self.buffers.slots.capacity() == 0 && self.buffers.out.is_empty() {
            self.buffers = spares.0.borrow_mut().pop().unwrap_or_default();
        }
    }

    #[inline]
    fn slot(&mut self, seq: u64) -> Option<&mut Slot> {
        self.buffers.slots.get_mut(seq.checked_sub(self.first)? as usize)
    }

    pub fn set_muted(&mut self, seq: u64, is_muted: bool) {
        if let Some(slot) = self.slot(seq) {
            slot.is_muted = is_muted;
        }
    }

    /// Takes in hand a command whose reply of `size` bytes has come.
    #[inline(always)]
    pub fn arrived(&mut self, seq: u64, size: usize) -> Option<Pending> {
        let Progress::OnTheWire(pending) = std::mem::replace(&mut self.slot(seq)?.progress, Progress::InHand)
        else {
            return None;
        };
        self.on_the_wire -= 1;
        self.unrepeatable -= usize::from(!pending.command.is_repeatable());
        let affordable =
            if size <= MOST_BUFFERED / WIDEST_WINDOW { WIDEST_WINDOW } else { (MOST_BUFFERED / size).max(1) };
        self.widened = (self.widened + 1).min(affordable as isize - FIRST_WINDOW as isize);
        Some(pending)
    }

    pub fn leave_unfinished(&mut self, pending: Pending, failure: Option<Failure>) {
        if let Some(slot) = self.slot(pending.origin.seq) {
            slot.progress = Progress::Unfinished(Box::new((pending, failure)));
            self.unfinished += 1;
        }
    }

    pub fn take_unfinished(&mut self) -> Vec<(Pending, Option<Failure>)> {
        let slots =
            self.buffers.slots.iter_mut().filter(|slot| matches!(slot.progress, Progress::Unfinished(_)));
        let taken = slots
            .take(std::mem::take(&mut self.unfinished))
            .map(|slot| std::mem::replace(&mut slot.progress, Progress::InHand));
        taken
            .filter_map(|progress| if let Progress::Unfinished(both) = progress { Some(*both) } else { None })
            .collect()
    }

    /// `write` appends the reply and returns true, or appends nothing and leaves the slot in hand.
    /// `ready_at` is given for a reply that earlier held reads should not keep waiting.
    #[inline(always)]
    pub fn fill(
        &mut self,
        seq: u64,
        ready_at: Option<Instant>,
        write: impl FnOnce(&mut Vec<u8>) -> bool,
    ) -> bool {
        let Some(is_muted) = self.slot(seq).map(|slot| slot.is_muted) else { return true };
        if seq == self.first && !is_muted {
            if !write(&mut self.buffers.out) {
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
        while let Some(Slot { progress: Progress::Ready(reply), .. }) = self.buffers.slots.front() {
            self.parked_bytes -= reply.len();
            self.buffers.out.extend_from_slice(reply);
            self.advance();
        }
        true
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
        self.buffers.slots.pop_front();
        while let Some((_, push)) = self.pushes.pop_front_if(|(after, _)| *after <= self.first) {
            self.buffers.out.extend_from_slice(&push);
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
        let mut answered =
            self.buffers.slots.iter().take(self.buffers.slots.len().saturating_sub(last_is_blocked.into()));
        match answered.rposition(|slot| !matches!(slot.progress, Progress::OnTheWire(_))) {
            Some(position) => {
                let after = self.first + position as u64;
                self.pushes.push_back((after, frame.into()));
                self.note_blocked(after + 1, Instant::now());
            }
            None => self.buffers.out.extend_from_slice(frame),
        }
    }

    #[inline]
    pub fn mark_written(&mut self, size: usize, spares: &Spares) {
        self.written += size;
        let out = &mut self.buffers.out;
        if self.written == out.len() || self.written > MOST_BUFFERED.max(out.len() / 2) {
            out.drain(..std::mem::take(&mut self.written));
            out.shrink_to(MOST_BUFFERED * 2);
        }
        if self.is_idle() {
            let (buffers, mut spares) = (std::mem::take(&mut self.buffers), spares.0.borrow_mut());
            if spares.len() < MOST_SPARES
                && buffers.out.capacity() <= LARGEST_SPARE.0
                && buffers.slots.capacity() <= LARGEST_SPARE.1
            {
                spares.push(buffers);
            }
        }
    }
}
