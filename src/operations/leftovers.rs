//! Finds out whether envelopes are left under the rules that write none.
//!
//! Until that is known, commands on such a rule's keys take the steps that an envelope needs. A sample of
//! the keys settles it at first. Once an envelope has been met, only a whole pass that finds none does.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use redis::RedisResult;
use tokio::time::sleep;

use super::sweep::{KEYS_PER_STEP, Step, Sweep};
use crate::{
    cache::{ActiveRule, Cache, Leftovers},
    protect::envelope,
    upstream::{BorrowedCredentials, ControlClient},
};

/// A sample takes this many steps through each database.
const SAMPLED_STEPS: u64 = 10;
/// A whole pass rests this long after each step, and so looks at about 1,000 keys a second.
const REST: Duration = Duration::from_millis(100);
/// A whole pass waits for an envelope to go, and looks at it again this often.
const RETRY: Duration = Duration::from_secs(2);
/// Each refusal lands in Redis's `ACL LOG`, so a user who was refused is not tried again for this long.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(600);

pub async fn watch(cache: Rc<Cache>) {
    tokio::join!(
        repeat(&cache, |it| it == Leftovers::Unknown, sample),
        repeat(&cache, |it| matches!(it, Leftovers::Met(_)), pass),
    );
}

/// Does the work whenever there are rules in a state that calls for it.
async fn repeat(
    cache: &Cache,
    applies: impl Fn(Leftovers) -> bool,
    work: impl AsyncFn(&Cache, &ControlClient, &[Rc<ActiveRule>]) -> RedisResult<()>,
) {
    let credentials = BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL);
    loop {
        let is_concerned = |rule: &&Rc<ActiveRule>| !rule.may_wrap && applies(rule.state.leftovers.get());
        let rules: Vec<_> = cache.rules().iter().filter(is_concerned).cloned().collect();
        let work = async |control| work(cache, &control, &rules).await;
        let has_failed = !rules.is_empty() && credentials.run(&cache.upstream, work).await.is_err();
        sleep(if has_failed { RETRY } else { REST * 2 }).await;
    }
}

async fn sample(cache: &Cache, control: &ControlClient, rules: &[Rc<ActiveRule>]) -> RedisResult<()> {
    let in_force = cache.rules().clone();
    let mut sweep = Sweep::begin(control, b"*").await?.at_most(SAMPLED_STEPS, KEYS_PER_STEP);
    while let Some(step) = sweep.step().await? {
        finds_envelope(cache, &step, rules).await?;
    }
    // After a reload the rules may cover other keys.
    if Rc::ptr_eq(&in_force, &cache.rules()) {
        for rule in rules.iter().filter(|rule| rule.state.leftovers.get() == Leftovers::Unknown) {
            rule.state.leftovers.set(Leftovers::None);
            tracing::debug!("rule {:?}: a sample has found no envelopes", rule.name);
        }
    }
    Ok(())
}

async fn pass(cache: &Cache, control: &ControlClient, rules: &[Rc<ActiveRule>]) -> RedisResult<()> {
    let (mut sweep, began) = (Sweep::begin(control, b"*").await?, Instant::now());
    while let Some(step) = sweep.step().await? {
        while finds_envelope(cache, &step, rules).await? {
            sleep(RETRY).await;
        }
        sleep(REST).await;
    }
    // An envelope that was met during the pass may have been written behind it.
    for rule in rules.iter().filter(|it| matches!(it.state.leftovers.get(), Leftovers::Met(at) if at < began))
    {
        rule.state.leftovers.set(Leftovers::None);
        tracing::info!("rule {:?}: no envelopes are left", rule.name);
    }
    Ok(())
}

/// Looks at the step's keys that belong to these rules, and marks each rule that has an envelope.
async fn finds_envelope(cache: &Cache, step: &Step<'_>, rules: &[Rc<ActiveRule>]) -> RedisResult<bool> {
    let in_force = cache.rules().clone();
    let rule_of = |key: &[u8]| {
        let found = in_force.find(step.db, key).filter(|rule| !rule.may_wrap);
        found.filter(|found| rules.iter().any(|rule| Rc::ptr_eq(&rule.state, &found.state)))
    };
    let keys: Vec<_> = step.keys.iter().filter(|key| rule_of(key).is_some()).collect();
    let mut has_found = false;
    for (start, key) in step.headers(&keys).await?.into_iter().zip(keys) {
        match start {
            Ok(start) if envelope::looks_wrapped(&start) => {
                rule_of(key).inspect(|rule| rule.note_envelope(Instant::now()));
                has_found = true;
            }
            Err(error) if error.code() != Some("WRONGTYPE") => return Err(error),
            _ => {}
        }
    }
    Ok(has_found)
}
