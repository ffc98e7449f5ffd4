//! Everything between the sidecar and Redis. The rest of the sidecar starts from [`Upstream`], and each
//! client has a [`Session`].
//!
//! This module owns every connection to Redis. It knows nothing of rules or of what a command means. Each
//! part below uses only those above it.

// Two ways to ask Redis less often: not while the sidecar is idle, and once for a crowd of callers.
mod activity;
mod shared_answer;

// Connections to one server.
mod link;

// snowshed's own commands.
mod control;

// Accounts, and the connections that their clients share.
mod login;

// Which server holds a key, and whether it is up.
mod topology;

// Work that needs both a login and a route: checking new clients, rotating passwords, telling the time.
mod auth_check;
mod rotation;
mod time;

// What the rest of the sidecar holds.
mod facade;
mod session;

pub use control::{ControlClient, IS_A_CLUSTER, Layout, is_refusal, retry_if_dropped};
pub use facade::Upstream;
pub use link::{
    Batch, CONNECTION_NAME, Dialer, Failure, Link, Listener, Node, Recipient, Stream, lacks_descriptors,
    poll_fill, tls,
};
pub use login::{
    Access, Account, BorrowedCredentials, Capabilities, Identity, Lane, Peek, Permissions, Scope,
    TRUSTED_FOR, WriteCapabilities,
};
pub use redis_protocol::redis_keyslot as slot_of;
pub use session::Session;
pub use topology::Redirect;
