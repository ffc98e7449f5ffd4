//! A client's replies, in the order of its commands, whatever order they are ready in.
//!
//! This folder owns the queue of replies, what is kept of each command while Redis has it, and the limit on
//! how much may be in flight. It touches no socket, and uses nothing else in `client`.

mod entry;
pub mod order;
pub mod pending;
pub mod window;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use bytes::Bytes;

pub use self::entry::Spares;
use self::{
    entry::{Entry, Progress},
    pending::{FastGet, FastSet, Pending},
    window::Window,
};
use crate::{
    resp::{Output, Sink, reply},
    upstream::Failure,
};

const MAX_ENTRIES: usize = 1 << 16;
/// With this much that its socket has not taken, no more of the client's commands are sent.
const MAX_UNWRITTEN: usize = 32 << 10;
/// With this much waiting behind an earlier reply, no more commands are sent either.
const MAX_PARKED: usize = 1 << 20;

/// Why a command that has come off the wire has no reply yet.
pub enum Setback {
    /// The command only reads, and may be sent again as it is.
    Recalled,
    /// The command was redirected, or met an envelope.
    Retry,
    Failed(Failure),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReplyMode {
    #[default]
    On,
    Off,
    SkipNext,
}

#[derive(Default)]
pub struct Replies {
    entries: VecDeque<Entry>,
    out: Output,
    /// The number of the first entry, which is also how many replies have gone out.
    first: u64,
    parked_bytes: usize,
    pub window: Window,
    /// A client that does not read may have this much unwritten, where that is less than its commands take.
    pub extra_room: usize,
    unfinished: BTreeMap<u64, (Box<Pending>, Setback)>,
    mode: ReplyMode,
    /// The first command whose reply was lost. Nothing from there on goes out.
    cut_off_from: Option<u64>,
    /// Pushes, each with the entry that it follows.
    pushes: VecDeque<(u64, Vec<u8>)>,
    /// Replies that wait behind an earlier one, and since when.
    blocked: VecDeque<(u64, Instant)>,
    /// The command that is being timed, and when it was read.
    pub timed: Option<(u64, Instant)>,
}

impl Replies {
    #[inline]
    pub fn sent(&self) -> u64 {
        self.first
    }

    #[inline]
    pub fn next_seq(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    #[inline]
    pub fn on_the_wire(&self) -> usize {
        self.window.commands()
    }

    #[inline]
    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Whether nothing is on the wire, and there is room for the reply to anything that has to be sent again.
    pub fn is_quiet(&self) -> bool {
        self.on_the_wire() == 0 && !(self.has_unfinished() && self.is_congested())
    }

    #[inline]
    pub fn unwritten(&self) -> &Output {
        &self.out
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.out.len() >= MAX_UNWRITTEN
    }

    /// The size of the replies that wait behind an earlier one.
    #[inline]
    pub fn parked_bytes(&self) -> usize {
        self.parked_bytes
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.entries.is_empty() && self.out.is_empty()
    }

    /// Whether another of the client's commands may be started.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.window.is_open()
            && self.out.len() < MAX_UNWRITTEN + self.extra_room
            && self.parked_bytes < MAX_PARKED
            && self.entries.len() < MAX_ENTRIES
    }

    #[inline]
    pub fn has_open_entries(&self) -> bool {
        !self.entries.is_empty()
    }

    /// Opens the entry of a command that a barrier or the sidecar itself will answer.
    pub fn open(&mut self, spares: &Spares) {
        self.append(Progress::Unfilled, spares);
    }

    /// Opens the entry for all that comes before the `EXEC` of a whole transaction.
    pub fn open_queued(&mut self, spares: &Spares) {
        self.append(Progress::Queued, spares);
    }

    /// Keeps a command that has been sent. A new one gets an entry, and one that is sent again has its own.
    #[inline(always)]
    pub fn put_on_the_wire(&mut self, pending: Box<Pending>, spares: &Spares) {
        self.window.note_sent(pending.origin.seq, pending.footprint);
        match self.entry(pending.origin.seq) {
            Some(entry) => entry.progress = Progress::OnTheWire(pending),
            None => self.append(Progress::OnTheWire(pending), spares),
        }
    }

    #[inline(always)]
    pub fn open_get(&mut self, get: FastGet, spares: &Spares) {
        self.window.note_sent(self.next_seq(), get.footprint());
        self.append(Progress::FastGet(get), spares);
    }

    #[inline(always)]
    pub fn open_set(&mut self, set: FastSet, spares: &Spares) {
        self.window.note_sent(self.next_seq(), set.footprint());
        self.append(Progress::FastSet(set), spares);
    }

    #[inline(always)]
    fn append(&mut self, progress: Progress, spares: &Spares) {
        if self.entries.capacity() == 0 {
            self.entries = spares.take_entries();
        }
        self.entries.push_back(Entry {
            progress,
            is_muted: self.mode != ReplyMode::On || self.cut_off_from.is_some(),
        });
        if self.mode == ReplyMode::SkipNext {
            self.mode = ReplyMode::On;
        }
    }

    /// Takes a spare buffer, if the client has none, for the reply that is about to be written.
    #[inline(always)]
    pub fn prepare(&mut self, spares: &Spares) {
        if self.out.buffer().capacity() == 0 {
            *self.out.buffer() = spares.take_output();
        }
    }

    #[inline]
    fn entry(&mut self, seq: u64) -> Option<&mut Entry> {
        self.entries.get_mut(seq.checked_sub(self.first)? as usize)
    }

    /// Whether this command is a lookup of just that key, and Redis has yet to answer it.
    pub fn is_looking_up(&mut self, seq: u64, key: &[u8]) -> bool {
        match self.entry(seq).map(|entry| &entry.progress) {
            Some(Progress::FastGet(get)) => get.key() == key,
            Some(Progress::OnTheWire(it)) => it.command.is_lookup() && it.command.keys().eq([key]),
            _ => false,
        }
    }

    /// Whether the client has asked for its next reply to be left out.
    pub fn is_muted(&self) -> bool {
        self.mode != ReplyMode::On
    }

    /// Applies `CLIENT REPLY`, which is the command in place `seq`.
    pub fn set_mode(&mut self, mode: ReplyMode, seq: u64) {
        if (self.mode, mode) != (ReplyMode::Off, ReplyMode::SkipNext) {
            self.mode = mode;
        }
        let is_cut_off = self.is_cut_off(seq);
        if let Some(entry) = self.entry(seq) {
            entry.is_muted = mode != ReplyMode::On || is_cut_off;
        }
    }

    /// Drops this command's reply and all that follow it, which the client would match with the wrong commands.
    pub fn cut_off_from(&mut self, seq: u64) {
        if self.is_cut_off(seq) {
            return;
        }
        self.cut_off_from = Some(seq);
        self.pushes.retain(|(after, _)| *after < seq);
        for entry in self.entries.iter_mut().skip(seq.saturating_sub(self.first) as usize) {
            entry.is_muted = true;
            if let Progress::Ready(reply) = &mut entry.progress {
                self.parked_bytes -= std::mem::take(reply).len();
            }
        }
    }

    pub fn is_cut_off(&self, seq: u64) -> bool {
        self.cut_off_from.is_some_and(|cut| seq >= cut)
    }

    /// Takes off the wire a command whose reply of `size` bytes has come.
    pub fn arrived(&mut self, connection: u64, seq: u64, size: usize) -> Option<Box<Pending>> {
        let pending = match std::mem::replace(&mut self.entry(seq)?.progress, Progress::Unfilled) {
            Progress::OnTheWire(pending) => pending,
            Progress::FastGet(get) => get.into_pending(connection, seq)?,
            Progress::FastSet(set) => set.into_pending(connection, seq)?,
            _ => return None,
        };
        self.window.note_reply(pending.footprint, size);
        Some(pending)
    }

    /// If the command is a [`FastGet`], lets `open` append the reply for its key, or decline to.
    #[inline(always)]
    pub fn answer_get(
        &mut self,
        seq: u64,
        size: usize,
        now: Instant,
        open: impl FnOnce(&FastGet, &mut Output) -> bool,
    ) -> bool {
        let (position, mut parked) = (seq.wrapping_sub(self.first) as usize, Output::default());
        let Some(Entry { progress: Progress::FastGet(get), is_muted: false }) = self.entries.get(position)
        else {
            return false;
        };
        if !open(get, if position == 0 { &mut self.out } else { &mut parked }) {
            return false;
        }
        self.window.note_reply(get.footprint(), size);
        if position == 0 {
            self.advance();
            self.release_parked();
        } else {
            self.park(seq, parked, Some(now));
        }
        true
    }

    /// If the command is a [`FastSet`] whose reply is the next to go out, says `OK` if `settle` agrees.
    #[inline(always)]
    pub fn acknowledge_set(&mut self, seq: u64, settle: impl FnOnce(&FastSet) -> bool) -> bool {
        let Some(Entry { progress: Progress::FastSet(set), is_muted: false }) = self.entries.front() else {
            return false;
        };
        if seq != self.first || !settle(set) {
            return false;
        }
        self.window.note_reply(set.footprint(), reply::OK.len());
        self.out.extend_from_slice(reply::OK);
        self.advance();
        self.release_parked();
        true
    }

    pub fn set_back(&mut self, pending: Box<Pending>, setback: Setback) {
        self.unfinished.insert(pending.origin.seq, (pending, setback));
    }

    /// Takes the earliest command that was set back.
    pub fn take_unfinished(&mut self) -> Option<(Box<Pending>, Setback)> {
        self.unfinished.pop_first().map(|(_, unfinished)| unfinished)
    }

    /// Whether a read before this command has to be sent again.
    pub fn follows_a_recall(&self, seq: u64) -> bool {
        matches!(self.unfinished.range(..seq).next_back(), Some((_, (_, Setback::Recalled))))
    }

    /// Takes the earliest command that was set back, if it was recalled and there is room to send it.
    pub fn take_recalled(&mut self) -> Option<Box<Pending>> {
        let first = self.unfinished.first_entry()?;
        (matches!(first.get().1, Setback::Recalled) && self.window.is_open()).then(|| first.remove().0)
    }

    /// `write` appends the reply and returns true, or appends nothing and leaves the entry unfilled.
    /// `ready_at` is given for a reply that earlier held reads should not keep waiting.
    #[inline]
    pub fn fill(
        &mut self,
        seq: u64,
        ready_at: Option<Instant>,
        write: impl FnOnce(&mut Output) -> bool,
    ) -> bool {
        let Some(is_muted) = self.entry(seq).map(|entry| entry.is_muted) else { return true };
        if seq == self.first && !is_muted {
            if !write(&mut self.out) {
                return false;
            }
            self.advance();
        } else {
            let mut reply = Output::default();
            if !write(&mut reply) {
                return false;
            }
            self.park(seq, if is_muted { Output::default() } else { reply }, ready_at);
        }
        self.release_parked();
        true
    }

    #[inline(always)]
    fn release_parked(&mut self) {
        while let Some(Entry { progress: Progress::Ready(reply), .. }) = self.entries.front_mut() {
            self.parked_bytes -= reply.len();
            self.out.append(std::mem::take(reply));
            self.advance();
        }
    }

    fn park(&mut self, seq: u64, reply: Output, ready_at: Option<Instant>) {
        self.parked_bytes += reply.len();
        if let Some(now) = ready_at.filter(|_| !reply.is_empty()) {
            self.note_blocked(seq, now);
        }
        if let Some(entry) = self.entry(seq) {
            entry.progress = Progress::Ready(reply);
        }
    }

    fn note_blocked(&mut self, seq: u64, now: Instant) {
        if self.blocked.back().is_none_or(|(last, _)| *last < seq) {
            self.blocked.push_back((seq, now));
        }
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.entries.pop_front();
        while let Some((_, push)) = self.pushes.pop_front_if(|(after, _)| *after <= self.first) {
            self.out.extend_from_slice(&push);
        }
        self.first += 1;
        while self.blocked.pop_front_if(|(seq, _)| *seq <= self.first).is_some() {}
    }

    /// The replies that wait behind an earlier one, in order, and since when.
    pub fn blocked(&self) -> &VecDeque<(u64, Instant)> {
        &self.blocked
    }

    /// An invalidation must not overtake the value that it is about, so a push follows every
    /// reply that Redis has already given, except to a command that is blocked.
    pub fn push(&mut self, frame: &[u8], last_is_blocked: bool) {
        if self.cut_off_from.is_some() {
            return;
        }
        let mut answered =
            self.entries.iter().take(self.entries.len().saturating_sub(last_is_blocked.into()));
        match answered.rposition(|entry| matches!(entry.progress, Progress::Unfilled | Progress::Ready(_))) {
            Some(position) => {
                let after = self.first + position as u64;
                self.pushes.push_back((after, frame.into()));
                self.note_blocked(after + 1, Instant::now());
            }
            None => self.out.extend_from_slice(frame),
        }
    }

    /// Lets the output share the large reply that is being received. An empty `source` ends that.
    pub fn share_with(&mut self, source: Bytes) {
        self.out.share_with(source);
    }

    /// Times the next command, unless one is being timed or it will have no reply.
    pub fn time_next(&mut self, now: Instant) {
        self.timed = self.timed.or((self.mode == ReplyMode::On).then(|| (self.next_seq(), now)));
    }

    /// Throws away the replies that the socket has not taken, since nobody will read them.
    pub fn discard_unwritten(&mut self) {
        self.out = Output::default();
    }

    #[inline]
    pub fn mark_written(&mut self, size: usize, spares: &Spares) {
        self.out.advance(size);
        if self.is_idle() {
            spares.hand_back(std::mem::take(self.out.buffer()), std::mem::take(&mut self.entries));
        }
    }
}
