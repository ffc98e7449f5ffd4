//! What is kept of a command while Redis has it.

use std::{ops::Range, rc::Rc, time::Instant};

use bytes::Bytes;

use super::window::Footprint;
use crate::{
    cache::{PlainStore, Plan, Queue, TxState},
    command::Command,
    protect::coordinator::Origin,
    resp::Request,
    upstream::{Batch, Link},
};

/// A command that has been sent.
pub struct Pending {
    pub command: Command,
    pub plan: Plan,
    pub origin: Origin,
    pub tx_state: TxState,
    pub sent: Instant,
    pub footprint: Footprint,
    /// The rest of the transaction, if the command is an `EXEC` that was sent in one piece with it.
    pub transaction: Option<Box<WholeTransaction>>,
}

/// A transaction that was sent in one piece. It has two reply entries: its `EXEC`'s, and the one before that
/// for all its other commands.
pub struct WholeTransaction {
    pub queue: Queue,
    /// Everything from `MULTI` to `EXEC`.
    pub batch: Batch,
    /// The link that the transaction was last sent on.
    pub link: Rc<Link>,
    /// Whether the transaction only reads, and so may wait for a fill like any lookup.
    pub may_be_held: bool,
    /// Whether it reads keys that were not checked for envelopes. It is sent again if it meets a wrong type.
    pub skips_checks: bool,
}

impl Pending {
    #[inline(always)]
    pub fn new(command: Command, plan: Plan, origin: Origin, tx_state: TxState, sent: Instant) -> Box<Self> {
        let footprint = Footprint::of(&command);
        Box::new(Self { command, plan, origin, tx_state, sent, footprint, transaction: None })
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.command.keys().chain(self.transaction.iter().flat_map(|it| it.queue.keys()))
    }
}

/// A `GET` that has been sent with no [`Command`] or [`Plan`]. It gets them if it does not hit.
pub struct FastGet {
    pub request: Bytes,
    pub key_start: u32,
    pub batch: u64,
    pub offset: u64,
    pub sent: Instant,
}

impl FastGet {
    #[inline(always)]
    pub fn key(&self) -> &[u8] {
        &self.request[self.key_start as usize..self.request.len() - 2]
    }

    #[inline(always)]
    pub fn footprint(&self) -> Footprint {
        Footprint { bytes: self.request.len(), is_repeatable: true, has_small_reply: false }
    }

    pub fn into_pending(self, connection: u64, seq: u64) -> Option<Box<Pending>> {
        let Self { request, batch, offset, sent, .. } = self;
        let (command, origin) =
            (Command::new(Request::short(request)?), Origin { connection, batch, offset, seq });
        Some(Pending::new(command, Plan::default(), origin, TxState::Alone, sent))
    }
}

/// A `SET` that has dropped its [`Command`] and [`Plan`]. It gets them back unless Redis promptly says `OK`.
pub struct FastSet {
    pub request: Bytes,
    pub key: Range<u32>,
    pub store: PlainStore,
    pub sent: Instant,
}

impl FastSet {
    #[inline(always)]
    pub fn key(&self) -> &[u8] {
        &self.request[self.key.start as usize..self.key.end as usize]
    }

    #[inline(always)]
    pub fn footprint(&self) -> Footprint {
        Footprint { bytes: self.request.len(), is_repeatable: false, has_small_reply: true }
    }

    /// Once a write is sent, its place among the replies is all that counts of its origin.
    pub fn into_pending(self, connection: u64, seq: u64) -> Option<Box<Pending>> {
        let (command, plan) = (Command::new(Request::short(self.request)?), self.store.into_plan());
        let origin = Origin { connection, seq, ..Origin::default() };
        Some(Pending::new(command, plan, origin, TxState::Alone, self.sent))
    }
}
