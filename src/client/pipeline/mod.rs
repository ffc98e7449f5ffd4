//! A command's way to Redis, and its reply's way back.
//!
//! `send` plans a command and puts it on a link. `receive` folds what comes back, `finish` writes the
//! client's reply, and `held` keeps the reads that missed. This folder may use the cache and the client's
//! queue of replies. It knows nothing of `state`.

pub mod finish;
mod held;
mod receive;
pub mod send;
