//! Ready-made rules for the cache keys of common frameworks.
//!
//! A new framework is one entry in `catalogue.rs`. The other files turn a user's choice of an entry into rules.

mod catalogue;
mod choice;
mod parse;
mod preset;

pub use catalogue::PRESETS;
pub use choice::Choice;
pub(super) use parse::choices;
pub use preset::Preset;
