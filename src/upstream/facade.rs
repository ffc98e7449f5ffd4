//! [`Upstream`] starts this module's parts and holds them. Its own methods are the questions that need
//! several parts, and those that the data path asks for every command.

use std::{
    cell::Cell,
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::RedisResult;
use tokio::{sync::Notify, task::spawn_local, time::sleep};

use super::{
    activity::Activity,
    auth_check::AuthChecks,
    control::{ControlClient, Features, KnownFeatures},
    link::{Batch, Failure, Node},
    login::{Account, BorrowedCredentials, Identity, Lane, Logins},
    rotation::Rotation,
    time::{Clocks, ask_time},
    topology::{Discovery, Health, Redirects, Router, Routes},
};
use crate::{
    config::{self, Credentials, Topology},
    protect::envelope::UnixMillis,
    stats::SidecarCounters,
};

const SWEEP_EVERY: Duration = Duration::from_secs(1);
const REFRESH_EVERY: Duration = Duration::from_secs(60);

pub struct Upstream {
    pub counters: Rc<SidecarCounters>,
    /// The client for snowshed's own work, off the data path.
    pub control: ControlClient,
    pub topology: Topology,
    /// How long a `PING` may go unanswered before the breaker opens. It is `None` unless some rule has
    /// `on_outage = "miss"`.
    pub breaker: Rc<Cell<Option<Duration>>>,
    /// Notified whenever a server turns out to be gone, rather than slow.
    pub server_lost: Rc<Notify>,
    pub logins: Rc<Logins>,
    pub auth_checks: Rc<AuthChecks>,
    pub rotation: Rc<Rotation>,
    pub router: Rc<Router>,
    pub discovery: Rc<Discovery>,
    pub redirects: Redirects,
    features: Rc<KnownFeatures>,
    clocks: Clocks,
}

impl Upstream {
    pub fn start(settings: &config::Upstream, counters: Rc<SidecarCounters>) -> io::Result<Rc<Self>> {
        let (topology, control) = (settings.topology.clone(), ControlClient::new(settings)?);
        let logins = Rc::new(Logins::new(control.clone(), counters.clone()));
        let (breaker, features) = (Rc::new(Cell::new(None)), Rc::new(KnownFeatures::default()));
        let health = Health {
            breaker: breaker.clone(),
            is_cluster: matches!(topology, Topology::Cluster(_)),
            logins: logins.clone(),
            features: features.clone(),
        };
        let router = Router::start(&topology, health);
        let discovery = Discovery::start(&topology, router.clone(), logins.clone());
        let auth_checks = Rc::new(AuthChecks::new(router.clone(), discovery.clone()));
        let upstream = Rc::new(Self {
            server_lost: router.server_lost.clone(),
            redirects: Redirects { router: router.clone(), discovery: discovery.clone() },
            clocks: Clocks { router: router.clone(), logins: logins.clone() },
            rotation: Rc::new(Rotation {
                logins: logins.clone(),
                auth_checks: auth_checks.clone(),
                latest_credentials: settings.credentials.clone().into(),
            }),
            counters,
            control,
            topology,
            breaker,
            features,
            logins,
            router,
            discovery,
            auth_checks,
        });
        spawn_local(upstream.clone().sweep());
        spawn_local(upstream.clone().refresh());
        Ok(upstream)
    }

    /// Closes the connections that have gone unused.
    async fn sweep(self: Rc<Self>) {
        loop {
            sleep(SWEEP_EVERY).await;
            let now = Instant::now();
            self.logins.sweep(now);
            self.auth_checks.close_idle(now);
            self.router.nodes.borrow().iter().for_each(|node| node.release_parked(now));
            self.control.sweep();
        }
    }

    /// Asks Redis again for its time, its features and its operators' rights, unless the sidecar is idle.
    async fn refresh(self: Rc<Self>) {
        let mut activity = self.activity();
        loop {
            sleep(REFRESH_EVERY).await;
            activity.take();
            activity.next().await;
            self.clocks.set_all();
            if let Some(node) = self.node_for(None).filter(|_| !self.is_any_down()) {
                self.features.refresh(&self.control, &node.address).await;
            }
            for account in self.logins.operators() {
                drop(self.auth_checks.check_account(&account).await);
            }
        }
    }

    /// Sends a batch on a shared connection, following redirects.
    pub async fn exchange(
        &self,
        identity: &Identity,
        lane: Lane,
        key: Option<&[u8]>,
        batch: &Batch,
    ) -> Result<Vec<u8>, Failure> {
        let link_to = |node: &Rc<Node>| {
            let link = identity.link(node, lane);
            // A user who has been granted scripts since the link was opened may now tell the time too.
            if lane == Lane::Main && link.pipe.has_sent.get() && !node.clock.is_set() {
                ask_time(&link);
            }
            link
        };
        Ok(self.redirects.follow(key, batch, link_to).await?.0)
    }

    /// Starts to watch whether the sidecar is idle.
    pub fn activity(&self) -> Activity {
        Activity::new(self.counters.clone())
    }

    #[inline]
    pub fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster(_))
    }

    pub fn routes(&self) -> Rc<Routes> {
        self.router.routes()
    }

    /// Returns `None` until the Sentinels have named a primary.
    #[inline]
    pub fn node_for(&self, key: Option<&[u8]>) -> Option<Rc<Node>> {
        self.router.node_for(key)
    }

    /// Whether the breaker is open for the server that holds the key.
    pub fn is_breaker_open(&self, key: Option<&[u8]>) -> bool {
        self.breaker.get().is_some() && self.is_down(key)
    }

    /// Whether the server that holds the key is down or unknown. With no key, whether every server is.
    pub fn is_down(&self, key: Option<&[u8]>) -> bool {
        self.node_for(key).is_none_or(|node| node.is_down())
    }

    /// Whether the breaker is open for some server. Clients then get errors and stay connected, so that the
    /// rules with `on_outage = "miss"` can go on serving them.
    pub fn is_any_breaker_open(&self) -> bool {
        self.breaker.get().is_some() && self.is_any_down()
    }

    pub fn is_any_down(&self) -> bool {
        let routes = self.router.routes.borrow();
        routes.primaries.is_empty() || routes.primaries.iter().any(|node| node.is_down())
    }

    /// Counts the connections that are open or being opened.
    pub fn connections(&self) -> usize {
        self.router.nodes.borrow().iter().map(|node| node.connections()).sum()
    }

    pub fn account(&self, credentials: Option<Credentials>) -> Rc<Account> {
        self.logins.account(credentials)
    }

    pub fn identity(&self, account: &Rc<Account>, db: u32, resp3: bool) -> Rc<Identity> {
        self.logins.identity(account, db, resp3)
    }

    /// The identity that every client starts with.
    pub fn anonymous(&self) -> Rc<Identity> {
        self.identity(&self.account(None), 0, false)
    }

    /// The identity for snowshed's own work.
    pub fn own_identity(&self, db: u32) -> Rc<Identity> {
        self.identity(&self.account(self.control.credentials()), db, false)
    }

    /// See [`Logins::epoch`].
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.logins.epoch()
    }

    pub fn features(&self) -> Rc<Features> {
        self.features.get()
    }

    /// The time on the server that holds the key.
    #[inline(always)]
    pub fn time_at(&self, key: &[u8], now: Instant) -> UnixMillis {
        self.clocks.time_at(key, now)
    }
}

impl BorrowedCredentials {
    /// Does the work as one of the users that the upstream knows. The work must be safe to repeat.
    pub async fn run<T>(
        &self,
        upstream: &Upstream,
        work: impl AsyncFn(ControlClient) -> RedisResult<T>,
    ) -> RedisResult<T> {
        self.run_among(&upstream.logins, work).await
    }
}
