//! Flags, variables and a TOML file become checked settings, or an error that says how to mend them.
//!
//! This module owns the name, the default and the limits of every setting. It reads files, and keeps no state:
//! each call of [`load()`] makes new [`Settings`], which `admin` puts in force.

mod address;
mod caution;
mod describe;
mod error;
mod file;
mod flags;
mod load;
mod names;
pub mod presets;
mod rule;
pub mod settings;
mod sources;
mod table;
mod upstream;
mod values;

pub use caution::{caution, cautions};
pub use describe::{describe, describe_rule};
pub use error::ConfigError;
pub use flags::Flags;
pub use load::load;
pub use settings::*;
pub use sources::SourceFiles;

#[cfg(test)]
mod tests;
