//! The command line, with one file or folder for each subcommand.
//!
//! This module owns the runtime, the log and all that is printed. It may use every other module.

mod advise;
mod bloom;
mod doctor;
mod ping;
mod progress;
mod remote;
mod runtime;
mod unwrap;
mod warm;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

use self::runtime::{Outcome, with_settings};
use crate::{
    config::{self, Flags},
    server,
};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("COMMIT"), ")");

/// A Redis sidecar that shields your database from cache breakdown, avalanche and penetration.
///
/// With no subcommand, it runs the sidecar.
#[derive(Parser)]
#[command(version = VERSION, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print the effective settings and rules, or the first mistake in them
    Check(Flags),
    /// Sample the sidecar at --listen, and print rules for the keys that are safe to protect
    Advise(advise::Options),
    /// Check the settings against the live Redis, and say what to change
    Doctor(Flags),
    /// Exit with 0 if the sidecar at --listen is serving
    Ping(Flags),
    /// Request the pages of [warm] now
    Warm(Flags),
    /// Turn every envelope back into the plain value, so that applications can use Redis directly
    Unwrap {
        /// Unwrap only the keys that match
        #[arg(long = "match", value_name = "GLOB", default_value = "*")]
        pattern: std::ffi::OsString,
        #[command(flatten)]
        flags: Flags,
    },
    /// Build or inspect the Bloom filters of ids
    #[command(subcommand)]
    Bloom(bloom::Command),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let Arguments { flags, command } = Arguments::parse();
    match run(flags, command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            drop(writeln!(io::stderr(), "snowshed: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn run(flags: Flags, command: Option<Command>) -> Outcome {
    match command {
        None => with_settings(&flags, async |settings| {
            settings.notes.iter().for_each(|note| tracing::info!("{note}"));
            Ok(server::run(flags.clone(), settings).await?)
        }),
        Some(Command::Check(flags)) => {
            let settings = config::load(&flags)?;
            write!(io::stdout(), "{}", config::describe(&settings))?;
            Ok(config::cautions(&settings).try_for_each(|text| writeln!(io::stderr(), "warning: {text}"))?)
        }
        Some(Command::Advise(advise::Options { length, flags })) => {
            with_settings(&flags, async |settings| advise::run(settings, length).await)
        }
        Some(Command::Doctor(flags)) => with_settings(&flags, doctor::run),
        Some(Command::Ping(flags)) => with_settings(&flags, ping::run),
        Some(Command::Warm(flags)) => with_settings(&flags, warm::run),
        Some(Command::Unwrap { pattern, flags }) => {
            with_settings(&flags, async |settings| unwrap::run(settings, pattern.as_encoded_bytes()).await)
        }
        Some(Command::Bloom(command)) => bloom::run(command),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "snowshed", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}
