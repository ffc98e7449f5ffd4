//! How measurements are taken, so that a noisy machine disturbs all contenders alike.

use std::{env, fs, process::Command, str::FromStr, thread};

use crate::{
    contender::Kind,
    support::{machine, report, server},
};

pub struct Method {
    pub repeats: usize,
    pub contenders: Vec<Kind>,
    scale: f64,
}

impl Method {
    pub fn from_environment() -> Self {
        let contenders = match list("CONTENDERS") {
            Some(names) => names.iter().map(|name| Kind::named(name)).collect(),
            None => Kind::available(),
        };
        Self { repeats: positive("REPEATS", 7), scale: positive("SCALE", 1.0), contenders }
    }

    pub fn with_half_the_repeats(&self) -> Self {
        Self { repeats: (self.repeats / 2).max(1), contenders: self.contenders.clone(), scale: self.scale }
    }

    pub fn scaled(&self, amount: usize) -> usize {
        (amount as f64 * self.scale).ceil() as usize
    }

    /// Measures each subject once in every round, and returns each one's samples.
    pub fn interleave<S, T>(&self, subjects: &[S], mut measure: impl FnMut(&S) -> T) -> Vec<Vec<T>> {
        let mut samples: Vec<Vec<T>> = subjects.iter().map(|_| Vec::new()).collect();
        for round in 0..self.repeats {
            // Nobody always goes first.
            for turn in (0..subjects.len()).map(|turn| (turn + round) % subjects.len()) {
                samples[turn].push(measure(&subjects[turn]));
            }
        }
        samples
    }
}

pub fn median<T>(samples: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    middle(samples.iter().map(figure).collect())
}

/// The median of the ratios within each round.
pub fn paired_ratio<T>(samples: &[T], baseline: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    middle(samples.iter().zip(baseline).map(|(sample, base)| figure(sample) / figure(base)).collect())
}

fn middle(values: Vec<f64>) -> f64 {
    let lower = report::quantile(values.iter().copied(), 0.5).expect("at least one repeat");
    let upper = -report::quantile(values.iter().map(|value| -value), 0.5).expect("at least one repeat");
    lower.midpoint(upper)
}

/// Runs `job` on a thread pinned to one core. The threads and processes that it starts inherit that.
pub fn on_one_core(job: impl FnOnce() + Send) {
    let pinned = || {
        let allowed = machine::proc_field("/proc/self/status", "Cpus_allowed_list").expect("Linux's /proc");
        let last_core = allowed.rsplit([',', '-']).next().expect("an allowed core");
        let task = fs::read_link("/proc/thread-self").expect("Linux's /proc");
        let thread_id = task.file_name().expect("a thread id");
        server::run(Command::new("taskset").args(["--cpu-list", "--pid", last_core]).arg(thread_id));
        job();
    };
    thread::scope(|scope| scope.spawn(pinned).join().expect("the section failed"));
}

/// The items of an environment variable, which commas separate.
pub fn list(name: &str) -> Option<Vec<String>> {
    Some(variable(name)?.split(',').map(|item| item.trim().to_owned()).collect())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|text| !text.is_empty())
}

fn positive<T: FromStr + PartialOrd + Default>(name: &str, default: T) -> T {
    variable(name).map_or(default, |text| {
        let number = text.parse().ok().filter(|number| *number > T::default());
        number.unwrap_or_else(|| panic!("{name} must be a number above 0, not `{text}`"))
    })
}
