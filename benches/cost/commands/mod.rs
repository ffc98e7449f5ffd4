//! What each kind of command costs through snowshed, beside a route that does no work of its own.
//!
//! `throughput` counts operations against a TCP relay, and `round_trips` times pipelines against a
//! distant Redis. Both play the scripts of `traffic`, and compare every reply with the expected one.

pub mod round_trips;
mod route;
mod row;
mod script;
pub mod throughput;
mod traffic;

/// Refuses a name in `ROWS` that neither table has, which would otherwise measure nothing.
pub fn check_row_names() {
    let known: Vec<&str> = throughput::names().chain(round_trips::names()).collect();
    for name in crate::method::list("ROWS").unwrap_or_default() {
        assert!(known.contains(&name.as_str()), "ROWS names `{name}`, not one of: {}", known.join(" "));
    }
}
