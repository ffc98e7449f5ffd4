//! As much of Redis as leases and cached values use.

use std::time::Duration;

use snowshed::protect::{
    coordinator::{Effect, Scope, Seen},
    fence::Check,
};

use crate::{
    budget::Budget,
    env::{Env, Fault},
    keys::{Key, Value},
    message::{Command, Message, Packet, Reply, ToSidecar},
    setup::FENCED_LEASE,
};

#[derive(Default)]
pub struct Redis {
    pub values: foldhash::HashMap<Key, Value>,
    /// Each with when it expires.
    records: foldhash::HashMap<Key, (Seen, Duration)>,
    /// When each key last changed. That time stands for the number in the fence's mark.
    marks: foldhash::HashMap<Key, Duration>,
    budgets: std::collections::BTreeMap<Scope, Budget>,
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

    fn mark(&self, key: Key, now: Duration) -> u64 {
        self.marks.get(&key).filter(|at| now < **at + FENCED_LEASE).map_or(0, |at| at.as_nanos() as u64)
    }

    fn execute(&mut self, sidecar: usize, command: Command, env: &mut Env) -> Reply {
        let now = env.now;
        match command {
            Command::Get(keys) => Reply::Values(keys.iter().map(|key| self.value(*key, now)).collect()),
            Command::Set { key, row, ttl, is_nx, fence } => {
                let mark = self.mark(key, now);
                if matches!(fence, Some(Check::Change | Check::Surplus)) {
                    self.void(key, env);
                }
                if fence == Some(Check::Surplus)
                    || matches!(fence, Some(Check::Fill { mark: seen }) if mark != 0 && mark != seen)
                {
                    self.values.remove(&key);
                    return Reply::Wrote(key, Effect::Fenced);
                } else if !is_nx || self.value(key, now).is_none() {
                    self.values.insert(key, Value { row, stored: now, expires: now + ttl });
                }
                Reply::Wrote(key, Effect::Stored)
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
            Command::Marks(keys) => {
                Reply::Marks(keys.iter().map(|key| (*key, self.mark(*key, now))).collect())
            }
            Command::Budget(scope, call) => {
                Reply::Budget(scope, self.budgets.entry(scope).or_default().serve(call, now))
            }
            Command::Look(key) => Reply::Observed(key, self.record(key, now), self.value(key, now)),
        }
    }

    /// Voids the key's lease, and leaves the fence's mark.
    fn void(&mut self, key: Key, env: &mut Env) {
        self.marks.insert(key, env.now);
        if let Seen::Taken(record) = self.record(key, env.now) {
            env.checks.note_void(record);
            self.records.entry(key).and_modify(|(seen, _)| *seen = Seen::Void);
        }
    }
}
