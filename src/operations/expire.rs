//! Soft expiry, which replaces a flush: keys expire one by one, and hot ones are refreshed without a wait.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fmt,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisResult};
use tokio::{task::spawn_local, time::sleep};

use super::sweep::{self, Sweep};
use crate::{
    cache::{ActiveRule, Cache, Kind, scripts::with_envelope_functions},
    protect::{envelope::NO_TTL_MS, ttl},
    upstream::ControlClient,
};

const MAX_CONCURRENT: usize = 4;
/// Redis is left alone for this many times as long as each step took.
const REST_FACTOR: u32 = 2;
const LONGEST_REST: Duration = Duration::from_millis(50);
/// The TTL that is assumed where a rule's stale window depends on the TTL.
const ASSUMED_TTL_MS: u64 = 60_000;

/// The reasons for leaving a key as it is. Each has a word for clients, and a phrase for people.
const REASONS: [(&str, &str); 6] = [
    (PLAIN_WITH_TTL, "plain strings with a TTL, which might be locks"),
    ("due_sooner", "due sooner anyway"),
    ("counters", "counters"),
    ("other_types", "not strings"),
    (UNPROTECTED, "under no rule"),
    (INACCESSIBLE, "closed to this user, or written by a later snowshed"),
];
const PLAIN_WITH_TTL: &str = "plain_with_ttl";
const UNPROTECTED: &str = "unprotected";
const INACCESSIBLE: &str = "inaccessible";

/// A request to let the keys that match a pattern expire within a window.
pub struct Expiry {
    pub pattern: Vec<u8>,
    pub window: Duration,
    /// Whether plain strings with a TTL are changed too, though they might be locks.
    pub includes_plain: bool,
}

/// Counts the keys that matched the pattern, by the word for what became of them.
#[derive(Debug, Default)]
pub struct Expired(BTreeMap<String, u64>);

impl Expired {
    fn add(&mut self, word: &str, keys: usize) {
        *self.0.entry(word.into()).or_default() += keys as u64;
    }

    fn count(&self, word: &str) -> u64 {
        self.0.get(word).copied().unwrap_or(0)
    }

    pub fn changed(&self) -> u64 {
        self.count("changed")
    }

    pub fn skipped(&self) -> u64 {
        self.reasons().map(|(_, keys)| keys).sum()
    }

    pub fn reasons(&self) -> impl Iterator<Item = (&'static str, u64)> {
        REASONS.iter().map(|(word, _)| (*word, self.count(word))).filter(|(_, keys)| *keys > 0)
    }

    pub fn has_left_plain_keys(&self) -> bool {
        self.count(PLAIN_WITH_TTL) > 0
    }
}

impl fmt::Display for Expired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} changed, {} skipped", self.changed(), self.skipped())?;
        let reasons = REASONS.iter().filter(|(word, _)| self.count(word) > 0);
        let reasons: Vec<_> = reasons.map(|(word, why)| format!("{why}: {}", self.count(word))).collect();
        if reasons.is_empty() { Ok(()) } else { write!(f, " ({})", reasons.join("; ")) }
    }
}

/// Runs soft expiries, but only a few at once.
pub struct SoftExpiries {
    cache: Rc<Cache>,
    running: Cell<usize>,
}

impl SoftExpiries {
    pub fn new(cache: Rc<Cache>) -> Self {
        Self { cache, running: Cell::new(0) }
    }

    /// Brings the expiry of matching protected keys, in every database, forward to within the window.
    /// It runs to its end even if the caller stops waiting.
    pub async fn run(self: &Rc<Self>, control: ControlClient, expiry: Expiry) -> Result<Expired, String> {
        if self.running.get() >= MAX_CONCURRENT {
            return Err(format!("{MAX_CONCURRENT} soft expiries are already running on this sidecar"));
        }
        self.running.update(|count| count + 1);
        let expiries = self.clone();
        let work = spawn_local(async move {
            let mut tally = Expired::default();
            let outcome = expiries.sweep_and_expire(&control, &expiry, &mut tally).await;
            expiries.running.update(|count| count - 1);
            if let Err(error) = outcome {
                let problem =
                    format!("the soft expiry stopped after changing {} keys: {error}", tally.changed());
                tracing::warn!("{problem}");
                return Err(problem);
            }
            let (pattern, window) =
                (expiry.pattern.escape_ascii(), humantime::format_duration(expiry.window));
            tracing::info!("expiring \"{pattern}\" over {window}: {tally}");
            Ok(tally)
        });
        work.await.map_err(|error| error.to_string())?
    }

    async fn sweep_and_expire(
        &self,
        control: &ControlClient,
        expiry: &Expiry,
        tally: &mut Expired,
    ) -> RedisResult<()> {
        let (script, began) = (with_envelope_functions(include_str!("expire.lua")), Instant::now());
        let mut sweep = Sweep::begin(control, &expiry.pattern).await?;
        loop {
            let step_began = Instant::now();
            let Some(step) = sweep.step().await? else { return Ok(()) };
            let (rules, left) = (self.cache.rules().clone(), expiry.window.saturating_sub(began.elapsed()));
            let protected = step.keys.iter().filter_map(|key| Some((key, rules.find(step.db, key)?)));
            // Without envelopes every cached copy is a plain string, so only known locks and state are spared.
            let includes_plain = |key, rule: &ActiveRule| {
                let kind = self.cache.misses.refresh.kind(self.cache.key_id(step.db, key), step_began);
                expiry.includes_plain || !rule.wraps() && kind == Kind::Copy
            };
            let calls: Vec<_> = protected
                .map(|(key, rule)| (key, expire_call(&script, key, rule, left, includes_plain(key, rule))))
                .collect();
            tally.add(UNPROTECTED, step.keys.len() - calls.len());
            for outcome in step.run::<String>(calls.into_iter()).await? {
                match outcome {
                    Ok(word) => tally.add(&word, 1),
                    // SCAN also lists the keys that are outside the user's ACL patterns.
                    Err(error) if is_about_one_key(&error) => tally.add(INACCESSIBLE, 1),
                    Err(error) => return Err(error),
                }
            }
            sleep(LONGEST_REST.min(step_began.elapsed() * REST_FACTOR)).await;
        }
    }
}

fn expire_call(script: &str, key: &[u8], rule: &ActiveRule, window: Duration, includes_plain: bool) -> Cmd {
    let mut expire_call = sweep::eval(script, key);
    expire_call.arg(rand::random_range(0..=window.as_millis() as u64));
    let stale_ms = if rule.wraps() { ttl::stale_window(rule, ASSUMED_TTL_MS) } else { 0 };
    expire_call.arg(stale_ms).arg(NO_TTL_MS).arg(includes_plain);
    expire_call
}

fn is_about_one_key(error: &redis::RedisError) -> bool {
    error.detail().is_some_and(|detail| detail.contains("to access") || detail.contains("later snowshed"))
}
