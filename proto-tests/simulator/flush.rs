//! A flush in front of a small database. Killed queries cache nothing, so an overload keeps itself going.

use std::time::Duration;

use snowshed::protect::coordinator::Library;

use crate::{
    dice::{Dice, Popularity},
    keys::Key,
    message::{Act, Visit},
    runner::{in_parallel, seeds},
    setup::{Capacity, MS, SECOND, Setup},
    tally::Tally,
    world::World,
};

/// A load is survived if no greater share of its reads fails.
const MOST_FAILED: f64 = 0.02;
/// The search tries multiples of this many reads a second, up to `HIGHEST_LOAD`.
const LOAD_STEP: u32 = 25;
const HIGHEST_LOAD: u32 = 1600;

#[derive(Clone, Copy)]
pub struct Flush {
    pub setup: Setup,
    /// Whether the fleet has seen 3 s of fills before the flush, or has just started.
    pub has_learned: bool,
    /// How many shapes the keys have, up to six.
    pub shapes: u32,
}

impl Flush {
    /// The database has 4 cores, and its queries take 40 ms and are killed after 1 s.
    pub fn new(sidecars: usize) -> Self {
        let capacity = Capacity { cores: 4.0, timeout: SECOND };
        Self {
            setup: Setup { sidecars, capacity, ttl: SECOND * 300, ..Setup::new(MS * 40) },
            has_learned: true,
            shapes: 1,
        }
    }

    /// Reads 2,000 keys by Zipf's law for 10 s after the flush, at `rate` reads a second.
    pub fn run(&self, rate: u32, seed: u64) -> Tally {
        let (mut world, dice) = (World::new(self.setup, seed), &mut Dice::new(!seed));
        let mut serve = |world: &mut World, rate: u32, seconds: u32, id: &dyn Fn(u32, &mut Dice) -> u32| {
            let tally = world.new_tally();
            for number in 0..rate * seconds {
                let id = id(number, dice);
                let key = Key { shape: (id % self.shapes) as u8, ..Key::post(id) };
                let visit = Visit::new([key].into(), dice.between(0.9, 1.1), tally);
                world.plan(SECOND * number / rate, Act::Visit(number as usize % self.setup.sidecars, visit));
            }
            world
                .run()
                .unwrap_or_else(|breach| panic!("a flush at {rate} reads a second ends in {breach:?}"));
            std::mem::take(&mut world.app.tallies[tally])
        };
        if self.has_learned {
            serve(&mut world, 30, 3, &|number, _| 1_000_000 + number);
        }
        world.plan(Duration::ZERO, Act::Flush(0));
        let popularity = Popularity::new(2000, 1.0);
        serve(&mut world, rate, 10, &|_, dice| popularity.draw(dice))
    }

    /// The most reads a second that are survived, found by bisection.
    pub fn highest_load(&self, seed: u64) -> u32 {
        let loads: Vec<_> = (1..=HIGHEST_LOAD / LOAD_STEP).map(|step| step * LOAD_STEP).collect();
        let survived = loads.partition_point(|load| {
            let tally = self.run(*load, seed);
            tally.share(tally.failed) <= MOST_FAILED
        });
        survived as u32 * LOAD_STEP
    }
}

#[test]
fn a_thousand_sidecars_survive_nine_tenths_of_the_load_that_one_does() {
    let load = Flush::new(1).highest_load(0);
    let tally = Flush::new(1000).run((load * 9).div_ceil(10), 0);
    assert!(
        load >= 600 && tally.share(tally.failed) <= MOST_FAILED,
        "one survives {load}; a thousand: {tally:?}"
    );
}

/// The first fills are already slow, so one write that is taken for a quick fill could keep the cap off for good.
#[test]
fn sidecar_that_has_just_started_survives_twice_the_load_that_plain_redis_does() {
    for shapes in [1, 6] {
        let flush = Flush { has_learned: false, shapes, ..Flush::new(1) };
        for tally in in_parallel(&seeds(0, 6), |seed| flush.run(400, *seed)) {
            assert!(tally.share(tally.failed) <= MOST_FAILED, "{shapes} shapes: {tally:?}");
        }
    }
}

/// Some of these sidecars see only slow fills, so nothing seems overdue to them, and no usual time can be learned
/// from what they saw before the cap.
#[test]
fn fleet_that_has_just_started_loses_no_more_than_its_first_queries() {
    let flush = Flush { has_learned: false, ..Flush::new(3) };
    let failed = in_parallel(&seeds(0, 30), |seed| flush.run(500, *seed).failed);
    assert!(failed.iter().all(|failed| *failed <= 250), "{failed:?}");
}

/// The first reads that run out of patience flood the database. Once their queries have been seen to be
/// killed, there must be no second flood.
#[test]
fn clients_with_a_short_timeout_flood_the_database_only_once() {
    let mut flush = Flush::new(3);
    (flush.setup.client.library, flush.setup.client.timeout) = (Library::default(), SECOND);
    let failed = in_parallel(&seeds(0, 20), |seed| flush.run(400, *seed).failed);
    assert!(failed.iter().all(|failed| *failed <= 400), "{failed:?}");
}

/// A limit that overshoots makes every permit lapse, which must not be taken for missing rows and raise it further.
#[test]
fn flush_near_the_highest_load_never_ends_in_a_collapse() {
    let tallies = in_parallel(&seeds(0, 12), |seed| Flush::new(3).run(750, *seed));
    assert!(tallies.iter().all(|it| it.share(it.failed) <= MOST_FAILED * 3.0), "{tallies:?}");
}
