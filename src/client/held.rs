//! A client's reads that missed on a protected key, until each is answered.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, VecDeque},
    rc::Rc,
    time::Instant,
};

use smallvec::SmallVec;

use super::connection::Client;
use crate::{
    cache::{Asker, Group, Part, Read, TxState},
    command::{Class, Command, HashOp},
    protect::{
        coordinator::{Cancel, Origin},
        recent::KeyId,
    },
    resp::encode,
};

/// Across all clients. Beyond it, a miss is not held.
const MAX_HELD_READS: usize = 100_000;
/// Beyond this, a miss waits for another of its connection to be answered, which takes half the memory.
const MAX_STARTED_READS: usize = 8192;

/// In a pipeline. A longer group's other commands are answered apart.
const MAX_PARTS: usize = 16;

pub struct HeldReads {
    client: Rc<Client>,
    by_seq: RefCell<BTreeMap<u64, Rc<Read>>>,
    by_key: RefCell<BTreeSet<(KeyId, u64)>>,
    /// Those that have not been started. While there are any, another has been.
    deferred: RefCell<VecDeque<Rc<Read>>>,
    /// The reads before this one know that they keep a reply waiting.
    stalling: Cell<u64>,
    /// The first command that was sent after a read was held, and so by another caller.
    others: Cell<Option<u64>>,
}

impl HeldReads {
    pub fn new(client: Rc<Client>) -> Rc<Self> {
        let (by_seq, by_key, deferred, stalling, others) = Default::default();
        Rc::new(Self { client, by_seq, by_key, deferred, stalling, others })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_seq.borrow().is_empty()
    }

    fn keys(&self, read: &Read) -> SmallVec<[KeyId; 1]> {
        read.group().parts.iter().flat_map(|part| self.client.key_ids(&part.command)).collect()
    }

    /// Fills the group's reply entries later.
    pub fn hold(self: &Rc<Self>, group: Group, origin: Origin, sent: Instant) {
        let (client, held_reads) = (&self.client, &self.client.shared.held_reads);
        let read = Read::new(client.caller.clone(), self.clone(), group, origin, sent);
        let keys = self.keys(&read);
        if self.is_empty() {
            self.others.set(None);
        }
        self.by_key.borrow_mut().extend(keys.iter().map(|key| (*key, origin.seq)));
        self.by_seq.borrow_mut().insert(origin.seq, read.clone());
        self.stalling.update(|stalling| stalling.min(origin.seq));
        if client.caller.has_left.get() {
            read.cancel(Cancel::HungUp);
        } else if client.order.borrow().is_overtaken(origin.seq, keys.into_iter())
            || held_reads.get() >= MAX_HELD_READS
        {
            read.cancel(Cancel::Overtaken);
        }
        held_reads.update(|count| count + 1);
        if self.take_turn(self.deferred.borrow().len() + 1) {
            read.start();
        } else {
            self.deferred.borrow_mut().push_back(read);
        }
    }

    /// Whether one of its `unstarted` reads may start, which then counts as started.
    fn take_turn(&self, unstarted: usize) -> bool {
        let started = &self.client.shared.started_reads;
        let may_start = started.get() < MAX_STARTED_READS || unstarted == self.by_seq.borrow().len();
        started.update(|count| count + usize::from(may_start));
        may_start
    }

    fn start_deferred(&self) {
        let mut deferred = self.deferred.borrow_mut();
        while let unstarted = deferred.len()
            && let Some(read) = deferred.pop_front_if(|_| self.take_turn(unstarted))
        {
            read.start_late();
        }
        if deferred.is_empty() {
            deferred.shrink_to_fit();
        }
    }

    /// Adds the command to the latest held read of its key, if their replies must agree. A lookup that
    /// repeats one of that group's is another caller's, and what follows a write must show that write.
    pub fn adopt(&self, command: &Command, origin: Origin, part: impl FnOnce() -> Part) -> bool {
        let is_of_a_hash = command.class == Class::Hash(HashOp::Lookup);
        let Some(key) =
            self.client.key_ids(command).next().filter(|_| is_of_a_hash || command.can_follow_a_miss())
        else {
            return false;
        };
        let latest = self.by_key.borrow().range((key, 0)..(key, origin.seq)).next_back().map(|(_, seq)| *seq);
        let belongs = |read: &&Rc<Read>| {
            let parts = &read.group().parts;
            let is_new = parts.iter().all(|part| part.command.request.bytes() != command.request.bytes());
            parts.len() < MAX_PARTS
                && origin.offset < read.written_at.get()
                && (!is_of_a_hash || is_new && read.origin.batch == origin.batch)
        };
        let by_seq = self.by_seq.borrow();
        latest.and_then(|seq| by_seq.get(&seq)).filter(belongs).is_some_and(|read| read.adopt(part()))
    }

    /// A command on this key is being sent, which no held read may see. If it is their fill, they may see
    /// it unless it had arrived when they missed: it then has this offset.
    pub fn overtake(&self, key: KeyId, fill_at: Option<u64>) {
        let by_seq = self.by_seq.borrow();
        let overtaken = |seq| {
            let (read, offset) = (by_seq.get(&seq)?, fill_at.unwrap_or(0));
            read.written_at.update(|earlier| earlier.min(offset));
            (fill_at.is_none() || offset < read.received).then_some(read)
        };
        let mut by_key = self.by_key.borrow_mut();
        let reads = by_key.extract_if((key, 0)..=(key, u64::MAX), |(_, seq)| overtaken(*seq).is_some());
        reads.filter_map(|(_, seq)| overtaken(seq)).for_each(|read| read.cancel(Cancel::Overtaken));
    }

    pub fn cancel_all(&self, why: Cancel) {
        self.by_seq.borrow().values().for_each(|read| read.cancel(why));
    }

    /// No fill can come through a server that is down, so its keys' readers get their nil now.
    pub fn cancel_those_cut_off(&self) {
        let is_down = |part: &Part| part.command.keys().any(|key| self.client.upstream().is_down(Some(key)));
        let by_seq = self.by_seq.borrow();
        let cut_off = by_seq.values().filter(|read| read.group().parts.iter().any(is_down));
        cut_off.for_each(|read| read.cancel(Cancel::Overtaken));
    }

    /// Called whenever the client's task goes to sleep, perhaps with all its commands sent.
    pub fn watch_blocked_replies(&self, has_sent_all: bool) {
        let (replies, by_seq) = (self.client.replies.borrow(), self.by_seq.borrow());
        let blocked = replies.blocked();
        if has_sent_all && self.others.get().is_none() {
            self.others.set(Some(replies.next_seq()));
        }
        let from = |first: u64| blocked.range(blocked.partition_point(|(seq, _)| *seq < first)..);
        for &(seq, since) in from(self.stalling.get() + 1) {
            by_seq.range(self.stalling.replace(seq)..seq).for_each(|(_, read)| read.note_stalling(since));
        }
        if self.others.get().is_some_and(|others| from(others).len() > by_seq.len()) {
            by_seq.range(..self.stalling.get()).for_each(|(_, read)| read.cancel(Cancel::InTheWay));
        }
    }
}

impl Asker for HeldReads {
    fn answer(&self, read: &Read, replies: &[Vec<u8>]) {
        let (client, seq, mut has_peers) = (&self.client, read.origin.seq, false);
        let (cache, group, now) = (client.cache(), read.group(), Instant::now());
        for (part, reply) in group.parts.iter().zip(replies).filter(|_| cache.samplers.is_any_on()) {
            cache.samplers.observe(
                &cache.rules(),
                &part.command,
                reply,
                &client.caller.context(TxState::Alone, now),
                client.caller.library.get(),
            );
        }
        self.by_seq.borrow_mut().remove(&seq);
        for key in self.keys(read) {
            let mut by_key = self.by_key.borrow_mut();
            by_key.remove(&(key, seq));
            // An earlier read of the same key is not in this one's way.
            has_peers |= by_key.range((key, 0)..(key, seq)).next().is_some();
        }
        let fill = |seq, reply: &[u8]| {
            client.replies.borrow_mut().fill(seq, (!has_peers).then_some(now), |out| {
                out.extend_from_slice(reply);
                true
            });
        };
        if group.is_transaction {
            fill(seq, &encode::array_reply(replies));
        } else {
            group.parts.iter().zip(replies).for_each(|(part, reply)| fill(part.seq, reply));
        }
        client.shared.held_reads.update(|count| count - 1);
        client.shared.started_reads.update(|count| count - 1);
        self.start_deferred();
        client.write_or_wake();
    }
}
