//! Throwaway servers on loopback, each with its own folder, ended when dropped.

use std::{
    env,
    ffi::OsString,
    fmt,
    fs::{self, File},
    io,
    net::TcpListener,
    os::unix::{net::UnixStream, process::CommandExt},
    path::{self, Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::client::Client;

const STARTUP_LIMIT: Duration = Duration::from_secs(20);
const SETTINGS_FILE: &str = "settings";
const LOG_FILE: &str = "log";

pub enum Address {
    Port(u16),
    /// A Unix socket, with the folder that holds it.
    Socket(PathBuf, TempDir),
}

impl Address {
    pub fn free_port() -> Self {
        Self::Port(free_port())
    }

    pub fn new_socket() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        Self::Socket(folder.path().join("socket"), folder)
    }

    fn connect(&self) -> io::Result<Client> {
        match self {
            Self::Port(port) => Client::try_connect(*port),
            Self::Socket(path, _) => Client::over(UnixStream::connect(path)?.into()),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "127.0.0.1:{port}"),
            Self::Socket(path, _) => path.display().fmt(f),
        }
    }
}

pub struct Server {
    pub address: Address,
    command: Command,
    process: Child,
    folder: TempDir,
}

impl Server {
    pub fn redis() -> Self {
        Self::redis_with("")
    }

    pub fn redis_with(more: &str) -> Self {
        Self::redis_from(Command::new(redis_binary()), &format!("save \"\"\n{more}"))
    }

    pub fn sentinel(settings: &str) -> Self {
        let mut command = Command::new(redis_binary());
        // Redis and Valkey run as a Sentinel when they are called by this name.
        command.arg0("redis-sentinel");
        Self::redis_from(command, settings)
    }

    fn redis_from(command: Command, more: &str) -> Self {
        let port = free_port();
        let settings = format!("bind 127.0.0.1\nport {port}\ntcp-backlog 4096\n{more}\n");
        Self::start(command, Address::Port(port), &settings)
    }

    /// `settings` is TOML, to which the two addresses are added.
    pub fn snowshed(upstream_port: u16, settings: &str) -> Self {
        Self::snowshed_at(&format!("redis://127.0.0.1:{upstream_port}"), Address::free_port(), &[], settings)
    }

    /// With no setting but `--protect pattern`.
    pub fn snowshed_protecting(upstream_port: u16, pattern: &str) -> Self {
        Self::snowshed_at(
            &format!("redis://127.0.0.1:{upstream_port}"),
            Address::free_port(),
            &["--protect", pattern],
            "",
        )
    }

    pub fn snowshed_at(upstream: &str, listen: Address, flags: &[&str], settings: &str) -> Self {
        let scheme = if matches!(listen, Address::Socket(..)) { "unix://" } else { "" };
        let mut command = snowshed_command();
        command.args(flags).arg("--config");
        let addresses = format!("listen = '{scheme}{listen}'\nupstream = '{upstream}'");
        let server = Self::start(command, listen, &format!("{addresses}\n{settings}"));
        wait_until("snowshed reaches Redis", || server.client().try_call(&["GET", "probe"]).is_ok());
        server
    }

    /// Runs `command` with the path of a file holding `settings` as its last argument.
    pub fn start(mut command: Command, address: Address, settings: &str) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let settings_path = folder.path().join(SETTINGS_FILE);
        fs::write(&settings_path, settings).expect("a settings file");
        let log = File::create(folder.path().join(LOG_FILE)).expect("a log file");
        command.arg(settings_path).current_dir(&folder).stdin(Stdio::null());
        command.stdout(log.try_clone().expect("a second handle on the log")).stderr(log);
        let mut server = Self { address, process: spawn(&mut command), command, folder };
        server.await_listening();
        server
    }

    pub fn client(&self) -> Client {
        self.address.connect().unwrap_or_else(|error| panic!("cannot connect to {}: {error}", self.address))
    }

    pub fn port(&self) -> u16 {
        match self.address {
            Address::Port(port) => port,
            Address::Socket(..) => panic!("{} has no port", self.address),
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn settings_path(&self) -> PathBuf {
        self.folder.path().join(SETTINGS_FILE)
    }

    pub fn kill(&mut self) {
        // Either call fails only if the process is already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    pub fn restart(&mut self) {
        self.process = spawn(&mut self.command);
        self.await_listening();
    }

    fn await_listening(&mut self) {
        let program = self.command.get_program().display();
        wait_until(&format!("{program} listens"), || {
            if let Ok(Some(status)) = self.process.try_wait() {
                let log = fs::read_to_string(self.folder.path().join(LOG_FILE)).unwrap_or_default();
                panic!("{program} ended ({status}):\n{log}");
            }
            self.address.connect().is_ok()
        });
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn redis_binary() -> OsString {
    env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into())
}

pub fn snowshed_binary() -> PathBuf {
    binary_named_by("SNOWSHED").unwrap_or_else(|| env!("CARGO_BIN_EXE_snowshed").into())
}

/// Without the caller's `SNOWSHED_*` variables, which would win over the settings file and could
/// point the load at a real Redis.
pub fn snowshed_command() -> Command {
    let mut command = Command::new(snowshed_binary());
    command.env_clear();
    command
}

/// Absolute, because each server runs in its own folder.
pub fn binary_named_by(variable: &str) -> Option<PathBuf> {
    let name = env::var_os(variable).filter(|name| !name.is_empty())?;
    assert!(Path::new(&name).is_file(), "{variable} names {}, which is not a file", name.display());
    Some(path::absolute(name).expect("a current folder"))
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).expect("a free port").port()
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + STARTUP_LIMIT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Runs a command that must succeed, and returns what it printed on standard output.
pub fn run(command: &mut Command) -> String {
    let process = spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let output = process.wait_with_output().expect("the command's output");
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{} failed:\n{complaint}", command.get_program().display());
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn spawn(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| panic!("cannot run {}: {error}", command.get_program().display()))
}
