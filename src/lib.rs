//! A Redis sidecar that rations cache misses, so that the database behind the cache stays up.

pub mod config;
pub mod protect;
