//! The state that Redis would keep for a connection: its login, transaction, watch and subscriptions.
//!
//! Clients share connections to Redis, so each part keeps its state here, and takes on a change only once
//! Redis has granted it. A part may give its client connections of its own, and may use `pipeline`.

mod labels;
pub mod login;
pub mod subscriptions;
pub mod transaction;
mod watch;
