//! Crowds on one key, and the clients that make holding them hard, under a bare rule.

use std::time::Duration;

use snowshed::protect::coordinator::Library;

use crate::{
    keys::Key,
    message::Act,
    setup::{Connections, FENCED_LEASE, LOOPBACK, MS, SECOND, Setup},
    stage::{Site, compare, one_sidecar},
    tally::Tally,
};

fn slow_report(site: &mut Site) -> Tally {
    site.serve_new_keys(10, 0.6);
    site.serve(100, 2.5, Key::post(1))
}

#[test]
fn slow_query_runs_once() {
    compare(Setup::new(SECOND * 2), slow_report, |plain, ours| {
        ours.queries <= 2 && ours.failed == 0 && ours.p99() <= plain.p99() + MS * 50
    });
}

#[test]
fn unknown_library_is_never_timed_out_or_slowed() {
    let mut setup = Setup::new(SECOND * 2);
    (setup.client.library, setup.client.timeout) = (Library::default(), SECOND);
    compare(setup, slow_report, |plain, ours| {
        ours.failed == 0 && ours.queries * 100 <= plain.queries * 85 && ours.p99() <= plain.p99() + MS * 100
    });
}

#[test]
fn short_timeout_is_learned_from_one_error_on_each_sidecar() {
    let mut setup = Setup::new(SECOND * 2);
    setup.client.timeout = SECOND;
    compare(
        setup,
        |site| [slow_report(site), site.serve(100, 2.5, Key::post(2))],
        |[_, plain], [first, ours]| {
            first.failed + ours.failed <= 3
                && ours.queries <= plain.queries
                && ours.p99() <= plain.p99() + MS * 100
        },
    );
}

/// Readers who could not wait go on writing after the first fill, while a later reader reloads the row.
#[test]
fn stragglers_do_not_make_a_slow_query_seem_quick() {
    let mut setup = Setup::new(SECOND * 2);
    setup.client.timeout = SECOND;
    let traffic = |site: &mut Site| (slow_report(site), site.world.shortest_fill_time());
    compare(setup, traffic, |_, (_, learned)| *learned > Some(MS * 1650));
}

#[test]
fn timeout_that_is_shortened_after_long_holds_is_learned_too() {
    let traffic = |site: &mut Site| {
        slow_report(site);
        site.world.app.setup.client.timeout = MS * 500;
        [2, 3].map(|id| site.serve(100, 2.5, Key::post(id)))
    };
    compare(Setup::new(SECOND * 2), traffic, |_, [first, next]| first.failed <= 9 && next.failed == 0);
}

#[test]
fn database_that_turns_slow_is_still_protected() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 1.0);
        site.world.plan(Duration::ZERO, Act::SlowDown(2000.0 / 30.0));
        let tally = site.plan(150, 2.5, |_, dice| Key::post(dice.below(3) as u32));
        site.finish(tally)
    };
    compare(Setup::new(MS * 30), traffic, |plain, ours| {
        ours.queries * 10 <= plain.queries && ours.failed == 0 && ours.p99() <= plain.p99() + MS * 450
    });
}

#[test]
fn hot_missing_row_is_not_stalled() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 1.0);
        site.plan(30, 4.0, |new, _| new);
        site.serve(60, 4.0, Key::missing(1))
    };
    compare(Setup::new(MS * 30), traffic, |plain, ours| {
        ours.p99() <= plain.p99() + MS * 150 && ours.quantile(0.5) <= plain.quantile(0.5) + MS * 2
    });
}

#[test]
fn missing_rows_on_a_quiet_site_stall_once_at_most() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 0.5);
        site.crowds(500, 0.01, Key::missing)
    };
    compare(Setup { sidecars: 1, ..Setup::new(MS * 20) }, traffic, |[_, plain], [first, ours]| {
        first.p99() <= MS * 900 && ours.p99() <= plain.p99() + MS * 80
    });
}

#[test]
fn slow_query_is_merged_after_a_missing_row() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 1.0);
        site.serve(1000, 0.002, Key::missing(1));
        site.world.plan(Duration::ZERO, Act::SlowDown(3.5));
        site.serve(4000, 0.01, Key::post(1))
    };
    compare(one_sidecar(MS * 30, Connections::Workers(50)), traffic, |_, ours| ours.queries <= 4);
}

/// WordPress reads a missing image's key several times for each page, and Celery polls for a result.
#[test]
fn caller_is_not_held_behind_itself() {
    for rereads in [2, 12] {
        let mut setup = one_sidecar(MS, Connections::Workers(1));
        setup.client.rereads = rereads;
        let traffic = |site: &mut Site| {
            site.serve_new_keys(10, 0.5);
            site.serve(10, 0.1, Key::missing(1));
            let tally = site.plan(10, 1.0, |new, dice| Key::missing(dice.pick(&[1, new.id])));
            site.finish(tally)
        };
        compare(setup, traffic, |plain, ours| ours.p99() <= plain.p99() + MS * 5);
    }
}

/// dogpile.cache reads a key again once it has its own lock.
#[test]
fn filler_that_reads_again_is_not_taken_for_a_full_pool() {
    let pool = Connections::RaisingPool(100);
    for (fill, lag, connections) in [(5, 0, Connections::Workers(50)), (100, 0, pool), (100, 10, pool)] {
        let mut setup = one_sidecar(MS * fill, connections);
        (setup.client.rereads, setup.client.lag) = (1, LOOPBACK + MS * lag);
        compare(setup, |site| site.crowds(10_000, 0.005, Key::post), |_, [_, ours]| ours.queries == 1);
    }
}

/// A pool's next caller can be taken for a second look, which must not leave real second looks held for good.
#[test]
fn second_look_that_was_held_by_mistake_is_not_held_again() {
    let traffic = |site: &mut Site| {
        site.serve(100, 0.1, Key::post(1));
        site.world.app.setup.client.rereads = 1;
        [0; 2].map(|_| {
            site.plan(100, 2.0, |_, _| Key::post(1));
            site.serve_new_keys(5, 2.0)
        })
    };
    compare(one_sidecar(MS * 100, Connections::Shared), traffic, |[_, plain], [_, ours]| {
        ours.p99() <= plain.p99() + MS * 2
    });
}

/// If such a caller found the first fill on its second look, its reload would seem wasted, and holds would pause.
#[test]
fn callers_that_read_twice_are_merged_in_every_crowd() {
    let mut setup = one_sidecar(MS * 100, Connections::Workers(50));
    setup.client.rereads = 1;
    let traffic = |site: &mut Site| {
        [1, 2, 3].map(|id| {
            site.world.plan(SECOND * 3, Act::Edit(0, Key::post(0)));
            site.serve(400, 0.1, Key::post(id)).queries
        })
    };
    compare(setup, traffic, |_, ours| *ours == [2; 3]);
}

#[test]
fn dead_links_do_not_tie_up_a_few_workers() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(20, 1.0);
        site.serve(1, 1.0, Key::post(1));
        [4.0, 10.0].map(|seconds| {
            site.plan(30, seconds, |_, dice| Key::missing(dice.below(5) as u32));
            site.serve(50, seconds, Key::post(1))
        })
    };
    compare(one_sidecar(MS * 30, Connections::Workers(4)), traffic, |[_, plain], [_, ours]| {
        ours.p99() <= plain.p99() + MS * 5
    });
}

#[test]
fn slow_fills_through_a_pool_are_merged() {
    compare(
        Setup::new(MS * 1200),
        |site| site.crowds(100, 0.4, Key::post),
        |[_, plain], [_, ours]| ours.queries <= 2 && ours.p99() <= plain.p99() + MS * 50,
    );
}

#[test]
fn one_slow_fill_switches_nothing_off() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(100, 1.0);
        site.world.plan(Duration::ZERO, Act::SlowDown(100.0));
        site.serve(100, 0.2, Key::post(10));
        site.world.plan(Duration::ZERO, Act::SlowDown(0.01));
        site.crowds(1000, 0.02, Key::post)
    };
    compare(Setup::new(MS * 30), traffic, |_, [first, ours]| first.queries <= 2 && ours.queries <= 2);
}

/// With a shape that is known or new, crowds that come at once or one by one, and a machine that is busy.
fn stalls_once_at_most(mut setup: Setup) {
    for (is_known, rate, lag) in
        [(true, 1000, 0), (false, 250, 0), (false, 5000, 0), (false, 1000, 3), (false, 250, 12)]
    {
        setup.client.lag = LOOPBACK + MS * lag;
        let traffic = |site: &mut Site| {
            if is_known {
                site.serve_new_keys(10, 0.5);
            }
            [0; 5].map(|_| {
                site.world.plan(SECOND * 2, Act::Edit(0, Key::post(1)));
                site.world.run().unwrap();
                site.serve(rate, 50.0 / f64::from(rate), Key::post(1))
            })
        };
        compare(setup, traffic, |plain, ours| {
            let is_no_worse = |(plain, ours): (&Tally, &Tally)| {
                ours.failed <= plain.failed && ours.p99() <= plain.p99() + MS * 60
            };
            plain.iter().zip(ours).skip(1).all(is_no_worse)
        });
    }
}

#[test]
fn small_blocking_pool_stalls_once_at_most() {
    stalls_once_at_most(one_sidecar(MS * 150, Connections::BlockingPool(10)));
}

#[test]
fn small_blocking_pool_with_a_short_timeout_stalls_once_at_most() {
    let mut setup = one_sidecar(MS * 100, Connections::BlockingPool(10));
    setup.client.timeout = SECOND;
    stalls_once_at_most(setup);
}

#[test]
fn small_raising_pool_fails_once_at_most() {
    stalls_once_at_most(one_sidecar(MS * 300, Connections::RaisingPool(20)));
}

#[test]
fn small_raising_pool_with_a_short_timeout_fails_once_at_most() {
    let mut setup = one_sidecar(MS * 150, Connections::RaisingPool(20));
    setup.client.timeout = MS * 500;
    stalls_once_at_most(setup);
}

/// The probe needs a connection for its write too, and the callers that queue for the pool would take each.
#[test]
fn first_stall_of_a_full_pool_ends_with_its_first_probe() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(30, 1.0);
        site.serve(5000, 0.02, Key::post(1))
    };
    compare(one_sidecar(MS * 20, Connections::BlockingPool(10)), traffic, |plain, ours| {
        ours.p99() <= plain.p99() + MS * 60
    });
}

#[test]
fn blocking_client_in_an_event_loop_freezes_once_at_most() {
    stalls_once_at_most(one_sidecar(MS * 150, Connections::BlockingPool(1)));
}

#[test]
fn shared_connection_is_not_stalled_for_a_fill_that_outlasts_the_stall() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(10, 0.5);
        site.serve(1, 1.0, Key::post(1));
        site.plan(200, 0.05, |_, _| Key::post(2));
        site.serve(100, 1.0, Key::post(1))
    };
    compare(one_sidecar(MS * 350, Connections::Shared), traffic, |plain, ours| {
        ours.p99() <= plain.p99() + MS * 5
    });
}

#[test]
fn hot_key_heals_after_an_edit_that_names_no_key() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(10, 0.6);
        site.world.plan(MS * 100, Act::Purge(0, [Key::post(1)].into()));
        let tally = site.serve(100, 1.5, Key::post(1));
        (tally, site.world.redis.value(Key::post(1), site.world.env.now).map(|value| value.row))
    };
    compare(Setup::new(MS * 300), traffic, |_, (ours, row)| ours.queries <= 2 && *row == Some(1));
}

fn edited_while_read(site: &mut Site) -> Tally {
    site.serve_new_keys(30, 0.5);
    let mut after = Duration::ZERO;
    for _ in 0..30 {
        after += SECOND.mul_f64(site.dice.between(0.03, 0.35));
        site.world.plan(after, Act::Edit(site.dice.below(3), Key::post(1)));
    }
    site.serve(200, 6.0, Key::post(1))
}

#[test]
fn deletes_do_not_switch_protection_off() {
    compare(Setup::new(MS * 100), edited_while_read, |plain, ours| {
        ours.queries <= 65 && ours.old <= plain.old.max(250) && ours.p99() <= MS * 300
    });
}

#[test]
fn fenced_site_never_reads_an_old_row() {
    let mut setup = Setup::new(MS * 100);
    setup.policy.iter_mut().for_each(|policy| policy.fence = true);
    compare(setup, edited_while_read, |_, ours| {
        ours.queries <= 75 && ours.old == 0 && ours.p99() <= MS * 450
    });
}

/// No fill is stored for one lease after the change, unless every nil has been answered sooner.
#[test]
fn fenced_key_that_is_edited_during_a_slow_fill_is_cached_again() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(20, 0.5);
        site.world.plan(Duration::ZERO, Act::SlowDown(20.0));
        site.world.plan(MS * 300, Act::Edit(0, Key::post(1)));
        site.serve(100, 20.0, Key::post(1))
    };
    let mut setup = one_sidecar(MS * 50, Connections::BlockingPool(1000));
    setup.policy.iter_mut().for_each(|policy| policy.fence = true);
    compare(setup, traffic, |plain, ours| {
        ours.old == 0 && ours.queries <= plain.queries + 100 * FENCED_LEASE.as_secs() as usize
    });
    setup.client.library = Library::default();
    compare(setup, traffic, |plain, ours| ours.old == 0 && ours.p99() <= plain.p99() + MS * 500);
}

/// One key that turns slow looks like a missing row, so a few of its readers wait and then query.
#[test]
fn lone_slow_key_in_a_large_fleet_costs_a_few_queries() {
    let traffic = |site: &mut Site| {
        site.serve_new_keys(100, 3.0);
        site.world.plan(Duration::ZERO, Act::SlowDown(10.0));
        site.serve(500, 0.3, Key::post(1))
    };
    compare(Setup { sidecars: 200, ..Setup::new(MS * 30) }, traffic, |plain, ours| {
        ours.queries <= 8 && ours.p99() <= plain.p99() + MS * 300
    });
}
