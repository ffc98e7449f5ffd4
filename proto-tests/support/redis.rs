//! A real server: `$REDIS_SERVER`, or `redis-server` on the PATH.

use std::{
    env,
    ffi::OsString,
    fs,
    ops::{Deref, DerefMut},
    process::Command,
};

use super::{Client, Port, Process, eventually, words};

pub struct Redis {
    process: Process,
    pub port: Port,
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `options` are those of the command line: `"--requirepass secret"`.
    pub fn with(options: &str) -> Self {
        Self::configured("save \"\"\nrepl-diskless-sync-delay 0\n", options)
    }

    pub(super) fn configured(config: &str, options: &str) -> Self {
        let (port, folder) = (Port::reserve(), tempfile::tempdir().expect("a folder"));
        fs::write(folder.path().join("redis.conf"), format!("bind 127.0.0.1\nport {port}\n{config}"))
            .expect("a config file");
        let mut command = Command::new(server());
        command.arg("./redis.conf");
        command
            .args(words(options, b"").into_iter().map(|word| String::from_utf8(word.bytes).expect("text")));
        let mut redis = Self { process: Process::spawn(command, folder), port };
        redis.process.await_ready(is_ready);
        redis
    }

    /// A server that has caught up with this one.
    pub fn replica(&self) -> Self {
        let replica = Self::with(&format!("--replicaof 127.0.0.1 {}", self.port));
        replica.await_info("replication", "master_link_status", "up");
        replica
    }

    /// Comes back on the same port, empty unless it was told to `SAVE`.
    pub fn restart(&mut self) {
        self.process.respawn();
        self.process.await_ready(is_ready);
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.port.address())
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.port.number)
    }

    #[track_caller]
    pub fn await_info(&self, section: &str, field: &str, value: &str) {
        let mut client = self.client();
        eventually(|| match client.info(section, field) {
            Some(found) if found == value => Ok(()),
            found => Err(format!("{field} is {found:?}, not {value}")),
        });
    }

    pub fn has(&self, command: &str) -> bool {
        !self.client().call(["COMMAND", "INFO", command]).items()[0].is_nil()
    }

    /// Whether servers will be of at least this major version.
    pub fn is_at_least(wanted: u32) -> bool {
        let version = Command::new(server()).arg("--version").output().expect("a version").stdout;
        let version = String::from_utf8_lossy(&version);
        version
            .split(['=', '.'])
            .nth(1)
            .and_then(|major| major.parse().ok())
            .is_some_and(|major: u32| major >= wanted)
    }

    /// How often the server has run a command, from scripts too.
    pub fn calls(&self, command: &str) -> i64 {
        let stats = self.client().info("commandstats", &format!("cmdstat_{}", command.to_lowercase()));
        stats.map_or(0, |line| line.split(['=', ',']).nth(1).and_then(|n| n.parse().ok()).expect("calls=N"))
    }
}

fn server() -> OsString {
    env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into())
}

fn is_ready(process: &Process) -> bool {
    let log = process.log();
    log.contains("Ready to accept") || log.contains("+monitor")
}

impl Deref for Redis {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Redis {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
