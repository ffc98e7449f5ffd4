//! How long a pipeline takes when Redis is far away, which shows how many round trips it needs.

use std::time::{Duration, Instant};

use super::{
    route::{Route, Topology},
    row::{self, Row, WORDPRESS},
    script::{Player, Script},
    traffic,
};
use crate::{
    method::{Method, median},
    relay,
    support::report::{self, Table},
    workload::SMALL,
};

const DELAY: Duration = Duration::from_millis(10);

/// Each row, with the number of its operations that are sent together.
const ROWS: [(Row, usize); 15] = [
    (Row::new("get", "50 `GET`s that hit", traffic::get::<SMALL>), 50),
    (Row::new("misses", "50 `GET`s that miss", traffic::miss), 50),
    (Row::new("mixed", "25 hits and 25 misses, in turn", traffic::hit_and_miss), 25),
    (Row::new("mget-miss", "`MGET` of 100 misses, then their fills", traffic::mget_and_fills), 1),
    (Row::new("one-multi", "One transaction", traffic::set_in_transaction), 1),
    (Row::new("multi-set", "50 transactions", traffic::set_in_transaction), 50),
    (Row::new("multi-plain", "50 transactions on unprotected keys", traffic::unprotected_transaction), 50),
    (Row::new("set-nx", "50 pairs of `SET NX` and `GET`", traffic::set_nx_and_get), 50),
    (Row::new("incr", "50 pairs of `INCR` and `EXPIRE`", traffic::incr_and_expire), 50),
    (Row::new("del-set", "50 pairs of `DEL` and `SET`", traffic::del_and_set), 50),
    (Row::new("fastapi", "50 transactions of `TTL` and `GET`", traffic::ttl_and_get_in_transaction), 50),
    (Row::new("spring", "50 `GETEX`s", traffic::getex), 50),
    (Row::new("laravel", "50 scripts", traffic::add_by_script), 50),
    (Row::new("drupal", "50 `HGETALL`s", traffic::hgetall), 50),
    (WORDPRESS, 1),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|(row, _)| row.name)
}

pub fn run(method: &Method) {
    let rows = row::chosen(&ROWS);
    if rows.is_empty() {
        return;
    }
    let method = method.with_half_the_repeats();
    let topologies = Topology::chosen();
    let backends: Vec<_> = topologies.iter().map(|topology| topology.start(Some(DELAY))).collect();
    let round_trip_ms = relay::round_trip(backends[0].ports[0]).as_secs_f64() * 1e3;
    report::heading("Pipelines with Redis far away");
    report::paragraph(&format!(
        "A relay delays Redis's replies by {DELAY:?}, so a `PING` takes {round_trip_ms:.1} ms. Round trips are \
         a pipeline's time over that. One connection, unpinned. Medians of {} runs.",
        method.repeats,
    ));
    let titles: Vec<String> = topologies.iter().map(|topology| format!("{}, ms", topology.title())).collect();
    let titles = ["Direct, ms"].into_iter().chain(titles.iter().map(String::as_str));
    let titles: Vec<&str> = titles.flat_map(|title| [title, "Round trips"]).collect();
    let mut table = Table::new(&["Row", "Pipeline"], &titles);
    for (row, repeats) in rows {
        let write = |script: &mut Script| (0..*repeats).for_each(|_| (row.write)(script));
        let mut times = vec![median_ms(&Route::direct(&backends[0]), write, &method)];
        times.extend(backends.iter().map(|it| median_ms(&Route::snowshed(it, row.settings), write, &method)));
        let figures = times.iter().flat_map(|ms| [format!("{ms:.0}"), format!("{:.1}", ms / round_trip_ms)]);
        table.row(&[&format!("`{}`", row.name), row.title], figures);
    }
    table.print();
}

fn median_ms(route: &Route, write: impl Fn(&mut Script), method: &Method) -> f64 {
    let (mut script, port) = route.script(0);
    let operations = script.operations(1 + method.repeats, write, port);
    let mut player = Player::connect(port);
    let time = |operation| {
        let sent = Instant::now();
        player.play(operation);
        sent.elapsed().as_secs_f64() * 1e3
    };
    let times: Vec<f64> = operations.iter().map(time).collect();
    // The first run also opens the sidecar's connections, so it does not count.
    median(&times[1..], |&ms| ms)
}
