//! As much of Redis as leases and cached values use.

use std::time::Duration;

use smallvec::SmallVec;
use snowshed::protect::coordinator::{Effect, Fence, Presence, Record, Seen};

use crate::{
    env::{Env, Fault, Key, Keys, Message},
    sidecar::{self, Purpose},
};

#[derive(Clone, Copy, Debug)]
pub struct Value {
    /// How often the row had been edited when it was read.
    pub row: u32,
    pub due: Duration,
    pub expires: Duration,
}

pub type Values = SmallVec<[Option<Value>; 1]>;

#[derive(Clone, Debug)]
pub enum Command {
    Get(Keys),
    Set { key: Key, value: Value, is_nx: bool, fence: Option<Fence> },
    Delete(Key),
    Flush,
    Swap { key: Key, replacing: Seen, record: Record, may_be_absent: bool, lifespan: Duration },
    Release(Key, Record),
    Look(Key),
}

#[derive(Debug)]
pub enum Reply {
    Values(Values),
    Wrote(Key, Effect),
    Observed(Key, Seen, Presence),
    Flushed,
    Done,
}

#[derive(Debug)]
pub struct Packet {
    pub sidecar: usize,
    pub purpose: Purpose,
    pub command: Command,
    pub returns: Duration,
}

#[derive(Default)]
pub struct Redis {
    values: foldhash::HashMap<Key, Value>,
    /// Each with when it expires.
    records: foldhash::HashMap<Key, (Seen, Duration)>,
}

impl Redis {
    pub fn serve(&mut self, packet: Packet, env: &mut Env) {
        let Packet { sidecar, purpose, command, returns } = packet;
        let reply = self.execute(command, env);
        env.send(returns, Message::Sidecar(sidecar, sidecar::Message::Replied(purpose, reply)));
    }

    pub fn value(&self, key: Key, now: Duration) -> Option<Value> {
        self.values.get(&key).copied().filter(|value| now < value.expires)
    }

    fn record(&self, key: Key, now: Duration) -> Seen {
        self.records.get(&key).filter(|(_, expires)| now < *expires).map_or(Seen::Absent, |(seen, _)| *seen)
    }

    pub fn execute(&mut self, command: Command, env: &mut Env) -> Reply {
        let now = env.now;
        match command {
            Command::Get(keys) => Reply::Values(keys.iter().map(|key| self.value(*key, now)).collect()),
            Command::Set { key, value, is_nx, fence } => {
                let has_epoch = |epoch| matches!(self.record(key, now), Seen::Taken(it) if it.epoch == epoch);
                match fence {
                    Some(Fence::Drop) => return Reply::Wrote(key, Effect::Fenced),
                    Some(Fence::StoreIf(epoch)) if !has_epoch(epoch) => {
                        return Reply::Wrote(key, Effect::Fenced);
                    }
                    Some(Fence::Replace) if self.value(key, now).is_none() => {
                        self.void(key, env);
                        return Reply::Wrote(key, Effect::Fenced);
                    }
                    Some(Fence::NotAFill | Fence::Replace) => self.void(key, env),
                    _ => {}
                }
                if !is_nx || self.value(key, now).is_none() {
                    self.values.insert(key, value);
                }
                Reply::Wrote(key, if is_nx { Effect::Added } else { Effect::Stored })
            }
            Command::Delete(key) => {
                self.values.remove(&key);
                if env.fault == Some(Fault::DeleteVoidsNothing) {
                    return Reply::Done;
                }
                self.void(key, env);
                Reply::Wrote(key, Effect::Deleted)
            }
            Command::Flush => {
                *self = Self::default();
                Reply::Flushed
            }
            Command::Swap { key, replacing, record, may_be_absent, lifespan } => {
                let seen = self.record(key, now);
                let is_unchecked = env.fault == Some(Fault::TakeoverIsUnchecked) && record.nils > 1;
                if seen == replacing || seen == Seen::Absent && may_be_absent || is_unchecked {
                    env.checks.note_lease(key, record, now);
                    self.records.insert(key, (Seen::Taken(record), now + lifespan));
                }
                self.execute(Command::Look(key), env)
            }
            Command::Release(key, record) => {
                if self.record(key, now) == Seen::Taken(record) {
                    self.records.remove(&key);
                }
                Reply::Done
            }
            Command::Look(key) => {
                let is_fresh = self.value(key, now).is_some_and(|value| now < value.due);
                let presence = if is_fresh { Presence::Present } else { Presence::Absent };
                if let Seen::Taken(record) = self.record(key, now) {
                    env.checks.note_wait(now.saturating_sub(Duration::from_millis(record.started.0)));
                }
                Reply::Observed(key, self.record(key, now), presence)
            }
        }
    }

    /// `SET XX KEEPTTL`.
    fn void(&mut self, key: Key, env: &mut Env) {
        if let Seen::Taken(record) = self.record(key, env.now) {
            env.checks.note_void(record);
            self.records.entry(key).and_modify(|(seen, _)| *seen = Seen::Void);
        }
    }
}
