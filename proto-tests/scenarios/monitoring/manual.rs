//! The manual, the alerts and the Grafana dashboard agree with what a sidecar serves.

use std::{
    collections::BTreeSet,
    io::Write,
    process::{Command, Stdio},
};

use regex::Regex;
use serde_json::{Value, json};

use super::Watched;
use crate::support::{Origin, Redis};

const MANUAL: &str = include_str!("../../../docs/monitoring.md");
const ALERTS: &str = include_str!("../../../deploy/prometheus/alerts.yml");
const GRAFANA: &str = include_str!("../../../deploy/grafana/dashboard.json");

fn found(pattern: &str, text: &str) -> BTreeSet<String> {
    let found: BTreeSet<_> =
        Regex::new(pattern).unwrap().captures_iter(text).map(|it| it[1].to_owned()).collect();
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}

/// The names in the first column of the manual's tables under that heading.
fn documented(heading: &str) -> BTreeSet<String> {
    let section = MANUAL.split_once(&format!("# {heading}\n")).expect(heading).1.split("\n#").next().unwrap();
    let cells = Vec::from_iter(found(r"(?m)^\| (`.*?) \|", section));
    found(r"`(\w+)", &cells.join(" "))
}

#[track_caller]
fn assert_documented(served: &BTreeSet<String>, headings: &[&str]) {
    let documented = headings.iter().flat_map(|heading| documented(heading)).collect();
    let differences: Vec<_> = served.symmetric_difference(&documented).collect();
    assert!(
        differences.is_empty(),
        "docs/monitoring.md needs a row more or less under {headings:?}: {differences:?}"
    );
}

#[test]
fn every_metric_in_deploy_exists() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    watched.sidecar.client().call("GET cache:1");
    let served = found(r"(?m)^(snowshed_\w+)", &watched.get("/metrics").body);
    for file in [ALERTS, GRAFANA] {
        let named = found(r"\b(snowshed_\w+)", file);
        assert!(named.is_subset(&served), "{:?} are not served", named.difference(&served));
    }
}

#[test]
fn the_manual_lists_every_figure_command_and_alert() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    let mut client = watched.sidecar.client();
    client.call("GET cache:1");
    let metrics = watched.get("/metrics").body;
    let counters = ["Counters for each rule", "Counters for the sidecar"];
    assert_documented(&found(r"(?m)^snowshed_(\w+)_total\{", &metrics), &[counters[0], "Savings and costs"]);
    assert_documented(&found(r"(?m)^snowshed_(\w+)_total ", &metrics), &counters[1..]);
    assert_documented(&found(r"# TYPE (\w+) (?:gauge|histogram)", &metrics), &["Metrics"]);
    let mut info = found(r"(?m)^(snowshed_\w+):", &client.call("INFO snowshed").text());
    // Only a sidecar with a filter has this one.
    info.insert("snowshed_bloom0".into());
    info.retain(|name| !metrics.contains(&format!("# TYPE {name}_total ")));
    assert_documented(&info, &["INFO"]);
    let help: Vec<_> = client.call("SNOWSHED HELP").items()[1..].iter().map(|line| line.text()).collect();
    assert_documented(&found(r"(?m)^([A-Z]+)", &help.join("\n")), &["SNOWSHED commands"]);
    assert_documented(&found(r"alert: (\w+)", ALERTS), &["Alerts and Grafana"]);
}

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let mut child = Command::new("promtool").args(arguments).stdin(Stdio::piped()).spawn().expect("promtool");
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
#[ignore = "needs promtool; `make check-deploy` runs it"]
fn promtool_accepts_the_metrics_and_grafanas_queries() {
    let redis = Redis::start();
    let watched = Watched::pages(&redis);
    Origin::taking(0).fetch(&mut watched.sidecar.client(), "cache:1");
    promtool(&["check", "metrics"], &watched.get("/metrics").body);

    let dashboard: Value = serde_json::from_str(&GRAFANA.replace("$__rate_interval", "1m")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).enumerate();
    let rules: Vec<_> =
        queries.map(|(n, query)| json!({"record": format!("q{n}"), "expr": query["expr"]})).collect();
    promtool(
        &["check", "rules", "/dev/stdin"],
        &json!({"groups": [{"name": "g", "rules": rules}]}).to_string(),
    );
}
