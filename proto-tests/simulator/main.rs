//! Runs the real coordinators of a fleet against models of Redis, a database and an application, on a
//! clock of its own. A run depends on its seed alone.

mod app;
mod checks;
mod connection;
mod database;
mod env;
mod lessons;
mod link;
mod redis;
mod sidecar;
mod world;

mod faults;
mod sites;
mod storms;
