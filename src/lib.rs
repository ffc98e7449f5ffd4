//! A Redis sidecar that rations cache misses, so that the database behind the cache stays up.
//!
//! A module uses only those above it.

// The first six modules decide. They have no sockets, clock or entropy.
pub mod resp;

pub mod command;

pub mod protect;

pub mod config;

pub mod stats;

pub mod advice;

// The remaining modules carry out the decisions.
pub mod upstream;

pub mod web;

pub mod cache;

pub mod operations;

pub mod listener;

pub mod client;

pub mod admin;

pub mod server;

pub mod cli;
