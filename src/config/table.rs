//! Unchecked settings from a file and from flags, each remembering where it was written.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    error::{ConfigError, Origin, Result},
    names::Section,
};

pub(super) enum Value {
    /// A TOML string, or the text of a flag.
    Text(String),
    /// A TOML number, boolean or date.
    Bare(String),
    List(Vec<Value>),
    Table(Table),
}

pub(super) struct Table {
    pub origin: Origin,
    pub entries: BTreeMap<String, Entry>,
}

pub(super) struct Entry {
    pub name: String,
    pub origin: Origin,
    pub value: Value,
}

/// Turns text into a value, or says what was expected without quoting the text.
pub(super) trait Parser<T>: Fn(&str) -> Result<T, String> {}
impl<T, F: Fn(&str) -> Result<T, String>> Parser<T> for F {}

impl Table {
    pub fn new(origin: Origin) -> Self {
        Self { origin, entries: BTreeMap::new() }
    }

    pub fn set(&mut self, name: &str, origin: Origin, value: Value) {
        self.entries.insert(name.to_owned(), Entry { name: name.to_owned(), origin, value });
    }

    pub fn refuse_unknown(&self, section: Section) -> Result<()> {
        match self.entries.values().find(|entry| !section.has(&entry.name)) {
            Some(entry) => Err(entry.error(section.advise_on(&entry.name))),
            None => Ok(()),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }

    pub fn require(&self, name: &str, example: &str) -> Result<&Entry> {
        let missing =
            || ConfigError::new(&self.origin, Some(name), format!("missing; add {name} = {example}"));
        self.get(name).ok_or_else(missing)
    }

    /// A setting that may be written with or without quotes.
    pub fn scalar<T>(&self, name: &str, parse: impl Parser<T>) -> Result<Option<T>> {
        self.get(name).map(|entry| entry.scalar(parse)).transpose()
    }

    /// A setting that must be a string.
    pub fn text<T>(&self, name: &str, parse: impl Parser<T>) -> Result<Option<T>> {
        self.get(name).map(|entry| entry.text(parse)).transpose()
    }

    pub fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        self.get(name).map(Entry::path).transpose()
    }

    /// Fails if any of the settings is present.
    pub fn forbid(&self, names: &[&str], reason: &str) -> Result<()> {
        names.iter().find_map(|name| self.get(name)).map_or(Ok(()), |entry| Err(entry.error(reason)))
    }

    /// One of two settings that say the same thing. A flag wins over the file.
    pub fn either(&self, first: &str, second: &str) -> Result<Option<&Entry>> {
        match (self.get(first), self.get(second)) {
            (Some(a), Some(b)) if a.is_flag() == b.is_flag() => {
                Err(b.error(format!("conflicts with `{first}`; keep one of them")))
            }
            (Some(a), Some(b)) => Ok(Some(if a.is_flag() { a } else { b })),
            (a, b) => Ok(a.or(b)),
        }
    }
}

impl Entry {
    pub fn error(&self, problem: impl Into<String>) -> ConfigError {
        ConfigError::new(&self.origin, Some(&self.name), problem)
    }

    fn is_flag(&self) -> bool {
        matches!(self.origin, Origin::Flag)
    }

    pub fn scalar<T>(&self, parse: impl Parser<T>) -> Result<T> {
        match &self.value {
            Value::Text(text) | Value::Bare(text) => {
                parse(text.trim()).map_err(|problem| self.error(problem))
            }
            _ => Err(self.error("expected a single value, not a list or table")),
        }
    }

    pub fn text<T>(&self, parse: impl Parser<T>) -> Result<T> {
        match &self.value {
            Value::Text(text) => parse(text).map_err(|problem| self.error(problem)),
            _ => Err(self.error("expected a string in quotes")),
        }
    }

    /// A string or a list of strings.
    pub fn texts<T>(&self, parse: impl Parser<T>) -> Result<Vec<T>> {
        let items = match &self.value {
            Value::List(items) => items,
            single => std::slice::from_ref(single),
        };
        let parse = |item: &Value| match item {
            Value::Text(text) => parse(text).map_err(|problem| self.error(problem)),
            _ => Err(self.error("expected a string in quotes, or a list of them")),
        };
        items.iter().map(parse).collect()
    }

    /// A path in the file is relative to the file; one in a flag, to the working directory.
    pub fn path(&self) -> Result<PathBuf> {
        let folder = match &self.origin {
            Origin::Line(file, _) => file.parent().unwrap_or(Path::new("")),
            Origin::Flag => Path::new(""),
        };
        self.text(|text| if text.is_empty() { Err("expected a path".into()) } else { Ok(folder.join(text)) })
    }
}
