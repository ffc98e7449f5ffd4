//! Connects the coordinator of misses to Redis and to the clock.
//!
//! This part owns the coordinator, the lease records in Redis and the fleet's permits. It knows a waiting read
//! only as a [`driver::Waiter`], and never touches a client's commands or replies.

pub mod budgets;
pub mod driver;
pub mod records;
pub mod reports;
