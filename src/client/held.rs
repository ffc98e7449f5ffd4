//! A client's reads that missed on a protected key, until each is answered.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    pin::Pin,
    rc::Rc,
    task::Context,
    time::{Duration, Instant},
};

use tokio::time::Sleep;

use super::connection::Client;
use crate::{
    cache::{PipelineBatch, Read, Settled, TxState},
    command::Command,
    protect::{lease::Origin, recent::KeyId},
};

/// Across all clients. Beyond it, a miss is not held.
const MAX_HELD_READS: usize = 100_000;
/// The longest that a reply waits behind a held read of some other key.
const MAX_STALL: Duration = Duration::from_millis(250);

pub struct HeldReads {
    client: Rc<Client>,
    by_seq: RefCell<BTreeMap<u64, Rc<Read>>>,
    by_key: RefCell<BTreeSet<(KeyId, u64)>>,
    pipeline_batch: RefCell<Option<(u64, Rc<PipelineBatch>)>>,
    stall: Cell<Option<Pin<Box<Sleep>>>>,
}

impl HeldReads {
    pub fn new(client: Rc<Client>) -> Rc<Self> {
        Rc::new(Self {
            client,
            by_seq: RefCell::default(),
            by_key: RefCell::default(),
            pipeline_batch: RefCell::default(),
            stall: Cell::new(None),
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_seq.borrow().is_empty()
    }

    /// Fills the read's reply entry, now or later. `frames` is what Redis replied to it.
    pub fn resolve_miss(self: &Rc<Self>, command: Command, origin: Origin, sent: Instant, frames: Vec<u8>) {
        let (client, held_reads) = (&self.client, &self.client.shared.held_reads);
        let read = Read::new(client.caller.clone(), command, origin, sent, self.pipeline_batch(origin.batch));
        self.by_key.borrow_mut().extend(client.key_ids(&read.command).map(|key| (key, origin.seq)));
        self.by_seq.borrow_mut().insert(origin.seq, read.clone());
        if client.order.borrow().is_overtaken(origin.seq, client.key_ids(&read.command))
            || client.caller.has_left.get()
            || held_reads.get() >= MAX_HELD_READS
        {
            read.settle(Settled::Overtaken);
        }
        held_reads.update(|count| count + 1);
        let held = self.clone();
        tokio::task::spawn_local(async move {
            let reply = read.clone().resolve(frames).await;
            held.answer(&read, &reply);
        });
    }

    fn answer(&self, read: &Read, reply: &[u8]) {
        let (client, seq, mut has_peers) = (&self.client, read.origin.seq, false);
        let cache = client.cache();
        if cache.samplers.is_any_on() {
            let context = client.caller.context(TxState::Alone, Instant::now());
            cache.samplers.observe(&cache.rules(), &read.command, reply, &context);
        }
        self.by_seq.borrow_mut().remove(&seq);
        for key in client.key_ids(&read.command) {
            let mut by_key = self.by_key.borrow_mut();
            by_key.remove(&(key, seq));
            // An earlier read of the same key is not in this one's way.
            has_peers |= by_key.range((key, 0)..(key, seq)).next().is_some();
        }
        client.replies.borrow_mut().fill(seq, (!has_peers).then(Instant::now), |out| {
            out.extend_from_slice(reply);
            true
        });
        client.shared.held_reads.update(|count| count - 1);
        client.write_or_wake();
    }

    fn pipeline_batch(&self, batch: u64) -> Rc<PipelineBatch> {
        let mut pipeline_batch = self.pipeline_batch.borrow_mut();
        pipeline_batch.take_if(|(known, _)| *known != batch);
        pipeline_batch.get_or_insert_with(|| (batch, Rc::default())).1.clone()
    }

    /// A command on this key is being sent, which no held read may see.
    pub fn overtake(&self, key: KeyId) {
        let by_seq = self.by_seq.borrow();
        for (_, seq) in self.by_key.borrow_mut().extract_if((key, 0)..=(key, u64::MAX), |_| true) {
            if let Some(read) = by_seq.get(&seq) {
                read.settle(Settled::Overtaken);
            }
        }
    }

    pub fn overtake_all(&self) {
        self.settle_before(u64::MAX, Settled::Overtaken);
    }

    fn settle_before(&self, seq: u64, why: Settled) {
        self.by_seq.borrow().range(..seq).for_each(|(_, read)| read.settle(why));
    }

    /// Called whenever the client's task goes to sleep.
    pub fn release_blocked_replies(&self, cx: &mut Context<'_>) {
        let (replies, mut stall) = (&self.client.replies, self.stall.take());
        let longest_blocked = || replies.borrow().longest_blocked().filter(|_| !self.is_empty());
        while let Some((seq, since)) = longest_blocked() {
            let deadline = (since + MAX_STALL).into();
            stall.take_if(|timer| timer.deadline() != deadline);
            let timer = stall.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
            if timer.as_mut().poll(cx).is_pending() {
                return self.stall.set(stall);
            }
            self.settle_before(seq, Settled::InTheWay);
            replies.borrow_mut().forget_longest_blocked();
        }
    }
}
