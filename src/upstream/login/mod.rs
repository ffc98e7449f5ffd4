//! Who clients are to Redis, what Redis lets them do, and which connections they share.
//!
//! An [`Account`] is one set of credentials. An [`Identity`] is an account in one database and protocol,
//! and owns the links that its clients share. [`Logins`] keeps both. This folder opens links to the servers
//! that it is given, and never chooses a server.

mod account;
mod borrowed;
mod capabilities;
mod identity;
mod registry;
mod rights;

pub use account::Account;
pub use borrowed::BorrowedCredentials;
pub use capabilities::{Access, Capabilities, Peek, Permissions, Scope, TRUSTED_FOR, WriteCapabilities};
pub use identity::{Identity, Lane};
pub use registry::Logins;
