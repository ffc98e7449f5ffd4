//! Sites drawn at random, each run on plain Redis and behind snowshed with the same arrivals.

use std::{collections::BTreeSet, time::Duration};

use snowshed::protect::coordinator::Library;

use crate::{
    app::{Connections, Tally, Visit},
    database::Capacity,
    env::{Dice, Key, MS, SECOND},
    redis::{Command, Value},
    world::{Act, Setup, World, seeds, setting},
};

/// The first is not measured.
const INCIDENTS: u32 = 3;
/// For each incident. A large fleet gets ten more for each sidecar.
const MAX_READS: f64 = 3000.0;

/// Zipf's law.
pub struct Popularity(Vec<f64>);

impl Popularity {
    pub fn new(keys: u32, skew: f64) -> Self {
        let sums = (1..=keys).scan(0.0, |sum, rank| {
            *sum += f64::from(rank).powf(-skew);
            Some(*sum)
        });
        Self(sums.collect())
    }

    pub fn draw(&self, dice: &mut Dice) -> u32 {
        let point = dice.between(0.0, self.0[self.0.len() - 1]);
        self.0.partition_point(|sum| *sum < point) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Incident {
    Flush,
    /// A new key gets half of the reads.
    HotKey,
    /// The same, and it has no row.
    HotMissingRow,
    /// The most popular key is edited again and again.
    Edits,
    /// Queries take five times as long, and the ten most popular keys are edited.
    SlowDatabase,
}

#[derive(Debug)]
struct Site {
    setup: Setup,
    incident: Incident,
    /// From one incident to the next. Each begins after a quarter of that, and lasts for another.
    period: Duration,
    rate: f64,
    keys: u32,
    skew: f64,
    shapes: u32,
    /// Of the logarithm of a query's time.
    sigma: f64,
    /// Shares of all requests.
    new_keys: f64,
    missing_rows: f64,
    edits: f64,
}

impl Site {
    fn draw(dice: &mut Dice) -> Self {
        let slowest = SECOND.mul_f64(dice.magnitude(0.001, 5.0));
        let mut setup = Setup { sidecars: dice.magnitude(1.0, 1001.0) as usize, ..Setup::new(slowest) };
        setup.query_times[1..].fill_with(|| slowest.mul_f64(dice.magnitude(0.1, 1.0)).max(MS));
        setup.network.delay = MS.mul_f64(dice.magnitude(0.1, 0.5));
        let period = (slowest * 30).max(SECOND * 3);
        let most_reads = MAX_READS + 10.0 * setup.sidecars as f64;
        let rate = dice.magnitude(most_reads / 6.0, most_reads) / period.as_secs_f64();
        let (new_keys, missing_rows) = (dice.magnitude(0.01, 0.2), dice.pick(&[0.0, 0.0, 0.01, 0.05]));
        let edits = dice.pick(&[0.0, 0.002, 0.02]);
        let queries_at_once = rate * (new_keys + missing_rows + edits) * slowest.as_secs_f64();
        if dice.chance(0.5) {
            let cores = (queries_at_once / dice.between(0.1, 0.6)).max(2.0).ceil();
            setup.capacity = Capacity { cores, timeout: (slowest * 25).max(SECOND) };
        }
        let busy_workers = queries_at_once / setup.sidecars as f64;
        let connections = [
            Connections::Workers((dice.magnitude(4.0, 64.0) + busy_workers * 2.0) as usize),
            Connections::BlockingPool(dice.magnitude(10.0, 100.0) as usize),
            Connections::RaisingPool(dice.magnitude(20.0, 200.0) as usize),
            Connections::Shared,
        ];
        let client = &mut setup.client;
        client.connections = dice.pick(&connections);
        let names: &[&str] = match client.connections {
            Connections::Shared => &["ioredis", "lettuce", "se.redis", "unknown"],
            _ => &["redis-py", "go-redis", "jedis", "redis-client", "unknown", "unknown"],
        };
        client.library = Library::named(dice.pick(names).as_bytes());
        let default = client.library.timeout().unwrap_or(SECOND * dice.pick(&[1, 2, 5]));
        client.timeout = if dice.chance(0.25) { MS * dice.pick(&[250, 500, 1000]) } else { default };
        client.rereads = u32::from(dice.chance(0.15));
        use Incident::*;
        Self {
            setup,
            incident: dice.pick(&[Flush, Flush, HotKey, HotMissingRow, Edits, SlowDatabase]),
            period,
            rate,
            keys: dice.magnitude(10.0, 5000.0) as u32,
            skew: dice.between(0.7, 1.3),
            shapes: dice.pick(&[1, 2, 3]),
            sigma: dice.between(0.1, 0.6),
            new_keys,
            missing_rows,
            edits,
        }
    }

    fn key(&self, id: u32) -> Key {
        Key { shape: (id % self.shapes) as u8, has_row: true, id }
    }

    /// The median of the slowest shape, with a core to itself, during an incident.
    fn fill_time(&self) -> Duration {
        self.setup.query_times[0] * if self.incident == Incident::SlowDatabase { 5 } else { 1 }
    }

    fn plan_incident(&self, world: &mut World, dice: &mut Dice) {
        let (begins, sidecars) = (self.period / 4, self.setup.sidecars);
        match self.incident {
            Incident::Flush => world.plan(begins, Act::Flush(dice.below(sidecars))),
            Incident::Edits => (0..10).for_each(|_| {
                world.plan(begins + dice.up_to(begins), Act::Edit(dice.below(sidecars), self.key(0)))
            }),
            Incident::SlowDatabase => {
                world.plan(begins, Act::SlowDown(5.0));
                (0..10).for_each(|id| world.plan(begins, Act::Edit(dice.below(sidecars), self.key(id))));
                world.plan(begins * 2, Act::SlowDown(0.2));
            }
            Incident::HotKey | Incident::HotMissingRow => {}
        }
    }

    /// What happened after the first incident.
    fn run(&self, setup: Setup, seed: u64) -> Tally {
        let (mut world, dice) = (World::new(setup, seed), &mut Dice::new(!seed));
        let (popularity, mut last_key) = (Popularity::new(self.keys, self.skew), 1_000_000);
        for id in 0..self.keys {
            let value = Value { row: 0, due: setup.ttl, expires: setup.ttl };
            world.redis.execute(
                Command::Set { key: self.key(id), value, is_nx: false, fence: None },
                &mut world.env,
            );
        }
        world.env.is_traced = setup.policy.is_some() && setting("TRACE").is_some();
        let tallies = [world.new_tally(), world.new_tally()];
        for incident in 0..INCIDENTS {
            let (mut after, tally) = (Duration::ZERO, tallies[usize::from(incident > 0)]);
            self.plan_incident(&mut world, dice);
            while after < self.period {
                after += SECOND.mul_f64(-dice.between(1.0, 0.0).ln() / self.rate);
                last_key += 1;
                let is_hot = (self.period / 4..self.period / 2).contains(&after) && dice.chance(0.5);
                let (at, popular) = (dice.below(setup.sidecars), self.key(popularity.draw(dice)));
                let key = match self.incident {
                    Incident::HotKey if is_hot => Key::post(900_000 + incident),
                    Incident::HotMissingRow if is_hot => Key::missing(900_000 + incident),
                    _ if dice.chance(self.new_keys) => self.key(last_key),
                    _ if dice.chance(self.missing_rows) => Key { has_row: false, ..popular },
                    _ => popular,
                };
                let visit =
                    Visit { keys: [key].into(), cost: dice.log_normal(self.sigma), gives_up: None, tally };
                world.plan(
                    after,
                    if dice.chance(self.edits) { Act::Edit(at, popular) } else { Act::Visit(at, visit) },
                );
            }
            world.run().unwrap_or_else(|breach| panic!("SEED={seed} ends in {breach:?}"));
        }
        world.app.tallies.swap_remove(tallies[1])
    }
}

struct Comparison {
    seed: u64,
    site: Site,
    plain: Tally,
    ours: Tally,
}

impl Comparison {
    fn new(seed: u64) -> Self {
        let site = Site::draw(&mut Dice::new(seed));
        let [plain, ours] =
            [None, site.setup.policy].map(|policy| site.run(Setup { policy, ..site.setup }, seed));
        Self { seed, site, plain, ours }
    }

    fn queries(&self) -> f64 {
        self.ours.queries as f64 / self.plain.queries as f64
    }

    fn extra_failures(&self) -> f64 {
        (self.ours.failed as f64 - self.plain.failed as f64) / self.plain.times.len() as f64
    }

    fn p99(&self) -> f64 {
        self.ours.p99().div_duration_f64(self.plain.p99())
    }

    /// Whether it has more queries, more failed reads, and a p99 beyond both 10% and three fill times.
    fn losses(&self) -> [bool; 3] {
        let slowest = self.plain.p99() + (self.plain.p99() / 10).max(self.site.fill_time() * 3);
        [self.queries() > 1.0, self.extra_failures() > 0.0, self.ours.p99() > slowest]
    }

    fn loses(&self) -> bool {
        self.losses().contains(&true)
    }

    /// The first that fits.
    fn kind(&self) -> &'static str {
        let client = self.site.setup.client;
        let is_shortened = client.timeout < client.library.timeout().unwrap_or(SECOND);
        if self.plain.failed > 0 {
            "reads fail on plain Redis too"
        } else if is_shortened && client.connections == Connections::Shared {
            "shared, with a shortened timeout"
        } else if self.site.incident == Incident::HotMissingRow {
            "a new hot key with no row"
        } else {
            "any other"
        }
    }

    fn print(&self) {
        let Site { setup, incident, rate, missing_rows, edits, sigma, .. } = self.site;
        let (client, fill, cores) = (setup.client, setup.query_times[0], setup.capacity.cores);
        println!(
            "SEED={}: {incident:?}, {} sidecars, {:?}, {} with {:?} and {} rereads, {rate:.0} reads/s, \
             {missing_rows} missing, {edits} edits, {fill:.1?} fills (sigma {sigma:.1}), {cores} cores",
            self.seed,
            setup.sidecars,
            client.connections,
            client.library.name(),
            client.timeout,
            client.rereads,
        );
        println!("  plain Redis: {:?}\n  snowshed:    {:?}", self.plain, self.ours);
    }
}

fn print_distribution(name: &str, all: &[Comparison], measure: impl Fn(&Comparison) -> f64) {
    let mut values: Vec<_> = all.iter().map(measure).collect();
    values.sort_by(f64::total_cmp);
    let row =
        [0, 1, 10, 50, 90, 99, 100].map(|share| format!("{:8.2}", values[(values.len() - 1) * share / 100]));
    println!("{name:34}{}", row.concat());
}

#[test]
#[ignore = "it takes minutes without optimisation: run `make simulate`"]
fn random_sites_do_no_worse_than_plain_redis() {
    let all: Vec<_> = seeds(500).into_iter().map(Comparison::new).collect();
    println!();
    println!(
        "{:34}{}",
        "",
        ["best", "1%", "10%", "median", "90%", "99%", "worst"].map(|it| format!("{it:>8}")).concat()
    );
    print_distribution("queries, over plain Redis's", &all, Comparison::queries);
    print_distribution("failed reads, points more", &all, |it| it.extra_failures() * 100.0);
    print_distribution("p99, over plain Redis's", &all, Comparison::p99);
    let mut losers: Vec<_> = all.iter().filter(|it| it.loses()).collect();
    let [queries, failures, p99] = [0, 1, 2].map(|at| losers.iter().filter(|it| it.losses()[at]).count());
    println!(
        "\n{} of {} sites do no worse. {queries} make more queries, {failures} fail more reads, {p99} are slower.\n",
        all.len() - losers.len(),
        all.len()
    );
    for kind in all.iter().map(Comparison::kind).collect::<BTreeSet<_>>() {
        let sites = all.iter().filter(|it| it.kind() == kind);
        println!("{kind:34}{:4} of {:4} lose", sites.clone().filter(|it| it.loses()).count(), sites.count());
    }
    println!();
    let harm = |it: &Comparison| it.queries().max(it.p99()) + it.extra_failures() * 100.0;
    losers.sort_by(|a, b| harm(b).total_cmp(&harm(a)));
    losers.iter().take(setting("WORST").unwrap_or(10) as usize).for_each(|loser| loser.print());
    // docs/drill.md has the share of the default seeds.
    assert!(all.len() < 500 || losers.len() * 100 <= all.len() * 12, "more sites lose than the docs say");
}
