//! A flush that does not hurt: keys expire one by one, behind their stale values.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisResult};
use tokio::{task::spawn_local, time::sleep};

use super::{
    Operations,
    sweep::{self, Sweep},
};
use crate::{
    cache::scripts::with_envelope_functions,
    protect::{envelope::NO_TTL_MS, rules::Rule, ttl},
    upstream::ControlClient,
};

const MAX_CONCURRENT: usize = 4;
/// Redis is left alone for this many times as long as each step took.
const REST: u32 = 2;
const LONGEST_REST: Duration = Duration::from_millis(50);
/// For a rule whose stale window depends on the TTL.
const ASSUMED_TTL_MS: u64 = 60_000;

/// Counts of the keys that matched the pattern.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expired {
    pub changed: u64,
    pub skipped: u64,
}

impl Operations {
    /// Brings the expiry of matching protected keys, in every database, forward to within `window`.
    /// It runs to its end even if the caller stops waiting.
    pub async fn expire(
        self: &Rc<Self>,
        control: ControlClient,
        pattern: &[u8],
        window: Duration,
    ) -> Result<Expired, String> {
        if self.expiries_running.get() >= MAX_CONCURRENT {
            return Err(format!("{MAX_CONCURRENT} soft expiries are already running on this sidecar"));
        }
        self.expiries_running.update(|count| count + 1);
        let (operations, pattern) = (self.clone(), pattern.to_vec());
        let work = spawn_local(async move {
            let (mut tally, shown) = (Expired::default(), pattern.escape_ascii());
            let outcome = operations.sweep_and_expire(&control, &pattern, window, &mut tally).await;
            operations.expiries_running.update(|count| count - 1);
            let Expired { changed, skipped } = tally;
            outcome
                .map(|()| tally)
                .map_err(|error| format!("the soft expiry stopped after changing {changed} keys: {error}"))
                .inspect_err(|problem| tracing::warn!("{problem}"))
                .inspect(|_| {
                    let window = humantime::format_duration(window);
                    tracing::info!(
                        "expiring \"{shown}\" over {window}: {changed} changed, {skipped} skipped"
                    );
                })
        });
        work.await.map_err(|error| error.to_string())?
    }

    async fn sweep_and_expire(
        &self,
        control: &ControlClient,
        pattern: &[u8],
        window: Duration,
        tally: &mut Expired,
    ) -> RedisResult<()> {
        let (script, began) = (with_envelope_functions(include_str!("expire.lua")), Instant::now());
        let mut sweep = Sweep::begin(control, pattern).await?;
        loop {
            let step_began = Instant::now();
            let Some(step) = sweep.step().await? else { return Ok(()) };
            let (rules, left) = (self.cache.rules().clone(), window.saturating_sub(began.elapsed()));
            let protected = step.keys.iter().filter_map(|key| Some((&key[..], rules.find(step.db, key)?)));
            let calls: Vec<_> = protected.map(|(key, rule)| (key, call(&script, key, rule, left))).collect();
            tally.skipped += (step.keys.len() - calls.len()) as u64;
            for outcome in sweep.run(&step, &calls).await? {
                match outcome {
                    Ok(word) if word == "changed" => tally.changed += 1,
                    // SCAN also lists the keys that are outside the user's ACL patterns.
                    Err(error) if !is_about_one_key(&error) => return Err(error),
                    _ => tally.skipped += 1,
                }
            }
            sleep(LONGEST_REST.min(step_began.elapsed() * REST)).await;
        }
    }
}

fn call(script: &str, key: &[u8], rule: &Rule, window: Duration) -> Cmd {
    let mut call = sweep::eval(script, key);
    call.arg(rand::random_range(0..=window.as_millis() as u64));
    call.arg(ttl::stale_window(rule, ASSUMED_TTL_MS)).arg(NO_TTL_MS);
    call
}

fn is_about_one_key(error: &redis::RedisError) -> bool {
    error.detail().is_some_and(|detail| detail.contains("to access") || detail.contains("later snowshed"))
}
