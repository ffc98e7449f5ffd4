//! A bounded scan of Redis, for what each rule matches.

use std::time::{Duration, Instant};

use redis::{RedisResult, Value, cmd};

use crate::{
    advice::checkup::{Finding, Level, Matches},
    config::Address,
    protect::{
        envelope::{self, Stored},
        own_keys,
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
        let (deadline, mut cursor) = (Instant::now() + LONGEST_SCAN / shares as u32, 0_u64);
        for _ in 0..MAX_KEYS.div_ceil(PAGE * shares) {
            let keys: Vec<Vec<u8>>;
            (cursor, keys) =
                control.query_on(node, db, cmd("SCAN").arg(cursor).arg("COUNT").arg(PAGE)).await?;
            let (mut questions, mut starts, mut askers) = (redis::pipe(), redis::pipe(), Vec::new());
            for key in keys.iter().filter(|key| !own_keys::is_own(key)) {
                if let Some(rule) =
                    self.count(db, key).filter(|&rule| self.found[rule].0.keys <= TTLS_PER_RULE)
                {
                    questions.cmd("PTTL").arg(key);
                    starts.cmd("GETRANGE").arg(key).arg(0).arg(envelope::HEADER_LEN - 1);
                    askers.push(rule);
                }
            }
            if !askers.is_empty() && !self.has_envelopes {
                let starts: Vec<Value> =
                    control.pipeline_on(node, db, starts.ignore_errors()).await.unwrap_or_default();
                self.has_envelopes = starts.iter().any(is_envelope);
            }
            if !askers.is_empty() {
                // Keys that this user may not read, or that have just moved, only leave a TTL unknown.
                let ttls: Vec<i64> = control.pipeline_on(node, db, &questions).await.unwrap_or_default();
                for (rule, ms) in askers.into_iter().zip(ttls).filter(|(_, ms)| *ms > 0) {
                    let longest = &mut self.found[rule].0.longest_ttl;
                    *longest = (*longest).max(Some(Duration::from_millis(ms as u64)));
                }
            }
            if cursor == 0 || Instant::now() >= deadline {
                break;
            }
        }
        self.is_complete &= cursor == 0;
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

fn is_envelope(start: &Value) -> bool {
    matches!(start, Value::BulkString(start) if !matches!(envelope::open(start), Stored::Plain(_)))
}
