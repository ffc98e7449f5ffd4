//! Decides what is sent to Redis for a command, and folds Redis's replies into the one that the client gets.
//!
//! This part keeps no state. It consults the rules, `expiry` and the optional features. The only commands that
//! it sends itself are the checks of what a user may do.

pub mod builder;
pub mod capabilities;
pub mod fold;
pub mod planner;
pub mod shared_scripts;
pub mod split;
pub mod steps;
pub mod treatment;
