//! Tests that need threads, dice or several servers. One module per topic.

#[path = "../support/mod.rs"]
pub mod support;

mod additions;
mod advise;
mod budget;
mod changed_files;
mod clocks;
mod cluster;
mod connection_options;
mod differential;
mod doctor;
mod early_refresh;
mod examples;
mod faults;
mod guard;
mod hang_ups;
mod histories;
mod hosted;
mod libraries;
mod lifecycle;
mod limits;
#[cfg(target_os = "linux")]
mod memory;
mod monitoring;
mod networks;
mod operations;
mod outages;
mod overload;
mod pools;
mod rotation;
mod round_trips;
mod sentinel;
mod startup;
mod storms;
mod transactions;
mod transports;
mod trouble;
mod upstream_cost;
