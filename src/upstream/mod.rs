//! Connections to Redis: shared ones, dedicated ones, and which server a key lives on.

mod account;
mod activity;
mod auth_check;
mod backoff;
mod batch;
mod borrowed;
mod capabilities;
mod clock;
mod connect;
mod control;
mod control_pool;
mod dial;
mod failure;
mod features;
mod health;
mod identity;
mod layout;
mod link;
mod node;
mod pool;
mod pools;
mod probe;
mod pump;
mod redirect;
mod renewal;
mod rights;
mod routes;
mod sentinel;
mod session;
mod stream;
mod time;
pub mod tls;

use std::{
    cell::{Cell, RefCell},
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;

pub use account::Account;
pub use activity::Activity;
pub use batch::Batch;
pub use borrowed::{BorrowedCredentials, is_refusal, past_a_dead_connection};
pub use capabilities::{Access, Capabilities, Peek, Permissions, Scope, TRUSTED_FOR, WriteCapabilities};
pub use control::ControlClient;
pub use dial::Dialer;
pub use failure::Failure;
pub use features::{Feature, Features};
pub use identity::{Identity, Lane};
pub use layout::Layout;
pub use link::{Link, Listener, Recipient};
pub use node::Node;
pub use redirect::Redirect;
pub use redis_protocol::redis_keyslot as slot_of;
pub use routes::Routes;
pub use session::Session;
pub use stream::{Stream, lacks_descriptors, poll_fill};

use crate::{
    config::{self, Address, Topology},
    stats::SidecarCounters,
};

pub const IS_A_CLUSTER: &str = "the upstream is a Cluster node; give snowshed a redis+cluster:// URL";

/// What `CLIENT LIST` shows for a connection that is no client's own.
pub const CONNECTION_NAME: &str = "snowshed";

pub struct Upstream {
    pub counters: Rc<SidecarCounters>,
    /// For snowshed's own work, off the data path.
    pub control: ControlClient,
    pub topology: Topology,
    /// How long a `PING` may go unanswered, if any rule wants outages declared.
    pub breaker: Cell<Option<Duration>>,
    /// Notified whenever a server turns out to be gone, rather than slow.
    pub server_lost: Rc<Notify>,
    features: features::KnownFeatures,
    /// As last read. Redis may not accept them yet.
    latest_credentials: RefCell<Option<config::Credentials>>,
    /// For when no primary is known.
    clock: clock::Clock,
    routes: RefCell<Rc<Routes>>,
    /// The routes' nodes, and those that a redirect has named.
    nodes: RefCell<Vec<Rc<Node>>>,
    /// Changes whenever a command might take another connection than the one before it.
    epoch: Cell<u64>,
    identities: identity::Registry,
    auth_checks: auth_check::AuthChecks,
    discovery: routes::Discovery,
}

impl Upstream {
    pub fn start(settings: &config::Upstream, counters: Rc<SidecarCounters>) -> io::Result<Rc<Self>> {
        let upstream = Rc::new(Self {
            counters,
            control: ControlClient::new(settings)?,
            topology: settings.topology.clone(),
            breaker: Cell::new(None),
            server_lost: Rc::default(),
            features: Default::default(),
            latest_credentials: settings.credentials.clone().into(),
            clock: clock::Clock::default(),
            routes: RefCell::default(),
            nodes: RefCell::default(),
            epoch: Cell::new(0),
            identities: identity::Registry::default(),
            auth_checks: auth_check::AuthChecks::default(),
            discovery: routes::Discovery::default(),
        });
        upstream.start_routing();
        Ok(upstream)
    }

    #[inline]
    pub fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster(_))
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.get()
    }

    fn begin_epoch(&self) {
        self.epoch.set(self.epoch.get() + 1);
    }

    pub fn routes(&self) -> Rc<Routes> {
        self.routes.borrow().clone()
    }

    /// `None` until the Sentinels have named a primary.
    #[inline]
    pub fn node_for(&self, key: Option<&[u8]>) -> Option<Rc<Node>> {
        self.routes.borrow().node_for(key).cloned()
    }

    /// The breaker is open for the server that holds the key.
    pub fn is_out(&self, key: Option<&[u8]>) -> bool {
        self.breaker.get().is_some() && self.is_down(key)
    }

    /// The server that holds the key is down or unknown. With no key, every server is.
    pub fn is_down(&self, key: Option<&[u8]>) -> bool {
        self.node_for(key).is_none_or(|node| node.is_down())
    }

    /// The breaker is open for some server. Clients then get errors and stay connected, so that the rules
    /// with `on_outage = "miss"` can go on serving them.
    pub fn is_riding_out(&self) -> bool {
        self.breaker.get().is_some() && self.is_any_down()
    }

    pub fn is_any_down(&self) -> bool {
        let routes = self.routes.borrow();
        routes.primaries.is_empty() || routes.primaries.iter().any(|node| node.is_down())
    }

    /// Connections that are open or being opened.
    pub fn connections(&self) -> usize {
        self.nodes.borrow().iter().map(|node| node.connections()).sum()
    }

    /// A server that is no primary is let go some seconds after it was last asked for here.
    pub fn replica_at(self: &Rc<Self>, address: &Address) -> Rc<Node> {
        let node = self.node_at(address);
        node.last_asked.set(Some(Instant::now()));
        node
    }

    fn node_at(self: &Rc<Self>, address: &Address) -> Rc<Node> {
        let mut nodes = self.nodes.borrow_mut();
        if let Some(node) = nodes.iter().find(|node| node.address == *address) {
            return node.clone();
        }
        let node = Rc::new(Node::new(
            address.clone(),
            self.clock.sibling(),
            self.control.shared.dialer.clone(),
            self.counters.clone(),
            self.server_lost.clone(),
        ));
        tokio::task::spawn_local(health::Watcher::new(self.clone(), node.clone()).run());
        nodes.push(node.clone());
        node
    }

    /// Sends a batch on a shared connection, following redirects.
    pub async fn exchange(
        self: &Rc<Self>,
        identity: &Identity,
        lane: Lane,
        key: Option<&[u8]>,
        batch: &Batch,
    ) -> Result<Vec<u8>, Failure> {
        let link_to = |node: &Rc<Node>| {
            let link = identity.link(node, lane);
            // A user who has been granted scripts since the link was opened may now tell the time too.
            if lane == Lane::Main && link.0.has_sent.get() && !node.clock.is_set() {
                time::ask_time(&link);
            }
            link
        };
        Ok(self.follow(key, batch, link_to).await?.0)
    }
}
