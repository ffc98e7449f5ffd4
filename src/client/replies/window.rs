//! How much a client may have on the wire. A shared connection cannot be left unread, so what a client may
//! ask of it is bounded in advance.

use crate::command::{Class, Command, HashOp};

/// How many commands whose reply may be large a new client may have in flight. Small replies raise that.
const FIRST_WIDTH: usize = 128;
const WIDEST: usize = 512;
/// More commands than this would keep other clients waiting, however small their replies are.
const MAX_COMMANDS: usize = 4096;
/// The limit for the commands in flight, and for their replies if those are as large as the last one.
const MAX_BYTES: usize = 1 << 20;
/// A read cannot be put off once a write has followed it, however large its reply turns out to be.
const MAX_READS_BEFORE_A_WRITE: usize = 128;

/// What one command takes up in the window. A whole transaction counts as one command.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub bytes: usize,
    /// Whether it does no harm to send the command twice.
    pub is_repeatable: bool,
    /// Whether its reply is only a status or a number.
    pub has_small_reply: bool,
}

impl Footprint {
    #[inline]
    pub fn of(command: &Command) -> Self {
        let has_small_reply = match command.class {
            Class::Set(_) => {
                !command.is("getset")
                    && !(3..command.request.arity()).any(|at| command.request.arg_is(at, "get"))
            }
            Class::MSet | Class::MSetNx | Class::MSetEx | Class::Delete | Class::Numeric => command.writes,
            Class::Expire(_) | Class::ExpireAt(_) => true,
            Class::Hash(op) => op != HashOp::Lookup,
            _ => false,
        };
        Self { bytes: command.request.bytes().len(), is_repeatable: command.is_repeatable(), has_small_reply }
    }

    /// The footprint of two commands that travel as one.
    pub fn and(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            is_repeatable: self.is_repeatable && other.is_repeatable,
            has_small_reply: self.has_small_reply && other.has_small_reply,
        }
    }
}

pub struct Window {
    /// How many commands whose reply may be large are allowed in flight.
    width: usize,
    commands: usize,
    with_small_replies: usize,
    /// How many of the commands must not be sent twice.
    unrepeatable: usize,
    bytes: usize,
    /// No unrepeatable command has this number or a higher one.
    repeatable_from: u64,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            width: FIRST_WIDTH,
            commands: 0,
            with_small_replies: 0,
            unrepeatable: 0,
            bytes: 0,
            repeatable_from: 0,
        }
    }
}

impl Window {
    #[inline]
    pub fn commands(&self) -> usize {
        self.commands
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.commands - self.with_small_replies < self.width
            && self.commands < MAX_COMMANDS
            && self.bytes < MAX_BYTES
    }

    #[inline]
    pub fn is_open_to_writes(&self) -> bool {
        self.commands - self.unrepeatable < MAX_READS_BEFORE_A_WRITE
    }

    pub fn has_only_reads(&self) -> bool {
        self.unrepeatable == 0
    }

    /// Whether this command and all after it may be sent again.
    pub fn can_repeat_from(&self, seq: u64) -> bool {
        seq >= self.repeatable_from
    }

    #[inline(always)]
    pub fn note_sent(&mut self, seq: u64, command: Footprint) {
        self.commands += 1;
        self.with_small_replies += usize::from(command.has_small_reply);
        self.bytes += command.bytes;
        if !command.is_repeatable {
            self.unrepeatable += 1;
            self.repeatable_from = seq + 1;
        }
    }

    #[inline(always)]
    pub fn note_reply(&mut self, command: Footprint, reply_size: usize) {
        self.commands -= 1;
        self.with_small_replies -= usize::from(command.has_small_reply);
        self.bytes -= command.bytes;
        self.unrepeatable -= usize::from(!command.is_repeatable);
        let affordable =
            if reply_size <= MAX_BYTES / WIDEST { WIDEST } else { (MAX_BYTES / reply_size).max(1) };
        self.width = affordable.min(self.width + 1);
    }
}
