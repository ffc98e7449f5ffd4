//! Connects the coordinator of misses to Redis and to the clock.
//!
//! This part owns the coordinator, the lease records in Redis and the fleet's permits. It knows a waiting read
//! only as a [`waiters::Waiter`], and never touches a client's commands or replies.

mod budgets;
pub mod driver;
mod records;
mod reports;
pub mod subject;
pub mod voids;
pub mod waiters;
mod write_queue;
