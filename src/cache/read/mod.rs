//! Turns Redis's reply to a read into the client's: at once for a hit, and after the coordinator's decision
//! for a miss.
//!
//! This part owns each read from its miss until its answer. It may use all of the cache.

mod answer;
pub mod group;
mod hashes;
pub mod lookup;
pub mod missed;
mod triage;
