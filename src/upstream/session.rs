//! One client's way to Redis: who it is there, and any connections of its own.

use std::{
    cell::{Cell, Ref, RefCell},
    rc::{Rc, Weak},
    time::Instant,
};

use smallvec::SmallVec;

use super::{
    facade::Upstream,
    link::{Batch, Failure, Link, Listener, Node},
    login::{Identity, Lane},
};
use crate::{protect::own_keys, resp::reply};

pub struct Session {
    pub upstream: Rc<Upstream>,
    identity: RefCell<Rc<Identity>>,
    listener: Weak<dyn Listener>,
    is_dedicated: Cell<bool>,
    /// A *pinned* client keeps connections of its own for good. These commands give a new one its state.
    pinned: RefCell<Option<Box<Batch>>>,
    /// The client's own connections, at most one to each server.
    own: RefCell<Vec<Rc<Link>>>,
    /// For each server, the link that carried the last write. `WAIT` means nothing on another.
    written: RefCell<SmallVec<[Rc<Link>; 1]>>,
    /// Whether a `WAIT` has reported on every write so far.
    has_waited: Cell<bool>,
    /// For each server, the last write on one of the client's own connections.
    own_writes: RefCell<Vec<OwnWrite>>,
}

struct OwnWrite {
    node: Rc<Node>,
    key: Box<[u8]>,
    /// How many connections to Redis had broken by then.
    failures: u64,
}

impl Session {
    pub fn new(upstream: Rc<Upstream>, identity: Rc<Identity>, listener: Weak<dyn Listener>) -> Self {
        Self {
            upstream,
            identity: identity.into(),
            listener,
            is_dedicated: Cell::new(false),
            pinned: RefCell::default(),
            own: RefCell::default(),
            written: RefCell::default(),
            has_waited: Cell::new(false),
            own_writes: RefCell::default(),
        }
    }

    /// The client's identity, borrowed. It must not be kept across an `await`.
    #[inline]
    pub fn current(&self) -> Ref<'_, Rc<Identity>> {
        self.identity.borrow()
    }

    pub fn identity(&self) -> Rc<Identity> {
        self.current().clone()
    }

    /// Changes the client's identity. Its own connections must have made the same change.
    pub fn set_identity(&self, identity: Rc<Identity>) {
        self.own.borrow().iter().chain(self.written.borrow().iter()).for_each(|link| link.mark_dirty());
        self.identity.replace(identity);
    }

    #[inline]
    pub fn is_dedicated(&self) -> bool {
        self.is_dedicated.get()
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.borrow().is_some()
    }

    /// Moves the client to connections of its own. No command may be in flight, here or in [`Self::share`].
    pub fn dedicate(&self) {
        self.is_dedicated.set(true);
    }

    /// Moves the client back to shared connections, unless it is pinned.
    pub fn share(&self) {
        if !self.is_pinned() {
            self.is_dedicated.set(false);
            for link in self.own.take() {
                if link.pipe.pool.as_ref().is_some_and(|pool| pool.is_locked_out()) {
                    link.pipe.release();
                }
                link.pipe.parked_since.set(Some(Instant::now()));
            }
        }
    }

    /// Keeps the client on connections of its own, and sends `setup` on each of them.
    pub fn pin(&self, setup: Batch) {
        if !self.is_pinned() {
            self.own.borrow().iter().for_each(|link| set_up(link, &setup));
        }
        self.pinned.replace(Some(setup.into()));
        self.dedicate();
    }

    pub fn own_links(&self) -> Vec<Rc<Link>> {
        self.own.borrow().iter().filter(|link| link.is_open()).cloned().collect()
    }

    /// Closes the client's own connections. They may be in the middle of anything, so none is pooled.
    pub fn close(&self) {
        self.own.take().iter().for_each(|link| link.mark_dirty());
        self.written.take();
    }

    #[inline(always)]
    pub fn link(&self, node: &Rc<Node>, lane: Lane) -> Rc<Link> {
        if self.is_dedicated() { self.own_link(node) } else { self.current().link(node, lane) }
    }

    fn own_link(&self, node: &Rc<Node>) -> Rc<Link> {
        let leads_there = |link: &&Rc<Link>| Rc::ptr_eq(link.node(), node) && link.is_open();
        let mut own = self.own.borrow_mut();
        if let Some(link) = own.iter().find(leads_there) {
            return link.clone();
        }
        let is_parked = |link: &&Rc<Link>| {
            link.pipe.is_reusable.get() && link.is_current() && !link.pipe.is_released.get()
        };
        let parked = self.written.borrow().iter().filter(leads_there).find(is_parked).cloned();
        let link = parked.unwrap_or_else(|| self.current().dedicated_link(node, self.listener.clone()));
        link.pipe.parked_since.set(None);
        if let Some(setup) = &*self.pinned.borrow() {
            set_up(&link, setup);
        }
        own.retain(|link| link.is_open());
        own.push(link.clone());
        link
    }

    /// Commands with no key stay on one connection, where `CLIENT ID` and subscriptions live.
    #[inline(always)]
    pub fn node_for(&self, key: Option<&[u8]>) -> Option<Rc<Node>> {
        key.map_or_else(|| self.own_node(), |_| None).or_else(|| self.upstream.node_for(key))
    }

    #[inline]
    fn own_node(&self) -> Option<Rc<Node>> {
        if !self.upstream.is_cluster() {
            return None;
        }
        self.own.borrow().iter().find(|link| link.is_open()).map(|link| link.node().clone())
    }

    pub async fn link_for(&self, key: Option<&[u8]>, lane: Lane) -> Result<Rc<Link>, Failure> {
        let node = self.upstream.discovery.reachable_node(key).await?;
        Ok(self.link(&self.node_for(key).unwrap_or(node), lane))
    }

    #[inline(always)]
    pub fn note_write(&self, link: &Rc<Link>) {
        let mut written = self.written.borrow_mut();
        if self.has_waited.take() {
            // Otherwise one lost primary would fail every later `WAIT`, whichever servers that was about.
            written.retain(|known| known.is_open());
        }
        if !written.iter().any(|known| Rc::ptr_eq(known, link)) {
            written.retain(|known| !Rc::ptr_eq(known.node(), link.node()) && !known.node().is_retired.get());
            written.push(link.clone());
        }
    }

    /// Notes a write on a connection that may be back in the pool when a `WAIT` comes.
    pub fn note_own_write(&self, link: &Rc<Link>, key: Option<&[u8]>) {
        self.note_write(link);
        let (node, failures) = (link.node().clone(), self.upstream.counters.upstream_failures.get());
        let key = key.map_or_else(|| own_keys::fleet_name("wait").into_bytes().into(), Box::from);
        let mut writes = self.own_writes.borrow_mut();
        writes.retain(|known| !Rc::ptr_eq(&known.node, &node) && !known.node.is_retired.get());
        writes.push(OwnWrite { node, key, failures });
    }

    /// The links on which a `WAIT` covers the client's writes. The session must be pinned.
    pub async fn links_to_wait_on(&self) -> Vec<Rc<Link>> {
        let mut links = self.written.borrow().to_vec();
        for link in &mut links {
            if link.pipe.parked_since.get().is_some() && link.pipe.is_released.get() {
                *link = self.write_after(link.node()).await.unwrap_or(link.clone());
            } else {
                link.pipe.parked_since.set(None);
            }
        }
        self.has_waited.set(true);
        links
    }

    /// Makes a small write for `WAIT` to wait on, when the link of the client's real write is back in the pool.
    /// A replica that has the later write has the earlier one too, unless the server has restarted since.
    async fn write_after(&self, node: &Rc<Node>) -> Option<Rc<Link>> {
        let failures = self.upstream.counters.upstream_failures.get();
        let is_intact = |write: &&OwnWrite| Rc::ptr_eq(&write.node, node) && write.failures == failures;
        let key = own_keys::unused_name(&self.own_writes.borrow().iter().find(is_intact)?.key);
        let link = self.own_link(node);
        let answer = link.call(&Batch::of(&[b"SET", &key, b"", b"PX", b"1000"])).await.ok()?;
        if answer != reply::OK {
            return None;
        }
        self.note_write(&link);
        Some(link)
    }

    pub async fn exchange(
        &self,
        key: Option<&[u8]>,
        batch: &Batch,
        writes: bool,
    ) -> Result<Vec<u8>, Failure> {
        Ok(self.exchange_via(key, batch, writes).await?.0)
    }

    /// Asks on a shared connection, even for a dedicated client. The answer must not depend on the database.
    pub async fn ask_on_shared_link(
        &self,
        lane: Lane,
        key: Option<&[u8]>,
        question: &Batch,
    ) -> Result<Vec<u8>, Failure> {
        let (upstream, current) = (&self.upstream, self.identity());
        match upstream.exchange(&current, lane, key, question).await {
            // The client selected its database before it logged in as a user who may not `SELECT`.
            Err(Failure::Refused(_)) if current.db != 0 && self.is_pinned() => {
                upstream
                    .exchange(&upstream.identity(&current.account, 0, current.resp3), lane, key, question)
                    .await
            }
            outcome => outcome,
        }
    }

    /// As [`Self::exchange`], but also returns the link that answered.
    pub async fn exchange_via(
        &self,
        key: Option<&[u8]>,
        batch: &Batch,
        writes: bool,
    ) -> Result<(Vec<u8>, Rc<Link>), Failure> {
        let lane = if writes { Lane::Main } else { Lane::Reads };
        // Only the first try goes to the client's own server, since a redirect may name another.
        let own_node = Cell::new(key.map_or_else(|| self.own_node(), |_| None));
        let link_to = |node: &Rc<Node>| self.link(own_node.take().as_ref().unwrap_or(node), lane);
        let (frames, link) = self.upstream.redirects.follow(key, batch, link_to).await?;
        if writes && self.is_dedicated() {
            self.note_own_write(&link, key);
        } else if writes {
            self.note_write(&link);
        }
        Ok((frames, link))
    }
}

fn set_up(link: &Link, setup: &Batch) {
    link.mark_dirty();
    link.post(setup);
}
