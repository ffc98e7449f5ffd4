//! One client, as the cache sees it.

use std::{cell::Cell, rc::Rc, time::Instant};

use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use super::{commands::Commands, completion::Completion, envelopes::Envelopes, slow_path::SlowPath};
use crate::{
    cache::{
        Cache,
        context::{Context, TxState},
    },
    command::Command,
    protect::coordinator::Library,
    upstream::{Failure, Session},
};

const REREADS_AT_ONCE: usize = 64;

pub struct Caller {
    pub cache: Rc<Cache>,
    pub session: Session,
    pub id: u64,
    /// How many bytes the client has sent.
    pub received: Cell<u64>,
    pub has_left: Cell<bool>,
    /// The library that the client has named.
    pub library: Cell<Library>,
    rereads: Semaphore,
    is_congested: Cell<bool>,
    relieved: Notify,
}

impl Caller {
    pub fn new(cache: Rc<Cache>, session: Session, id: u64) -> Self {
        Self {
            cache,
            session,
            id,
            received: Cell::new(0),
            has_left: Cell::new(false),
            library: Cell::default(),
            rereads: Semaphore::new(REREADS_AT_ONCE),
            is_congested: Cell::new(false),
            relieved: Notify::new(),
        }
    }

    #[inline]
    pub fn context(&self, tx_state: TxState, now: Instant) -> Context {
        Context::new(&self.session, self.id, tx_state, now)
    }

    #[inline(always)]
    pub fn commands(&self) -> Commands<'_> {
        Commands { cache: &self.cache, session: &self.session }
    }

    #[inline(always)]
    pub fn completion(&self) -> Completion<'_> {
        Completion { cache: &self.cache, session: &self.session }
    }

    pub fn envelopes(&self) -> Envelopes<'_> {
        Envelopes { upstream: &self.cache.upstream, session: &self.session }
    }

    /// Runs the command on the slow path.
    pub async fn execute(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        SlowPath { cache: &self.cache, session: &self.session, connection: self.id }
            .execute(command, tx_state)
            .await
    }

    /// Notes whether the client is behind with reading its replies. Returns true if it has just caught up.
    #[inline]
    pub fn set_congested(&self, is_congested: bool) -> bool {
        let is_relieved = self.is_congested.replace(is_congested) && !is_congested;
        if is_relieved {
            self.relieved.notify_waiters();
        }
        is_relieved
    }

    /// Keeps a crowd of woken reads from piling up values for a client that does not take them.
    pub async fn turn_to_reread(&self) -> Option<SemaphorePermit<'_>> {
        let turn = self.rereads.acquire().await.ok();
        while self.is_congested.get() {
            self.relieved.notified().await;
        }
        turn
    }
}
