//! The `# Snowshed` section of `INFO`.

use std::{fmt::Display, time::Instant};

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::{Sidecar, monitor};
use crate::{
    protect::bloom::Inactive,
    stats::{RuleCounters, Trouble},
};

/// These bytes would end a field for a client that parses `INFO`, so they are percent-encoded.
const SEPARATORS: &AsciiSet = &CONTROLS.add(b',').add(b'=').add(b'%').add(b' ');

pub fn as_field_value(text: &[u8]) -> impl Display {
    percent_encode(text, SEPARATORS)
}

pub fn section(sidecar: &Sidecar) -> String {
    let (cache, now) = (&sidecar.cache, Instant::now());
    let (upstream, rules) = (&cache.upstream, cache.rules().clone());
    let mut text = String::from("# Snowshed\r\n");
    let mut field = |name: &str, value: &dyn Display| text += &format!("snowshed_{name}:{value}\r\n");

    field("version", &env!("CARGO_PKG_VERSION"));
    field("commit", &env!("COMMIT"));
    field("uptime_in_seconds", &(now - sidecar.started).as_secs());
    field("connected_clients", &sidecar.clients.get());
    field("upstream_connections", &upstream.connections());
    field("upstream_state", &if upstream.is_any_down() { "down" } else { "up" });
    let lacking: Vec<_> = upstream.features().lacking.iter().map(|feature| feature.describe()).collect();
    field("upstream_lacks", &lacking.iter().map(|it| it.name).collect::<Vec<_>>().join(","));
    field("switched_off", &lacking.iter().filter_map(|it| Some(it.loss?.0)).collect::<Vec<_>>().join(","));
    field("breaker", &sidecar.breaker());
    field("diagnosis", &monitor::diagnosis(cache));
    let per_rule: Vec<_> = rules.iter().map(|rule| rule.counters().figures()).collect();
    for (position, figure) in RuleCounters::default().figures().iter().enumerate() {
        field(figure.name, &per_rule.iter().map(|figures| figures[position].value).sum::<u64>());
    }
    upstream.counters.figures().iter().for_each(|figure| field(figure.name, &figure.value));
    field("config", &sidecar.membership.config.borrow());
    field("rules", &per_rule.len());
    field("rules_observing", &rules.iter().filter(|rule| rule.observe).count());
    for (rule, figures) in rules.iter().zip(&per_rule) {
        let counts: String =
            figures.iter().map(|figure| format!(",{}={}", figure.name, figure.value)).collect();
        let (name, degraded) =
            (as_field_value(rule.name.as_bytes()), u8::from(cache.misses.is_degraded(rule, now)));
        let diagnosis = Trouble::name_or_healthy(rule.trouble());
        field(
            &format!("rule{}", rule.index),
            &format_args!(
                "name={name},degraded={degraded},diagnosis={diagnosis},protection={}{counts}",
                rule.protection()
            ),
        );
    }
    let filters = cache.guard.filters();
    field("filters", &filters.len());
    field("filters_inactive", &cache.guard.inactive_filters());
    for (index, filter) in filters.iter().enumerate() {
        let (name, state) =
            (as_field_value(filter.name().as_bytes()), filter.inactive().map_or("active", Inactive::name));
        let (ids, bytes) = filter.manifest().map_or((0, 0), |manifest| (manifest.ids, manifest.bytes));
        field(&format!("bloom{index}"), &format_args!("name={name},state={state},ids={ids},bytes={bytes}"));
    }
    text
}
