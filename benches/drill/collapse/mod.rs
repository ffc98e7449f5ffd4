//! A flush in front of a database that kills slow queries. A killed query caches nothing, so past some
//! load the overload keeps itself going. The drill finds that load for each application and size.

mod choice;
mod flush;

use std::{array, path::Path, time::Duration};

use self::{
    choice::Choice,
    flush::{
        Application, KEYS, MISSES_A_SECOND_BEFORE, Run, SECONDS_AFTER, SECONDS_BEFORE, Site,
        TOLERATED_PERCENT, Until,
    },
};
use crate::{
    app::{LOCK_POLL, LOCK_TTL, LOCK_WAIT},
    chart::{
        self,
        collapse::{Bar, Panel},
    },
    postgres::{DISK_READ, DISKS, Postgres},
    support::{
        in_parallel,
        report::{self, Table, count},
    },
};

/// The reads a second that the search chooses from. They are about 9% apart, and five runs bisect them.
const LOADS: [usize; 31] = [
    100, 110, 120, 130, 145, 160, 175, 190, 210, 230, 250, 275, 300, 330, 360, 400, 440, 480, 520, 560, 600,
    650, 700, 760, 830, 900, 1000, 1100, 1200, 1350, 1500,
];
const CONNECTIONS: usize = 200;
/// For a query, and for the wait for a connection before it.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(1);
/// A site mostly waits for its database, so each core can run one.
const SITES_AT_ONCE: usize = 2;

pub fn run() {
    let choice = Choice::from_environment();
    describe();
    match &choice.loads {
        Some(loads) => try_loads(&choice, loads),
        None => find_limits(&choice),
    }
}

fn describe() {
    report::heading("Collapse after a flush");
    report::paragraph(&format!(
        "The origin is {} behind a pool of {CONNECTIONS} connections. A query takes its turn at each of \
         {DISKS} disks, which are advisory locks held for {DISK_READ:?}, so one that is killed has wasted \
         the turns that it had. `statement_timeout` and the pool's timeout are {DATABASE_TIMEOUT:?}. Reads \
         are Zipf over {} cached keys, and fail if the database or the cache times out. For \
         {SECONDS_BEFORE} s, {MISSES_A_SECOND_BEFORE} reads a second miss; then comes `FLUSHALL`. A site \
         survives if at most {TOLERATED_PERCENT}% of reads fail in the next {SECONDS_AFTER} s. The lock \
         lasts {LOCK_TTL:?}, and is polled every {LOCK_POLL:?} for up to {LOCK_WAIT:?}. With snowshed, each \
         instance has a sidecar with `--protect 'post:*'` and nothing else.",
        Postgres::version(),
        count(KEYS),
    ));
}

/// Returns each chosen size, with what `measure` found for each chosen application at that size.
fn measure_sites<T: Send>(
    choice: &Choice,
    measure: impl Fn(Site) -> T + Sync,
) -> Vec<(usize, Vec<(Application, T)>)> {
    let measure_size = |&instances: &usize| {
        let postgres = Postgres::start();
        let origin = &postgres.origin_on_disks(CONNECTIONS, DATABASE_TIMEOUT);
        let measured = |&application| (application, measure(Site { application, instances, origin }));
        (instances, choice.applications.iter().map(measured).collect())
    };
    choice.sizes.chunks(SITES_AT_ONCE).flat_map(|sizes| in_parallel(sizes, measure_size)).collect()
}

fn try_loads(choice: &Choice, loads: &[usize]) {
    let flush_at_each =
        |site: Site| loads.iter().map(|&load| site.flush(load, Until::TheEnd)).collect::<Vec<_>>();
    let mut table = Table::new(
        &["Instances", "Application"],
        &[&["Reads a second", "Survives"], &Run::FIGURES[..]].concat(),
    );
    for (instances, sites) in measure_sites(choice, flush_at_each) {
        for (application, runs) in sites {
            for run in runs {
                let verdict = [count(run.load), if run.has_survived() { "yes" } else { "no" }.to_owned()];
                table.row(&[&count(instances), application.name()], verdict.into_iter().chain(run.figures()));
            }
        }
    }
    table.print();
}

/// The two neighbouring loads between which a site stops surviving. Either may lie outside [`LOADS`].
#[derive(Default)]
struct Limit {
    survived: Option<Run>,
    collapsed_at: Option<usize>,
}

impl Limit {
    fn bisect(site: Site) -> Self {
        let (mut limit, mut untried) = (Self::default(), &LOADS[..]);
        while let (lower, [load, higher @ ..]) = untried.split_at(untried.len() / 2) {
            let run = site.flush(*load, Until::Collapse);
            if run.has_survived() {
                (limit.survived, untried) = (Some(run), higher);
            } else {
                (limit.collapsed_at, untried) = (Some(*load), lower);
            }
        }
        limit
    }

    fn highest_load(&self) -> String {
        match (&self.survived, self.collapsed_at) {
            (None, _) => format!("under {}", LOADS[0]),
            (Some(run), None) => format!("{} or more", count(run.load)),
            (Some(run), Some(_)) => count(run.load),
        }
    }

    fn figures(&self) -> impl Iterator<Item = String> {
        let dash = || "-".to_owned();
        let of_run = self.survived.as_ref().map_or_else(|| array::from_fn(|_| dash()), Run::figures);
        [self.collapsed_at.map_or_else(dash, count), self.highest_load()].into_iter().chain(of_run)
    }
}

fn find_limits(choice: &Choice) {
    let sizes = measure_sites(choice, Limit::bisect);
    let mut table = Table::new(
        &["Instances", "Application"],
        &[&["Collapses at", "Survives"], &Run::FIGURES[..]].concat(),
    );
    for (instances, limits) in &sizes {
        for (application, limit) in limits {
            table.row(&[&count(*instances), application.name()], limit.figures());
        }
    }
    report::paragraph("Loads are in reads a second. The other figures are from the highest load survived.");
    table.print();

    let panels = sizes.iter().map(|(instances, limits)| Panel {
        instances: *instances,
        bars: limits.iter().map(|(application, limit)| bar(*application, limit)).collect(),
    });
    let caption = format!(
        "The most reads a second at which {}% of reads succeed in the {SECONDS_AFTER} s after FLUSHALL, in \
         front of the same PostgreSQL",
        100 - TOLERATED_PERCENT,
    );
    // A trial run must not replace the README's picture.
    let folder = if choice.is_everything() { "docs" } else { env!("CARGO_TARGET_TMPDIR") };
    chart::save(
        &Path::new(folder).join("collapse.svg"),
        &chart::collapse::draw(&caption, &panels.collect::<Vec<_>>()),
    );
}

fn bar(application: Application, limit: &Limit) -> Bar {
    let (title, detail, colour) = match application {
        Application::Plain => ("Plain Redis", "every miss runs a query", chart::DIRECT),
        Application::Singleflight => ("Singleflight", "one query a key in each instance", chart::INK),
        Application::Lock => ("SET NX lock", "one query a key; the rest poll", chart::INK),
        Application::Snowshed => ("snowshed", "--protect, and no change of code", chart::SNOWSHED),
    };
    let load = limit.survived.as_ref().map_or(0, |run| run.load);
    Bar { title, detail, colour, load, label: limit.highest_load() }
}
