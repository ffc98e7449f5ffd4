//! Runs the real coordinators of a fleet against models of Redis, a database and an application, on a
//! clock of its own. A run depends on its seed alone. proto-tests/README.md describes each file.

// What every part of a run shares.
mod checks;
mod dice;
mod env;
mod keys;
mod message;
mod setup;

// The models.
mod app;
mod budget;
mod connection;
mod database;
mod expiry;
mod lessons;
mod link;
mod pool;
mod records;
mod redis;
mod sidecar;
mod tally;
mod world;

// The experiments.
mod ablations;
mod crowding;
mod faults;
mod flush;
mod gate;
mod report;
mod runner;
mod sites;
mod stage;
mod storms;
