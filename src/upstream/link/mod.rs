//! Connections to one Redis server: dialling, TLS, logging in, pipelining, pooling and backing off.
//!
//! A [`Link`] is one connection, and a [`Node`] is what is known about the server at its other end. Nothing
//! here knows which server holds a key, or which clients share a connection.

mod backoff;
mod batch;
pub mod clock;
mod connect;
mod dial;
mod failure;
mod handle;
mod keyed_pools;
mod node;
mod pipe;
mod pool;
mod pump;
mod stream;
pub mod tls;

pub use batch::Batch;
pub use connect::{CONNECTION_NAME, naming};
pub use dial::Dialer;
pub use failure::Failure;
pub use handle::Link;
pub use keyed_pools::{KeyedPools, Liveness};
pub use node::{Canary, Login, Node};
pub use pipe::{Listener, Opening, Pipe, Purpose, Recipient, STALL};
pub use pool::{Mode, Pool};
pub use stream::{Stream, lacks_descriptors, poll_fill};
