//! When the automatic cap must engage, and what only looks like a crowded database.

use std::{cell::Cell, time::Duration};

use snowshed::protect::coordinator::Library;

use crate::{
    dice::{Dice, Popularity},
    flush::Flush,
    keys::Key,
    message::{Act, OnMiss, Visit},
    runner::seeds,
    setup::{Capacity, Connections, MS, SECOND, Setup},
    stage::{Site, compare, compare_on, one_sidecar},
    tally::Tally,
};

/// Queries that time out cache nothing, so on plain Redis the overload keeps itself going.
#[test]
fn flush_does_not_collapse_the_database() {
    for (sidecars, most_failed, slowest) in [(3, 80, SECOND * 3), (8, 200, SECOND * 5)] {
        let ours = Flush::new(sidecars);
        let plain = Flush { setup: Setup { policy: None, ..ours.setup }, ..ours };
        for seed in seeds(0, 3) {
            let [plain, ours] = [plain, ours].map(|flush| flush.run(400, seed));
            println!("SEED={seed}\n  plain Redis: {plain:?}\n  snowshed:    {ours:?}");
            assert!(plain.failed > 1200 && ours.failed <= most_failed && ours.p99() <= slowest);
        }
    }
}

#[test]
fn slow_origin_with_room_is_not_throttled() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(100, 1.0);
        site.world.plan(Duration::ZERO, Act::SlowDown(10.0));
        let [onset, later] = [site.world.new_tally(), site.world.new_tally()];
        for number in 0..600 {
            let (keys, tally) = ([site.new_key()].into(), if number < 300 { onset } else { later });
            let visit = Visit::new(keys, site.dice.between(0.9, 1.1), tally);
            site.world.plan(MS * 10 * number, Act::Visit(number as usize % 3, visit));
        }
        [site.finish(onset), site.finish(later)]
    };
    compare(Setup::new(MS * 40), traffic, |[_, plain], [onset, ours]| {
        onset.failed + ours.failed == 0 && onset.p99() <= MS * 1700 && ours.p99() <= plain.p99() * 21 / 20
    });
}

/// Plain Redis fails nothing here, so a client that names no library must not be queued past a usual timeout.
#[test]
fn unknown_library_is_not_timed_out_in_front_of_a_slow_origin_with_room() {
    let mut setup = Setup { sidecars: 30, ..Setup::new(MS * 40) };
    setup.client.library = Library::default();
    let traffic = |site: &mut Site| {
        site.serve_new_keys(20, 5.0);
        site.world.plan(Duration::ZERO, Act::SlowDown(50.0));
        site.serve_new_keys(20, 15.0)
    };
    compare_on(6, setup, traffic, |_, ours| ours.failed == 0);
}

/// Reads that run out of patience use up the limit here, so no permit is granted and no round can end.
#[test]
fn queue_goes_away_in_front_of_a_very_slow_origin_with_room() {
    let [ruby, python] = [(b"redis-rb", SECOND), (b"redis-py", SECOND * 5)];
    for ((library, timeout), factor, rate) in [(ruby, 20.0, 20), (ruby, 50.0, 100), (python, 50.0, 20)] {
        let mut setup = Setup { sidecars: 18, ..Setup::new(MS * 40) };
        (setup.client.library, setup.client.timeout) = (Library::named(library), timeout);
        let traffic = |site: &mut Site| {
            site.serve_new_keys(rate, 5.0);
            site.world.plan(Duration::ZERO, Act::SlowDown(factor));
            let onset = site.plan(rate, 20.0, |new, _| new);
            site.begins = SECOND * 20;
            [site.serve_new_keys(rate, 10.0), site.finish(onset)]
        };
        compare(setup, traffic, |[plain, _], [ours, onset]| {
            onset.failed + ours.failed == 0 && ours.p99() <= plain.p99() * 21 / 20
        });
    }
}

/// In a large fleet, no sidecar sees enough fills of a shape to be sure of its usual time.
#[test]
fn slow_shape_is_not_judged_by_a_quick_one() {
    let mut setup = Setup { sidecars: 100, ..Setup::new(MS * 500) };
    setup.query_times[1] = MS * 20;
    let traffic = |site: &mut Site| {
        let mixed = site.plan(40, 2.0, |new, dice| Key { shape: dice.below(2) as u8, ..new });
        site.finish(mixed);
        site.serve_new_keys(200, 2.0)
    };
    compare(setup, traffic, |plain, ours| ours.p99() <= plain.p99() + MS * 5);
}

#[test]
fn hot_missing_row_in_a_large_fleet_does_not_engage_the_cap() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(100, 3.0);
        site.crowds(1000, 0.5, Key::missing)
    };
    compare(Setup { sidecars: 100, ..Setup::new(MS * 30) }, traffic, |[_, plain], [_, ours]| {
        ours.p99() <= plain.p99() + MS * 120
    });
}

/// A read that queues for a permit takes a connection, just as one that is held does.
#[test]
fn cap_does_not_fill_a_pool_that_was_found_full() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 1.0);
        site.crowds(1000, 0.05, Key::post);
        site.world.plan(Duration::ZERO, Act::SlowDown(5.0));
        site.serve_new_keys(200, 3.0)
    };
    let setup = one_sidecar(MS * 100, Connections::RaisingPool(20));
    compare(setup, traffic, |plain, ours| ours.failed <= plain.failed);
}

/// Each new sidecar would otherwise stall the fleet's lookups in a blocklist, or in a write-through cache.
#[test]
fn keys_that_were_never_filled_do_not_engage_the_cap() {
    for rate in [50, 600] {
        let traffic = |site: &mut Site| {
            let tally = site.plan(rate, 6.0, |new, _| Key::missing(new.id));
            site.finish(tally)
        };
        compare(Setup::new(MS * 3), traffic, |plain, ours| ours.p99() <= plain.p99() + MS * 5);
    }
}

/// Plans lookups of flags that are absent, which lead to no query, and gives their tally. Every
/// `set_every`th flag is set just after its lookup, as a token is at a logout.
fn plan_flags(site: &mut Site, rate: u32, seconds: u32, set_every: u32) -> usize {
    let tally = site.world.new_tally();
    for number in 0..rate * seconds {
        let flag = Key::flag(site.new_key().id);
        let visit = Visit { on_miss: OnMiss::Nothing, ..Visit::new([flag].into(), 1.0, tally) };
        let (after, at) = (site.begins + SECOND * number / rate, number as usize % 3);
        site.world.plan(after, Act::Visit(at, visit));
        if (number + 1) % set_every == 0 {
            site.world.plan(after + MS * 10, Act::WriteThrough(at, flag));
        }
    }
    tally
}

/// A rule that takes every key has both cached rows and flags. The first lookups of a new shape of flags look just
/// like a flood of rows, so they may queue.
#[test]
fn flags_beside_real_misses_soon_stop_queueing() {
    for (learning, rate, millis) in [(0.0, 20, 30), (3.0, 1, 300), (3.0, 3, 30)] {
        let traffic = |site: &mut Site| {
            site.plan(30, learning, |new, _| new);
            site.world.run().unwrap();
            site.plan(rate, 20.0, |new, _| new);
            plan_flags(site, 250, 8, u32::MAX);
            site.begins = SECOND * 8;
            let flags = plan_flags(site, 250, 12, u32::MAX);
            site.finish(flags)
        };
        compare(Setup::new(MS * millis), traffic, |plain, ours| ours.p99() <= plain.p99() + MS * 5);
    }
}

#[test]
fn flags_take_no_permits_from_a_flush() {
    for set_every in [u32::MAX, 200] {
        let traffic = |site: &mut Site| {
            let flags = plan_flags(site, 300, 15, set_every);
            site.plan(30, 5.0, |new, _| new);
            site.begins = SECOND * 5;
            [flush_of_popular_keys(site, 400), site.finish(flags)]
        };
        compare(Flush::new(3).setup, traffic, |[plain, _], [ours, flags]| {
            plain.share(plain.failed) > 0.5 && ours.share(ours.failed) < 0.02 && flags.p99() <= MS * 5
        });
    }
}

/// In front of a warm cache, a shape's only misses may be for missing rows, or it may have none.
#[test]
fn rows_are_not_taken_for_flags_when_a_flush_comes() {
    for missing_rate in [0, 1, 20] {
        let traffic = |site: &mut Site| {
            site.plan(30, 6.0, |new, _| Key { shape: 1, ..new });
            site.plan(missing_rate, 6.0, |new, _| Key::missing(new.id));
            site.begins = SECOND * 6;
            flush_of_popular_keys(site, 600)
        };
        compare(Flush::new(3).setup, traffic, |plain, ours| {
            plain.share(plain.failed) > 0.5 && ours.share(ours.failed) < 0.02
        });
    }
}

#[test]
fn scan_does_not_slow_real_misses() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 1.0);
        site.plan(300, 4.0, |new, _| Key::missing(new.id));
        site.serve_new_keys(30, 4.0)
    };
    compare(Setup::new(MS * 30), traffic, |plain, ours| ours.p99() <= plain.p99() + MS * 5);
}

/// The cap may engage when the scan begins, until a real fill has shown that the database is not crowded.
#[test]
fn scan_of_a_quiet_fleet_fails_nothing_and_soon_delays_nothing() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(200, 6.0);
        site.plan(100, 20.0, |new, _| Key::missing(new.id));
        site.serve_new_keys(2, 20.0)
    };
    for (sidecars, millis) in [(3, 30), (30, 30), (200, 30), (3, 300), (30, 300), (200, 300)] {
        let mut setup = Setup { sidecars, ..Setup::new(MS * millis) };
        (setup.client.library, setup.client.timeout) = (Library::default(), SECOND);
        compare(setup, traffic, |plain, ours| {
            ours.failed == 0 && ours.quantile(0.85) <= plain.p99() + MS * 5
        });
    }
}

/// Plans 30 s of new keys whose queries vary widely, and gives the tallies of the first ten and of the rest.
fn plan_uneven_queries(site: &mut Site, rate: u32, sidecars: usize) -> [usize; 2] {
    let [early, late] = [site.world.new_tally(), site.world.new_tally()];
    for _ in 0..rate * 30 {
        let (after, cost) = (site.dice.up_to(SECOND * 30), site.dice.log_normal(0.55));
        let visit = Visit::new([site.new_key()].into(), cost, if after < SECOND * 10 { early } else { late });
        site.world.plan(after, Act::Visit(site.dice.below(sidecars), visit));
    }
    [early, late]
}

/// Beside the quickest fill that a new fleet has seen, many seem slow, although the database is idle.
#[test]
fn scan_does_not_keep_the_cap_on_where_queries_vary_widely() {
    for (library, seeds) in [(Library::named(b"redis-rb"), 24), (Library::default(), 6)] {
        let mut setup = Setup { sidecars: 18, ..Setup::new(MS * 80) };
        (setup.client.library, setup.client.timeout) = (library, SECOND);
        let traffic = |site: &mut Site| {
            let scan = site.plan(120, 30.0, |new, _| Key::missing(new.id));
            let [early, late] = plan_uneven_queries(site, 6, setup.sidecars);
            [early, late, scan].map(|tally| site.finish(tally))
        };
        compare_on(seeds, setup, traffic, |[_, plain, _], all @ [_, ours, _]| {
            all.iter().all(|it| it.failed == 0) && ours.quantile(0.8) <= plain.quantile(0.8) + MS * 50
        });
    }
}

fn flush_of_popular_keys(site: &mut Site, rate: u32) -> Tally {
    let popularity = Popularity::new(2000, 1.0);
    let tally = site.plan(rate, 10.0, |_, dice| Key::post(popularity.draw(dice)));
    site.finish(tally)
}

/// A database with one core, whose queries take 10 ms and are killed after 1 s.
fn small_database() -> Setup {
    Setup { capacity: Capacity { cores: 1.0, timeout: SECOND }, ..Setup::new(MS * 10) }
}

/// Only one or two queries ran at once before, and afterwards hardly any comes back to show why.
#[test]
fn small_database_that_turns_slow_does_not_collapse() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(50, 3.0);
        site.world.plan(Duration::ZERO, Act::SlowDown(4.0));
        flush_of_popular_keys(site, 90)
    };
    compare(small_database(), traffic, |plain, ours| {
        plain.share(plain.failed) > 0.5 && ours.share(ours.failed) < 0.2
    });
}

/// Here even the first permits lapse, as they do in a scan. The cap has to make them longer.
#[test]
fn small_database_that_turns_slow_under_six_times_its_load_mostly_survives() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(50, 1.5);
        site.world.plan(Duration::ZERO, Act::SlowDown(4.0));
        let popularity = Popularity::new(300, 1.0);
        let tally = site.plan(150, 5.0, |_, dice| Key::post(popularity.draw(dice)));
        site.finish(tally)
    };
    let collapses = Cell::new(0);
    compare_on(16, small_database(), traffic, |plain, ours| {
        collapses.update(|count| count + u32::from(ours.share(ours.failed) > 0.5));
        plain.share(plain.failed) > 0.5 && collapses.get() <= 2
    });
}

/// Queries are killed so soon that hardly any comes back slow. The load is too high to save every read, or every run.
#[test]
fn reads_stay_queued_where_slow_queries_are_killed_at_once() {
    let mut setup = Setup { capacity: Capacity { cores: 2.0, timeout: MS * 500 }, ..Setup::new(MS * 100) };
    (setup.client.library, setup.client.timeout) = (Library::named(b"redis-rb"), SECOND);
    let traffic = |site: &mut Site| {
        site.serve_new_keys(8, 5.0);
        flush_of_popular_keys(site, 80)
    };
    let collapses = Cell::new(0);
    compare_on(24, setup, traffic, |plain, ours| {
        collapses.update(|count| count + u32::from(ours.share(ours.failed) > 0.7));
        plain.share(plain.failed) > 0.7 && collapses.get() <= 10
    });
}

/// The false alarms of a scan must not leave the fleet deaf to a real one.
#[test]
fn flush_right_after_a_scan_is_survived() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(40, 5.0);
        let scan = site.world.new_tally();
        for number in 0..1500 {
            let visit = Visit::new([Key::missing(number)].into(), 0.05, scan);
            site.world.plan(SECOND * number / 300, Act::Visit(number as usize % 3, visit));
        }
        site.plan(40, 5.0, |new, _| new);
        site.begins = SECOND * 5;
        flush_of_popular_keys(site, 400)
    };
    compare(Flush::new(3).setup, traffic, |plain, ours| {
        plain.share(plain.failed) > 0.5 && ours.share(ours.failed) < 0.1
    });
}

/// Plays 30 s of new keys on a fleet that has just started, and gives the tally of the last ten. The very first
/// query is ten times as quick as usual, which makes the others seem slow and engages the cap.
fn after_a_false_start(site: &mut Site, rate: u32, change: impl Fn(&mut Visit, &mut Dice)) -> Tally {
    let [early, late] = [site.world.new_tally(), site.world.new_tally()];
    for number in 0..rate * 30 {
        let cost = if number == 0 { 0.1 } else { site.dice.log_normal(0.5) };
        let mut visit =
            Visit::new([site.new_key()].into(), cost, if number < rate * 20 { early } else { late });
        if number > 0 {
            change(&mut visit, &mut site.dice);
        }
        site.world.plan(SECOND * number / rate, Act::Visit(0, visit));
    }
    site.finish(late)
}

/// Here one query in six takes over 2.7 times as long as the median.
#[test]
fn cap_that_a_false_start_engaged_lifts_again() {
    let setup = Setup { sidecars: 1, ..Setup::new(MS * 400) };
    compare_on(
        5,
        setup,
        |site| after_a_false_start(site, 40, |visit, _| visit.cost = visit.cost.powi(2)),
        |plain, ours| ours.failed == 0 && ours.p99() <= plain.p99() + MS * 5,
    );
}

/// The time that a worker spends in the cap's queue must not count as its query's, or the cap keeps itself on.
#[test]
fn cap_lifts_where_workers_fill_what_requests_have_missed() {
    let delegate = |visit: &mut Visit, dice: &mut Dice| {
        if dice.chance(0.9) {
            visit.on_miss = OnMiss::Delegate { worker: 0, after: MS * 150 };
        }
    };
    let setup = Setup { sidecars: 1, ..Setup::new(MS * 50) };
    compare_on(
        5,
        setup,
        |site| after_a_false_start(site, 400, delegate),
        |plain, ours| ours.failed == 0 && ours.p99() <= plain.p99() + MS * 250,
    );
}
