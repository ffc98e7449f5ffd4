//! Plays scripted traffic twice, on plain Redis and behind sidecars, so that a test can compare the two.

use std::{fmt::Debug, time::Duration};

use crate::{
    dice::Dice,
    keys::Key,
    message::{Act, Visit},
    runner::{seeds, setting},
    setup::{Connections, SECOND, Setup},
    tally::Tally,
    world::World,
};

pub struct Site {
    pub world: World,
    /// Apart from the world's, so that both sides get the same traffic.
    pub dice: Dice,
    /// How long from now the traffic that is planned next begins.
    pub begins: Duration,
    sidecars: usize,
    last_key: u32,
}

impl Site {
    /// Plans reads at a fixed rate. `key` is given one that has never been read.
    pub fn plan(&mut self, rate: u32, seconds: f64, mut key: impl FnMut(Key, &mut Dice) -> Key) -> usize {
        let (tally, first) = (self.world.new_tally(), self.dice.below(self.sidecars));
        for number in 0..(f64::from(rate) * seconds) as u32 {
            let keys = [key(self.new_key(), &mut self.dice)].into();
            let visit = Visit::new(keys, self.dice.between(0.9, 1.1), tally);
            self.world.plan(
                self.begins + SECOND * number / rate,
                Act::Visit((first + number as usize) % self.sidecars, visit),
            );
        }
        tally
    }

    pub fn finish(&mut self, tally: usize) -> Tally {
        self.world.run().unwrap();
        self.world.app.tallies[tally].clone()
    }

    pub fn serve(&mut self, rate: u32, seconds: f64, key: Key) -> Tally {
        let tally = self.plan(rate, seconds, |_, _| key);
        self.finish(tally)
    }

    pub fn serve_new_keys(&mut self, rate: u32, seconds: f64) -> Tally {
        let tally = self.plan(rate, seconds, |new, _| new);
        self.finish(tally)
    }

    pub fn new_key(&mut self) -> Key {
        self.last_key += 1;
        Key::post(self.last_key)
    }

    /// Six crowds, each on a key of its own. Gives the first, and the worst of the rest.
    pub fn crowds(&mut self, rate: u32, seconds: f64, key: fn(u32) -> Key) -> [Tally; 2] {
        let first = self.serve(rate, seconds, key(0));
        let rest = (1..6).map(|id| self.serve(rate, seconds, key(id)));
        [first, rest.max_by_key(|crowd| (crowd.failed, crowd.p99())).unwrap()]
    }
}

/// `holds` is given the result on plain Redis, and then snowshed's.
pub fn compare<T: Debug>(setup: Setup, traffic: impl Fn(&mut Site) -> T, holds: impl Fn(&T, &T) -> bool) {
    compare_on(3, setup, traffic, holds);
}

/// Compares on this many seeds, for a fault that only some of them show.
pub fn compare_on<T: Debug>(
    count: u64,
    setup: Setup,
    traffic: impl Fn(&mut Site) -> T,
    holds: impl Fn(&T, &T) -> bool,
) {
    for seed in seeds(0, count) {
        let [plain, ours] = [None, setup.policy].map(|policy| {
            let mut world = World::new(Setup { policy, ..setup }, seed);
            world.env.is_traced = policy.is_some() && setting("TRACE").is_some();
            traffic(&mut Site {
                world,
                dice: Dice::new(!seed),
                begins: Duration::ZERO,
                sidecars: setup.sidecars,
                last_key: 1_000_000,
            })
        });
        println!("SEED={seed}\n  plain Redis: {plain:?}\n  snowshed:    {ours:?}");
        assert!(holds(&plain, &ours));
    }
}

pub fn one_sidecar(query_time: Duration, connections: Connections) -> Setup {
    let mut setup = Setup { sidecars: 1, ..Setup::new(query_time) };
    setup.client.connections = connections;
    setup
}
