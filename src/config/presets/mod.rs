//! Ready-made rules for the cache keys of common frameworks.

mod catalogue;
mod choice;
mod parse;
mod preset;

pub use catalogue::PRESETS;
pub use choice::Choice;
pub(super) use parse::choices;
pub use preset::Preset;
