//! Everything between the sidecar and Redis. The rest of the sidecar starts from [`Upstream`], and each
//! client has a [`Session`].
//!
//! A part uses only those above it.

// Whether the sidecar is idle.
mod activity;

// Connections to one server.
mod link;

// snowshed's own commands.
mod control;

// Accounts, and the connections that their clients share.
mod login;

// Which server holds a key, and whether it is up.
mod topology;

// Questions that need both a login and a route.
mod auth_check;
mod renewal;
mod time;

// What the rest of the sidecar holds.
mod facade;
mod session;

pub use control::{ControlClient, IS_A_CLUSTER, Layout, is_refusal, past_a_dead_connection};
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
