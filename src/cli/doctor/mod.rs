//! `snowshed doctor`: checks the settings against the live Redis. It only reads.

mod bypass;
mod census;
mod fleet;
mod server;

use std::{
    io::{self, Write},
    time::Duration,
};

use futures_util::future::{join_all, pending};

use self::{bypass::Envelopes, census::Census};
use super::{remote::Remote, runtime::Outcome};
use crate::{
    advice::{
        RuleNote, Sample,
        checkup::{self, Finding, Level, Matches},
    },
    config::{self, Settings, Topology},
    protect::rules::Rule,
    upstream::{ControlClient, Layout},
};

const SLOTS: usize = redis_protocol::types::REDIS_CLUSTER_SLOTS as usize;
const SAMPLE: Duration = Duration::from_secs(2);

/// Prints the findings section by section, and counts the faults and warnings among them.
#[derive(Default)]
struct Report {
    faults: usize,
    warnings: usize,
}

impl Report {
    fn print(&mut self, heading: &str, findings: &[Finding]) -> io::Result<()> {
        let count = |level| findings.iter().filter(|finding| finding.level == level).count();
        self.faults += count(Level::Fault);
        self.warnings += count(Level::Warning);
        let lines: String = findings.iter().map(|finding| format!("  {finding}\n")).collect();
        writeln!(io::stdout(), "{heading}\n{lines}")
    }
}

pub async fn run(settings: Settings) -> Outcome {
    let (control, mut report) = (ControlClient::new(&settings.upstream)?, Report::default());
    match control.layout().await {
        Ok(layout) => examine(&settings, &control, &layout, &mut report).await?,
        Err(error) => report.print("Redis", &[server::unreachable(&error)])?,
    }
    writeln!(io::stdout(), "Faults: {}. Warnings: {}.", report.faults, report.warnings)?;
    if report.faults == 0 { Ok(()) } else { Err("doctor found a fault".into()) }
}

async fn examine(
    settings: &Settings,
    control: &ControlClient,
    layout: &Layout,
    report: &mut Report,
) -> io::Result<()> {
    let served: usize = layout.slots.iter().map(|(slots, _)| slots.len()).sum();
    if matches!(settings.upstream.topology, Topology::Cluster(_)) && served < SLOTS {
        let text = format!("only {served} of {SLOTS} slots have a primary: run `redis-cli --cluster check`");
        report.print("Cluster", &[Level::Fault.of(text)])?;
    }
    let visits = join_all(layout.primaries.iter().map(|node| server::visit(settings, control, node))).await;
    let mut census = Census::new(&settings.rules, visits.len());
    let is_any_usable = visits.iter().any(|visit| visit.databases.is_some());
    for (node, mut visit) in layout.primaries.iter().zip(visits) {
        match &visit.databases {
            Some(databases) => {
                visit.findings.extend(census.take(control, node, databases).await);
                visit.findings.extend(server::permissions(control, &census.specimens()).await);
            }
            None => census.is_complete = false,
        }
        report.print(&format!("Redis at {node}"), &visit.findings)?;
    }
    if !is_any_usable {
        return Ok(());
    } else if settings.rules.is_empty() {
        let text = "no rule is set, so nothing is protected: `snowshed advise` suggests some";
        return report.print("Rules", &[Level::Warning.of(text)]);
    }
    let envelopes = match census.has_envelopes {
        true => Envelopes::Stored,
        false if settings.rules.iter().any(|rule| rule.wraps()) => Envelopes::Expected,
        false => Envelopes::None,
    };
    let sidecar = Remote::connect(settings).await;
    // With neither envelopes nor a sidecar, snowshed is not in use yet, and every client is direct.
    if census.has_envelopes || sidecar.is_ok() {
        let check = |node| bypass::check(control, node, &settings.rules, envelopes);
        let findings = join_all(layout.primaries.iter().map(check)).await;
        for (node, finding) in layout.primaries.iter().zip(findings) {
            report.print(&format!("Clients of {node}"), &[finding])?;
        }
    }
    if envelopes != Envelopes::None {
        let check = |node| bypass::check_replicas(control, node, &settings.rules, envelopes);
        for (replica, finding) in join_all(layout.primaries.iter().map(check)).await.concat() {
            report.print(&format!("Clients of the replica {replica}"), &[finding])?;
        }
    }
    for name in settings.rules.filter_names() {
        report.print(&format!("Filter {name:?}"), &[server::filter(control, name).await])?;
    }
    let fleet = fleet::read(control, &layout.primaries[0]).await;
    match &fleet {
        Ok(view) => report.print("Fleet", &fleet::findings(view))?,
        Err(error) => {
            report.print("Fleet", &[Level::Skipped.of(format!("the sidecars' records: {error}"))])?
        }
    }
    let sample = async { sidecar?.sample(SAMPLE, pending::<()>()).await }.await;
    if let Err(error) = &sample {
        report.print("Sidecar", &[Level::Skipped.of(format!("reads and fill times: {error}"))])?;
    }
    for rule in settings.rules.iter() {
        let matches = census.matches(rule);
        let note = sample.iter().flat_map(|sample| &sample.rules).find(|note| note.name == rule.name);
        let findings = [
            (census.is_complete || census.scanned > 0)
                .then(|| checkup::coverage(rule, note, matches, census.scanned, census.is_complete)),
            Some(checkup::jitter(rule, matches.longest_ttl_ms)),
            config::caution(rule).map(|text| Level::Warning.of(text)),
        ];
        let running = sample.iter().flat_map(|sample| as_it_runs(rule, note, matches, sample));
        // A record may be 10 s old, so a sidecar that is alone speaks for itself.
        let of_fleet = fleet.iter().filter(|view| view.0.len() > 1 || note.is_none());
        let periods =
            of_fleet.filter_map(|view| view.periods(&rule.name)).next().or(note.map(|it| it.periods));
        let running = running.chain(periods.iter().flat_map(|periods| fleet::comparison(rule, periods)));
        report.print(
            &format!("Rule {:?}", rule.name),
            &findings.into_iter().flatten().chain(running).collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

fn as_it_runs(rule: &Rule, running: Option<&RuleNote>, matches: &Matches, sample: &Sample) -> Vec<Finding> {
    let Some(running) = running else {
        return vec![Level::Warning.of("the running sidecar does not have this rule: reload or restart it")];
    };
    let trouble = running.trouble.iter().map(|text| Level::Warning.of(text)).collect();
    let off = match running.protection.as_str() {
        "observing" => Some(Level::Ok.of("it only observes: `SNOWSHED PROTECT * ON` switches it on")),
        "switched_off" => {
            Some(Level::Warning.of("it is switched off by order, until SNOWSHED PROTECT ends that"))
        }
        _ => None,
    };
    if let Some(off) = off {
        return [vec![off], trouble].concat();
    }
    let reads = vec![checkup::reads(running, sample, matches)];
    [reads, checkup::fill_time(rule, running), trouble, checkup::account(running)].concat()
}
