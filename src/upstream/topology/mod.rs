//! Which server each key goes to, and whether that server is up.
//!
//! [`Router`] holds the routes. [`Discovery`] keeps them up to date from Sentinel or the Cluster,
//! [`Redirects`] follows a Cluster's redirects, and [`Health`] watches each server. They use `link`,
//! `control` and `login`, and know nothing of any one client.

mod discovery;
mod health;
mod health_link;
mod redirect;
mod routes;

pub use discovery::Discovery;
pub use health::Health;
pub use redirect::{Redirect, Redirects};
pub use routes::{Router, Routes};
