//! Finds the commit that is being built, for `--version` and `INFO`.

use std::{env, fs, path::Path, process::Command};

/// Names the commit where the source comes without its history, as in a container build.
const VARIABLE: &str = "SNOWSHED_BUILD_COMMIT";
/// A change to any of these rebuilds the crate anyway.
const SOURCES: [&str; 3] = ["src", "Cargo.toml", "Cargo.lock"];

fn main() {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    SOURCES.iter().for_each(|path| println!("cargo::rerun-if-changed={path}"));
    let given = env::var(VARIABLE).ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(from_crate).or_else(from_git).unwrap_or_else(|| "unknown".into());
    println!("cargo::rustc-env=COMMIT={commit}");
}

/// `cargo package` records the commit in the crate.
fn from_crate() -> Option<String> {
    let record = fs::read_to_string(".cargo_vcs_info.json").ok()?;
    let hash = record.split('"').skip_while(|part| *part != "sha1").nth(2)?;
    describe(hash, record.contains("\"dirty\": true"))
}

fn from_git() -> Option<String> {
    // Git would otherwise answer for any repository that a tarball happens to be unpacked in.
    if !Path::new(".git").exists() {
        return None;
    }
    // A debug build keeps the commit at which its code last changed, so that committing rebuilds nothing.
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        println!("cargo::rerun-if-changed={}", git(&["rev-parse", "--git-path", "logs/HEAD"])?);
    }
    let changes = git(&[&["status", "--porcelain", "--"], &SOURCES[..]].concat())?;
    describe(&git(&["rev-parse", "HEAD"])?, !changes.is_empty())
}

fn describe(hash: &str, is_dirty: bool) -> Option<String> {
    Some(format!("{}{}", hash.get(..12)?, if is_dirty { "-dirty" } else { "" }))
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}
