//! One client, as the cache sees it.

use std::{cell::Cell, rc::Rc, time::Instant};

use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use super::{Cache, Context, TxState};
use crate::{protect::coordinator::Library, upstream::Session};

const REREADS_AT_ONCE: usize = 64;

pub struct Caller {
    pub cache: Rc<Cache>,
    pub session: Session,
    pub id: u64,
    /// How many bytes it has sent.
    pub received: Cell<u64>,
    pub has_left: Cell<bool>,
    /// The one that it has named.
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
        let identity = self.session.current();
        Context {
            connection: self.id,
            db: identity.db,
            resp3: identity.resp3,
            tx_state,
            capabilities: identity.account.permissions.at(now),
            avoids_retries: false,
            is_slow_path: false,
            now,
        }
    }

    /// It is not reading its replies. Says whether that has just ended.
    #[inline]
    pub fn set_congested(&self, is_congested: bool) -> bool {
        let is_relieved = self.is_congested.replace(is_congested) && !is_congested;
        if is_relieved {
            self.relieved.notify_waiters();
        }
        is_relieved
    }

    /// Keeps a crowd of woken reads from piling up values for a client that does not take them.
    pub(super) async fn turn_to_reread(&self) -> Option<SemaphorePermit<'_>> {
        let turn = self.rereads.acquire().await.ok();
        while self.is_congested.get() {
            self.relieved.notified().await;
        }
        turn
    }
}
