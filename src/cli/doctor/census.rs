//! A bounded scan of Redis, for what each rule matches.

use std::time::{Duration, Instant};

use redis::RedisResult;

use crate::{
    advice::checkup::{Finding, Level, Matches},
    config::Address,
    operations::sweep::Sweep,
    protect::{
        envelope,
        rules::{Rule, RuleSet},
    },
    upstream::ControlClient,
};

/// These two limits are shared out among the primaries and their databases.
const MAX_KEYS: usize = 200_000;
const LONGEST_SCAN: Duration = Duration::from_secs(20);
const PAGE: usize = 1000;
const TTLS_PER_RULE: u64 = 500;

pub struct Census<'a> {
    rules: &'a RuleSet,
    primaries: usize,
    /// For each rule, by its index, what it matches and one of its keys.
    found: Vec<(Matches, Option<Vec<u8>>)>,
    pub scanned: u64,
    pub is_complete: bool,
    pub has_envelopes: bool,
}

impl<'a> Census<'a> {
    pub fn new(rules: &'a RuleSet, primaries: usize) -> Self {
        Self {
            rules,
            primaries,
            found: vec![Default::default(); rules.len()],
            scanned: 0,
            is_complete: true,
            has_envelopes: false,
        }
    }

    pub fn matches(&self, rule: &Rule) -> &Matches {
        &self.found[rule.index].0
    }

    /// Returns each rule's name with a key that it protects. If none was found, the key is made up from its
    /// pattern.
    pub fn specimens(&self) -> Vec<(&'a str, Vec<u8>)> {
        let made_up = |rule: &Rule| match &rule.patterns[0] {
            glob if glob.has_star() => [glob.literal_prefix(), b"0"].concat(),
            glob => glob.literal_prefix().into(),
        };
        let rules = self.rules.iter().zip(&self.found);
        rules
            .map(|(rule, (_, key))| (rule.name.as_str(), key.clone().unwrap_or_else(|| made_up(rule))))
            .collect()
    }

    /// Returns a finding only if the scan fails.
    pub async fn take(
        &mut self,
        control: &ControlClient,
        node: &Address,
        databases: &[u32],
    ) -> Option<Finding> {
        let is_covered = |db: &u32| self.rules.iter().any(|rule| rule.db.is_none_or(|only| only == *db));
        let databases: Vec<_> = databases.iter().copied().filter(is_covered).collect();
        for &db in &databases {
            if let Err(error) = self.scan(control, node, db, self.primaries * databases.len()).await {
                self.is_complete = false;
                return Some(Level::Skipped.of(format!("what the rules match: {error}")));
            }
        }
        None
    }

    async fn scan(
        &mut self,
        control: &ControlClient,
        node: &Address,
        db: u32,
        shares: usize,
    ) -> RedisResult<()> {
        let (deadline, steps) =
            (Instant::now() + LONGEST_SCAN / shares as u32, MAX_KEYS.div_ceil(PAGE * shares));
        let mut sweep = Sweep::of(control, vec![(node.clone(), db)]).at_most(steps as u64, PAGE as u64);
        while let Some(step) = sweep.step().await? {
            let mut is_sampled =
                |key| self.count(db, key).filter(|&it| self.found[it].0.keys <= TTLS_PER_RULE);
            let (keys, rules): (Vec<_>, Vec<_>) =
                step.keys.iter().filter_map(|key| Some((key, is_sampled(key)?))).unzip();
            // Keys that this user may not read only leave their TTLs and envelopes unknown.
            if !self.has_envelopes {
                let starts = step.headers(&keys).await.unwrap_or_default();
                self.has_envelopes = starts.iter().flatten().any(|start| envelope::looks_wrapped(start));
            }
            for (rule, ms) in rules.into_iter().zip(step.ttls(&keys).await.unwrap_or_default()) {
                let longest = &mut self.found[rule].0.longest_ttl_ms;
                *longest = (*longest).max(ms.filter(|ms| *ms > 0));
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        self.is_complete &= sweep.has_reached_end;
        Ok(())
    }

    /// Returns the index of the rule that protects the key.
    fn count(&mut self, db: u32, key: &[u8]) -> Option<usize> {
        self.scanned += 1;
        let protector = self.rules.find(db, key).map(|rule| rule.index);
        for (rule, (matches, specimen)) in self.rules.iter().zip(&mut self.found) {
            if protector == Some(rule.index) {
                matches.keys += 1;
                specimen.get_or_insert_with(|| key.into());
            } else if matches.keys == 0 && rule.db.is_none_or(|only| only == db) {
                matches.taken_away += u64::from(rule.patterns.iter().any(|glob| glob.matches(key)));
            }
        }
        protector
    }
}
