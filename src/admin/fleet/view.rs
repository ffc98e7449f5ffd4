//! The whole fleet, as its records show it.

use std::{cmp::Reverse, collections::BTreeMap, io};

use redis::{Cmd, RedisResult};
use serde::Serialize;
use tokio::task::spawn_blocking;

use super::record::{self, GENERATION_SECONDS, Record};
use crate::{stats::Periods, upstream::ControlClient};

/// A sidecar that has missed two records in a row is taken to have gone.
const GONE_AFTER_SECONDS: u64 = 25;

#[derive(Clone, Serialize)]
pub struct Member {
    #[serde(flatten)]
    pub record: Record,
    pub seconds_ago: u64,
    pub is_gone: bool,
    /// Whether its rules differ from those that most of the fleet has.
    pub has_other_rules: bool,
}

impl Member {
    pub fn is_in_trouble(&self) -> bool {
        !self.is_gone && self.record.diagnosis != "healthy"
    }

    pub fn has_failed_to_reload(&self) -> bool {
        !self.is_gone && self.record.has_failed_to_reload()
    }
}

/// The fleet's members, with those that need attention first.
#[derive(Clone, Default)]
pub struct View(pub Vec<Member>);

/// The sidecar that reads the records.
pub struct Viewer {
    /// The reader's own record, which is fresher than the one in Redis.
    pub own: Option<Record>,
    /// When the reader last failed to write its record. The others may have failed too, so their silence
    /// before that time does not mean that they have gone.
    pub last_failure: u64,
}

impl View {
    pub async fn read(control: &ControlClient, now: u64, viewer: Viewer) -> RedisResult<Self> {
        let mut stored = Vec::new();
        for key in record::keys(now).iter().rev() {
            stored.extend(control.query::<Vec<Vec<u8>>>(0, key.as_bytes(), &Cmd::hvals(key)).await?);
        }
        // A thousand records take long enough to parse that clients would notice.
        let parse = move || Self::of(stored.iter().filter_map(|bytes| Record::decode(bytes)), now, viewer);
        Ok(spawn_blocking(parse).await.map_err(io::Error::other)?)
    }

    /// Of two records with one name, the later in `records` counts.
    pub fn of(records: impl IntoIterator<Item = Record>, now: u64, viewer: Viewer) -> Self {
        let recent = records.into_iter().filter(|it| now.saturating_sub(it.time) <= GENERATION_SECONDS);
        let by_name: BTreeMap<_, _> = recent.chain(viewer.own).map(|it| (it.name.clone(), it)).collect();
        let is_gone = |it: &Record| now.saturating_sub(it.time.max(viewer.last_failure)) > GONE_AFTER_SECONDS;
        let mut configs = BTreeMap::<_, usize>::new();
        for record in by_name.values().filter(|it| !is_gone(it)) {
            *configs.entry(record.config.clone()).or_default() += 1;
        }
        let usual = configs.into_iter().max_by_key(|(_, count)| *count).map(|(config, _)| config);
        let member = |record: Record| Member {
            seconds_ago: now.saturating_sub(record.time),
            is_gone: is_gone(&record),
            has_other_rules: !is_gone(&record) && usual.as_ref() != Some(&record.config),
            record,
        };
        let mut members: Vec<_> = by_name.into_values().map(member).collect();
        members.sort_by_key(|it| {
            Reverse((it.is_in_trouble(), it.has_failed_to_reload(), it.is_gone, it.has_other_rules))
        });
        Self(members)
    }

    pub fn count(&self, is_so: impl Fn(&Member) -> bool) -> usize {
        self.0.iter().filter(|member| is_so(member)).count()
    }

    fn running(&self) -> impl Iterator<Item = &Record> {
        self.0.iter().filter(|member| !member.is_gone).map(|member| &member.record)
    }

    /// The sum of one counter over the running sidecars.
    pub fn total(&self, counter: &str) -> u64 {
        self.running().map(|record| record.counter(counter)).fold(0, u64::saturating_add)
    }

    /// Sums one rule's figures over the running sidecars. Returns `None` if the rule is in none of their
    /// records.
    pub fn periods(&self, rule: &str) -> Option<Periods> {
        self.running().filter_map(|record| record.periods.get(rule).copied()).reduce(Periods::plus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(name: &str, time: u64, config: &str, diagnosis: &str) -> Record {
        let stored = format!(
            r#"1:{{"name":"{name}","time":{time},"config":"{config}","diagnosis":"{diagnosis}",
            "reload":"ok","counters":{{"hits":7}},"from_a_later_release":[]}}"#
        );
        Record::decode(stored.as_bytes()).unwrap()
    }

    fn view(last_failure: u64) -> View {
        let records = [
            record("a", 900, "x", "flush"),
            record("a", 995, "x", "healthy"),
            record("b", 995, "y", "healthy"),
            record("c", 970, "y", "healthy"),
            record("d", 995, "x", "avalanche"),
            record("long gone", 600, "y", "healthy"),
        ];
        View::of(records, 1000, Viewer { own: None, last_failure })
    }

    #[test]
    fn sidecars_that_need_attention_come_first() {
        let view = view(0);
        let listed = view.0.iter().map(|it| (it.record.name.as_str(), it.is_gone, it.has_other_rules));
        let expected = [("d", false, false), ("c", true, false), ("b", false, true), ("a", false, false)];
        assert_eq!(listed.collect::<Vec<_>>(), expected);
        assert_eq!(view.total("hits"), 21);
    }

    #[test]
    fn nobody_has_gone_while_redis_takes_no_records() {
        assert_eq!(view(990).count(|member| member.is_gone), 0);
    }

    #[test]
    fn a_record_of_another_version_is_not_guessed_at() {
        assert!([&b"2:{}"[..], b"1:[", b""].into_iter().all(|bytes| Record::decode(bytes).is_none()));
    }
}
