//! Tests that need threads, dice or several servers. One module per topic.

#[path = "../support/mod.rs"]
pub mod support;

mod examples;
