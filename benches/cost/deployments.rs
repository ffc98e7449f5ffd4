//! What a hit costs as production runs it: in a Cluster, over TLS, on a Unix socket, or with no pool.

use crate::{
    backend::Backend,
    contender::{Contender, Kind, RULE},
    method::{Method, median, paired_ratio},
    support::{
        report::{self, Table},
        server::Address,
    },
    workload::{GET, GET_ON_A_NEW_CONNECTION, PIPELINED_GET, Sample, Workload},
};

struct Deployment {
    title: &'static str,
    backend: fn() -> Backend,
    listen: fn() -> Address,
    predixy_can: bool,
}

const PLAIN: Deployment = Deployment {
    title: "One server",
    backend: Backend::single,
    listen: Address::free_port,
    predixy_can: true,
};

const DEPLOYMENTS: [Deployment; 4] = [
    PLAIN,
    Deployment { title: "A Cluster of three", backend: Backend::cluster, ..PLAIN },
    Deployment { title: "TLS to Redis", backend: Backend::over_tls, predixy_can: false, ..PLAIN },
    Deployment { title: "A Unix socket from the client", listen: Address::new_socket, ..PLAIN },
];

pub fn run(method: &Method) {
    report::heading("Deployments");
    report::paragraph(&format!(
        "Proxy CPU in µs for each hit, on one core, over {} interleaved runs. predixy has no TLS.",
        method.repeats
    ));
    let contenders = DEPLOYMENTS.iter().flat_map(|deployment| {
        let start = |kind| Contender::deploy(kind, (deployment.backend)(), (deployment.listen)(), RULE);
        deployment.kinds(method).into_iter().map(start)
    });
    let contenders: Vec<Contender> = contenders.collect();
    let figures = ["snowshed", "Against one server", "predixy", "snowshed / predixy"];
    let mut table = Table::new(&["Workload", "Deployment"], &figures);
    for (workload, deployments) in
        [(GET, &DEPLOYMENTS[..]), (PIPELINED_GET, &DEPLOYMENTS), (GET_ON_A_NEW_CONNECTION, &DEPLOYMENTS[..1])]
    {
        add_rows(&mut table, &workload, deployments, &contenders, method);
    }
    table.print();
}

impl Deployment {
    fn kinds(&self, method: &Method) -> Vec<Kind> {
        let has_predixy = self.predixy_can && method.contenders.contains(&Kind::Predixy);
        if has_predixy { vec![Kind::Snowshed, Kind::Predixy] } else { vec![Kind::Snowshed] }
    }
}

/// `contenders` starts with those of `deployments`, in their order.
fn add_rows(
    table: &mut Table,
    workload: &Workload,
    deployments: &[Deployment],
    contenders: &[Contender],
    method: &Method,
) {
    let counts: Vec<usize> = deployments.iter().map(|deployment| deployment.kinds(method).len()).collect();
    let samples = workload.compare(&contenders[..counts.iter().sum()], method);
    let (cpu, mut rest) = (|sample: &Sample| sample.cpu.proxy, &samples[..]);
    for (deployment, count) in deployments.iter().zip(counts) {
        let own = rest.split_off(..count).expect("samples for each contender");
        let (ours, predixy) = (&own[0], own.get(1));
        let figures = [
            Some(median(ours, cpu)),
            Some(paired_ratio(ours, &samples[0], cpu)),
            predixy.map(|predixy| median(predixy, cpu)),
            predixy.map(|predixy| paired_ratio(ours, predixy, cpu)),
        ];
        let cells = figures.map(|figure| figure.map_or("-".to_owned(), |figure| format!("{figure:.2}")));
        table.row(&[workload.title, deployment.title], cells);
    }
}
