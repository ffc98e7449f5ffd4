//! A Redis sidecar that rations cache misses, so that the database behind the cache stays up.
//!
//! The first five modules have no sockets, clock or entropy. The rest carry out their decisions.

pub mod resp;
pub mod command;
pub mod protect;
pub mod config;
pub mod stats;
