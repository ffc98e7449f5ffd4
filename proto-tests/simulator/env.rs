//! What every part of a run shares: the clock, the messages under way, the dice and the checks.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fmt,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use smallvec::SmallVec;
use snowshed::protect::recent::KeyId;

use crate::{app, checks::Checks, database, redis::Packet, sidecar, world::Act};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
/// Between an application and its sidecar.
pub const LOOPBACK: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub shape: u8,
    pub has_row: bool,
    pub id: u32,
}

pub type Keys = SmallVec<[Key; 1]>;

impl Key {
    pub const fn post(id: u32) -> Self {
        Self { shape: 0, has_row: true, id }
    }

    pub const fn missing(id: u32) -> Self {
        Self { shape: 0, has_row: false, id }
    }

    pub fn shape_name(self) -> &'static str {
        ["post", "user", "report"][usize::from(self.shape)]
    }

    pub fn subject(self) -> KeyId {
        KeyId(u64::from(self.shape) << 33 | u64::from(!self.has_row) << 32 | u64::from(self.id))
    }

    pub fn of(KeyId(subject): KeyId) -> Self {
        Self { shape: (subject >> 33) as u8, has_row: subject >> 32 & 1 == 0, id: subject as u32 }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}{}", self.shape_name(), self.id, if self.has_row { "" } else { "(no row)" })
    }
}

#[derive(Debug)]
pub enum Message {
    Act(Act),
    App(app::Message),
    Sidecar(usize, sidecar::Message),
    Redis(Packet),
    /// This sidecar may exchange lessons.
    Share(usize),
    Database(database::Message),
}

/// A fault that the first release had, to show that the checks would find it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ReleaseFreesEveryWaiter,
    TakeoverIsUnchecked,
    DeleteVoidsNothing,
}

pub struct Dice(Xoshiro256PlusPlus);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.0.random::<f64>()
    }

    /// Each order of magnitude is as likely as the next.
    pub fn magnitude(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.random_range(0..count)
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.between(0.0, 1.0) < share
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.between(0.0, 1.0))
    }

    /// With a median of one.
    pub fn log_normal(&mut self, sigma: f64) -> f64 {
        let radius = (-2.0 * self.between(1.0, 0.0).ln()).sqrt();
        (sigma * radius * self.between(0.0, std::f64::consts::TAU).cos()).exp()
    }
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
