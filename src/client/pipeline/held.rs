//! A client's reads that missed on a protected key, until each is answered.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Instant};

use smallvec::SmallVec;

use crate::{
    cache::{Asker, Group, Part, Read, TxState},
    client::connection::Client,
    command::{Class, Command, HashOp},
    protect::{
        coordinator::{Cancel, Origin},
        held_queue::HeldQueue,
        recent::KeyId,
    },
    resp::encode,
};

/// With this many reads held across all clients, a further miss gets its nil at once.
const MAX_HELD_READS: usize = 100_000;
/// With this many reads known to the coordinator, a miss is deferred until another read of its connection is
/// answered. A deferred read takes half the memory.
const MAX_STARTED_READS: usize = 8192;

/// So many pipelined commands on one key can wait together. Any further ones are answered apart.
const MAX_PARTS: usize = 16;

pub struct HeldReads {
    client: Rc<Client>,
    queue: RefCell<HeldQueue<Rc<Read>>>,
    /// The reads that have not been started. While there are any, at least one other read has been.
    deferred: RefCell<VecDeque<Rc<Read>>>,
}

impl HeldReads {
    pub fn new(client: Rc<Client>) -> Rc<Self> {
        Rc::new(Self { client, queue: RefCell::default(), deferred: RefCell::default() })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.borrow().is_empty()
    }

    fn keys(&self, read: &Read) -> SmallVec<[KeyId; 1]> {
        read.group().parts.iter().flat_map(|part| self.client.key_ids(part.command.keys())).collect()
    }

    /// Holds a group of commands that has missed. Their reply entries are filled once the coordinator has
    /// decided.
    pub fn hold(self: &Rc<Self>, group: Group, origin: Origin, sent: Instant) {
        let (client, held_reads) = (&self.client, &self.client.shared.held_reads);
        let read = Read::new(client.caller.clone(), self.clone(), group, origin, sent);
        let keys = self.keys(&read);
        self.queue.borrow_mut().insert(origin.seq, &keys, client.caller.received.get(), read.clone());
        if client.caller.has_left.get() {
            read.cancel(Cancel::HungUp);
        } else if client.order.borrow().is_overtaken(origin.seq, &keys) || held_reads.get() >= MAX_HELD_READS
        {
            read.cancel(Cancel::Overtaken);
        }
        held_reads.update(|count| count + 1);
        if self.try_start(self.deferred.borrow().len() + 1) {
            read.start();
        } else {
            self.deferred.borrow_mut().push_back(read);
        }
    }

    /// Whether one of the client's `unstarted` reads may start. If so, it now counts as started.
    fn try_start(&self, unstarted: usize) -> bool {
        let started = &self.client.shared.started_reads;
        let may_start = started.get() < MAX_STARTED_READS || unstarted == self.queue.borrow().len();
        started.update(|count| count + usize::from(may_start));
        may_start
    }

    fn start_deferred(&self) {
        let mut deferred = self.deferred.borrow_mut();
        while let unstarted = deferred.len()
            && let Some(read) = deferred.pop_front_if(|_| self.try_start(unstarted))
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
        let Some(key) = self
            .client
            .key_ids(command.keys())
            .next()
            .filter(|_| is_of_a_hash || command.can_follow_a_miss())
        else {
            return false;
        };
        let belongs = |read: &&Rc<Read>| {
            let parts = &read.group().parts;
            let is_new = parts.iter().all(|part| part.command.request.bytes() != command.request.bytes());
            parts.len() < MAX_PARTS && (!is_of_a_hash || is_new && read.origin.batch == origin.batch)
        };
        let queue = self.queue.borrow();
        queue
            .read_before(key, origin.seq, origin.offset)
            .filter(belongs)
            .is_some_and(|read| read.adopt(part()))
    }

    /// Cancels the held reads of a key that a later command is about to change. If that command is their
    /// fill, `fill_at` is its offset in the input, and only reads that missed after it arrived are cancelled.
    pub fn overtake(&self, key: KeyId, fill_at: Option<u64>) {
        let overtaken = self.queue.borrow_mut().overtake(key, fill_at);
        overtaken.iter().for_each(|read| read.cancel(Cancel::Overtaken));
    }

    pub fn cancel_all(&self, why: Cancel) {
        self.queue.borrow().reads().for_each(|read| read.cancel(why));
    }

    /// No fill can come through a server that is down, so its keys' readers get their nil now.
    pub fn cancel_those_cut_off(&self) {
        let is_down = |part: &Part| part.command.keys().any(|key| self.client.upstream().is_down(Some(key)));
        let queue = self.queue.borrow();
        let cut_off = queue.reads().filter(|read| read.group().parts.iter().any(is_down));
        cut_off.for_each(|read| read.cancel(Cancel::Overtaken));
    }

    /// Tells each held read of the replies that are waiting behind it. The client's task calls this whenever
    /// it goes to sleep.
    pub fn watch_blocked_replies(&self, has_sent_all: bool) {
        let replies = self.client.replies.borrow();
        let blockers =
            self.queue.borrow_mut().blockers(replies.blocked(), has_sent_all.then(|| replies.next_seq()));
        blockers.stalling.iter().for_each(|(read, since)| read.note_stalling(*since));
        blockers.in_the_way.iter().for_each(|read| read.cancel(Cancel::InTheWay));
    }
}

impl Asker for HeldReads {
    fn answer(&self, read: &Read, replies: &[Vec<u8>]) {
        let (client, seq) = (&self.client, read.origin.seq);
        let (group, now) = (read.group(), Instant::now());
        for (part, reply) in group.parts.iter().zip(replies) {
            client.features.sample(&part.command, reply, &client.caller.context(TxState::Alone, now));
        }
        let has_peers = self.queue.borrow_mut().remove(seq, &self.keys(read));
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
