//! Clients that fill what they miss, which for snowshed includes taking and ending a lease.

use std::ops::Range;

use crate::{
    contender::{Contender, Cpu, Kind},
    method::{Method, median, paired_ratio},
    support::{
        client::Client,
        in_parallel,
        report::{self, Table, count},
    },
    workload::{self, CONNECTIONS, KEYS, SMALL, TTL},
};

/// Makes the request with this number, which is never used twice.
type Request = fn(&mut Client, usize);

struct Sample {
    cpu: Cpu,
    redis_commands: f64,
}

pub fn misses(method: &Method) {
    let pairs = method.scaled(10_000).next_multiple_of(CONNECTIONS);
    report::heading("A miss and its fill");
    report::paragraph(&format!(
        "{CONNECTIONS} connections read {} new keys, and write 100 B with a TTL after each nil, all on one \
         core. Figures are for one miss with its fill, as medians of {} interleaved runs. Commands include \
         those that scripts run.",
        count(pairs),
        method.repeats,
    ));
    compare(method, pairs, miss_and_fill);
}

/// `cores` ends the heading.
pub fn whole_site(method: &Method, cores: &str) {
    let requests = method.scaled(20_000).next_multiple_of(CONNECTIONS);
    report::heading(&format!("A whole site, {cores}"));
    report::paragraph(&format!(
        "{CONNECTIONS} connections make {} requests with no pipelining. Of every 100, 90 are hits of 100 B, 6 \
         are misses with their fills, 2 delete a cached value and 2 increment a counter, all on protected \
         keys. Figures are for one request, as medians of {} interleaved runs.",
        count(requests),
        method.repeats,
    ));
    compare(method, requests, site_request);
}

fn miss_and_fill(client: &mut Client, number: usize) {
    let key = workload::key(KEYS + number);
    assert_eq!(client.call(&["GET", &key]), None, "a new key must miss");
    client.call(&["SET", &key, &workload::value(SMALL), "EX", TTL]);
}

fn site_request(client: &mut Client, number: usize) {
    match number % 50 {
        7 | 23 | 41 => miss_and_fill(client, number),
        31 => drop(client.call(&["DEL", &workload::key(KEYS + number - 8)])),
        15 => drop(client.call(&["INCR", &format!("cache:views:{}", number % KEYS)])),
        _ => drop(client.call(&["GET", &workload::key(number % KEYS)]).expect("a cached key must hit")),
    }
}

fn compare(method: &Method, requests: usize, request: Request) {
    let contenders = Contender::start_all(&method.contenders);
    contenders.iter().for_each(|contender| workload::fill(contender, SMALL));
    let mut made = 0;
    let samples = method.interleave(&contenders, |contender| {
        made += requests;
        measure(contender, made - requests..made, request)
    });

    let of = |kind| method.contenders.iter().position(|&other| other == kind).map(|index| &samples[index]);
    let figures = ["Proxy CPU, µs", "Over predixy's", "Redis CPU, µs", "Over direct", "Redis commands"];
    let mut table = Table::new(&["Route"], &figures);
    for (contender, samples) in contenders.iter().zip(&samples) {
        let over = |kind, figure: fn(&Sample) -> f64| {
            let baseline = of(kind).filter(|_| contender.proxy.is_some());
            baseline
                .map_or("-".to_owned(), |baseline| format!("{:.2}", paired_ratio(samples, baseline, figure)))
        };
        let figures = [
            contender.proxy_figure(median(samples, |it| it.cpu.proxy)),
            over(Kind::Predixy, |it| it.cpu.proxy),
            format!("{:.2}", median(samples, |it| it.cpu.redis)),
            over(Kind::Direct, |it| it.cpu.redis),
            format!("{:.2}", median(samples, |it| it.redis_commands)),
        ];
        table.row(&[contender.kind.name()], figures);
    }
    table.print();
}

fn measure(contender: &Contender, numbers: Range<usize>, request: Request) -> Sample {
    let mut clients: Vec<Client> = (0..CONNECTIONS).map(|_| contender.front().client()).collect();
    let each = numbers.len() / CONNECTIONS;
    let shares = clients.iter_mut().zip(numbers.clone().step_by(each));
    let run =
        || in_parallel(shares, |(client, first)| (first..first + each).for_each(|n| request(client, n)));
    let ((_, cpu), commands) =
        contender.redis.count("total_commands_processed", || contender.meter(numbers.len(), run));
    Sample { cpu, redis_commands: commands / numbers.len() as f64 }
}
