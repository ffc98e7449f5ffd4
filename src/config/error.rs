//! What is wrong with the settings, and where.

use std::{fmt, path::Path, sync::Arc};

/// The message never quotes a value, because a password may have been typed in any setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    place: String,
    problem: String,
}

impl ConfigError {
    pub(super) fn new(origin: &Origin, setting: Option<&str>, problem: impl Into<String>) -> Self {
        let place = match (origin, setting) {
            (Origin::Line(path, line), None) => format!("{}, line {line}", path.display()),
            (Origin::Line(path, line), Some(name)) => {
                format!("{}, line {line}: `{}`", path.display(), name.escape_debug())
            }
            (Origin::Flag, None) => "the command line".to_owned(),
            (Origin::Flag, Some(name)) => {
                format!("--{} (or SNOWSHED_{})", name.replace('_', "-"), name.to_uppercase())
            }
        };
        Self { place, problem: problem.into() }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.problem)
    }
}

impl std::error::Error for ConfigError {}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    /// A flag or its variable.
    Flag,
    Line(Arc<Path>, usize),
}

pub(super) type Result<T, E = ConfigError> = std::result::Result<T, E>;
