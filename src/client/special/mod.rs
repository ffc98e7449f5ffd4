//! The commands whose reply the sidecar puts together itself, because no one server can give it.
//!
//! Each is a function of a client and a command. It may ask Redis, and keeps no state of its own.

pub mod cluster;
pub mod operator;
pub mod own_keys;
pub mod wait;
