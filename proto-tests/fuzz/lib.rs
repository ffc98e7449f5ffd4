//! The modules under test, compiled alone: the whole crate would have to be instrumented, TLS and all.

#[path = "../../src/protect/envelope.rs"]
pub mod envelope;
#[path = "../../src/resp/mod.rs"]
pub mod resp;
