//! Requests the application's busiest pages, so that it fills the cache before its visitors have to.
//!
//! This folder reads the list of pages and talks to the application. It never touches Redis.

mod access_log;
mod list;
mod sitemap;
mod target;

use std::{
    cell::{Cell, RefCell},
    fs::File,
    ops::ControlFlow,
    rc::Rc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Serialize, Serializer};
use tokio::task::spawn_local;
use url::Url;

use super::settings::CurrentSettings;
use crate::{
    config::{Warm, WarmSource},
    stats::SidecarCounters,
    web::Get,
};

const PAUSE: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(5);

pub const NOT_SET_UP: &str = "the settings have no [warm] section, which names the pages to request";

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Warmed {
    pub requested: usize,
    pub failed: usize,
}

impl Warmed {
    fn add(&mut self, has_failed: bool) {
        self.requested += 1;
        self.failed += usize::from(has_failed);
    }
}

/// How far a sidecar's warm-up has come.
#[derive(Clone, Debug, Default, Serialize)]
pub struct WarmUp {
    is_automatic: bool,
    /// Whether an operator ended the warm-up.
    was_stopped: bool,
    pages: usize,
    #[serde(flatten)]
    warmed: Warmed,
    /// Why the list could not be read, or why the first page failed.
    problem: Option<String>,
    #[serde(rename = "seconds_since_end", serialize_with = "as_age")]
    ended: Option<Instant>,
}

fn as_age<S: Serializer>(moment: &Option<Instant>, serializer: S) -> Result<S::Ok, S::Error> {
    moment.map(|moment| moment.elapsed().as_secs()).serialize(serializer)
}

/// Runs this sidecar's warm-ups, one at a time.
pub struct Warmer {
    counters: Rc<SidecarCounters>,
    settings: CurrentSettings,
    /// The latest warm-up that this sidecar began.
    latest: RefCell<Option<Rc<RefCell<WarmUp>>>>,
    is_shutting_down: Cell<bool>,
}

impl Warmer {
    pub(super) fn new(counters: Rc<SidecarCounters>, settings: CurrentSettings) -> Self {
        Self { counters, settings, latest: RefCell::default(), is_shutting_down: Cell::new(false) }
    }

    pub fn is_set_up(&self) -> bool {
        self.settings.get().warm.is_some()
    }

    /// Makes this sidecar, which is about to stop, leave automatic warm-ups to the others.
    pub fn stand_down(&self) {
        self.is_shutting_down.set(true);
    }

    /// Returns the `[warm]` section, if this sidecar should offer to warm the cache after a loss.
    pub(super) fn offer(&self) -> Option<Warm> {
        self.settings.get().warm.clone().filter(|_| !self.is_shutting_down.get())
    }

    /// Begins to warm from this sidecar, in place of any warm-up that it has under way.
    pub fn start(self: &Rc<Self>, is_automatic: bool) -> Result<(), &'static str> {
        let warm = self.settings.get().warm.clone().ok_or(NOT_SET_UP)?;
        self.stop(false);
        let (warmer, progress) =
            (self.clone(), Rc::new(RefCell::new(WarmUp { is_automatic, ..WarmUp::default() })));
        self.latest.replace(Some(progress.clone()));
        spawn_local(async move {
            if let Err(problem) = warmer.run(&warm, &progress).await {
                tracing::error!("cannot warm: {problem}");
                progress.borrow_mut().problem = Some(problem);
            }
            progress.borrow_mut().ended.get_or_insert_with(Instant::now);
        });
        Ok(())
    }

    async fn run(&self, warm: &Warm, progress: &RefCell<WarmUp>) -> Result<(), String> {
        let targets = targets(warm).await?;
        progress.borrow_mut().pages = targets.len();
        let report = |_: &str, failure: Option<String>| {
            self.counters.warm_requests.add_one();
            let WarmUp { warmed, problem, ended, .. } = &mut *progress.borrow_mut();
            warmed.add(failure.is_some());
            *problem = problem.take().or(failure);
            if ended.is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let Warmed { requested, failed } = request_all(warm, &targets, report).await;
        match &progress.borrow().problem {
            _ if requested < targets.len() => {
                tracing::warn!("the warm-up was cut short at {requested} of {} pages", targets.len())
            }
            Some(why) => {
                tracing::warn!("warmed {requested} pages, of which {failed} failed; the first: {why}")
            }
            None => tracing::info!("warmed {requested} pages"),
        }
        Ok(())
    }

    pub fn progress(&self) -> Option<WarmUp> {
        self.latest.borrow().as_ref().map(|progress| progress.borrow().clone())
    }

    /// Requests no further page. Returns false if no warm-up was under way.
    pub fn stop(&self, is_by_order: bool) -> bool {
        let latest = self.latest.borrow();
        let Some(progress) = latest.as_ref().filter(|it| it.borrow().ended.is_none()) else { return false };
        let WarmUp { ended, was_stopped, .. } = &mut *progress.borrow_mut();
        (*ended, *was_stopped) = (Some(Instant::now()), is_by_order);
        true
    }
}

/// Reads the paths to request, each with its query, from the file as it is now.
pub async fn targets(warm: &Warm) -> Result<Vec<String>, String> {
    let source = warm.source.clone();
    let read = move || {
        let (WarmSource::Urls(path) | WarmSource::AccessLog { path, .. }) = &source;
        let targets = File::open(path).and_then(|file| match source {
            WarmSource::Urls(_) => list::read(file),
            WarmSource::AccessLog { top, .. } => access_log::read(file, top, SystemTime::now()),
        });
        let problem = match (targets, &source) {
            (Ok(targets), _) if !targets.is_empty() => return Ok(targets),
            (Ok(_), WarmSource::Urls(_)) => "it lists no page".into(),
            (Ok(_), WarmSource::AccessLog { .. }) => {
                "it has no successful GET of a page in the last hour".into()
            }
            (Err(error), _) => error.to_string(),
        };
        Err(format!("{}: {problem}", path.display()))
    };
    tokio::task::spawn_blocking(read).await.map_err(|error| error.to_string())?
}

/// `report` is told of each request, with why it failed if it did, and says whether to go on.
pub async fn request_all(
    warm: &Warm,
    targets: &[String],
    mut report: impl FnMut(&str, Option<String>) -> ControlFlow<()>,
) -> Warmed {
    let mut warmed = Warmed::default();
    for target in targets {
        if warmed.requested > 0 {
            tokio::time::sleep(PAUSE).await;
        }
        let (server, host, target) = (&warm.base, warm.host.as_deref(), &under(&warm.base, target));
        let failure = match (Get { server, host, target, timeout: TIMEOUT, keep: None }).send().await {
            Ok((status, _)) => (!status.is_success()).then(|| status.to_string()),
            Err(why) => Some(why),
        };
        warmed.add(failure.is_some());
        if report(target, failure).is_break() {
            break;
        }
    }
    warmed
}

/// Puts the base's path in front of the target, unless it is there already.
fn under(base: &Url, target: &str) -> String {
    let prefix = base.path().trim_end_matches('/');
    match target.strip_prefix(prefix) {
        Some(rest) if rest.is_empty() || rest.starts_with(['/', '?']) => target.into(),
        _ => format!("{prefix}{target}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_is_under_the_base() {
        let base = Url::parse("http://127.0.0.1/blog/").unwrap();
        assert_eq!(
            ["/", "/blog", "/blog/1", "/blogs"].map(|target| under(&base, target)),
            ["/blog/", "/blog", "/blog/1", "/blog/blogs"]
        );
    }
}
