//! What to protect, judged from a sample of traffic, and what to change in Redis and the settings.

pub mod checkup;
mod frameworks;
mod habits;
mod key_history;
mod names;
mod outlook;
mod queries;
mod replay;
mod report;
mod sample;
mod sampler;
mod secrets;
mod suggest;
mod verdict;

pub use report::report;
pub use sample::{LONGEST_SAMPLE, RuleNote, Sample};
pub use sampler::{Exchange, Sampler};

#[cfg(test)]
mod tests;
