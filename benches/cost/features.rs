//! What a feature adds to snowshed's CPU: the same workloads with it and without it.

use crate::{
    contender::{Contender, RULE},
    method::{Method, median, paired_ratio},
    support::{
        report::{self, Table},
        server::free_port,
    },
    workload::{Sample, WORKLOADS},
};

pub fn many_rules(method: &Method) {
    report::heading("100 rules");
    report::paragraph(
        "The rule that matches comes last. Of the 99 ahead of it, 90 share the keys' `cache:` prefix and 9 \
         start with `*`.",
    );
    let decoy = |n| if n % 10 == 0 { format!("*_app{n}:*") } else { format!("cache:kind{n}:*") };
    let decoys: String = (1..100).map(|n| format!("[[rule]]\nmatch = '{}'\n", decoy(n))).collect();
    compare(method, ["1 rule", "100 rules"], &(decoys + RULE));
}

pub fn admin(method: &Method) {
    report::heading("Admin port and history");
    report::paragraph("With `admin` and `history` set, and nobody reading the metrics or the dashboard.");
    let settings = format!("admin = '127.0.0.1:{}'\nhistory = 'history.jsonl'\n{RULE}", free_port());
    compare(method, ["Off", "On"], &settings);
}

fn compare(method: &Method, [without, with]: [&str; 2], settings: &str) {
    report::paragraph(&format!(
        "Proxy CPU in µs per operation, on one core, over {} paired runs:",
        method.repeats
    ));
    let contenders = [RULE, settings].map(Contender::snowshed_with);
    let mut table = Table::new(&["Workload"], &[without, with, "Change"]);
    for workload in &WORKLOADS {
        let samples = workload.compare(&contenders, method);
        let cpu = |sample: &Sample| sample.cpu.proxy;
        let change = format!("{:+.1}%", 100.0 * (paired_ratio(&samples[1], &samples[0], cpu) - 1.0));
        let medians = samples.iter().map(|samples| format!("{:.2}", median(samples, cpu)));
        table.row(&[workload.title], medians.chain([change]));
    }
    table.print();
}
