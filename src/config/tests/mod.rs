mod connections;
mod files;
mod flags;
mod manual;
mod presets;
mod rules;

use std::fs;

use clap::{Args, FromArgMatches};
use tempfile::TempDir;

use super::*;

/// Parses a command line, whatever variables the test run has.
fn flags(args: &[&str]) -> Flags {
    let command = Flags::augment_args(clap::Command::new("snowshed").no_binary_name(true));
    Flags::from_arg_matches(&command.mut_args(|arg| arg.env(None)).try_get_matches_from(args).unwrap())
        .unwrap()
}

/// A folder for a settings file, beside a file named `password`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("password", "hunter2\n");
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join(name);
        fs::write(&path, bytes).unwrap();
        path.to_str().unwrap().to_owned()
    }

    fn load(&self, file: impl AsRef<[u8]>, args: &[&str]) -> Result<Settings, String> {
        let path = self.write("snowshed.toml", file);
        load(&flags(&[args, &["--config", &path]].concat())).map_err(|error| error.to_string())
    }
}

#[track_caller]
fn accepted(file: &str, args: &[&str]) -> Settings {
    Folder::new().load(file, args).unwrap()
}

#[track_caller]
fn assert_refused(file: &str, args: &[&str], phrases: &[&str]) {
    let Err(message) = Folder::new().load(file, args) else { panic!("accepted {file:?} {args:?}") };
    for phrase in phrases {
        assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
    }
    assert!(!message.contains("hunter2"), "{message:?} shows the password");
}

/// A rule whose own settings start on line 3.
fn rule_with(lines: &str) -> String {
    format!("[[rule]]\nmatch = 'post:*'\n{lines}\n")
}

fn tcp(host: &str, port: u16) -> Address {
    Address::Tcp { host: host.into(), port }
}
