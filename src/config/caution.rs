//! Settings that are valid, but seldom what was meant.

use crate::protect::{glob::Glob, rules::Rule};

pub fn caution(rule: &Rule) -> Option<&'static str> {
    let matches_all = |glob: &Glob| glob.as_bytes().iter().all(|byte| *byte == b'*');
    (rule.except.is_empty() && rule.patterns.iter().any(matches_all)).then_some(
        "`*` matches every key, so reads of queues, results and flags that are simply absent are held too: \
         name the cache's prefix, as `snowshed advise` does, or list the others under `except`",
    )
}

/// A sentence for each rule that has a [`caution`].
pub fn cautions(settings: &super::Settings) -> impl Iterator<Item = String> {
    settings.rules.iter().filter_map(|rule| Some(format!("rule {:?}: {}", rule.name, caution(rule)?)))
}
