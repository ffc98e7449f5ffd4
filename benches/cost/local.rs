//! The local tier, on a skewed workload with Redis a network away.

use std::time::{Duration, Instant};

use crate::{
    contender::RULE,
    method::{Method, median, paired_ratio},
    relay,
    support::{
        self,
        client::Client,
        in_parallel,
        report::{self, Table, count},
        server::Server,
    },
    workload::{self, SMALL, TTL},
};

const DELAY: Duration = Duration::from_millis(1);
const KEYS: usize = 10_000;
const CONNECTIONS: usize = 16;
const WRITE_EVERY: usize = 100;
/// A connection that gets through them all ends its run early.
const DRAWS_PER_CONNECTION: usize = 50_000;

/// A name, and what is added to the rule. `None` is no sidecar.
const ROUTES: [(&str, Option<&str>); 4] = [
    ("direct", None),
    ("snowshed", Some("")),
    ("snowshed, `local = \"1s\"`", Some("local = '1s'")),
    ("snowshed, `local = \"5s\"`", Some("local = '5s'")),
];

struct Route {
    port: u16,
    _sidecar: Option<Server>,
    redis: Server,
}

struct Sample {
    per_second: f64,
    share_reaching_redis: f64,
}

pub fn run(method: &Method) {
    let method = method.with_half_the_repeats();
    let length = Duration::from_millis(method.scaled(3000) as u64);
    let keys: Vec<String> = (1..=KEYS).map(workload::key).collect();
    let routes = ROUTES.map(|(_, extra)| Route::start(extra, &keys));
    report::heading("The local tier");
    report::paragraph(&format!(
        "{CONNECTIONS} connections, without pipelining, read {} keys of 100 B with Zipf popularity (exponent \
         1); one operation in {WRITE_EVERY} is a write. A relay delays Redis's replies by {DELAY:?}, which \
         makes a round trip {}. Unpinned. Medians of {} interleaved runs of {length:?}, with no warm-up.",
        count(KEYS),
        report::time(Some(relay::round_trip(routes[0].port))),
        method.repeats,
    ));

    let draws = support::zipf(KEYS).take(CONNECTIONS * DRAWS_PER_CONNECTION);
    let requests: Vec<&str> = draws.map(|rank| keys[rank - 1].as_str()).collect();
    let samples = method.interleave(&routes, |route| route.measure(&requests, length));

    let mut table =
        Table::new(&["Route"], &["Operations a second", "Against direct", "Reads reaching Redis"]);
    for ((name, _), own) in ROUTES.iter().zip(&samples) {
        let figures = [
            count(median(own, |it| it.per_second) as usize),
            format!("{:.1}x", paired_ratio(own, &samples[0], |it| it.per_second)),
            report::percent(median(own, |it| it.share_reaching_redis), 1.0),
        ];
        table.row(&[name], figures);
    }
    table.print();
}

impl Route {
    fn start(extra: Option<&str>, keys: &[String]) -> Self {
        let redis = Server::redis();
        let far_redis = relay::start(redis.port(), DELAY);
        let sidecar = extra.map(|extra| Server::snowshed(far_redis, &format!("{RULE}{extra}")));
        let port = sidecar.as_ref().map_or(far_redis, |sidecar| sidecar.port());
        Client::connect(port).call_for_each("SET", keys, &[&workload::value(SMALL), "EX", TTL]);
        Self { port, _sidecar: sidecar, redis }
    }

    fn measure(&self, requests: &[&str], length: Duration) -> Sample {
        let value = workload::value(SMALL);
        let mut redis = self.redis.client();
        let mut lookups = || redis.info("keyspace_hits") + redis.info("keyspace_misses");
        let (lookups_before, start) = (lookups(), Instant::now());
        let done = in_parallel(requests.chunks(DRAWS_PER_CONNECTION), |keys| {
            let (mut client, mut done) = (Client::connect(self.port), 0);
            for key in keys.iter().take_while(|_| start.elapsed() < length) {
                done += 1;
                if done % WRITE_EVERY == 0 {
                    client.call(&["SET", key, &value, "EX", TTL]);
                } else {
                    client.call(&["GET", key]).expect("every read must hit");
                }
            }
            done
        });
        let per_second = done.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64();
        let reads: usize = done.iter().map(|done| done - done / WRITE_EVERY).sum();
        Sample { per_second, share_reaching_redis: (lookups() - lookups_before) / reads as f64 }
    }
}
