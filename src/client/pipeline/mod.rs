//! A command's way to Redis, and its reply's way back.
//!
//! `send` plans a command and puts it on the link that `route` picks. `receive` folds what comes back,
//! `finish` and `exec` write the client's reply, and `held` keeps the reads that missed. `barrier` serves the
//! commands that cannot be pipelined, and those that have to be sent again. This folder may use the cache and
//! the client's queue of replies. It knows nothing of `state`.

pub mod barrier;
pub mod exec;
mod finish;
mod held;
mod receive;
mod route;
mod send;

pub use send::{LARGEST_SHARED, MULTI, Sender};
