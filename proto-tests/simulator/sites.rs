//! Draws a site at random, and plays its traffic. docs/drill.md describes the distributions.

use std::time::Duration;

use snowshed::protect::coordinator::Library;

use crate::{
    dice::{Dice, Popularity},
    expiry::Expiry,
    keys::{Key, Keys, Value},
    message::{Act, OnMiss, Visit},
    setup::{Capacity, Client, Connections, LOOPBACK, MS, SECOND, Setup, Storage},
    tally::Tally,
    world::World,
};

const INCIDENTS: u32 = 3;
/// The rows whose ids leave the same remainder by this share a tag.
const TAGS: u32 = 20;
/// How many times as long queries take while the database is slow.
const SLOWDOWN: u32 = 5;

/// What goes wrong, once in each period. A crowd of readers comes with all but `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incident {
    None,
    Flush,
    /// The most popular key reaches the end of its TTL.
    Expiry,
    NewHotKey,
    HotMissingRow,
    /// The most popular row is changed five times.
    Edits,
    /// The tag of the most popular row is purged.
    Purge,
    /// Queries slow down for a quarter of the period, and the ten most popular rows are changed.
    SlowDatabase,
}

/// How the application tells the cache that a row has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Invalidation {
    Delete,
    WriteThrough,
    PurgeByTag,
}

/// The share of a site's requests that are of each kind. Most sites have only a few of the kinds.
#[derive(Debug)]
struct Mix {
    new_keys: f64,
    missing_rows: f64,
    changes: f64,
    mgets: f64,
    pipelines: f64,
    pollers: f64,
    flags: f64,
    scanner: f64,
    delegated: f64,
    cancelled: f64,
}

#[derive(Debug)]
pub struct Site {
    pub seed: u64,
    pub setup: Setup,
    incident: Incident,
    /// How many more readers want the incident's key, over three fill times.
    crowd: u32,
    /// The time from one incident to the next. Each begins after a quarter of it.
    period: Duration,
    /// The number of ordinary requests in a period.
    requests: u32,
    keys: u32,
    skew: f64,
    shapes: u32,
    /// The standard deviation of the logarithm of a query's time.
    sigma: f64,
    invalidation: Invalidation,
    mix: Mix,
}

fn draw_client(busy_workers: f64, dice: &mut Dice) -> Client {
    let pool =
        if dice.chance(0.15) { dice.magnitude(2.0, 10.0) } else { dice.magnitude(10.0, 200.0) } as usize;
    let workers = Connections::Workers((dice.magnitude(4.0, 64.0) + busy_workers * 2.0) as usize);
    let connections = dice.pick(&[
        workers,
        workers,
        Connections::BlockingPool(pool),
        Connections::RaisingPool(pool),
        Connections::Shared,
    ]);
    let names: &[&str] = match connections {
        Connections::Shared => &["ioredis", "lettuce", "se.redis", "unknown"],
        _ => &["redis-py", "go-redis", "jedis", "redis-client", "unknown", "unknown"],
    };
    let library = Library::named(dice.pick(names).as_bytes());
    let default = library.timeout().unwrap_or(SECOND * dice.pick(&[1, 2, 5]));
    let timeout = if dice.chance(0.2) { default.min(MS * dice.pick(&[250, 500, 1000])) } else { default };
    let (rereads, fills_with_nx) = (u32::from(dice.chance(0.2)), dice.chance(0.25));
    Client { connections, library, timeout, rereads, fills_with_nx, lag: LOOPBACK }
}

impl Mix {
    fn draw(dice: &mut Dice) -> Self {
        let new_keys = (0.025 * dice.log_normal(1.5)).min(0.4);
        let mut some =
            |sites, least, most| if dice.chance(sites) { dice.magnitude(least, most) } else { 0.0 };
        Self {
            new_keys,
            missing_rows: some(0.4, 0.002, 0.05),
            changes: some(0.7, 0.001, 0.03),
            mgets: some(0.3, 0.05, 0.5),
            pipelines: some(0.2, 0.05, 0.5),
            pollers: some(0.15, 0.002, 0.01),
            flags: some(0.15, 0.02, 0.3),
            scanner: some(0.1, 0.05, 0.3),
            delegated: some(0.1, 0.1, 1.0),
            cancelled: some(0.25, 0.002, 0.03),
        }
    }
}

impl Site {
    pub fn draw(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let slowest = SECOND.mul_f64(dice.magnitude(0.003, 3.0));
        let sidecars =
            if dice.chance(0.85) { dice.magnitude(1.0, 31.0) } else { dice.magnitude(31.0, 1001.0) };
        let mut setup = Setup { sidecars: sidecars as usize, ..Setup::new(slowest) };
        setup.query_times[1..].fill_with(|| slowest.mul_f64(dice.magnitude(0.1, 1.0)).max(MS));
        setup.network.delay = MS.mul_f64(dice.magnitude(0.1, 0.5));
        setup.storage = if dice.chance(0.8) {
            Storage::String
        } else {
            dice.pick(&[Storage::Hash, Storage::Hash, Storage::Field])
        };
        let ttl = if dice.chance(0.3) { dice.magnitude(20.0, 600.0) } else { dice.magnitude(3600.0, 8e6) };
        setup.ttl = SECOND.mul_f64(if setup.storage == Storage::Field { 1e9 } else { ttl }).max(slowest * 20);
        let (period, requests) = ((slowest * 30).max(SECOND * 5), dice.magnitude(500.0, 1500.0) + sidecars);
        let mix = Mix::draw(dice);
        let misses = requests * (mix.new_keys + mix.missing_rows + mix.changes + mix.scanner);
        let queries_at_once = misses * slowest.div_duration_f64(period);
        if dice.chance(0.5) {
            let cores = (queries_at_once / dice.between(0.1, 0.6)).max(dice.magnitude(2.0, 16.0)).ceil();
            setup.capacity = Capacity { cores, timeout: (slowest * 25).max(SECOND) };
        }
        setup.client = draw_client(queries_at_once / sidecars, dice);
        if setup.sidecars > 1 && dice.chance(0.3) {
            setup.other_clients = [1.0, 0.5]
                .map(|odds| dice.chance(odds).then(|| draw_client(queries_at_once / sidecars, dice)));
        }
        use {Incident::*, Invalidation::*};
        let incident = dice.pick(&[
            None,
            None,
            Flush,
            Flush,
            Expiry,
            Expiry,
            NewHotKey,
            NewHotKey,
            HotMissingRow,
            Edits,
            Purge,
            SlowDatabase,
        ]);
        Self {
            seed,
            incident: if incident == Expiry && setup.storage == Storage::Field {
                NewHotKey
            } else {
                incident
            },
            setup,
            crowd: dice.magnitude(75.0, 750.0) as u32,
            period,
            requests: requests as u32,
            keys: dice.magnitude(20.0, 3000.0) as u32,
            skew: (1.28 * dice.log_normal(0.3)).clamp(0.6, 2.7),
            shapes: dice.pick(&[1, 2, 3]),
            sigma: dice.between(0.1, 0.6),
            invalidation: dice.pick(&[Delete, Delete, Delete, WriteThrough, PurgeByTag]),
            mix,
        }
    }

    /// The median query of the slowest shape during an incident, with a core to itself.
    pub fn fill_time(&self) -> Duration {
        self.setup.query_times[0] * if self.incident == Incident::SlowDatabase { SLOWDOWN } else { 1 }
    }

    /// The names of what sets the site apart, by which its losses are counted.
    pub fn traits(&self) -> Vec<String> {
        let Self { setup, mix, .. } = self;
        let clients: Vec<_> = (0..setup.sidecars.min(3)).map(|instance| setup.client_of(instance)).collect();
        let any = |is_so: fn(&Client) -> bool| clients.iter().any(is_so);
        let traits = [
            ("workers", any(|it| matches!(it.connections, Connections::Workers(_)))),
            ("blocking-pool", any(|it| matches!(it.connections, Connections::BlockingPool(_)))),
            ("raising-pool", any(|it| matches!(it.connections, Connections::RaisingPool(_)))),
            (
                "small-pool",
                any(|it| {
                    matches!(it.connections, Connections::BlockingPool(..10) | Connections::RaisingPool(..10))
                }),
            ),
            ("shared-connection", any(|it| it.connections == Connections::Shared)),
            ("unknown-library", any(|it| it.library.timeout().is_none())),
            ("short-timeout", any(|it| it.timeout < it.library.timeout().unwrap_or(SECOND))),
            ("reads-twice", any(|it| it.rereads > 0)),
            ("set-nx", any(|it| it.fills_with_nx)),
            ("mixed-clients", setup.other_clients[0].is_some()),
            ("large-fleet", setup.sidecars > 30),
            ("small-database", setup.capacity.cores.is_finite()),
            ("slow-fills", self.fill_time() > MS * 500),
            ("short-ttl", setup.ttl < self.period * 10),
            ("hashes", setup.storage != Storage::String),
            ("write-through", self.invalidation == Invalidation::WriteThrough),
            ("tags", self.invalidation == Invalidation::PurgeByTag),
            ("changes", mix.changes > 0.0),
            ("missing-rows", mix.missing_rows > 0.0),
            ("mgets", mix.mgets > 0.0),
            ("pipelines", mix.pipelines > 0.0),
            ("pollers", mix.pollers > 0.0),
            ("flags", mix.flags > 0.0),
            ("scanner", mix.scanner > 0.0),
            ("worker-fills", mix.delegated > 0.0),
            ("cancels", mix.cancelled > 0.0),
        ];
        let traits = traits.into_iter().filter(|(_, is_so)| *is_so).map(|(name, _)| name.to_owned());
        [format!("incident:{:?}", self.incident)].into_iter().chain(traits).collect()
    }

    /// Plays the same arrivals whatever the `setup`, and gives the tallies of the first incident and the rest.
    pub fn run(&self, setup: Setup, is_traced: bool) -> [Tally; 2] {
        let mut traffic = Traffic {
            site: self,
            world: World::new(setup, self.seed),
            dice: Dice::new(!self.seed),
            popularity: Popularity::new(self.keys, self.skew),
            last_id: 1_000_000,
            tally: 0,
        };
        traffic.world.env.is_traced = is_traced;
        traffic.warm_up(&Expiry::new(&setup));
        let tallies = [traffic.world.new_tally(), traffic.world.new_tally()];
        for incident in 0..INCIDENTS {
            traffic.tally = tallies[usize::from(incident > 0)];
            traffic.plan_incident();
            (0..self.requests).for_each(|_| traffic.plan_request());
            traffic.world.run().unwrap_or_else(|breach| panic!("SEED={} ends in {breach:?}", self.seed));
        }
        tallies.map(|tally| std::mem::take(&mut traffic.world.app.tallies[tally]))
    }

    fn key(&self, id: u32) -> Key {
        Key { shape: (id % self.shapes) as u8, has_row: true, id }
    }
}

struct Traffic<'a> {
    site: &'a Site,
    world: World,
    /// These are apart from the world's dice, so that every policy gets the same arrivals.
    dice: Dice,
    popularity: Popularity,
    last_id: u32,
    tally: usize,
}

impl Traffic<'_> {
    /// Caches every row, each at a random point of its life.
    fn warm_up(&mut self, expiry: &Expiry) {
        for id in 0..self.site.keys {
            let life = self.site.setup.ttl.mul_f64(expiry.roll(&mut self.dice));
            let value = Value { row: 0, stored: Duration::ZERO, expires: self.dice.up_to(life) };
            self.world.redis.values.insert(self.site.key(id), value);
        }
    }

    fn instance(&mut self) -> usize {
        self.dice.below(self.site.setup.sidecars)
    }

    fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn plan_incident(&mut self) {
        let (site, at) = (self.site, self.instance());
        let (begins, fill_time, mut hot) = (site.period / 4, site.fill_time(), site.key(0));
        // A key that is lost had its crowd before, whereas a new key's crowd comes with it.
        let mut crowd_begins = begins - fill_time;
        match site.incident {
            Incident::None => return,
            Incident::Flush => self.world.plan(begins, Act::Flush(at)),
            Incident::Expiry => {
                let expires = self.world.env.now + begins;
                self.world.redis.values.entry(hot).and_modify(|value| value.expires = expires);
            }
            Incident::NewHotKey => (hot, crowd_begins) = (Key::post(self.new_id()), begins),
            Incident::HotMissingRow => (hot, crowd_begins) = (Key::missing(self.new_id()), begins),
            Incident::Edits => {
                (0..5).for_each(|edit| self.plan_change(begins + fill_time * edit / 2, 0, site.invalidation))
            }
            Incident::Purge => self.plan_change(begins, 0, Invalidation::PurgeByTag),
            Incident::SlowDatabase => {
                self.world.plan(begins, Act::SlowDown(SLOWDOWN.into()));
                (0..10).for_each(|id| self.plan_change(begins, id, Invalidation::Delete));
                self.world.plan(begins * 2, Act::SlowDown(1.0 / f64::from(SLOWDOWN)));
            }
        }
        for _ in 0..site.crowd {
            let after = crowd_begins + self.dice.up_to(fill_time * 3);
            self.plan_read(after, hot);
        }
    }

    fn plan_change(&mut self, after: Duration, id: u32, invalidation: Invalidation) {
        let (site, at) = (self.site, self.instance());
        let act = match invalidation {
            Invalidation::Delete => Act::Edit(at, site.key(id)),
            Invalidation::WriteThrough => Act::WriteThrough(at, site.key(id)),
            Invalidation::PurgeByTag => Act::Purge(
                at,
                (id..site.keys).step_by(TAGS as usize).take(20).map(|id| site.key(id)).collect(),
            ),
        };
        self.world.plan(after, act);
    }

    fn plan_request(&mut self) {
        let (site, mix) = (self.site, &self.site.mix);
        let (after, popular, new) =
            (self.dice.up_to(site.period), self.popularity.draw(&mut self.dice), self.new_id());
        if self.dice.chance(mix.changes) {
            // Rows are not changed as unevenly as they are read.
            let any = self.dice.below(site.keys as usize) as u32;
            let id = if self.dice.chance(0.25) { popular } else { any };
            self.plan_change(after, id, site.invalidation);
        } else if self.dice.chance(mix.pollers) {
            let (at, worker) = (self.instance(), self.instance());
            let (pause, polls) =
                (MS.mul_f64(self.dice.magnitude(20.0, 500.0)), 2 + self.dice.below(8) as u32);
            (0..=polls).for_each(|poll| self.plan_look(after + pause * poll, at, Key::job(new)));
            self.world.plan(after + pause * polls - pause / 2, Act::WriteThrough(worker, Key::job(new)));
        } else if self.dice.chance(mix.flags) {
            let at = self.instance();
            self.plan_look(after, at, Key::flag(popular));
        } else if self.dice.chance(mix.scanner) {
            self.plan_read(after, Key::missing(new));
        } else if self.dice.chance(mix.new_keys) {
            self.plan_read(after, site.key(new));
        } else {
            let has_row = !self.dice.chance(mix.missing_rows);
            self.plan_read(after, Key { has_row, ..site.key(popular) });
        }
    }

    /// Plans a read that takes a nil for its answer.
    fn plan_look(&mut self, after: Duration, at: usize, key: Key) {
        let visit = Visit { on_miss: OnMiss::Nothing, ..Visit::new([key].into(), 1.0, self.tally) };
        self.world.plan(after, Act::Visit(at, visit));
    }

    /// Plans a read of `key`, which may be part of a batch. A pipeline may name a key twice.
    fn plan_read(&mut self, after: Duration, key: Key) {
        let (site, mix, at, worker) = (self.site, &self.site.mix, self.instance(), self.instance());
        let dice = &mut self.dice;
        let mut visit = Visit::new(Keys::from([key]), dice.log_normal(site.sigma), self.tally);
        visit.is_pipelined = dice.chance(mix.pipelines);
        if visit.is_pipelined || dice.chance(mix.mgets) {
            for _ in 0..dice.magnitude(1.0, 10.0) as usize {
                let other = site.key(self.popularity.draw(dice));
                let is_wanted = !visit.keys.contains(&other) || visit.is_pipelined && dice.chance(0.2);
                visit.keys.extend(is_wanted.then_some(other));
            }
        }
        if dice.chance(mix.delegated) {
            visit.on_miss = OnMiss::Delegate { worker, after: MS.mul_f64(dice.magnitude(2.0, 100.0)) };
        }
        visit.gives_up = dice.chance(mix.cancelled).then(|| MS.mul_f64(dice.magnitude(20.0, 2000.0)));
        self.world.plan(after, Act::Visit(at, visit));
    }
}
