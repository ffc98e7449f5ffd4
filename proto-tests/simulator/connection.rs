//! A client's connection, whose replies go out in order. It mirrors `client/held.rs`.

use std::{collections::VecDeque, time::Duration};

use snowshed::protect::coordinator::ReadId;

use crate::{app::Answer, env::Keys};

pub struct Entry {
    pub call: u64,
    pub keys: Keys,
    pub sent: Duration,
    /// A later command has written one of its keys.
    pub is_overtaken: bool,
    pub stage: Stage,
}

pub enum Stage {
    AtRedis,
    Held {
        read: ReadId,
        is_stalling: bool,
    },
    /// With since when, unless it waits for a read of the same key.
    Ready(Answer, Option<Duration>),
}

#[derive(Default)]
pub struct Connection {
    pub entries: VecDeque<Entry>,
    pub has_had_a_nil: bool,
    /// The last call that was sent before a read was held.
    before_others: u64,
}

impl Connection {
    pub fn entry(&mut self, call: u64) -> Option<&mut Entry> {
        let index = self.entries.binary_search_by_key(&call, |entry| entry.call).ok()?;
        self.entries.get_mut(index)
    }

    pub fn held(&self) -> impl Iterator<Item = (ReadId, &Entry)> {
        self.entries.iter().filter_map(|entry| match entry.stage {
            Stage::Held { read, .. } => Some((read, entry)),
            _ => None,
        })
    }

    pub fn hold(&mut self, call: u64, read: ReadId) {
        if self.held().next().is_none() {
            self.before_others = self.entries.back().map_or(call, |entry| entry.call);
        }
        if let Some(entry) = self.entry(call) {
            entry.stage = Stage::Held { read, is_stalling: false };
        }
    }

    /// Gives the answers that can now be sent.
    pub fn fill(&mut self, call: u64, answer: Answer, now: Duration) -> Vec<(u64, Answer)> {
        let keys =
            self.entry(call).filter(|it| matches!(it.stage, Stage::Held { .. })).map(|it| it.keys.clone());
        let is_peer = |it: &Entry| it.call < call && keys.iter().flatten().any(|key| it.keys.contains(key));
        let since = (keys.is_none() || !self.held().any(|(_, entry)| is_peer(entry))).then_some(now);
        if let Some(entry) = self.entry(call) {
            entry.stage = Stage::Ready(answer, since);
        }
        let mut ready = Vec::new();
        while let Some(Entry { call, stage: Stage::Ready(answer, _), .. }) =
            self.entries.pop_front_if(|entry| matches!(entry.stage, Stage::Ready(..)))
        {
            ready.push((call, answer));
        }
        ready
    }

    /// The reads that have begun to keep a reply waiting, and those that delay more than they save.
    pub fn blockers(&mut self) -> (Vec<(ReadId, Duration)>, Vec<ReadId>) {
        let (mut newly_stalling, mut stalling) = (Vec::new(), Vec::new());
        let (mut next_blocked, mut blocked, mut held) = (None, 0, 0);
        for entry in self.entries.iter_mut().rev() {
            match &mut entry.stage {
                Stage::Ready(_, Some(since)) => {
                    next_blocked = Some(*since);
                    blocked += usize::from(entry.call > self.before_others);
                }
                Stage::Held { read, is_stalling } => {
                    held += 1;
                    if let Some(since) = next_blocked {
                        stalling.push(*read);
                        newly_stalling
                            .extend((!std::mem::replace(is_stalling, true)).then_some((*read, since)));
                    }
                }
                _ => {}
            }
        }
        newly_stalling.reverse();
        stalling.reverse();
        (newly_stalling, if blocked > held { stalling } else { Vec::new() })
    }
}
