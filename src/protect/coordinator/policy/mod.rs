//! Whether a read waits for somebody else's fill, for how long, and what is done when that fill is late.
//!
//! A policy sees only the plain facts in `interface`, and changes nothing outside itself. The simulator
//! compares other policies with [`Adaptive`], which is the one that snowshed uses.

mod adaptive;
mod credit;
mod interface;
mod library;
mod patience;
mod pool;

pub use adaptive::Adaptive;
pub use interface::{Fill, HoldEnd, HoldPolicy, Lateness, Situation, Waiter};
pub use library::Library;
pub use patience::patience_under;
