//! The decisions that protect a key. Nothing here touches a socket, the clock or entropy.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod bloom;
pub mod coordinator;
pub mod envelope;
pub mod fence;
pub mod glob;
pub mod guard;
pub mod held_queue;
pub mod hits;
pub mod hot_keys;
pub mod id_list;
pub mod own_keys;
mod prefixes;
pub mod recent;
pub mod refresh;
pub mod rules;
pub mod shape;
pub mod ttl;
pub mod words;
