//! A bb8 pool for each key, such as a server and a user, set up so that bb8 never dials by itself.
//!
//! When `bb8::Pool::get` has to open a connection, it keeps any error to itself and lets its caller wait
//! for a timeout. snowshed has to hear at once that a server is down or a password wrong. So callers take
//! only idle connections from bb8, ask the manager themselves for a new one, and add that to the pool.

use std::{cell::RefCell, hash::Hash, time::Duration};

use bb8::{ManageConnection, Pool, PooledConnection, QueueStrategy};
use futures_util::FutureExt;

pub struct KeyedPools<K, M: ManageConnection> {
    idle_timeout: Duration,
    pools: RefCell<foldhash::HashMap<K, Pool<M>>>,
}

impl<K: Eq + Hash, M: ManageConnection<Connection: Liveness>> KeyedPools<K, M> {
    pub fn new(idle_timeout: Duration) -> Self {
        Self { idle_timeout, pools: RefCell::default() }
    }

    /// The live connection that was returned last. It goes back when it is dropped, unless it has broken.
    pub fn check_out(&self, key: &K) -> Option<PooledConnection<'static, M>> {
        self.pools.borrow().get(key).and_then(check_out)
    }

    /// As [`Self::check_out`], for a caller to whom any key will do.
    pub fn check_out_any(&self) -> Option<PooledConnection<'static, M>> {
        self.pools.borrow().values().find_map(check_out)
    }

    /// The connection is closed instead if it has broken.
    pub fn add(&self, key: K, manager: M, connection: M::Connection) {
        let new_pool = || {
            Pool::builder()
                // A caller who had to wait for a connection could be held up by another's paused write.
                .max_size(u32::MAX)
                .test_on_check_out(false)
                // The connections that a burst has left over then go unused, and are closed.
                .queue_strategy(QueueStrategy::Lifo)
                .idle_timeout(self.idle_timeout)
                .reaper_rate(self.idle_timeout / 5)
                .max_lifetime(None)
                .build_unchecked(manager)
        };
        drop(self.pools.borrow_mut().entry(key).or_insert_with(new_pool).add(connection));
    }

    /// Counts those that are checked out too.
    pub fn connections(&self) -> u32 {
        self.pools.borrow().values().map(|pool| pool.state().connections).sum()
    }

    /// Drops the pools of these keys. Each one's connections close once none of them is checked out.
    pub fn close(&self, is_closed: impl Fn(&K) -> bool) {
        self.pools.borrow_mut().retain(|key, _| !is_closed(key));
    }

    /// Each pool has a timer, which would go on waking a sidecar that is idle.
    pub fn drop_empty(&self) {
        self.pools.borrow_mut().retain(|_, pool| pool.state().connections > 0);
    }
}

/// Tells without a round trip whether a connection can be used again. A manager's `has_broken` must
/// agree, so that bb8 closes a dead connection when it is handed back.
pub trait Liveness {
    fn is_alive(&mut self) -> bool;
}

fn check_out<M: ManageConnection<Connection: Liveness>>(
    pool: &Pool<M>,
) -> Option<PooledConnection<'static, M>> {
    while pool.state().idle_connections > 0 {
        let mut connection = pool.get_owned().now_or_never()?.ok()?;
        if connection.is_alive() {
            return Some(connection);
        }
    }
    None
}
