//! What operators see and do: `INFO`, the `SNOWSHED` command, the admin port and the fleet's records.
//!
//! This module owns the [`Sidecar`], which is the state of the running process, and reloads its settings. It
//! may read any module above it, and gives its orders through `operations`. Nothing here is on the data path.

mod commands;
pub mod fleet;
mod history;
mod incidents;
mod info;
mod inspect;
mod membership;
mod metrics;
mod monitor;
mod sample;
mod secrets;
mod sidecar;
mod survey;
mod tables;
mod watch;
mod wave;
pub mod web;

pub use history::History;
pub use monitor::unix_seconds;
pub use sidecar::{Sidecar, Stage, coverage};
pub use watch::reload_on_change;
