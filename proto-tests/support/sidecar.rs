//! The snowshed binary, started as a user would start it.

use std::{
    env, fs,
    ops::{Deref, DerefMut},
    path::PathBuf,
    process::Command,
    thread,
};

use super::{Client, Port, Process, Redis, eventually};

const BINARY: &str = env!("CARGO_BIN_EXE_snowshed");

/// The binary, with none of the `SNOWSHED_*` variables of whoever runs the tests.
pub fn snowshed() -> Command {
    without_variables(Command::new(BINARY))
}

fn without_variables(mut command: Command) -> Command {
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("SNOWSHED_")) {
        command.env_remove(name);
    }
    command
}

/// TOML from `"wait=30s max_held=2"`. Integers, booleans, lists and quoted text go in as they are.
pub fn settings(pairs: &str) -> String {
    let line = |pair: &str| {
        let (name, value) = pair.split_once('=').expect("name=value");
        let literal =
            value.parse::<i64>().is_ok() || value.parse::<bool>().is_ok() || value.starts_with(['[', '"']);
        if literal { format!("{name} = {value}\n") } else { format!("{name} = '{value}'\n") }
    };
    pairs.split_whitespace().map(line).collect()
}

/// One `[[rule]]` from a pattern and its settings: `"cache:* wait=30s"`.
///
/// Whether a waiter loads its row again depends on when it came, so a test that wants that says `reload=true`.
pub fn rule(line: &str) -> String {
    let reload = if line.contains("reload=") { "" } else { " reload=false" };
    format!("[[rule]]\n{}", settings(&format!("match={line}{reload}")))
}

/// A sidecar that is yet to start.
#[derive(Clone, Default)]
pub struct Launch {
    upstream: String,
    config: String,
    flags: Vec<String>,
    variables: Vec<(String, String)>,
    unix_socket: Option<PathBuf>,
    open_files: Option<u32>,
}

impl Launch {
    /// Appends TOML to the config file.
    pub fn config(mut self, toml: &str) -> Self {
        self.config += toml;
        self
    }

    /// Top-level [`settings`].
    pub fn set(mut self, pairs: &str) -> Self {
        self.config.insert_str(0, &settings(pairs));
        self
    }

    pub fn rule(self, line: &str) -> Self {
        self.config(&rule(line))
    }

    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split_whitespace().map(str::to_owned));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn listen_on(mut self, unix_socket: PathBuf) -> Self {
        self.unix_socket = Some(unix_socket);
        self
    }

    pub fn open_files(mut self, limit: u32) -> Self {
        self.open_files = Some(limit);
        self
    }

    /// Returns once the sidecar accepts connections.
    #[track_caller]
    pub fn start(&self) -> Sidecar {
        let (port, folder) = (Port::reserve(), tempfile::tempdir().expect("a folder"));
        let listen =
            self.unix_socket.as_ref().map_or(port.address(), |path| format!("unix://{}", path.display()));
        let mut command = self.open_files.map_or_else(snowshed, |limit| {
            let mut shell = without_variables(Command::new("sh"));
            shell.args(["-c", &format!("ulimit -n {limit} && exec \"$@\""), "sh", BINARY]);
            shell
        });
        command.args(["--listen", &listen, "--upstream", &self.upstream]).args(&self.flags);
        command.envs(self.variables.iter().cloned());
        if !self.config.is_empty() {
            fs::write(folder.path().join(Sidecar::CONFIG), &self.config).expect("a config file");
            command.args(["--config", Sidecar::CONFIG]);
        }
        let unix_socket = self.unix_socket.clone();
        let mut sidecar = Sidecar { process: Process::spawn(command, folder), port, unix_socket };
        sidecar.await_listening();
        sidecar
    }
}

pub struct Sidecar {
    process: Process,
    pub port: Port,
    unix_socket: Option<PathBuf>,
}

impl Sidecar {
    const CONFIG: &str = "snowshed.toml";

    /// A sidecar with one [`rule`].
    #[track_caller]
    pub fn start(redis: &Redis, rule: &str) -> Self {
        Self::to(redis.url()).rule(rule).start()
    }

    pub fn to(upstream: impl Into<String>) -> Launch {
        Launch { upstream: upstream.into(), ..Launch::default() }
    }

    pub fn restart(&mut self) {
        self.process.respawn();
        self.await_listening();
    }

    #[track_caller]
    fn await_listening(&mut self) {
        self.process.await_ready(|_| connect(&self.port, self.unix_socket.as_ref()).is_ok());
    }

    /// Replaces the config file. The sidecar is not told.
    pub fn rewrite_config(&self, toml: &str) {
        fs::write(self.path(Self::CONFIG), toml).expect("a config file");
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        connect(&self.port, self.unix_socket.as_ref()).expect("a connection to the sidecar")
    }

    /// A figure of `INFO snowshed`, without its prefix: `"reads_held"`.
    #[track_caller]
    pub fn stat(&self, name: &str) -> i64 {
        self.client().count("snowshed", &format!("snowshed_{name}"))
    }

    #[track_caller]
    pub fn await_stat(&self, name: &str, value: i64) {
        eventually(|| match self.stat(name) {
            found if found == value => Ok(()),
            found => Err(format!("snowshed_{name} is {found}, not {value}")),
        });
    }
}

fn connect(port: &Port, unix_socket: Option<&PathBuf>) -> std::io::Result<Client> {
    unix_socket.map_or_else(|| Client::try_connect(port.number), |path| Client::try_connect_unix(path))
}

/// A panic in one of the sidecar's tasks leaves the process running, so every test looks for one.
impl Drop for Sidecar {
    fn drop(&mut self) {
        assert!(thread::panicking() || !self.log().contains("panicked at"), "the sidecar panicked");
    }
}

impl Deref for Sidecar {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Sidecar {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
