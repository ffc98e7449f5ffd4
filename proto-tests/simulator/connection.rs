//! A client's connection at its sidecar, whose replies go out in order.

use std::{collections::VecDeque, time::Instant};

use snowshed::protect::{
    coordinator::ReadId,
    held_queue::{Blockers, HeldQueue, LaterWrites},
};

use crate::keys::{Keys, Values};

/// A command whose call has not been answered yet.
pub struct Entry {
    pub call: u64,
    /// The keys that it reads.
    pub keys: Keys,
    /// `Some(None)` is an error.
    reply: Option<Option<Values>>,
}

#[derive(Default)]
pub struct Connection {
    pub held: HeldQueue<ReadId>,
    pub later_writes: LaterWrites,
    /// How many replies have been sent.
    pub sent: u64,
    entries: VecDeque<Entry>,
    /// The replies that wait for an earlier one, each with since when.
    blocked: VecDeque<(u64, Instant)>,
    /// What has been sent of the replies to the oldest call, or `Some(None)` after an error.
    partial: Option<Option<Values>>,
}

impl Connection {
    pub fn next_seq(&self) -> u64 {
        self.sent + self.entries.len() as u64
    }

    pub fn push(&mut self, call: u64, keys: Keys) {
        self.entries.push_back(Entry { call, keys, reply: None });
    }

    pub fn entry(&self, seq: u64) -> &Entry {
        &self.entries[(seq - self.sent) as usize]
    }

    /// Takes a command's reply, which counts as blocked from `since` if it cannot be sent yet.
    pub fn fill(&mut self, seq: u64, reply: Option<Values>, since: Option<Instant>) {
        self.entries[(seq - self.sent) as usize].reply = Some(reply);
        let is_last = seq > self.sent && self.blocked.back().is_none_or(|(last, _)| *last < seq);
        self.blocked.extend(since.filter(|_| is_last).map(|since| (seq, since)));
    }

    /// Sends the replies that are ready, up to the end of the next call, and gives that call's answer.
    pub fn next_answer(&mut self) -> Option<(u64, Option<Values>)> {
        while let Some(Entry { call, reply, .. }) = self.entries.pop_front_if(|entry| entry.reply.is_some()) {
            self.sent += 1;
            self.blocked.pop_front_if(|(seq, _)| *seq <= self.sent);
            let answer = match (self.partial.take(), reply.flatten()) {
                (None, reply) => reply,
                (Some(earlier), reply) => earlier.zip(reply).map(|(a, b)| a.into_iter().chain(b).collect()),
            };
            if self.entries.front().is_none_or(|next| next.call != call) {
                return Some((call, answer));
            }
            self.partial = Some(answer);
        }
        None
    }

    pub fn blockers(&mut self) -> Option<Blockers<ReadId>> {
        let next_seq = self.next_seq();
        (!self.held.is_empty()).then(|| self.held.blockers(&self.blocked, Some(next_seq)))
    }
}
