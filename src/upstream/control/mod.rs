//! snowshed's own commands, whose replies are parsed by the `redis` crate and whose speed is no concern.
//!
//! This folder also asks Sentinel or a Cluster where the primaries are, and a server what it can do. Its
//! connections never carry a client's commands, and it uses only the dialer and the pools of `link`.

mod client;
mod cluster;
mod direct;
mod errors;
mod features;
mod known_features;
mod layout;
mod pool;
mod sentinel;

pub use client::ControlClient;
pub use errors::{is_refusal, retry_if_dropped};
pub use features::{Feature, Features};
pub use known_features::{IS_A_CLUSTER, KnownFeatures};
pub use layout::{Layout, is_unnamed};
