//! Runs each `.wire` file as one test. proto-tests/README.md describes the format.

mod pattern;
mod service;
mod stage;
#[path = "../support/mod.rs"]
pub mod support;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
};

use service::Service;
use stage::Stage;

fn run(path: &Path, script: String) -> datatest_stable::Result<()> {
    let (mut stage, mut service) = (Stage::default(), Service::chosen());
    for (number, line) in (1..).zip(script.lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        } else if let Some(needs) = line.strip_prefix("needs ") {
            if needs.split(' ').all(|need| {
                need.parse().map_or_else(|_| stage.redis().has(need), support::Redis::is_at_least)
            }) {
                continue;
            }
            eprintln!("{}: skipped from line {number}, which needs {needs}", path.display());
            break;
        }
        if service.as_mut().is_some_and(|service| service.rules_out(line)) {
            eprintln!("{}: skipped from line {number}, which this service rules out", path.display());
            break;
        }
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| stage.perform(line))) {
            let why = panic.downcast_ref::<String>().map_or("failed", String::as_str);
            return Err(format!("{}:{number}: {line}\n{why}\n{}", path.display(), stage.logs()).into());
        }
    }
    Ok(())
}

datatest_stable::harness! {
    { test = run, root = "proto-tests/wire", pattern = r"\.wire$" },
}
