//! Short runs in which everything goes wrong, to see that every promise in `checks` is kept.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use snowshed::protect::{coordinator::Library, rules::Overflow};

use crate::{
    checks::{Breach, Promise},
    dice::Dice,
    env::Fault,
    keys::{Key, Keys},
    message::{Act, Visit},
    runner::seeds,
    setup::{Connections, FENCED_LEASE, MS, Network, Setup},
    world::World,
};

const SEEDS: u64 = 3000;

fn random_setup(query_time: Duration, dice: &mut Dice) -> Setup {
    let mut setup = Setup::new(query_time);
    let pool = dice.pick(&[1, 2, 4, 100]);
    setup.sidecars = dice.pick(&[1, 2, 2, 3, 4]);
    setup.network =
        Network { delay: MS.mul_f64(dice.magnitude(0.1, 8.0)), pauses: dice.pick(&[0.0, 0.0, 0.0, 0.2]) };
    setup.ttl = dice.pick(&[setup.ttl, setup.ttl, query_time * 4]);
    setup.client.connections = dice.pick(&[
        Connections::Workers(pool * 2),
        Connections::BlockingPool(pool),
        Connections::RaisingPool(pool * 2),
        Connections::Shared,
    ]);
    setup.client.library = dice.pick(&[setup.client.library, Library::default()]);
    setup.client.timeout = MS * dice.pick(&[300, 1000, 5000]);
    setup.client.rereads = dice.pick(&[0, 0, 0, 1]);
    setup.client.fills_with_nx = dice.chance(0.1);
    if let Some(policy) = &mut setup.policy {
        policy.fence = query_time < MS * 100 && dice.chance(0.5);
        policy.wait = dice.chance(0.2).then(|| MS * dice.pick(&[100, 400]));
        policy.lease = dice.chance(0.2).then(|| MS * dice.pick(&[60, 300, 2000]));
        policy.lease = if policy.fence { Some(FENCED_LEASE) } else { policy.lease };
        policy.caps.fleet_max_fills = dice.chance(0.2).then(|| dice.pick(&[1, 3]));
        policy.caps.max_fills = dice.chance(0.3).then(|| dice.pick(&[1, 2]));
        policy.overflow = dice.pick(&[Overflow::Miss, Overflow::Error]);
    }
    setup
}

fn run(seed: u64, fault: Option<Fault>, is_traced: bool) -> Result<(), Breach> {
    let dice = &mut Dice::new(seed);
    let query_time = MS * dice.pick(&[3, 10, 40, 200]);
    let setup = random_setup(query_time, dice);
    let mut world = World::new(setup, seed);
    (world.env.fault, world.env.is_traced) = (fault, is_traced);
    world.env.trace(format_args!("{setup:?}"));
    let keys = &[Key::post(1), Key::post(2), Key::post(3), Key::missing(4)][..dice.pick(&[1, 1, 2, 3, 4])];
    let (span, slowest, tally) =
        (query_time * dice.pick(&[1, 3, 8]), dice.pick(&[1.5, 1.5, 12.0]), world.new_tally());
    for _ in 0..4 + dice.below(24) {
        let (at, key) = (dice.below(setup.sidecars), dice.pick(keys));
        let act = match dice.below(40) {
            0..6 => Act::Edit(at, key),
            6..8 if !setup.is_fenced() => Act::Flush(at),
            8 => Act::Crash(at),
            9 if !setup.is_fenced() => Act::WriteThrough(at, key),
            10 if !setup.is_fenced() => Act::Purge(at, keys.into()),
            _ => {
                let is_mget = dice.chance(0.15);
                let keys: Keys = keys.iter().copied().filter(|it| *it == key || is_mget).collect();
                let gives_up =
                    dice.chance(0.15).then(|| dice.pick(&[query_time * 2, setup.network.delay * 3]));
                let (cost, is_pipelined) = (dice.magnitude(0.7, slowest), dice.chance(0.5));
                Act::Visit(at, Visit { is_pipelined, gives_up, ..Visit::new(keys, cost, tally) })
            }
        };
        world.plan(dice.up_to(span), act);
    }
    let panicked = || Err(Breach { promise: Promise::NoPanic, detail: "see above".into() });
    catch_unwind(AssertUnwindSafe(|| world.run_out())).unwrap_or_else(|_| panicked())
}

#[test]
fn every_promise_is_kept() {
    let mut broken = BTreeMap::<_, Vec<_>>::new();
    for seed in seeds(0, SEEDS) {
        if let Err(breach) = run(seed, None, false) {
            broken.entry(breach.promise).or_default().push(seed);
        }
    }
    if let Some(&seed) = broken.values().flatten().min() {
        panic!("SEED={seed} ends in {:?}, as traced above. All seeds: {broken:?}", run(seed, None, true));
    }
}

fn assert_is_found(fault: Fault, promise: Promise) {
    let is_found = |seed: &u64| run(*seed, Some(fault), false).is_err_and(|breach| breach.promise == promise);
    let seed = (0..SEEDS).find(is_found).expect("no seed finds the fault");
    assert!(run(seed, None, false).is_ok(), "seed {seed} fails without the fault too");
    println!("{fault:?} is found by seed {seed}");
}

#[test]
fn release_that_frees_every_waiter_is_found() {
    assert_is_found(Fault::ReleaseFreesEveryWaiter, Promise::LeasedNilsAreBounded);
}

#[test]
fn takeover_that_overwrites_a_void_mark_is_found() {
    assert_is_found(Fault::TakeoverIsUnchecked, Promise::VoidLeaseNeverRevives);
}

#[test]
fn delete_that_voids_no_lease_is_found() {
    assert_is_found(Fault::DeleteVoidsNothing, Promise::NoOldRowUnderAFence);
}

#[test]
fn value_that_outlives_its_delete_is_found() {
    assert_is_found(Fault::DeleteLeavesTheValue, Promise::NoValueFromBeforeADelete);
}
