//! As much of Redis as leases and cached values use.

use std::time::Duration;

use snowshed::protect::coordinator::{Effect, Fence, Seen};

use crate::{
    env::{Env, Fault},
    keys::{Key, Value},
    message::{Command, Message, Packet, Reply, ToSidecar},
};

#[derive(Default)]
pub struct Redis {
    pub values: foldhash::HashMap<Key, Value>,
    /// Each with when it expires.
    records: foldhash::HashMap<Key, (Seen, Duration)>,
}

impl Redis {
    pub fn serve(&mut self, packet: Packet, env: &mut Env) {
        let Packet { sidecar, purpose, command, returns } = packet;
        let reply = self.execute(sidecar, command, env);
        env.send(returns, Message::Sidecar(sidecar, ToSidecar::Replied(purpose, reply)));
    }

    pub fn value(&self, key: Key, now: Duration) -> Option<Value> {
        self.values.get(&key).copied().filter(|value| now < value.expires)
    }

    fn record(&self, key: Key, now: Duration) -> Seen {
        self.records.get(&key).filter(|(_, expires)| now < *expires).map_or(Seen::Absent, |(seen, _)| *seen)
    }

    fn execute(&mut self, sidecar: usize, command: Command, env: &mut Env) -> Reply {
        let now = env.now;
        match command {
            Command::Get(keys) => Reply::Values(keys.iter().map(|key| self.value(*key, now)).collect()),
            Command::Set { key, row, ttl, is_nx, fence } => {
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
                    self.values.insert(key, Value { row, stored: now, expires: now + ttl });
                }
                Reply::Wrote(key, if is_nx { Effect::Added } else { Effect::Stored })
            }
            Command::Delete(key) => {
                if env.fault != Some(Fault::DeleteLeavesTheValue) {
                    self.values.remove(&key);
                }
                if env.fault == Some(Fault::DeleteVoidsNothing) {
                    return Reply::Done;
                }
                self.void(key, env);
                Reply::Wrote(key, Effect::Deleted)
            }
            Command::Expire => Reply::Done,
            Command::Flush => {
                *self = Self::default();
                Reply::Flushed
            }
            Command::Swap { key, replacing, record, may_be_absent, lifespan } => {
                let seen = self.record(key, now);
                let is_unchecked = env.fault == Some(Fault::TakeoverIsUnchecked) && record.nils > 1;
                if seen == replacing || seen == Seen::Absent && may_be_absent || is_unchecked {
                    env.checks.note_lease(sidecar, key, seen, record, now);
                    self.records.insert(key, (Seen::Taken(record), now + lifespan));
                }
                self.execute(sidecar, Command::Look(key), env)
            }
            Command::Release(key, record) => {
                if self.record(key, now) == Seen::Taken(record) {
                    self.records.remove(&key);
                }
                Reply::Done
            }
            Command::Look(key) => Reply::Observed(key, self.record(key, now), self.value(key, now)),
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
