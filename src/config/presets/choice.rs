//! Turns a preset, with one application's prefix and database, into rules.

use std::fmt;

use super::preset::{Expiry, Holds, Part, Prefix, Preset};
use crate::{
    config::{error::Result, rule::with_flagged, table::Table},
    protect::{
        glob::{self, Glob},
        rules::{Jitter, Rule, Span, Stale},
    },
};

const NO_JITTER: Jitter = Jitter { span: Span::Share(0.0), early: true, chosen: true };

/// A preset, as one application uses it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    pub preset: &'static Preset,
    pub prefix: Option<String>,
    pub db: Option<u32>,
}

impl Choice {
    pub fn of(preset: &'static Preset) -> Self {
        Self { preset, prefix: None, db: None }
    }

    pub fn note(&self) -> Option<String> {
        let note = self.preset.prefix.note.filter(|_| self.prefix.is_none())?;
        Some(format!("the {} preset {note}", self.preset.name))
    }

    /// Returns no rule if the preset needs a prefix and has not been given one.
    pub fn rules(&self) -> Vec<Rule> {
        let Preset { name, prefix: Prefix { defaults, .. }, db, client_timeout, parts, .. } = self.preset;
        let given = self.whole_prefix().map(|prefix| glob::escape(&prefix));
        let prefixes = given.as_deref().map_or(defaults.to_vec(), |given| vec![given]);
        let any_prefix: Vec<_> = given.as_deref().into_iter().chain(defaults.iter().copied()).collect();
        let globs = |patterns: &[&str]| {
            let expand = |pattern: &&str| match (pattern.strip_prefix("{any}"), pattern.split_once("{}")) {
                (Some(after), _) => any_prefix.iter().map(|prefix| format!("{prefix}{after}")).collect(),
                (_, Some((before, after))) => {
                    prefixes.iter().map(|prefix| format!("{before}{prefix}{after}")).collect()
                }
                _ => vec![pattern.replace("{?}", given.as_deref().unwrap_or_default())],
            };
            patterns.iter().flat_map(expand).map(|pattern| Glob::new(pattern.as_bytes())).collect()
        };
        let rule = |part: &Part| {
            let base = Rule::with_defaults(&format!("{name}{}", part.name));
            Rule {
                patterns: globs(part.patterns),
                except: globs(part.except),
                db: self.db.or(*db),
                jitter: if part.holds == Holds::Copies { base.jitter } else { NO_JITTER },
                fill_nx: part.fill_nx,
                client_timeout: *client_timeout,
                ..base
            }
        };
        if prefixes.is_empty() { Vec::new() } else { parts.iter().map(rule).collect() }
    }

    /// Returns the rules with `--stale` and the like applied, as far as the framework can bear them.
    pub(in crate::config) fn flagged_rules(&self, flags: &Table) -> Result<Vec<Rule>> {
        let default_prefix = self.preset.prefix.defaults.first().map(ToString::to_string);
        let prefix = self.whole_prefix().or(default_prefix).unwrap_or_default();
        let flagged = |(rule, part): (Rule, &Part)| {
            let mut rule = with_flagged(flags, rule)?;
            rule.fence &= part.holds != Holds::Versions;
            if matches!(rule.stale, Stale::Window(_)) {
                rule.invalidated_by =
                    part.invalidated_by.iter().map(|key| format!("{prefix}{key}")).collect();
                if flags.get("jitter").is_none() {
                    // The jitter's sign decides whether a value may be served after its TTL.
                    rule.jitter.early = self.preset.expiry != Expiry::Ttl;
                    rule.jitter.chosen |= rule.jitter.early;
                }
            }
            Ok(rule)
        };
        self.rules().into_iter().zip(self.preset.parts).map(flagged).collect()
    }

    /// The given prefix as keys have it, whether or not the user wrote its separator.
    fn whole_prefix(&self) -> Option<String> {
        let separator = self.preset.prefix.separator;
        let mut prefix = self.prefix.as_ref()?.trim_end_matches(|end| separator.contains(end)).to_owned();
        if !prefix.is_empty() {
            prefix.extend(separator.chars().last());
        }
        Some(prefix)
    }
}

/// Writes the choice as `--preset` takes it.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.preset.name;
        match (&self.prefix, self.db) {
            (None, None) => write!(f, "{name}"),
            (None, Some(db)) => write!(f, "{name}:db={db}"),
            (Some(prefix), None) => write!(f, "{name}:prefix={prefix}"),
            (Some(prefix), Some(db)) => write!(f, "{name}:prefix={prefix},db={db}"),
        }
    }
}
