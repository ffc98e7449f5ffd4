//! What `make simulate` prints: the random sites, the ablations, and the load that a flush leaves standing.

use std::collections::BTreeMap;

use snowshed::protect::coordinator::Library;

use crate::{
    ablations::{ABLATIONS, Variant},
    flush::Flush,
    gate::{AFTERWARDS, Baseline, Comparison, FIRST_INCIDENT, Loss, share_merged, share_not_losing},
    runner::{in_parallel, seeds, setting},
    setup::SECOND,
};

const TUNING_SITES: u64 = 500;

const FLEETS: [usize; 5] = [1, 3, 30, 200, 1000];
const FLUSHES: &[Variant<Flush>] = &[
    ("plain Redis", |flush| flush.setup.policy = None),
    ("snowshed", |_| {}),
    ("just started", |flush| flush.has_learned = false),
    ("unknown library", |flush| flush.setup.client.library = Library::default()),
    ("unknown library, 1 s timeout", |flush| {
        (flush.setup.client.library, flush.setup.client.timeout) = (Library::default(), SECOND)
    }),
];

fn print_shares(name: &str, all: &[Comparison]) {
    let shares =
        [AFTERWARDS, FIRST_INCIDENT].map(|part| [share_not_losing(all, part), share_merged(all, part)]);
    let shares: String =
        shares.as_flattened().iter().map(|share| format!("{:11.1}%", share * 100.0)).collect();
    let losers = [Loss::Queries, Loss::Failures, Loss::OldRows, Loss::P99]
        .map(|loss| format!("{:9}", all.iter().filter(|it| it.losses(AFTERWARDS).contains(&loss)).count()));
    println!("{name:32}{shares}{}", losers.concat());
}

fn print_heading() {
    println!(
        "\n{:32}{:>24}{:>24}{:>36}",
        "", "after the first", "first incident", "sites that lose afterwards by"
    );
    let shares = format!("{:>12}{:>12}", "do not lose", "merged");
    println!("{:32}{shares}{shares}  queries failures old rows      p99", "");
}

fn print_loser(it: &Comparison) {
    let (site, plain, ours) = (&it.baseline.site, &it.baseline.plain[AFTERWARDS], &it.ours[AFTERWARDS]);
    let describe = |loss| match loss {
        Loss::Queries => format!("queries {} > {}", ours.queries, plain.queries),
        Loss::Failures => format!("failed {} > {}", ours.failed, plain.failed),
        Loss::OldRows => format!("old {} > {}", ours.old, plain.old),
        Loss::P99 => format!("p99 {:.0?} > {:.0?}", ours.p99(), plain.p99()),
    };
    let why: Vec<_> = it.losses(AFTERWARDS).into_iter().map(describe).collect();
    let (seed, sidecars, fill, traits) =
        (site.seed, site.setup.sidecars, site.fill_time(), site.traits().join(" "));
    println!("SEED={seed}: {} | {sidecars} sidecars, {fill:.0?} fills | {traits}", why.join(", "));
}

fn print_traits(all: &[Comparison]) {
    let mut by_trait = BTreeMap::<_, Vec<_>>::new();
    for it in all {
        it.baseline.site.traits().into_iter().for_each(|name| by_trait.entry(name).or_default().push(it));
    }
    println!("\n{:32}{:>8}{:>8}{:>9}", "trait", "sites", "lose", "merged");
    for (name, sites) in by_trait {
        let losers = sites.iter().filter(|it| !it.losses(AFTERWARDS).is_empty()).count();
        let merged = share_merged(sites.iter().copied(), AFTERWARDS) * 100.0;
        println!("{name:32}{:8}{losers:8}{merged:8.0}%", sites.len());
    }
}

#[test]
#[ignore = "`make simulate` runs it"]
fn sites() {
    let baselines = Baseline::of(&seeds(0, TUNING_SITES));
    let all = Comparison::of(&baselines, |_| {}, setting("TRACE").is_some());
    println!();
    if std::env::var_os("SEED").is_some() {
        for Comparison { baseline: Baseline { site, plain }, ours } in &all {
            println!("{site:?}");
            for (part, name) in [(FIRST_INCIDENT, "first incident"), (AFTERWARDS, "afterwards")] {
                println!("{name}\n  plain Redis: {:?}\n  snowshed:    {:?}", plain[part], ours[part]);
            }
        }
    } else {
        print_traits(&all);
        println!();
    }
    all.iter().filter(|it| !it.losses(AFTERWARDS).is_empty()).for_each(print_loser);
    let stampedes = baselines.iter().filter(|it| it.has_stampede()).count();
    println!("\n{stampedes} of {} sites have a stampede.", all.len());
    print_heading();
    print_shares("snowshed", &all);
}

#[test]
#[ignore = "`make simulate` runs it"]
fn ablations() {
    let baselines = Baseline::of(&seeds(0, TUNING_SITES));
    print_heading();
    print_shares("snowshed", &Comparison::of(&baselines, |_| {}, false));
    for (name, change) in ABLATIONS {
        print_shares(name, &Comparison::of(&baselines, *change, false));
    }
}

#[test]
#[ignore = "`make simulate` runs it"]
fn flushes() {
    println!("\nThe most reads a second that survive a flush, by the number of sidecars:");
    println!("{:32}{}", "", FLEETS.map(|sidecars| format!("{sidecars:8}")).concat());
    for (name, change) in FLUSHES {
        let loads = in_parallel(&FLEETS, |sidecars| {
            let mut flush = Flush::new(*sidecars);
            change(&mut flush);
            format!("{:8}", flush.highest_load(0))
        });
        println!("{name:32}{}", loads.concat());
    }
}
