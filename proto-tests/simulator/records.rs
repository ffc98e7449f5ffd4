//! Sends a sidecar's writes of lease records, one at a time for each key, as `cache/miss/write_queue.rs` does.

use std::{collections::VecDeque, time::Duration};

use snowshed::protect::coordinator::{Record, Seen};

use crate::{
    env::Env,
    keys::Key,
    link::{Lane, Link},
    message::{Command, Message, Purpose, Reply, ToSidecar},
    setup::MS,
};

const CLAIM_TIMEOUT: Duration = Duration::from_millis(80);

#[derive(Clone, Copy)]
pub enum Step {
    Write { version: u64, replacing: Seen, record: Record, may_be_absent: bool },
    Release(Record),
}

#[derive(Default)]
pub struct Records {
    /// Each key's steps. The first is under way.
    steps: foldhash::HashMap<Key, VecDeque<Step>>,
}

impl Records {
    pub fn push(&mut self, key: Key, step: Step, link: &mut Link, env: &mut Env) {
        let steps = self.steps.entry(key).or_default();
        steps.push_back(step);
        if steps.len() == 1 {
            self.take_step(key, link, env);
        }
    }

    /// The write under way has been answered.
    pub fn note_written(&mut self, key: Key, link: &mut Link, env: &mut Env) {
        self.steps.entry(key).or_default().pop_front();
        self.take_step(key, link, env);
    }

    fn take_step(&mut self, key: Key, link: &mut Link, env: &mut Env) {
        let steps = self.steps.entry(key).or_default();
        while let Some(Step::Release(record)) = steps.pop_front_if(|step| matches!(step, Step::Release(_))) {
            link.send(Lane::Leases, Purpose::Nothing, Command::Release(key, record), env);
        }
        let Some(&Step::Write { version, replacing, record, may_be_absent }) = steps.front() else {
            return drop(self.steps.remove(&key));
        };
        let ends = Duration::from_millis(record.started.0 + record.length_ms);
        let lifespan = ends.saturating_sub(env.now).max(MS);
        let swap = Command::Swap { key, replacing, record, may_be_absent, lifespan };
        if link.is_paused(CLAIM_TIMEOUT, env) {
            link.send(Lane::Leases, Purpose::Nothing, swap, env);
            let silence = Reply::Observed(key, Seen::Unknown, None);
            let message = ToSidecar::Replied(Purpose::Write { version, unless: None }, silence);
            env.send(env.now + CLAIM_TIMEOUT, Message::Sidecar(link.sidecar, message));
        } else {
            let unless = (replacing == Seen::Absent).then_some(record);
            link.send(Lane::Leases, Purpose::Write { version, unless }, swap, env);
        }
    }
}
