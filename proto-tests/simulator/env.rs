//! What every part of a run shares: the clock, the messages under way, the dice and the checks.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fmt,
    time::{Duration, Instant},
};

use crate::{checks::Checks, dice::Dice, message::Message};

/// A fault that can be planted in a run, to show that the checks would find it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ReleaseFreesEveryWaiter,
    TakeoverIsUnchecked,
    DeleteVoidsNothing,
    DeleteLeavesTheValue,
}

pub struct Env {
    /// Since the run began.
    pub now: Duration,
    pub dice: Dice,
    pub checks: Checks,
    pub fault: Option<Fault>,
    pub is_traced: bool,
    start: Instant,
    /// When each message is due, in nanoseconds, and its index.
    agenda: BinaryHeap<Reverse<u128>>,
    messages: Vec<Option<Box<Message>>>,
}

impl Env {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            dice: Dice::new(seed),
            checks: Checks::default(),
            fault: None,
            is_traced: false,
            start: Instant::now(),
            agenda: BinaryHeap::new(),
            messages: Vec::new(),
        }
    }

    pub fn instant(&self, time: Duration) -> Instant {
        self.start + time
    }

    pub fn time(&self, instant: Instant) -> Duration {
        instant - self.start
    }

    /// Messages that are due together arrive in the order of sending.
    pub fn send(&mut self, at: Duration, message: Message) {
        self.agenda.push(Reverse(at.max(self.now).as_nanos() << 64 | self.messages.len() as u128));
        self.messages.push(Some(Box::new(message)));
    }

    /// Moves the clock to the next message.
    pub fn receive(&mut self) -> Option<Message> {
        let Reverse(entry) = self.agenda.pop()?;
        self.now = Duration::from_nanos((entry >> 64) as u64);
        self.messages[entry as u64 as usize].take().map(|message| *message)
    }

    pub fn trace(&self, line: fmt::Arguments) {
        if self.is_traced {
            println!("{:10.3} ms  {line}", self.now.as_secs_f64() * 1e3);
        }
    }
}
