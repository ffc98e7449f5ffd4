//! The cost of a miss and its fill, which for snowshed includes taking and ending a lease.

use crate::{
    contender::{Contender, Cpu},
    method::{Method, median},
    support::{
        client::Client,
        in_parallel,
        report::{self, Table, count},
    },
    workload::{self, CONNECTIONS, SMALL, TTL},
};

struct Sample {
    cpu: Cpu,
    redis_commands: f64,
}

pub fn miss_and_fill(method: &Method) {
    let pairs = method.scaled(10_000).next_multiple_of(CONNECTIONS);
    report::heading("A miss and its fill");
    report::paragraph(&format!(
        "{CONNECTIONS} connections read {} new keys, and write 100 B with a TTL after each nil, all on one \
         core. Figures are for one miss with its fill, as medians of {} interleaved runs. Commands include \
         those that scripts run.",
        count(pairs),
        method.repeats,
    ));
    let contenders = Contender::start_all(&method.contenders);
    let mut next_key = 0;
    let samples = method.interleave(&contenders, |contender| {
        let keys: Vec<String> = (next_key..next_key + pairs).map(workload::key).collect();
        next_key += pairs;
        measure(contender, &keys)
    });

    let mut table = Table::new(&["Route"], &["Proxy CPU, µs", "Redis CPU, µs", "Redis commands"]);
    for (contender, samples) in contenders.iter().zip(&samples) {
        let figures = [
            contender.proxy_figure(median(samples, |it| it.cpu.proxy)),
            format!("{:.2}", median(samples, |it| it.cpu.redis)),
            format!("{:.1}", median(samples, |it| it.redis_commands)),
        ];
        table.row(&[contender.kind.name()], figures);
    }
    table.print();
}

fn measure(contender: &Contender, keys: &[String]) -> Sample {
    let value = workload::value(SMALL);
    let mut clients: Vec<Client> = (0..CONNECTIONS).map(|_| contender.front().client()).collect();
    let mut redis = contender.redis.client();
    let commands_before = redis.info("total_commands_processed");
    let (_, cpu) = contender.meter(keys.len(), || {
        in_parallel(clients.iter_mut().zip(keys.chunks(keys.len() / CONNECTIONS)), |(client, keys)| {
            for key in keys {
                assert_eq!(client.call(&["GET", key]), None, "every read must miss");
                client.call(&["SET", key, &value, "EX", TTL]);
            }
        })
    });
    let commands = redis.info("total_commands_processed") - commands_before;
    Sample { cpu, redis_commands: commands / keys.len() as f64 }
}
