//! The `history` file, which gets a line of figures each minute and is read back at the next start.

mod file;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::Mutex,
    task::{spawn_blocking, spawn_local},
    time::{sleep, timeout},
};

use super::{Sidecar, monitor::unix_seconds};
use crate::{
    cache::{ActiveRule, RuleState},
    stats::{Baseline, DAY, Figure, Point, Tally, Timeline},
};

const VERSION: u32 = 1;
const PERIOD: Duration = Duration::from_secs(60);
const LAST_LINE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Line<Counts> {
    version: u32,
    /// When the period ended, in Unix seconds.
    time: u64,
    seconds: f64,
    rules: BTreeMap<String, Counts>,
    /// The reads of a sidecar that has no rule.
    #[serde(default = "Option::default", skip_serializing_if = "Option::is_none")]
    unprotected: Option<Counts>,
}

/// A rule's figures when the last line was made. A rule that is dropped and added again starts afresh.
type Written = (Weak<RuleState>, Vec<Figure>);

pub struct History {
    sidecar: Rc<Sidecar>,
    path: Arc<Path>,
    last_line: Cell<Instant>,
    written: RefCell<foldhash::HashMap<String, Written>>,
    /// Whether the last write failed. The lock is also held while the file is in use.
    has_failed: Mutex<bool>,
}

impl History {
    pub fn start(sidecar: Rc<Sidecar>, path: PathBuf) -> Rc<Self> {
        let (last_line, written, has_failed) = (Instant::now().into(), RefCell::default(), Mutex::default());
        let history = Rc::new(Self { sidecar, path: path.into(), last_line, written, has_failed });
        spawn_local(history.clone().run());
        history
    }

    async fn run(self: Rc<Self>) {
        self.load_past().await;
        // A path that cannot be written is reported now, while somebody is watching.
        self.append(Vec::new()).await;
        loop {
            sleep(PERIOD).await;
            self.append(self.next_line()).await;
        }
    }

    /// Writes a line for the last part of a minute, unless the disk would hold up the exit.
    pub async fn finish(&self) {
        drop(timeout(LAST_LINE_TIMEOUT, self.append(self.next_line())).await);
    }

    async fn load_past(&self) {
        let (_in_use, path, now) = (self.has_failed.lock().await, self.path.clone(), unix_seconds());
        match spawn_blocking(move || file::read(&path).map(|text| Past::from_text(&text, now))).await {
            Ok(Ok(Past { timeline, baselines, unusable_lines })) => {
                if unusable_lines > 0 {
                    tracing::warn!(
                        "the history in {:?} has lines that are torn, dated ahead or not in format {VERSION}; skipped {unusable_lines}",
                        self.path
                    );
                }
                self.sidecar.monitor.timeline.borrow_mut().merge(&timeline);
                for rule in self.sidecar.cache.rules().iter() {
                    baselines
                        .get(&rule.name)
                        .inspect(|past| rule.state.trend.borrow_mut().baseline.merge(**past));
                }
            }
            Ok(Err(error)) => tracing::warn!("cannot read the history in {:?}: {error}", self.path),
            Err(_) => {}
        }
    }

    async fn append(&self, line: Vec<u8>) {
        let (mut has_failed, path) = (self.has_failed.lock().await, self.path.clone());
        let Ok(outcome) = spawn_blocking(move || file::append(&path, &line)).await else { return };
        match &outcome {
            Err(error) if !*has_failed => {
                tracing::warn!("cannot write the history in {:?}: {error}", self.path)
            }
            Ok(()) if *has_failed => tracing::info!("the history in {:?} is being written again", self.path),
            _ => {}
        }
        *has_failed = outcome.is_err();
    }

    fn next_line(&self) -> Vec<u8> {
        let (before, now) = (self.written.take(), Instant::now());
        let counts = |rule: &Rc<ActiveRule>| {
            let (state, figures) = (Rc::downgrade(&rule.state), rule.counters().figures());
            let earlier = before.get(&rule.name).filter(|(known, _)| known.ptr_eq(&state));
            let added = figures.iter().enumerate().map(|(position, figure)| {
                (figure.name, figure.value - earlier.map_or(0, |(_, earlier)| earlier[position].value))
            });
            let added: BTreeMap<_, _> = added.filter(|(_, count)| *count > 0).collect();
            self.written.borrow_mut().insert(rule.name.clone(), (state, figures));
            (rule.name.clone(), added)
        };
        let rules = self.sidecar.cache.rules().iter().map(counts).collect();
        let seconds = (now - self.last_line.replace(now)).as_millis() as f64 / 1000.0;
        let Tally { hits, misses, .. } = self.sidecar.monitor.unprotected.take();
        let unprotected = (hits + misses > 0).then(|| [("hits", hits), ("misses", misses)].into());
        let line = Line { version: VERSION, time: unix_seconds(), seconds, rules, unprotected };
        serde_json::to_vec(&line).map(|json| [json, b"\n".into()].concat()).unwrap_or_default()
    }
}

/// What the files say of the last day.
#[derive(Default)]
struct Past {
    timeline: Timeline,
    baselines: BTreeMap<String, Baseline>,
    unusable_lines: usize,
}

impl Past {
    fn from_text(text: &[u8], now: u64) -> Self {
        let mut past = Self::default();
        let lines = text.split(|byte| *byte == b'\n');
        let lines = lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii());
        let is_sound = |line: &Line<Tally>| {
            line.version == VERSION && line.time <= now && (0.0..DAY as f64).contains(&line.seconds)
        };
        for line in lines.filter(|line| !line.is_empty()) {
            match serde_json::from_slice(line).ok().filter(is_sound) {
                Some(line) if now - line.time <= DAY && line.seconds >= 0.001 => past.add(line, now),
                Some(_) => {}
                None => past.unusable_lines += 1,
            }
        }
        past
    }

    fn add(&mut self, Line { time, seconds, rules, unprotected, .. }: Line<Tally>, now: u64) {
        let (at, tally) =
            (time.saturating_sub(seconds as u64), rules.values().copied().chain(unprotected).sum());
        self.timeline.add(Point { at, seconds, tally }, now);
        for (name, tally) in rules {
            self.baselines.entry(name).or_default().add(tally.misses, seconds);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str =
        r#"{"version":1,"time":90000,"seconds":60,"rules":{"a":{"hits":7,"misses":120,"novel":1}}}"#;

    fn hits_and_baseline(text: &str) -> (u64, Option<f64>) {
        let Past { timeline, baselines, .. } = Past::from_text(text.as_bytes(), 90_100);
        let hits = timeline.series(DAY).points.iter().map(|point| point.tally.hits).sum();
        (hits, baselines.get("a").and_then(Baseline::get))
    }

    #[test]
    fn a_file_that_has_been_through_an_editor_reads_the_same() {
        assert_eq!(hits_and_baseline(&format!("{LINE}\n{LINE}\n")), (14, Some(2.0)));
        assert_eq!(hits_and_baseline(&format!("\u{feff}{LINE}\r\n\r\n {LINE}")), (14, Some(2.0)));
    }

    #[test]
    fn unusable_lines_are_passed_over() {
        let changes =
            [(":1,", ":2,"), ("90000", "100"), ("90000", "99999"), (":60", ":0"), (":7", ":-7"), ("}}}", "")];
        for (from, to) in changes {
            let text = format!("{}\n{LINE}\n", LINE.replacen(from, to, 1));
            assert_eq!(hits_and_baseline(&text), (7, Some(2.0)), "{text}");
        }
    }
}
