//! Keeps the routes up to date by asking the Sentinels or the Cluster.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use redis::RedisResult;
use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use super::routes::Router;
use crate::{
    config::Topology,
    stats::Throttle,
    upstream::{
        activity::Activity,
        control::{ControlClient, Layout},
        link::{Failure, Node, STALL},
        login::{BorrowedCredentials, Logins},
        shared_answer::SharedAnswer,
    },
};

/// The time between two questions to the Sentinels, or to a Cluster that is in trouble.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A Cluster that has no trouble is asked only once in this many polls.
const POLLS_WHEN_CALM: u32 = 20;

pub struct Discovery {
    router: Rc<Router>,
    logins: Rc<Logins>,
    /// False for a single server, whose route never changes.
    can_change: bool,
    attempts: SharedAnswer<Result<(), Failure>>,
    layout_credentials: BorrowedCredentials,
    /// The credentials for asking which nodes have failed, which needs another permission.
    failure_credentials: BorrowedCredentials,
    warning: Throttle,
}

impl Discovery {
    pub fn start(topology: &Topology, router: Rc<Router>, logins: Rc<Logins>) -> Rc<Self> {
        let discovery = Rc::new(Self {
            router,
            logins,
            can_change: !matches!(topology, Topology::Single(_)),
            attempts: SharedAnswer::new(1),
            layout_credentials: BorrowedCredentials::retrying_after(Duration::from_secs(1)),
            failure_credentials: BorrowedCredentials::retrying_after(Duration::from_secs(60)),
            warning: Throttle::default(),
        });
        if discovery.can_change {
            spawn_local(discovery.clone().follow_topology());
        }
        discovery
    }

    async fn follow_topology(self: Rc<Self>) {
        let mut activity = Activity::new(self.logins.counters.clone());
        loop {
            drop(self.discover().await);
            self.find_failed_nodes().await;
            sleep(POLL_INTERVAL / 5).await;
            for turn in 1.. {
                let is_wanted = timeout(POLL_INTERVAL, self.router.may_be_outdated.notified()).await.is_ok();
                let (routes, now) = (self.router.routes(), Instant::now());
                let is_troubled =
                    routes.primaries.iter().any(|node| node.is_down() || node.silence(now) >= STALL);
                let is_due = !routes.is_complete
                    || !self.router.is_cluster()
                    || turn >= POLLS_WHEN_CALM && activity.take();
                if is_wanted || is_troubled || is_due {
                    break;
                }
            }
        }
    }

    /// Asks the Cluster whether it has declared a silent primary failed. Until it has, commands wait for that
    /// node, as those of a direct client would.
    async fn find_failed_nodes(&self) {
        let is_suspect = |node: &Rc<Node>| {
            !node.has_failed() && (node.is_down() || node.silence(Instant::now()) >= POLL_INTERVAL)
        };
        if self.router.is_cluster() && self.router.routes().primaries.iter().any(is_suspect) {
            let ask = async |control: ControlClient| control.failed_slots().await;
            let (slots, routes) = (
                self.failure_credentials.run_among(&self.logins, ask).await.unwrap_or_default(),
                self.router.routes(),
            );
            let owners = slots.into_iter().filter_map(|slot| routes.owner_of(slot));
            owners.filter(|node| is_suspect(node)).for_each(|node| node.mark_failed());
        }
    }

    /// Asks afresh where the primaries are. Callers that arrive together share one attempt.
    pub async fn discover(&self) -> Result<(), Failure> {
        let attempt = async {
            // Unboxed, this large future would be a part of every command that might have to wait for it.
            let layout = Box::pin(self.ask()).await;
            layout.map(|layout| self.router.adopt(layout)).map_err(|error| {
                if self.warning.allows(Instant::now()) {
                    tracing::warn!("cannot find Redis's primaries: {error}");
                }
                Failure::not_sent(error)
            })
        };
        self.attempts.get(attempt).await
    }

    async fn ask(&self) -> RedisResult<Layout> {
        match self.router.is_cluster() {
            true => {
                self.layout_credentials.run_among(&self.logins, async |control| control.layout().await).await
            }
            false => self.logins.control.layout().await,
        }
    }

    /// The server for a key, unless the breaker is open for it.
    pub async fn reachable_node(&self, key: Option<&[u8]>) -> Result<Rc<Node>, Failure> {
        // Before a command is failed, the topology is asked afresh, as a direct client would on reconnecting.
        let looks_first = !self.router.has_breaker() && self.can_change;
        if self
            .router
            .node_for(key)
            .is_none_or(|node| node.is_down() && (looks_first || !self.router.routes().is_complete))
        {
            let outcome = self.discover().await;
            self.router.node_for(key).map_or(outcome, |_| Ok(()))?;
        }
        match self.router.node_for(key) {
            Some(node) if !(self.router.has_breaker() && node.is_down()) => Ok(node),
            Some(node) => Err(Failure::not_sent(format_args!("{} is down", node.address))),
            None => Err(Failure::not_sent("no primary is known")),
        }
    }
}
