//! A row of either table, and the choice of rows by the variable `ROWS`.

use super::{script::Script, traffic};
use crate::{contender::RULE, method};

pub struct Row {
    /// The name by which `ROWS` picks the row.
    pub name: &'static str,
    pub title: &'static str,
    /// Adds one operation to a script.
    pub write: fn(&mut Script),
    /// The sidecar's rules.
    pub settings: &'static str,
}

impl Row {
    pub const fn new(name: &'static str, title: &'static str, write: fn(&mut Script)) -> Self {
        Self { name, title, write, settings: RULE }
    }
}

pub const WORDPRESS: Row = Row {
    settings: "preset = ['wordpress']",
    ..Row::new("wordpress", "A lone visitor's WordPress page", traffic::wordpress_page)
};

/// The rows of one table that `ROWS` names, or else all of them.
pub fn chosen<T>(rows: &[(Row, T)]) -> Vec<&(Row, T)> {
    let names = method::list("ROWS");
    let is_named = |row: &Row| names.as_ref().is_none_or(|names| names.iter().any(|name| name == row.name));
    rows.iter().filter(|(row, _)| is_named(row)).collect()
}
