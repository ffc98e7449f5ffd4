//! The same cache-aside application, straight to Redis and through snowshed, on its worst days.

#[path = "../support/mod.rs"]
pub mod support;

mod app;
mod cache;
mod chart;
mod collapse;
mod connection;
mod incidents;
mod origin;
mod pooled;
mod postgres;
mod scanner;
mod stampedes;
mod traffic;

use std::cell::LazyCell;

use postgres::Postgres;
use support::machine;

const STAMPEDES: [&str; 3] = ["cold", "hot", "avalanche"];
const INCIDENTS: [&str; 4] = ["flush", "expire", "outage", "failover"];

fn main() {
    let usual = [&["collapse"], &STAMPEDES[..], &["pooled"], &INCIDENTS, &["scanner"]].concat();
    let chosen = support::chosen_parts(&usual, &["big-filter"]);
    let any_of = |group: &[&str]| group.iter().any(|name| chosen.contains(name));
    machine::allow_many_sockets();
    machine::print_setting(&[]);

    if chosen.contains(&"collapse") {
        collapse::run();
    }
    if any_of(&STAMPEDES) {
        stampedes::run(&chosen);
    }
    if chosen.contains(&"pooled") {
        pooled::run();
    }
    let postgres = LazyCell::new(Postgres::start);
    if any_of(&INCIDENTS) {
        incidents::run(&chosen, &postgres);
    }
    if chosen.contains(&"scanner") {
        scanner::run(&postgres);
    }
    if chosen.contains(&"big-filter") {
        scanner::load_big_filter();
    }
}
