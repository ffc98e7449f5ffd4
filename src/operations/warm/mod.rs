//! Requests the application's busiest pages, so that it fills the cache before its visitors have to.

mod access_log;
mod list;
mod sitemap;

use std::{
    cell::RefCell,
    fs::File,
    ops::ControlFlow,
    rc::Rc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Serialize, Serializer};
use tokio::task::spawn_local;
use url::{Position, Url};

use super::Operations;
use crate::{
    config::{Warm, WarmSource},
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
    /// Whether an operator ended it.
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

impl Operations {
    /// Begins to warm from this sidecar, in place of any warm-up that it has under way.
    pub fn warm(self: &Rc<Self>, is_automatic: bool) -> Result<(), &'static str> {
        let warm = self.settings().warm.clone().ok_or(NOT_SET_UP)?;
        self.stop_warming(false);
        let (operations, progress) =
            (self.clone(), Rc::new(RefCell::new(WarmUp { is_automatic, ..WarmUp::default() })));
        self.warm_up.replace(Some(progress.clone()));
        spawn_local(async move {
            if let Err(problem) = operations.run_warm_up(&warm, &progress).await {
                tracing::error!("cannot warm: {problem}");
                progress.borrow_mut().problem = Some(problem);
            }
            progress.borrow_mut().ended.get_or_insert_with(Instant::now);
        });
        Ok(())
    }

    async fn run_warm_up(&self, warm: &Warm, progress: &RefCell<WarmUp>) -> Result<(), String> {
        let targets = targets(warm).await?;
        progress.borrow_mut().pages = targets.len();
        let report = |_: &str, failure: Option<String>| {
            self.cache.upstream.counters.warm_requests.add_one();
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

    pub fn warm_up(&self) -> Option<WarmUp> {
        self.warm_up.borrow().as_ref().map(|progress| progress.borrow().clone())
    }

    /// Requests no further page. Returns false if no warm-up was under way.
    pub fn stop_warming(&self, is_by_order: bool) -> bool {
        let latest = self.warm_up.borrow();
        let Some(progress) = latest.as_ref().filter(|it| it.borrow().ended.is_none()) else { return false };
        let WarmUp { ended, was_stopped, .. } = &mut *progress.borrow_mut();
        (*ended, *was_stopped) = (Some(Instant::now()), is_by_order);
        true
    }
}

/// The paths to request, each with its query, as the file has them now.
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
        let failure = match (Get { server, host, target, patience: TIMEOUT, keep: None }).send().await {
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

/// Puts the base's path in front, unless it is there already.
fn under(base: &Url, target: &str) -> String {
    let prefix = base.path().trim_end_matches('/');
    match target.strip_prefix(prefix) {
        Some(rest) if rest.is_empty() || rest.starts_with(['/', '?']) => target.into(),
        _ => format!("{prefix}{target}"),
    }
}

/// The encoded path and query of a web address or a path. Any host in it is dropped.
fn target_of(text: &str) -> Option<String> {
    let is_whole = text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let url = match is_whole {
        true => Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?,
        false => Url::parse(&format!("http://base/{}", text.strip_prefix('/').unwrap_or(text))).ok()?,
    };
    Some(url[Position::BeforePath..Position::AfterQuery].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_always_a_path() {
        for (text, target) in [
            ("HTTPS://user@other.example:8443/a?b=c#d", Some("/a?b=c")),
            ("//other.example/a", Some("//other.example/a")),
            ("@other.example/a", Some("/@other.example/a")),
            ("/go?to=http://other.example/", Some("/go?to=http://other.example/")),
            ("/../caf\u{e9} noir", Some("/caf%C3%A9%20noir")),
            ("ftp://other.example/a", None),
        ] {
            assert_eq!(target_of(text).as_deref(), target);
        }
    }

    #[test]
    fn every_target_is_under_the_base() {
        let base = Url::parse("http://127.0.0.1/blog/").unwrap();
        assert_eq!(
            ["/", "/blog", "/blog/1", "/blogs"].map(|target| under(&base, target)),
            ["/blog/", "/blog", "/blog/1", "/blog/blogs"]
        );
    }
}
