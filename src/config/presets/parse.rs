//! Parses `--preset django,laravel:prefix=shop_,db=0`, and the same as tables in the file.

use std::str::FromStr;

use super::{Choice, PRESETS, Preset};
use crate::config::{
    error::Result,
    names::Section,
    table::{Entry, Table, Value},
    values::{choice, integer},
};

const MAX_PREFIX_BYTES: usize = 256;

/// Returns each choice once, in the order that their rules are tried.
pub fn choices(entry: &Entry) -> Result<Vec<Choice>> {
    let items = match &entry.value {
        Value::List(items) => items,
        single => std::slice::from_ref(single),
    };
    let mut choices = Vec::new();
    for item in items {
        match item {
            Value::Text(text) => choices.extend(from_list(text).map_err(|problem| entry.error(problem))?),
            Value::Table(table) => choices.push(from_table(table)?),
            _ => return Err(entry.error("expected a name in quotes, a [[preset]] table, or a list of them")),
        }
    }
    if let Some(Choice { preset, .. }) = choices.iter().find(|choice| choice.rules().is_empty()) {
        let Preset { name, prefix, .. } = preset;
        return Err(entry.error(format!(
            "{name} cannot tell its keys from another application's without a prefix, which is {}; write \
             {name}:prefix=PREFIX. `snowshed advise` can find it",
            prefix.setting
        )));
    }
    let mut seen = std::collections::HashSet::new();
    choices.retain(|choice| seen.insert(choice.clone()));
    choices.sort_by_key(|choice| PRESETS.iter().position(|preset| preset.name == choice.preset.name));
    Ok(choices)
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        from_list(text)?.pop().ok_or_else(|| "expected a preset".into())
    }
}

/// A comma is followed by another preset, or by another parameter of the last one.
fn from_list(text: &str) -> Result<Vec<Choice>, String> {
    let mut choices = Vec::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (start, rest) = item.split_once(':').unwrap_or((item, ""));
        let parameter = if start.contains('=') {
            item
        } else {
            choices.push(Choice::of(preset(start)?));
            rest
        };
        match (choices.last_mut(), parameter.split_once('=').map(|(name, value)| (name.trim(), value.trim())))
        {
            (Some(last), Some(("prefix", value))) if last.prefix.is_none() => {
                last.prefix = Some(prefix(value)?)
            }
            (Some(last), Some(("db", value))) if last.db.is_none() => last.db = Some(database(value)?),
            _ if parameter.is_empty() => {}
            _ => {
                return Err(
                    "expected a preset and then `prefix` and `db` once each, as in laravel:prefix=shop_,db=0"
                        .into(),
                );
            }
        }
    }
    Ok(choices)
}

fn from_table(table: &Table) -> Result<Choice> {
    table.refuse_unknown(Section::Preset)?;
    Ok(Choice {
        preset: table.require("name", "\"laravel\"")?.text(preset)?,
        prefix: table.text("prefix", prefix)?,
        db: table.scalar("db", database)?,
    })
}

fn preset(name: &str) -> Result<&'static Preset, String> {
    let mut options = PRESETS.each_ref().map(|preset| (preset.name, preset));
    options.sort_by_key(|(name, _)| *name);
    choice(&options)(name)
}

fn prefix(text: &str) -> Result<String, String> {
    // Someone who ends it with * means a pattern, and would silently protect nothing.
    if text.len() > MAX_PREFIX_BYTES || text.ends_with('*') {
        return Err(format!(
            "expected a prefix of up to {MAX_PREFIX_BYTES} bytes, as plain text with no * after it"
        ));
    }
    Ok(text.into())
}

fn database(text: &str) -> Result<u32, String> {
    integer(0..=i32::MAX as u32)(text).map_err(|expected| format!("{expected} as the database"))
}
