//! What is kept of a command while Redis has it.

use std::{ops::Range, time::Instant};

use bytes::Bytes;

use crate::{
    cache::{PlainStore, Plan, TxState},
    command::Command,
    protect::coordinator::Origin,
    resp::Request,
};

/// A command that has been sent.
pub struct Pending {
    pub command: Command,
    pub plan: Plan,
    pub origin: Origin,
    pub tx_state: TxState,
    pub sent: Instant,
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

    pub fn in_full(self, connection: u64, seq: u64) -> Option<Box<Pending>> {
        let Self { request, batch, offset, sent, .. } = self;
        let (command, origin) =
            (Command::new(Request::short(request)?), Origin { connection, batch, offset, seq });
        Some(Box::new(Pending { command, plan: Plan::default(), origin, tx_state: TxState::Alone, sent }))
    }
}

/// A `SET` that keeps neither, and gets them back unless Redis promptly says `OK`.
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

    /// Once a write is sent, its place among the replies is all that counts of its origin.
    pub fn in_full(self, connection: u64, seq: u64) -> Option<Box<Pending>> {
        let (command, plan) = (Command::new(Request::short(self.request)?), self.store.into_plan());
        let origin = Origin { connection, seq, ..Origin::default() };
        Some(Box::new(Pending { command, plan, origin, tx_state: TxState::Alone, sent: self.sent }))
    }
}
