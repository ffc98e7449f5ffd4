//! What `snowshed advise` and `snowshed doctor` conclude. Nothing here does I/O: the sidecar shows the
//! [`Sampler`] its traffic, and the two subcommands fetch the [`Sample`] and print what is made of it.

// What a sample holds, and what its names and counts say about a shape.
mod names;
mod safety;
mod sample;
mod secrets;

// Taking a sample, inside the sidecar.
mod frameworks;
mod key_history;
mod sampler;

// `advise`: from a sample to rules, and to what they would save.
mod habits;
mod outlook;
mod replay;
mod report;
mod suggest;

// `doctor`: from facts about Redis and the rules to findings.
pub mod checkup;

pub use report::report;
pub use sample::{LONGEST_SAMPLE, RuleNote, Sample};
pub use sampler::{Exchange, Sampler};

#[cfg(test)]
mod tests;
