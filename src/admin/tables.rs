//! The rules, hot keys, shapes and slow fills, as rows for redis-cli and the dashboard alike.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use serde::{Serialize, Serializer};

use super::fleet::{Member, View};
use crate::{
    cache::{ActiveRule, Cache},
    config,
    protect::{
        coordinator::{Account, Reason, Shape},
        rules::Rule,
    },
    resp::encode,
    stats::{Entry, Name, Period, Periods, RuleCounters, SidecarCounters, Subject, Tally, Trouble},
};

#[derive(Serialize)]
#[serde(untagged)]
enum Field {
    Nothing,
    Count(u64),
    Signed(i64),
    Decimal(f64),
    Text(String),
    Map(Row),
    /// Redis clients get a key's bytes, and the dashboard gets its escaped text.
    Key(#[serde(serialize_with = "as_text")] Box<Name>),
}

fn as_text<S: Serializer>(name: &Name, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(name)
}

impl Field {
    fn decimal(value: Option<f64>) -> Self {
        value.map_or(Self::Nothing, |value| Self::Decimal((value * 1000.0).round() / 1000.0))
    }

    fn millis(length: Option<Duration>) -> Self {
        length.map_or(Self::Nothing, |length| Self::Count(length.as_millis() as u64))
    }

    fn text(text: Option<impl ToString>) -> Self {
        text.map_or(Self::Nothing, |text| Self::Text(text.to_string()))
    }

    fn frame(&self, resp3: bool) -> Vec<u8> {
        match self {
            Self::Nothing => encode::nil(resp3).into(),
            Self::Count(count) => encode::integer_reply(*count as i64),
            Self::Signed(number) => encode::integer_reply(*number),
            Self::Decimal(value) if resp3 => format!(",{value}\r\n").into_bytes(),
            Self::Decimal(value) => encode::bulk_reply(value.to_string().as_bytes()),
            Self::Text(text) => encode::bulk_reply(text.as_bytes()),
            Self::Map(row) => row.frame(resp3),
            Self::Key(name) => encode::bulk_reply(name.as_bytes()),
        }
    }
}

pub struct Row(Vec<(&'static str, Field)>);

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, field)| (name, field)))
    }
}

impl Row {
    fn frame(&self, resp3: bool) -> Vec<u8> {
        let frames: Vec<_> = self.0.iter().map(|(name, field)| (*name, field.frame(resp3))).collect();
        encode::map_reply(&frames, resp3)
    }
}

/// Encodes the rows as an array of maps, which RESP2 flattens.
pub fn reply(rows: &[Row], resp3: bool) -> Vec<u8> {
    encode::array_reply(&rows.iter().map(|row| row.frame(resp3)).collect::<Vec<_>>())
}

fn unmerged(account: &Account) -> Field {
    let reasons = Reason::ALL.into_iter().filter(|why| account.unmerged(*why) > 0);
    Field::Map(Row(reasons.map(|why| (why.name(), Field::Count(account.unmerged(why)))).collect()))
}

fn period(period: &Period) -> Field {
    Field::Map(Row(vec![
        ("seconds", Field::Count(period.seconds)),
        ("reads", Field::Count(period.reads)),
        ("misses", Field::Count(period.misses)),
        ("misses_per_1000_reads", Field::decimal(period.misses_per_1000_reads())),
        ("duplicate_fills", Field::Count(period.duplicate_fills)),
        ("turned_away", Field::Count(period.turned_away)),
        ("peak_fills", Field::Count(period.peak_fills)),
        ("miss_to_value_ms", Field::millis(period.miss_to_value())),
    ]))
}

/// `rule` is the rule as the settings have it, before any order has switched it.
fn comparison(rule: &Rule, periods: &Periods) -> [(&'static str, Field); 4] {
    let estimate = |queries: Option<i64>| queries.map_or(Field::Nothing, Field::Signed);
    [
        ("while_off", period(&periods.off)),
        ("while_on", period(&periods.on)),
        ("estimated_queries_avoidable", estimate(periods.estimated_avoidable(rule))),
        ("estimated_queries_saved", estimate(periods.estimated_saved())),
    ]
}

/// Lists each rule's figures while it was on and off, for the whole fleet. For a rule that is too quiet to be
/// in the fleet's records, this sidecar's figures are used.
pub fn comparisons(cache: &Cache, fleet: &View) -> Vec<Row> {
    let rules = cache.rules();
    let row = |(rule, as_set): (&Rc<ActiveRule>, &Rc<Rule>)| {
        let periods = fleet.periods(&rule.name).unwrap_or_else(|| rule.periods(Instant::now()));
        Row([("name", Field::Text(rule.name.clone()))]
            .into_iter()
            .chain(comparison(as_set, &periods))
            .collect())
    };
    rules.iter().zip(rules.set.iter()).map(row).collect()
}

pub fn member(member: &Member) -> Row {
    let (record, text) = (&member.record, |text: &str| Field::Text(text.into()));
    let fields = [
        ("name", text(&record.name)),
        ("state", text(if member.is_gone { "gone" } else { "running" })),
        ("seconds_ago", Field::Count(member.seconds_ago)),
        ("version", text(&record.version)),
        ("config", text(&record.config)),
        ("has_other_rules", Field::Count(member.has_other_rules.into())),
        ("reload", text(&record.reload)),
        ("diagnosis", text(&record.diagnosis)),
        ("troubled_rule", Field::text(record.troubled_rule.as_ref())),
        ("uptime_seconds", Field::Count(record.uptime_seconds)),
        ("clients", Field::Count(record.clients)),
    ];
    let figures = RuleCounters::default().figures().into_iter().chain(SidecarCounters::default().figures());
    let counters = figures.map(|figure| (figure.name, Field::Count(record.counter(figure.name))));
    Row(fields.into_iter().chain(counters).collect())
}

fn about_key(subject: &Subject, more: impl IntoIterator<Item = (&'static str, Field)>) -> Row {
    let fields = [
        ("key", Field::Key(subject.name.into())),
        ("db", Field::Count(subject.db.into())),
        ("rule", Field::text(subject.rule.as_ref().map(|rule| &rule.name))),
    ];
    Row(fields.into_iter().chain(more).collect())
}

pub fn hot_keys(cache: &Cache, count: usize) -> Vec<Row> {
    let keys = cache.telemetry.keys.borrow();
    let row = |entry: &Entry| {
        let traffic = [
            ("reads", Field::Count(entry.reads())),
            ("reads_per_second", Field::decimal(Some(keys.per_second(entry)))),
            ("hit_rate", Field::decimal(Some(entry.hit_rate()))),
        ];
        about_key(&entry.subject, traffic)
    };
    keys.ranked().into_iter().take(count).map(row).collect()
}

pub fn slow_fills(cache: &Cache) -> Vec<Row> {
    let fills = cache.telemetry.slow_fills.borrow();
    let rows = fills.iter().map(|fill| {
        let age = Field::Count(fill.ended.elapsed().as_secs());
        about_key(&fill.subject, [("fill_ms", Field::millis(Some(fill.took))), ("seconds_ago", age)])
    });
    rows.collect()
}

/// Lists the shapes that are being read, with the busiest first, and then those known only from misses.
pub fn shapes(cache: &Cache, count: usize) -> Vec<Row> {
    let (rules, read, coordinator) =
        (cache.rules(), cache.telemetry.shapes.borrow(), cache.misses.coordinator());
    let row = |name: Name, rule: Option<&str>, entry: Option<&Entry>, learned: Option<&Shape>| {
        let either = |is_so: Option<bool>, [yes, no]: [&str; 2]| {
            Field::text(is_so.map(|so| if so { yes } else { no }))
        };
        Row(vec![
            ("shape", Field::Key(name.into())),
            ("rule", Field::text(rule)),
            ("reads", Field::Count(entry.map_or(0, Entry::reads))),
            ("reads_per_second", Field::decimal(Some(entry.map_or(0.0, |entry| read.per_second(entry))))),
            ("hit_rate", Field::decimal(entry.map(Entry::hit_rate))),
            ("slowest_fill_ms", Field::millis(learned.and_then(|shape| shape.fills.slow()))),
            ("holds", either(learned.map(|shape| !shape.is_paused(Instant::now())), ["on", "paused"])),
            ("origin_calls_saved", learned.map_or(Field::Nothing, |shape| Field::Count(shape.account.saved))),
            ("held_in_vain_ms", Field::millis(learned.map(|shape| shape.account.held_in_vain))),
            ("unmerged", learned.map_or(Field::Nothing, |shape| unmerged(&shape.account))),
        ])
    };
    let (mut rows, mut listed) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for entry in read.ranked().into_iter().take(count) {
        let Subject { name, rule, .. } = &entry.subject;
        let rule = rule.as_ref().map(|rule| rule.name.as_str());
        let learned =
            rule.and_then(|rule| coordinator.rule(rules.named(rule)?.state.id.get()).named(name.as_bytes()));
        listed.entry(rule).or_default().push(*name);
        rows.push(row(*name, rule, Some(entry), learned));
    }
    for rule in rules.iter() {
        let (shapes, listed) = (coordinator.rule(rule.state.id.get()), listed.get(&Some(rule.name.as_str())));
        let named = shapes.iter().map(|shape| (Name::new(&shape.name), shape));
        let others = named.filter(|(name, _)| listed.is_none_or(|listed| !listed.contains(name)));
        let room = count - rows.len();
        rows.extend(others.take(room).map(|(name, shape)| row(name, Some(&rule.name), None, Some(shape))));
    }
    rows
}

/// Lists the shapes whose holds have wasted the most time, and then those that have merged the most reads.
pub fn accounts(cache: &Cache, count: usize) -> Vec<Row> {
    let (rules, coordinator) = (cache.rules(), cache.misses.coordinator());
    let of_rule = |rule: &Rc<ActiveRule>| coordinator.rule(rule.state.id.get()).iter();
    let mut shapes: Vec<_> = rules.iter().flat_map(|rule| of_rule(rule).map(move |it| (rule, it))).collect();
    shapes.sort_by_key(|(_, Shape { account, name, .. })| {
        (Reverse((account.held_in_vain.as_secs(), account.saved)), name)
    });
    let row = |(rule, shape): (&Rc<ActiveRule>, &Shape)| {
        Row(vec![
            ("shape", Field::Key(Name::new(&shape.name).into())),
            ("rule", Field::Text(rule.name.clone())),
            ("origin_calls_saved", Field::Count(shape.account.saved)),
            ("held_in_vain_ms", Field::millis(Some(shape.account.held_in_vain))),
            ("unmerged", unmerged(&shape.account)),
        ])
    };
    shapes.into_iter().take(count).map(row).collect()
}

/// Patterns and evidence can name keys, so they are left out unless `may_see_keys`.
pub fn rules(cache: &Cache, may_see_keys: bool) -> Vec<Row> {
    let (coordinator, now) = (cache.misses.coordinator(), Instant::now());
    let rules = cache.rules();
    let row = |(rule, as_set): (&Rc<ActiveRule>, &Rc<Rule>)| {
        let account = &coordinator.rule(rule.state.id.get()).account;
        let patience = rule.patience(&coordinator, now).into_iter();
        let patience = patience.map(|(library, most)| (library.name(), Field::millis(Some(most))));
        let budget = rule.budget(&coordinator, now);
        let count = |count: Option<usize>| count.map_or(Field::Nothing, |count| Field::Count(count as u64));
        let trend = rule.state.trend.borrow();
        let (recent, seconds) = trend.recent();
        let evidence = trend.finding.as_ref().map(|finding| &finding.evidence);
        let mut fields = vec![
            ("name", Field::Text(rule.name.clone())),
            ("settings", Field::text(may_see_keys.then(|| config::describe_rule(as_set)))),
            ("protection", Field::Text(rule.protection().into())),
            ("diagnosis", Field::Text(Trouble::name_or_healthy(trend.trouble()).into())),
            ("evidence", Field::text(evidence.filter(|_| may_see_keys))),
            ("remedy", Field::text(trend.finding.as_ref().map(|finding| finding.remedy))),
            ("degraded", Field::Count(cache.misses.is_degraded(rule, now).into())),
            ("degraded_by_order", Field::Count(rule.state.is_degraded.get().into())),
            ("has_fallback", Field::Count(rule.fallback.is_some().into())),
            ("reads_per_second", Field::decimal(Some(recent.reads() as f64 / seconds.max(1) as f64))),
            ("recent_hit_rate", Field::decimal(recent.hit_rate())),
            ("hit_rate", Field::decimal(Tally::of(rule.counters()).hit_rate())),
            ("usual_misses_per_second", Field::decimal(trend.baseline.get())),
            ("mean_fill_ms", Field::millis(rule.state.fill_times.mean())),
            ("patience_ms", Field::Map(Row(patience.collect()))),
            ("automatic_cap", count(coordinator.automatic_cap(rule.state.id.get(), now))),
            ("fleet_limit", count(budget.limit)),
            ("permits_in_use", count(Some(budget.in_use))),
            ("permits_wanted", count(Some(budget.queued))),
            ("own_share", count(budget.share)),
            ("held_in_vain_ms", Field::millis(Some(account.held_in_vain))),
            ("unmerged", unmerged(account)),
        ];
        fields.extend(comparison(as_set, &rule.periods(now)));
        fields
            .extend(rule.counters().figures().iter().map(|figure| (figure.name, Field::Count(figure.value))));
        Row(fields)
    };
    rules.iter().zip(rules.set.iter()).map(row).collect()
}
