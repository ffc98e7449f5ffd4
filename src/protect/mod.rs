//! The decisions that protect a key. Nothing here touches a socket, the clock or entropy: `cache` hands in
//! the time and the dice, and carries out what is decided. This module may use only `resp` and `command`.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

// Key names: which rule a key has, which keys are alike, and what snowshed calls its own.
pub mod glob;
pub mod own_keys;
mod prefixes;
pub mod recent;
pub mod rules;
pub mod shape;
pub mod words;

// Expiry: jitter, envelopes, and which keys are refreshed before their time.
pub mod envelope;
pub mod hits;
pub mod hot_keys;
pub mod refresh;
pub mod ttl;

// Misses: who is told nil, who waits, and which fills may hold an outdated row.
pub mod coordinator;
pub mod fence;
pub mod held_queue;

// Rows that do not exist.
pub mod bloom;
pub mod guard;
pub mod id_list;
