//! Resident memory at rest, with many idle clients, and under a scan of keys that do not exist.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{
    contender::{Contender, Kind},
    method::Method,
    support::{
        client::Client,
        machine::{MIB, resident_bytes},
        report::{self, Table, count},
    },
    workload::{self, SMALL, TTL},
};

/// Lets a proxy finish the work that follows its last reply.
const SETTLE: Duration = Duration::from_millis(300);

pub fn idle_clients(method: &Method) {
    let clients = method.scaled(5000);
    report::heading("Memory");
    report::paragraph(&format!(
        "Resident memory after one write, then with {} idle clients that have each read one key. The \
         kernel's socket buffers are not included.",
        count(clients),
    ));
    let mut table = Table::new(&["Proxy"], &["Idle, MiB", "With the clients, MiB", "Per client, KiB"]);
    for &kind in method.contenders.iter().filter(|&&kind| kind != Kind::Direct) {
        let contender = Contender::start(kind);
        let (proxy, key) = (contender.front(), workload::key(0));
        proxy.client().call(&["SET", &key, &workload::value(SMALL), "EX", TTL]);
        thread::sleep(SETTLE);
        let idle = resident_bytes(proxy);

        let reader = |_| {
            let mut client = proxy.client();
            client.call(&["GET", &key]).expect("every read must hit");
            client
        };
        let _connected: Vec<Client> = (0..clients).map(reader).collect();
        thread::sleep(SETTLE);
        let crowded = resident_bytes(proxy);
        let figures = [idle / MIB, crowded / MIB, (crowded - idle) / clients as f64 / 1024.0];
        table.row(&[kind.name()], figures.map(|figure| format!("{figure:.1}")));
    }
    table.print();
}

pub fn missing_keys(method: &Method) {
    const BATCH: usize = 1000;
    /// A batch takes milliseconds. If the sidecar queues the scan's reads, the run would take days.
    const SLOWEST_BATCH: Duration = Duration::from_secs(5);
    let total = method.scaled(10_000_000);
    report::heading("Keys that are never filled");
    report::paragraph(
        "One client reads different protected keys, pipelined. None exists, and none is written.",
    );
    let contender = Contender::start(Kind::Snowshed);
    let mut client = contender.front().client();
    let mut table = Table::new(&["Keys read"], &["Seconds", "snowshed, MiB", "Redis, MiB"]);
    let (start, mut read) = (Instant::now(), 0);
    for checkpoint in [0, total / 100, total / 10, total / 2, total] {
        while read < checkpoint {
            let sent = Instant::now();
            let keys: Vec<String> = (read..checkpoint.min(read + BATCH)).map(workload::key).collect();
            assert!(
                client.call_for_each("GET", &keys, &[]).iter().all(Option::is_none),
                "every read must miss"
            );
            assert!(sent.elapsed() < SLOWEST_BATCH, "after {read} keys, the sidecar makes the scan wait");
            read += keys.len();
        }
        let figures = [
            start.elapsed().as_secs_f64(),
            resident_bytes(contender.front()) / MIB,
            contender.redis.info("used_memory") / MIB,
        ];
        table.row(&[&count(read)], figures.map(|figure| format!("{figure:.1}")));
    }
    table.print();
}
