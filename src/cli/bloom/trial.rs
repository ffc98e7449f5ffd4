//! Tries a list of ids on the rows that are cached. A list that lacks most of them is the wrong list.

use std::collections::BTreeSet;

use redis::RedisResult;

use crate::{
    operations::sweep::Sweep,
    protect::{
        glob::Glob,
        id_list::IdList,
        rules::{Rule, RuleSet},
    },
    upstream::ControlClient,
};

/// A smaller sample proves nothing, since its rows may all be newer than the export.
const MIN_IDS: usize = 5;
const MAX_IDS: usize = 100;
/// The most commands that are spent on one pattern, whose keys may be rare in a large Redis, or nearly all
/// markers.
const MAX_COMMANDS: usize = 1000;

type Ids = BTreeSet<Vec<u8>>;

pub async fn run(
    control: &ControlClient,
    rules: &RuleSet,
    filter: &str,
    list: &IdList,
) -> Result<(), String> {
    let mut ids = Ids::new();
    let has_filter =
        |rule: &Rule| rule.absence.as_ref().is_some_and(|it| it.bloom.as_deref() == Some(filter));
    for rule in rules.iter().filter(|rule| has_filter(rule)) {
        for pattern in &rule.patterns {
            if let Err(error) = add_cached_ids(control, rules, rule, pattern, &mut ids).await {
                tracing::warn!("cannot try the list on the keys that match {pattern}: {error}");
            }
        }
    }
    let sampled = ids.len();
    if sampled < MIN_IDS {
        return Ok(());
    }
    list.for_each(|id| _ = ids.remove(id.as_bytes()));
    match ids.first() {
        Some(example) if ids.len() * 2 > sampled => Err(format!(
            "filter {filter:?} was not loaded: the list lacks {} of {sampled} ids that have a value in Redis, \
             such as \"{}\". Write each id as it is in its key, or give --force",
            ids.len(),
            example.escape_ascii()
        )),
        _ => Ok(()),
    }
}

async fn add_cached_ids(
    control: &ControlClient,
    rules: &RuleSet,
    rule: &Rule,
    pattern: &Glob,
    ids: &mut Ids,
) -> RedisResult<()> {
    let marker = rule.absence.as_ref().map_or(&[][..], |absence| &absence.marker);
    let (mut sweep, mut commands) = (Sweep::begin(control, pattern.as_bytes()).await?, 0);
    while ids.len() < MAX_IDS
        && commands < MAX_COMMANDS
        && let Some(step) = sweep.step().await?
    {
        commands += 1;
        let is_its_own = |key: &&Vec<u8>| rules.find(step.db, key).is_some_and(|it| it.index == rule.index);
        for key in step.keys.iter().filter(is_its_own).take(MAX_IDS - ids.len()) {
            commands += 1;
            let mut start = redis::cmd("GETRANGE");
            start.arg(key).arg(0).arg(marker.len());
            match control.query::<Vec<u8>>(step.db, key, &start).await {
                Ok(start) if start.is_empty() || start == marker => {}
                Err(error) if error.code() != Some("WRONGTYPE") => return Err(error),
                _ => ids.extend(rule.id_of(key).map(Vec::from)),
            }
        }
    }
    Ok(())
}
