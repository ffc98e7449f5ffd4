//! Ready-made rules for the cache keys of common frameworks.

mod catalogue;
mod parse;

use std::{fmt, time::Duration};

pub use catalogue::PRESETS;
pub(super) use parse::choices;

use super::{error::Result, rule::with_flagged, table::Table};
use crate::protect::{
    glob::Glob,
    rules::{Jitter, Rule, Span, Stale},
};

const NO_JITTER: Jitter = Jitter { span: Span::Share(0.0), early: true, chosen: true };

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Preset {
    pub name: &'static str,
    pub prefix: Prefix,
    pub db: Option<u32>,
    expiry: Expiry,
    /// The framework's default read timeout, where its client may not name itself.
    client_timeout: Option<Duration>,
    parts: &'static [Part],
}

/// How a library makes its values expire.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Expiry {
    Ttl,
    /// It also keeps a deadline inside each value, so jitter stays negative under `--stale`.
    InValue,
    /// It also gives Redis that deadline, which only a negative jitter moves.
    Deadline,
}

/// What an application's keys start with.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Prefix {
    /// Globs. With none, no guess is safe and the user must give it.
    defaults: &'static [&'static str],
    /// What the framework calls it.
    setting: &'static str,
    /// These are trimmed from the end of a given prefix, and the last of them is put there.
    separator: &'static str,
    /// A regular expression for the start of a key that may be the framework's. It captures the prefix.
    pub telltale: Option<&'static str>,
    /// Why the default may well select nothing.
    note: Option<&'static str>,
}

/// One rule of a preset.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Part {
    /// Follows the preset's name in the rule's.
    name: &'static str,
    patterns: &'static [&'static str],
    except: &'static [&'static str],
    /// Keys, without the prefix. They need envelopes, so they apply only under a `--stale` span.
    invalidated_by: &'static [&'static str],
    fill_nx: bool,
    holds: Holds,
}

/// What the names of a rule's keys prove about their values. Only a copy has its TTL shortened by default.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Holds {
    Copies,
    /// Whatever the application chooses, which may be a revoked token, a replay record or a cooldown.
    Anything,
    /// Stamps that outdate other keys. `--fence` does not apply to them.
    Versions,
}

impl Preset {
    /// Whether it selects whatever the application caches, and so keeps every TTL exact.
    pub fn takes_anything(&self) -> bool {
        self.parts.iter().any(|part| part.holds == Holds::Anything)
    }

    /// Whether its library writes deadlines, which only a jitter that is set explicitly moves.
    pub fn writes_deadlines(&self) -> bool {
        self.expiry == Expiry::Deadline
    }
}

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

    /// None if the preset needs a prefix and has not been given one.
    pub fn rules(&self) -> Vec<Rule> {
        let Preset { name, prefix: Prefix { defaults, .. }, db, client_timeout, parts, .. } = self.preset;
        let given = self.whole_prefix().map(|prefix| escaped(&prefix));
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

    /// With `--stale` and the like laid over them, as far as the framework can bear it.
    pub(super) fn flagged_rules(&self, flags: &Table) -> Result<Vec<Rule>> {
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

/// As `--preset` takes it.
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

fn escaped(text: &str) -> String {
    let escape =
        |letter: char| if "*?[]\\".contains(letter) { format!("\\{letter}") } else { letter.to_string() };
    text.chars().map(escape).collect()
}
