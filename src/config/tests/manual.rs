//! Keeps docs/configuration.md in step with the code.

use std::collections::BTreeSet;

use super::{super::names::Section, *};
use crate::protect::words::SENSITIVE_WORDS;

const MANUAL: &str = include_str!("../../../docs/configuration.md");

/// The cells of each table row under a heading, for rows that start with a name.
fn rows(heading: &str) -> Vec<Vec<&'static str>> {
    let section = MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| `"));
    rows.map(|row| row.split('|').map(|cell| cell.trim().trim_matches('`')).collect()).collect()
}

fn heading(section: Section) -> &'static str {
    match section {
        Section::Top => "Top-level settings",
        Section::Rule => "Rule settings",
        Section::Preset => "Preset settings",
        Section::Warm => "Warm-up settings",
    }
}

#[test]
fn tables_list_exactly_the_settings() {
    for section in Section::ALL {
        let listed: BTreeSet<_> = rows(heading(section)).iter().map(|row| row[0]).collect();
        assert_eq!(listed, section.names().filter(|name| !["rule", "warm"].contains(name)).collect());
    }
}

#[test]
fn flags_are_listed_exactly() {
    let command = Flags::augment_args(clap::Command::new("snowshed"));
    let flags: BTreeSet<_> =
        command.get_arguments().filter(|arg| !arg.is_hide_set()).filter_map(|arg| arg.get_long()).collect();
    let rows = [rows("Flags"), rows(heading(Section::Top))].concat();
    let listed = rows.iter().flatten().filter_map(|cell| cell.strip_prefix("--")?.split(' ').next());
    assert_eq!(listed.collect::<BTreeSet<_>>(), flags);
}

#[test]
fn stated_defaults_are_the_real_ones() {
    let warm = "[warm]\nbase = 'http://app'\naccess_log = 'log'\n";
    // Some settings are shown only beside the one that they refine.
    let files = ["absent = ''", "on_outage = 'miss'"].map(|setting| format!("{warm}{}", rule_with(setting)));
    let described = files.map(|file| describe(&accepted(&file, &[]))).concat();
    let rows = Section::ALL.map(|section| rows(heading(section))).concat();
    let literal = rows.iter().filter(|row| row[1].parse::<toml::Value>().is_ok());
    for row in literal.clone() {
        assert!(described.contains(&format!("{} = {}\n", row[0], row[1])), "{row:?}");
    }
    assert!(literal.count() >= 15);
}

#[test]
fn sensitive_words_are_listed() {
    assert!(MANUAL.replace('\n', " ").contains(&format!("> {}.", SENSITIVE_WORDS.join(", "))));
}

#[test]
fn examples_load() {
    let examples: Vec<_> =
        MANUAL.split("```toml").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        accepted(example, &[]);
    }
}
