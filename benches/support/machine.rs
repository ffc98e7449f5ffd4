//! What the figures were measured on, and what Linux knows about a process.

use std::{env::consts, ffi::OsStr, fs, process::Command, thread, time::Duration};

use regex::Regex;

use super::server::{Server, redis_binary, run, snowshed_binary};

pub const MIB: f64 = 1024.0 * 1024.0;

/// Enough for 5,000 clients on both sides of a proxy. Children inherit the limit.
pub fn allow_many_sockets() {
    rlimit::increase_nofile_limit(16_384).expect("the open-file limit can be raised to its hard limit");
}

/// Prints the hardware, and the versions of snowshed, Redis and `others`.
pub fn print_setting(others: &[String]) {
    let processor = proc_field("/proc/cpuinfo", "model name").unwrap_or_else(|| consts::ARCH.to_owned());
    let cores = thread::available_parallelism().expect("a count of cores");
    let system = run(Command::new("uname").arg("-sr"));
    println!("Hardware: {processor}, {cores} cores, {}.", system.trim());

    let (snowshed, redis) = (snowshed_binary(), redis_binary());
    let redis_name = if redis.to_string_lossy().contains("valkey") { "Valkey" } else { "Redis" };
    let ours = [version("snowshed", &snowshed, "--version"), version(redis_name, redis, "--version")];
    println!("Versions: {}.", [&ours, others].concat().join(", "));
    if snowshed.parent().is_some_and(|folder| folder.ends_with("debug")) {
        println!("**This is a debug build of snowshed: its speed and memory mean nothing.**");
    }
}

/// `name`, then the first version number that `program flag` prints.
pub fn version(name: &str, program: impl AsRef<OsStr>, flag: &str) -> String {
    let program = program.as_ref();
    let output = Command::new(program).arg(flag).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let number = Regex::new(r"\d+(\.\d+)+").expect("a valid pattern").find(&text);
    format!("{name} {}", number.map_or("(unknown version)", |number| number.as_str()))
}

/// User and system time of all the server's threads, to the nanosecond.
pub fn cpu_time(server: &Server) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid())).expect("Linux's /proc");
    let nanoseconds = threads.flatten().filter_map(|thread| {
        let schedstat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        schedstat.split(' ').next()?.parse::<u64>().ok()
    });
    let total = Duration::from_nanos(nanoseconds.sum());
    assert!(!total.is_zero(), "this kernel does not report CPU time in schedstat");
    total
}

pub fn resident_bytes(server: &Server) -> f64 {
    status_bytes(server, "VmRSS")
}

pub fn peak_resident_bytes(server: &Server) -> f64 {
    status_bytes(server, "VmHWM")
}

fn status_bytes(server: &Server, field: &str) -> f64 {
    let size = proc_field(&format!("/proc/{}/status", server.pid()), field);
    let kib = size.and_then(|size| size.strip_suffix(" kB")?.parse::<f64>().ok());
    1024.0 * kib.expect("memory is read from Linux's /proc, while the server runs")
}

/// The value on the first `field: value` line.
pub fn proc_field(path: &str, field: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == field).map(|(_, value)| value.trim().to_owned())
}
