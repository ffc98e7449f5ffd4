//! The `/metrics` page. Its figures are copied on the data path's thread, and encoded on another.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

use super::{Sidecar, Stage};
use crate::{
    cache::ActiveRule,
    protect::coordinator::Reason,
    stats::{Histogram, RuleCounters, Trouble},
};

#[derive(Debug)]
enum Value {
    Counter(u64),
    Gauge(i64),
    TimeSpent(Duration),
    TimeLimit(Duration),
    Histogram { sum: f64, count: u64, buckets: Vec<(f64, u64)> },
}

impl Value {
    fn gauge(value: impl TryInto<i64>) -> Self {
        Self::Gauge(value.try_into().unwrap_or(i64::MAX))
    }

    fn histogram(histogram: &Histogram) -> Self {
        let sum = histogram.sum().as_secs_f64();
        Self::Histogram { sum, count: histogram.count(), buckets: histogram.buckets() }
    }

    fn kind(&self) -> MetricType {
        match self {
            Self::Counter(_) | Self::TimeSpent(_) => MetricType::Counter,
            Self::Gauge(_) | Self::TimeLimit(_) => MetricType::Gauge,
            Self::Histogram { .. } => MetricType::Histogram,
        }
    }

    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        match self {
            Self::Counter(value) => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
            Self::Gauge(value) => encoder.encode_gauge(value),
            Self::TimeSpent(time) => encoder.encode_counter::<NoLabelSet, _, u64>(&time.as_secs_f64(), None),
            Self::TimeLimit(time) => encoder.encode_gauge(&time.as_secs_f64()),
            Self::Histogram { sum, count, buckets } => {
                encoder.encode_histogram::<NoLabelSet>(*sum, *count, buckets, None)
            }
        }
    }
}

type Labels = Vec<(&'static str, Arc<str>)>;

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    samples: Vec<(Labels, Value)>,
}

#[derive(Debug, Default)]
pub struct Snapshot(Vec<Family>);

impl Snapshot {
    pub fn of(sidecar: &Sidecar) -> Self {
        let mut snapshot = Self::default();
        snapshot.add_process(sidecar);
        snapshot.add_rules(sidecar);
        snapshot
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, Value)>,
    ) {
        self.0.push(Family { name, help, samples: samples.into_iter().collect() });
    }

    fn add_process(&mut self, sidecar: &Sidecar) {
        let upstream = &sidecar.cache.upstream;
        let version = vec![("version", env!("CARGO_PKG_VERSION").into())];
        self.add("build_info", "Always 1, with the version as a label", [(version, Value::Gauge(1))]);
        let config = vec![("config", sidecar.membership.config.borrow().as_str().into())];
        self.add("config_info", "Always 1, with a hash of the rules as a label", [(config, Value::Gauge(1))]);
        let mut add = |name, help, value| self.add(name, help, [(Vec::new(), value)]);
        add("uptime_seconds", "Time since the start", Value::gauge(sidecar.started.elapsed().as_secs()));
        add("ready", "1 while /readyz answers 200", Value::gauge(sidecar.stage.get() == Stage::Ready));
        add(
            "last_reload_failed",
            "1 if the last reload failed",
            Value::gauge(sidecar.membership.has_failed_to_reload()),
        );
        add("connected_clients", "Clients connected now", Value::gauge(sidecar.clients.get()));
        add("max_clients", "The most clients allowed", Value::gauge(sidecar.max_clients()));
        add("upstream_connections", "Connections to Redis now", Value::gauge(upstream.connections()));
        add("upstream_up", "0 while any primary is down", Value::gauge(!upstream.is_any_down()));
        add("breaker_open", "1 while on_outage applies", Value::gauge(sidecar.breaker() == "open"));
        add("rules", "Rules in force", Value::gauge(sidecar.cache.rules().set.len()));
        let command_times = Value::histogram(&sidecar.cache.telemetry.command_times.histogram);
        add("command_seconds", "Time that a sample of commands took through the sidecar", command_times);
        let inactive = sidecar.cache.guard.inactive_filters();
        add("filters_inactive", "Bloom filters that refuse nothing for now", Value::gauge(inactive));
        for figure in upstream.counters.figures() {
            add(figure.name, figure.help, Value::Counter(figure.value));
        }
    }

    fn add_rules(&mut self, sidecar: &Sidecar) {
        let (cache, now) = (&sidecar.cache, Instant::now());
        let (rules, coordinator) = (cache.rules(), cache.misses.coordinator());
        let account = |rule: &ActiveRule| coordinator.rule(rule.state.id.get()).account;
        let labels: Vec<Labels> =
            rules.iter().map(|rule| vec![("rule", rule.name.as_str().into())]).collect();
        let figures: Vec<_> = rules.iter().map(|rule| rule.counters().figures()).collect();
        let mut add = |name, help, value: &dyn Fn(&ActiveRule) -> Value| {
            self.add(name, help, rules.iter().map(|rule| (labels[rule.index].clone(), value(rule))));
        };
        for (position, figure) in RuleCounters::default().figures().iter().enumerate() {
            add(figure.name, figure.help, &|rule| Value::Counter(figures[rule.index][position].value));
        }
        add("fill_seconds", "Time from a nil to its fill", &|rule| Value::histogram(&rule.state.fill_times));
        add("hold_seconds", "Time that reads were held", &|rule| Value::histogram(&rule.state.hold_times));
        add("degraded", "1 while the rule is degraded", &|rule| {
            Value::gauge(cache.misses.is_degraded(rule, now))
        });
        add("observing", "1 while the rule only observes", &|rule| Value::gauge(rule.observe));
        add("switched", "1 while SNOWSHED PROTECT overrides the rule's settings", &|rule| {
            Value::gauge(rule.state.switched.get().is_some())
        });
        add("held_in_vain_seconds", "Time that reads were held before a nil", &|rule| {
            Value::TimeSpent(account(rule).held_in_vain)
        });
        add(
            "automatic_cap",
            "The fills that max_fills = auto allows the fleet at once, or 0 for any",
            &|rule| Value::gauge(coordinator.automatic_cap(rule.state.id.get(), now).unwrap_or(0)),
        );
        let budget = |rule: &ActiveRule| rule.budget(&coordinator, now);
        add("fleet_limit", "The fills that the fleet may run at once, or 0 for any", &|rule| {
            Value::gauge(budget(rule).limit.unwrap_or(0))
        });
        add("permits_in_use", "Fills in flight: the fleet's while it has a limit", &|rule| {
            Value::gauge(budget(rule).in_use)
        });
        add("permits_wanted", "Reads in the queue: the fleet's while it has a limit", &|rule| {
            Value::gauge(budget(rule).queued)
        });
        add("own_share", "This sidecar's limit while Redis cannot keep the permits, or 0", &|rule| {
            Value::gauge(budget(rule).share.unwrap_or(0))
        });
        add("max_stall_seconds", "The setting", &|rule| Value::TimeLimit(rule.max_stall));
        add("fence", "1 if the rule deletes writes that are in doubt", &|rule| Value::gauge(rule.fence));

        let mut add_by = |name, help, label, values: &dyn Fn(&ActiveRule) -> Vec<(&'static str, Value)>| {
            let samples = rules.iter().flat_map(|rule| {
                let labels = &labels[rule.index][..];
                values(rule)
                    .into_iter()
                    .map(move |(text, value)| ([labels, &[(label, text.into())]].concat(), value))
            });
            self.add(name, help, samples);
        };
        add_by("diagnosis", "1 for the trouble that the rule is in, if any", "state", &|rule| {
            Trouble::ALL.map(|it| (it.name(), Value::gauge(rule.trouble() == Some(it)))).into()
        });
        add_by(
            "unmerged_misses",
            "Nils given though another caller may have been filling",
            "reason",
            &|rule| Reason::ALL.map(|why| (why.name(), Value::Counter(account(rule).unmerged(why)))).into(),
        );
        add_by("patience_seconds", "The longest that a read may be held now", "library", &|rule| {
            let patience = rule.patience(&coordinator, now).into_iter();
            patience.map(|(library, most)| (library.name(), Value::TimeLimit(most))).collect()
        });
    }

    pub fn into_text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::with_prefix("snowshed"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, samples } in &self.0 {
            let Some((_, first)) = samples.first() else { continue };
            let mut family = encoder.encode_descriptor(name, help, None, first.kind())?;
            for (labels, value) in samples {
                let labels: Vec<_> = labels.iter().map(|(name, value)| (*name, &**value)).collect();
                value.encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
