//! A small application in another language, which answers each line of input with one line.

use std::{
    ffi::OsStr,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
    time::Instant,
};

use crate::support::{Port, TIMEOUT};

#[derive(Clone, Copy, Debug)]
pub struct Storm {
    /// The callers who got the row.
    pub rows: usize,
    /// To the origin.
    pub calls: usize,
    /// Only to be printed: a busy machine makes it anything.
    pub took_ms: u128,
}

pub struct App {
    child: Child,
    answers: Receiver<String>,
}

impl App {
    /// `script` is a path under this folder, which `make test-clients` copies beside its libraries.
    pub fn start(script: &str, port: &Port) -> Self {
        Self::with_arguments(script, &[port.to_string().as_ref()])
    }

    pub fn with_arguments(script: &str, arguments: &[&OsStr]) -> Self {
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/clients");
        let mut command = match script.split_once('/') {
            Some(("python", _)) => Command::new(installed.join("python/.venv/bin/python")),
            Some((language, _)) => Command::new(language),
            None => panic!("{script} is in no language's folder"),
        };
        command.arg(installed.join(script)).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("an interpreter, which `make test-clients` installs");
        let output = BufReader::new(child.stdout.take().expect("a pipe"));
        let (sender, answers) = channel();
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, answers }
    }

    /// Has all callers read one key, in the named way.
    pub fn storm(&mut self, read: &str) -> Storm {
        let (started, answer) = (Instant::now(), self.ask(read));
        let counts =
            answer.split_once(' ').and_then(|(rows, calls)| rows.parse().ok().zip(calls.parse().ok()));
        let (rows, calls) = counts.unwrap_or_else(|| panic!("expected two counts: {answer}"));
        Storm { rows, calls, took_ms: started.elapsed().as_millis() }
    }

    /// Uses the library's counters, locks and sessions, and tells what came of it.
    pub fn state(&mut self) -> String {
        self.ask("state")
    }

    pub fn ask(&mut self, question: &str) -> String {
        writeln!(self.child.stdin.as_ref().expect("a pipe"), "{question}").expect("a running application");
        self.answers.recv_timeout(TIMEOUT).expect("an answer")
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).expect("the application ends");
    }
}
