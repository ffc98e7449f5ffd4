//! The cost of reads that hit and of writes, for every contender.

use std::time::Instant;

use crate::{
    contender::{Contender, Kind},
    method::{Method, median, paired_ratio},
    support::{
        machine::{self, MIB},
        report::{self, Table, count},
    },
    workload::{self, CONNECTIONS, KEYS, Sample, WORKLOADS},
};

/// Samples by workload, then by contender, then by round.
type Results = [Vec<Vec<Sample>>; WORKLOADS.len()];

pub fn pinned(method: &Method) {
    report::heading("On one core");
    report::paragraph(&format!(
        "redis-benchmark with {CONNECTIONS} connections over {} protected keys. Every `GET` hits, and every \
         `SET` has a TTL. The client, the proxy and Redis share one core. Figures are medians of {} \
         interleaved runs, and ratios are medians of the ratios within a run.",
        count(KEYS),
        method.repeats,
    ));
    compare(method);
}

pub fn unpinned(method: &Method) {
    let method = method.with_half_the_repeats();
    report::heading("Unpinned");
    report::paragraph(&format!(
        "The same workloads on all cores. Medians of {} interleaved runs.",
        method.repeats
    ));
    compare(&method);
}

fn compare(method: &Method) {
    let contenders = Contender::start_all(&method.contenders);
    let results: Results = WORKLOADS.map(|workload| workload.compare(&contenders, method));
    print_cpu(&contenders, &results);

    report::paragraph("Thousands of operations a second:");
    by_workload(&contenders, &results, |samples| format!("{:.0}", median(samples, |it| it.per_second) / 1e3));
    report::paragraph("Latency in ms, p50 / p99:");
    by_workload(&contenders, &results, |samples| {
        format!("{:.2} / {:.2}", median(samples, |it| it.p50_ms), median(samples, |it| it.p99_ms))
    });

    let peaks = contenders.iter().filter_map(|contender| {
        let peak = machine::peak_resident_bytes(contender.proxy.as_ref()?) / MIB;
        Some(format!("{} {peak:.1} MiB", contender.kind.name()))
    });
    report::paragraph(&format!("Peak resident memory: {}.", peaks.collect::<Vec<_>>().join(", ")));
}

fn print_cpu(contenders: &[Contender], results: &Results) {
    let position = |kind| contenders.iter().position(|contender| contender.kind == kind);
    let proxies: Vec<usize> = (0..contenders.len()).filter(|&i| contenders[i].proxy.is_some()).collect();
    let ratio = position(Kind::Snowshed).zip(position(Kind::Predixy).or(position(Kind::Twemproxy)));
    let ratio_title = ratio.map(|(_, peer)| format!("snowshed / {}", contenders[peer].kind.name()));
    let titles = proxies.iter().map(|&i| contenders[i].kind.name()).chain(ratio_title.as_deref());

    report::paragraph("Proxy CPU in µs per operation:");
    let mut table = Table::new(&["Workload"], &titles.collect::<Vec<_>>());
    for (workload, samples) in WORKLOADS.iter().zip(results) {
        let cpu = |sample: &Sample| sample.cpu.proxy;
        let medians = proxies.iter().map(|&i| median(&samples[i], cpu));
        let ratio = ratio.map(|(ours, peer)| paired_ratio(&samples[ours], &samples[peer], cpu));
        table.row(&[workload.title], medians.chain(ratio).map(|figure| format!("{figure:.2}")));
    }
    table.print();
}

fn by_workload(contenders: &[Contender], results: &Results, cell: impl Fn(&[Sample]) -> String) {
    let names: Vec<&str> = contenders.iter().map(|contender| contender.kind.name()).collect();
    let mut table = Table::new(&["Workload"], &names);
    for (workload, samples) in WORKLOADS.iter().zip(results) {
        table.row(&[workload.title], samples.iter().map(|samples| cell(samples)));
    }
    table.print();
}

/// Timed here, because redis-benchmark rounds latencies to 8 µs.
pub fn one_connection(method: &Method) {
    let reads = method.scaled(10_000);
    report::heading("One connection");
    report::paragraph(&format!(
        "{} `GET`s of 100 B, one at a time, all on one core. Medians of {} interleaved runs.",
        count(reads),
        method.repeats,
    ));
    let contenders = Contender::start_all(&method.contenders);
    contenders.iter().for_each(|contender| workload::fill(contender, workload::SMALL));
    let keys: Vec<String> = (0..KEYS).map(workload::key).collect();
    let samples = method.interleave(&contenders, |contender| {
        let mut client = contender.front().client();
        let timed_read = |key: &String| {
            let sent = Instant::now();
            client.call(&["GET", key]).expect("every read must hit");
            sent.elapsed().as_secs_f64() * 1e6
        };
        let latencies: Vec<f64> = keys.iter().cycle().take(reads).map(timed_read).collect();
        [0.5, 0.99].map(|share| *report::quantile(&latencies, share).expect("at least one read"))
    });

    let mut table = Table::new(&["Route"], &["p50, µs", "p99, µs"]);
    for (contender, samples) in contenders.iter().zip(&samples) {
        table.row(&[contender.kind.name()], [0, 1].map(|i| format!("{:.1}", median(samples, |it| it[i]))));
    }
    table.print();
}
