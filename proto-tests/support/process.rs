//! A child process with its own folder and log, killed when dropped.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, WaitOptions, kill_process, waitpid};
use tempfile::TempDir;

use super::{eventually, until};

pub struct Process {
    command: Command,
    child: Child,
    folder: TempDir,
}

impl Process {
    pub fn spawn(mut command: Command, folder: TempDir) -> Self {
        let log = File::options().create(true).append(true).open(folder.path().join("log")).expect("a log");
        command.current_dir(folder.path()).stdin(Stdio::null());
        command.stdout(log.try_clone().expect("a log")).stderr(log);
        Self { child: run(&mut command), command, folder }
    }

    /// Kills the process if it is running, and runs the same command with an empty log.
    pub fn respawn(&mut self) {
        self.kill();
        fs::write(self.path("log"), "").expect("an empty log");
        self.child = run(&mut self.command);
    }

    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).expect("the child ends");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the signal is sent");
    }

    /// Leaves the process's sockets open and unanswered.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).expect("the child stops");
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("the child's status").is_none()
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().expect("the child's status").ok_or_else(|| "an exit".to_owned()))
    }

    /// Waits for `ready`, failing at once if the process exits first.
    #[track_caller]
    pub fn await_ready(&mut self, ready: impl Fn(&Self) -> bool) {
        until("the server to start", || {
            assert!(self.is_running(), "{:?} exited", self.command);
            ready(self)
        });
    }

    /// A file in the process's working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    /// Only Linux keeps this figure.
    pub fn peak_mib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("a status");
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        kib.expect("a peak").trim().parse::<u64>().expect("a size in KiB") / 1024
    }

    pub fn resident_mib(&self) -> u64 {
        let pid = self.child.id().to_string();
        let ps = Command::new("ps").args(["-o", "rss=", "-p", &pid]).output().expect("ps runs");
        String::from_utf8_lossy(&ps.stdout).trim().parse::<u64>().expect("a size in KiB") / 1024
    }
}

fn run(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| {
        panic!("cannot run {:?}: {error}. `make test` installs what the tests need", command.get_program())
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {:?}\n{}", self.command, lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}
