//! Runs a client's commands with their plans, and tells the rest of the cache what came of them.
//!
//! This part owns the [`caller::Caller`], which is one client as the cache sees it, and the queue of a
//! transaction. It may use all of the cache except `read`.

pub mod caller;
pub mod commands;
pub mod completion;
pub mod envelopes;
pub mod purge;
pub mod queue;
pub mod slow_path;
pub mod store;
pub mod writes;
