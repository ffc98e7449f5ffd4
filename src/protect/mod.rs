//! The decisions that protect a key. Nothing here touches a socket, the clock or entropy.

pub mod glob;
mod prefixes;
pub mod rules;
pub mod words;
