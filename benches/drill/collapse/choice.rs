//! The environment variables that narrow the collapse down to some applications, sizes or loads.

use std::{env, ops::RangeInclusive, process};

use super::flush::{Application, MISSES_A_SECOND_BEFORE};

const USUAL_SIZES: [usize; 2] = [3, 30];
/// Even at the lowest load, each instance then has a worker.
const SIZES: RangeInclusive<usize> = 1..=80;
/// A higher load would need more connections than Redis takes by default.
const LOADS: RangeInclusive<usize> = MISSES_A_SECOND_BEFORE..=2000;

pub struct Choice {
    pub applications: Vec<Application>,
    /// Each size is a number of instances.
    pub sizes: Vec<usize>,
    /// Without these, the drill searches for the highest load that each site survives.
    pub loads: Option<Vec<usize>>,
}

impl Choice {
    pub fn from_environment() -> Self {
        let names = format!("some of {}", Application::ALL.map(Application::name).join(", "));
        let named = |word: &str| Application::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(word));
        Self {
            applications: list("APPS", &names, named).unwrap_or(Application::ALL.into()),
            sizes: numbers("INSTANCES", SIZES).unwrap_or(USUAL_SIZES.into()),
            loads: numbers("LOADS", LOADS),
        }
    }

    pub fn is_everything(&self) -> bool {
        self.applications == Application::ALL && self.sizes == USUAL_SIZES && self.loads.is_none()
    }
}

fn numbers(variable: &str, range: RangeInclusive<usize>) -> Option<Vec<usize>> {
    let expected = format!("numbers from {} to {}", range.start(), range.end());
    list(variable, &expected, |word| word.parse().ok().filter(|number| range.contains(number)))
}

fn list<T>(variable: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let text = env::var(variable).ok().filter(|text| !text.is_empty())?;
    let items: Option<Vec<T>> = text.split(',').map(|word| parse(word.trim())).collect();
    if items.is_none() {
        eprintln!("{variable} must be {expected}, with commas between, not `{text}`.");
        process::exit(2);
    }
    items
}
