//! A sidecar's connections to Redis. Each keeps its order, but one may overtake the other.

use std::time::Duration;

use crate::{
    env::Env,
    message::{Command, Message, Packet, Purpose},
    setup::{MS, Network},
};

const PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Lane {
    Commands,
    Leases,
}

pub struct Link {
    pub sidecar: usize,
    network: Network,
    /// When each lane's last command reaches Redis, and when its reply is back.
    lanes: [(Duration, Duration); 2],
}

impl Link {
    pub fn new(sidecar: usize, network: Network) -> Self {
        Self { sidecar, network, lanes: Default::default() }
    }

    pub fn send(&mut self, lane: Lane, purpose: Purpose, command: Command, env: &mut Env) {
        let one_way = self.network.delay.mul_f64(env.dice.between(0.5, 1.0));
        let (arrives, returns) = &mut self.lanes[lane as usize];
        *arrives = (env.now + one_way).max(*arrives);
        *returns = (*arrives + one_way).max(*returns);
        env.send(
            *arrives,
            Message::Redis(Packet { sidecar: self.sidecar, purpose, command, returns: *returns }),
        );
    }

    /// Whether a claim that is sent now will take longer than this.
    pub fn is_paused(&mut self, patience: Duration, env: &mut Env) -> bool {
        let (arrives, _) = &mut self.lanes[Lane::Leases as usize];
        if env.dice.chance(self.network.pauses) {
            *arrives = env.now + PAUSE;
        }
        *arrives > env.now + patience
    }

    /// How long after its wait a read may be answered, because Redis had yet to reply.
    pub fn slack(&self) -> Duration {
        MS * 2 + self.network.delay * 24 + if self.network.pauses > 0.0 { PAUSE } else { Duration::ZERO }
    }
}
