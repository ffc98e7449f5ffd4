//! Rations nils across keys: a read needs a permit for its nils, and queues for one in turn.
//!
//! A permit passes through up to four gates: its rule's limits on this sidecar, its rule's budget for the
//! fleet, and then the same two for all rules. For `max_fills = "auto"`, `alarm` says when a limit is needed,
//! `search` finds it, and `controller` runs both on the `evidence` of sidecars. `replica` keeps their state in
//! step with Redis, and `budget` gets the permits.
//! Nothing here knows of keys or leases.

mod admission;
mod alarm;
mod budget;
mod controller;
mod evidence;
mod limiter;
mod mean;
mod messages;
mod permit;
mod queue;
mod replica;
mod search;

pub use admission::Admission;
pub use budget::BudgetView;
pub use messages::{BudgetCall, BudgetReply, BudgetSync, BudgetSynced, Scope, WantedPermit};
pub use permit::Request;
pub use queue::GateStatus;
