//! Decides when values expire: their jitter, their envelopes and their early refresh.
//!
//! This part owns what is remembered about recent reads and writes of each key. It rewrites commands but does
//! not send them. Its only command of its own is the `PTTL` of a hot key.

pub mod history;
pub mod policy;
pub mod refresh;
pub mod rewrite;
pub mod set;
pub mod stamp;
