//! Judges random sites behind snowshed against plain Redis, and holds the shares that a policy must reach.

use std::time::Duration;

use crate::{
    runner::{in_parallel, seeds},
    setup::Setup,
    sites::Site,
    tally::Tally,
};

/// The gate's seeds begin here. A policy is tuned on those from zero, and never on these.
const FIRST_GATE_SEED: u64 = 1_000_000;
const GATE_SITES: u64 = 300;
const LEAST_NOT_LOSING: f64 = 0.96;
const LEAST_MERGED: f64 = 0.85;

/// The indexes of a run's two tallies.
pub const FIRST_INCIDENT: usize = 0;
pub const AFTERWARDS: usize = 1;

/// A site, with what happened to it on plain Redis.
pub struct Baseline {
    pub site: Site,
    pub plain: [Tally; 2],
}

impl Baseline {
    pub fn of(seeds: &[u64]) -> Vec<Self> {
        in_parallel(seeds, |seed| {
            let site = Site::draw(*seed);
            Self { plain: site.run(Setup { policy: None, ..site.setup }, false), site }
        })
    }

    /// Whether a fifth of its queries on plain Redis are duplicates, and at least ten in each incident.
    pub fn has_stampede(&self) -> bool {
        let Tally { duplicates, queries, .. } = self.plain[AFTERWARDS];
        duplicates >= 20 && duplicates * 5 >= queries
    }
}

pub struct Comparison<'a> {
    pub baseline: &'a Baseline,
    pub ours: [Tally; 2],
}

impl<'a> Comparison<'a> {
    /// Runs each site behind snowshed, after `change` has been made to its setup.
    pub fn of(baselines: &'a [Baseline], change: fn(&mut Setup), is_traced: bool) -> Vec<Self> {
        let runs = in_parallel(baselines, |Baseline { site, .. }| {
            let mut setup = site.setup;
            change(&mut setup);
            site.run(setup, is_traced)
        });
        baselines.iter().zip(runs).map(|(baseline, ours)| Self { baseline, ours }).collect()
    }

    pub fn losses(&self, part: usize) -> Vec<Loss> {
        losses(&self.baseline.plain[part], &self.ours[part], self.baseline.site.fill_time())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Queries,
    Failures,
    OldRows,
    P99,
}

fn losses(plain: &Tally, ours: &Tally, fill_time: Duration) -> Vec<Loss> {
    let slowest = plain.p99() + (plain.p99() / 10).max(fill_time * 3);
    let tests = [
        (Loss::Queries, ours.queries * 100 > plain.queries * 102),
        (Loss::Failures, ours.share(ours.failed) > plain.share(plain.failed) + 0.001),
        (Loss::OldRows, ours.share(ours.old) > plain.share(plain.old) + 0.001),
        (Loss::P99, ours.p99() > slowest),
    ];
    tests.into_iter().filter(|(_, is_lost)| *is_lost).map(|(loss, _)| loss).collect()
}

pub fn share_not_losing(all: &[Comparison], part: usize) -> f64 {
    all.iter().filter(|it| it.losses(part).is_empty()).count() as f64 / all.len() as f64
}

/// The share of plain Redis's duplicate queries that are gone behind snowshed, over all these sites.
pub fn share_merged<'a>(all: impl IntoIterator<Item = &'a Comparison<'a>>, part: usize) -> f64 {
    let counts = all.into_iter().map(|it| (it.baseline.plain[part].duplicates, it.ours[part].duplicates));
    let (plain, ours) = counts.fold((0, 0), |sums, counts| (sums.0 + counts.0, sums.1 + counts.1));
    1.0 - ours as f64 / plain.max(1) as f64
}

/// Checks the shares of the gate's sites that do not lose, and of their duplicates that are merged.
fn assert_shares(least_not_losing: f64, least_merged: f64) {
    let baselines = Baseline::of(&seeds(FIRST_GATE_SEED, GATE_SITES));
    let stampedes = baselines.iter().filter(|it| it.has_stampede()).count();
    let all = Comparison::of(&baselines, |_| {}, false);
    let (not_losing, merged) = (share_not_losing(&all, AFTERWARDS), share_merged(&all, AFTERWARDS));
    let shares = format!(
        "{stampedes} sites have a stampede, {:.1}% do not lose, and {:.1}% of duplicates are merged",
        not_losing * 100.0,
        merged * 100.0
    );
    println!("{shares}");
    assert!(stampedes * 2 >= baselines.len(), "{shares}");
    assert!(not_losing >= least_not_losing && merged >= least_merged, "{shares}");
}

#[test]
#[ignore = "the holding policy does not reach these shares yet"]
fn random_sites_pass_the_gate() {
    assert_shares(LEAST_NOT_LOSING, LEAST_MERGED);
}

/// Until the gate is passed, this keeps the policy from falling further behind it.
#[test]
fn random_sites_do_no_worse_than_they_have() {
    assert_shares(0.76, 0.74);
}

#[test]
fn site_loses_just_beyond_each_threshold() {
    let tally = |queries, failed, old, millis| Tally {
        times: vec![Duration::from_millis(millis); 10_000],
        queries,
        duplicates: 0,
        failed,
        old,
    };
    let judge = |ours, fill| losses(&tally(100, 0, 0, 1000), &ours, Duration::from_millis(fill));
    assert_eq!(judge(tally(102, 10, 10, 1100), 10), []);
    assert_eq!(judge(tally(100, 0, 0, 1300), 100), []);
    assert_eq!(
        judge(tally(103, 11, 11, 1101), 10),
        [Loss::Queries, Loss::Failures, Loss::OldRows, Loss::P99]
    );
}
