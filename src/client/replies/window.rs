//! How much a client may have on the wire. A shared connection cannot be left unread, so what a client may
//! ask of it is bounded in advance.

const FIRST: usize = 64;
const WIDEST: usize = 512;
/// For its commands, and for their replies if they are like the last one.
const MAX_BYTES: usize = 1 << 20;
/// A read cannot be put off once a write has followed it, however large its reply turns out to be.
const MAX_READS_BEFORE_A_WRITE: usize = 128;

pub struct Window {
    width: usize,
    commands: usize,
    bytes: usize,
    /// Commands that must not be sent twice.
    unrepeatable: usize,
    /// No such command has this number or a higher one.
    repeatable_from: u64,
}

impl Default for Window {
    fn default() -> Self {
        Self { width: FIRST, commands: 0, bytes: 0, unrepeatable: 0, repeatable_from: 0 }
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
        self.commands < self.width && self.bytes < MAX_BYTES
    }

    #[inline]
    pub fn is_open_to_writes(&self) -> bool {
        self.commands - self.unrepeatable < MAX_READS_BEFORE_A_WRITE
    }

    pub fn has_only_reads(&self) -> bool {
        self.unrepeatable == 0
    }

    /// This command and all after it may be sent again.
    pub fn can_repeat_from(&self, seq: u64) -> bool {
        seq >= self.repeatable_from
    }

    #[inline(always)]
    pub fn note_sent(&mut self, seq: u64, size: usize, is_repeatable: bool) {
        self.commands += 1;
        self.bytes += size;
        if !is_repeatable {
            self.unrepeatable += 1;
            self.repeatable_from = seq + 1;
        }
    }

    #[inline(always)]
    pub fn note_reply(&mut self, size: usize, is_repeatable: bool, reply_size: usize) {
        self.commands -= 1;
        self.bytes -= size;
        self.unrepeatable -= usize::from(!is_repeatable);
        let affordable =
            if reply_size <= MAX_BYTES / WIDEST { WIDEST } else { (MAX_BYTES / reply_size).max(1) };
        self.width = affordable.min(self.width + 1);
    }
}
