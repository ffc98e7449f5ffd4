//! The client through which snowshed does its own work. It chooses the user, and finds a key's server.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use redis::{Cmd, FromRedisValue, Pipeline, RedisResult, aio::MultiplexedConnection};
use tokio::io::AsyncWriteExt;

use super::{
    cluster::Cluster,
    direct::{DirectClient, HURRIED_TIMEOUT},
    features::Features,
    layout::{Layout, is_unnamed},
    pool::{ControlPools, IDLE_TIMEOUT},
    sentinel::Sentinels,
};
use crate::{
    config::{self, Address, Credentials, Topology},
    resp::encode,
    upstream::link::{Dialer, Stream},
};

const MAX_REDIRECTS: usize = 8;

struct Shared {
    topology: Topology,
    /// The credentials in the settings.
    credentials: RefCell<Option<Credentials>>,
    /// The credentials of the client that logged in last.
    borrowed: RefCell<Option<Credentials>>,
    dialer: Dialer,
    pools: Rc<ControlPools>,
    sentinels: Sentinels,
    cluster: Cluster,
    /// The latest layout, until an error suggests that it is outdated.
    layout: RefCell<Option<Layout>>,
}

#[derive(Clone)]
pub struct ControlClient {
    shared: Rc<Shared>,
    /// The credentials that override the usual ones, if any. The inner `None` is a client with no password.
    acting_as: Option<Option<Credentials>>,
    timeout: Duration,
}

impl ControlClient {
    pub fn new(settings: &config::Upstream) -> io::Result<Self> {
        let shared = Shared {
            topology: settings.topology.clone(),
            credentials: settings.credentials.clone().into(),
            borrowed: RefCell::default(),
            dialer: Dialer::default(),
            pools: ControlPools::new(IDLE_TIMEOUT).into(),
            sentinels: Sentinels::default(),
            cluster: Cluster::default(),
            layout: RefCell::default(),
        };
        let control = Self { shared: shared.into(), acting_as: None, timeout: Duration::from_secs(10) };
        control.reload(settings).map(|()| control)
    }

    /// Reads the Sentinels' password and the certificates from new settings. An error keeps the old certificates.
    pub(in crate::upstream) fn reload(&self, settings: &config::Upstream) -> io::Result<()> {
        self.shared.sentinels.credentials.replace(settings.sentinel_credentials().cloned());
        self.shared.dialer.load(settings.tls.as_ref())
    }

    pub(in crate::upstream) fn own_credentials(&self) -> &RefCell<Option<Credentials>> {
        &self.shared.credentials
    }

    pub(in crate::upstream) fn dialer(&self) -> &Dialer {
        &self.shared.dialer
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.shared.topology, Topology::Cluster(_))
    }

    /// The same connections, for work that a client asked for and that needs its permissions.
    pub fn acting_as(&self, credentials: Option<Credentials>) -> Self {
        Self { acting_as: Some(credentials), ..self.clone() }
    }

    /// The same connections with a short timeout, for questions that another server can answer too.
    pub fn hurried(&self) -> Self {
        Self { timeout: HURRIED_TIMEOUT, ..self.clone() }
    }

    /// The credentials in the settings or, lacking any, those of the client that logged in last.
    pub fn credentials(&self) -> Option<Credentials> {
        let own =
            || self.shared.credentials.borrow().clone().or_else(|| self.shared.borrowed.borrow().clone());
        self.acting_as.clone().unwrap_or_else(own)
    }

    pub fn has_own_credentials(&self) -> bool {
        self.shared.credentials.borrow().is_some()
    }

    /// Remembers a client's credentials, for use if the settings have none.
    pub fn offer_credentials(&self, credentials: Option<&Credentials>) {
        if self.shared.borrowed.borrow().as_ref() != credentials {
            self.shared.borrowed.replace(credentials.cloned());
        }
    }

    /// Runs a command on the primary that holds `key`, following redirects.
    pub async fn query<T: FromRedisValue>(&self, db: u32, key: &[u8], command: &Cmd) -> RedisResult<T> {
        let known = self.shared.layout.borrow().as_ref().map(|layout| layout.owner(key).clone());
        let mut node = match known {
            Some(node) => node,
            None => self.layout().await?.owner(key).clone(),
        };
        let mut outcome = self.query_on(&node, db, command).await;
        for _ in 0..MAX_REDIRECTS {
            let Err(error) = &outcome else { break };
            if error.code() != Some("ASK")
                && (error.is_cluster_error() || error.is_io_error() || error.code() == Some("READONLY"))
            {
                self.shared.layout.take();
            }
            let Some((to, _)) = error.redirect_node().filter(|_| self.is_cluster()) else { break };
            node = match node.redirected_to(to).filter(|_| !is_unnamed(to)) {
                Some(next) => next,
                None => self.layout().await?.owner(key).clone(),
            };
            let asking = async |link: &mut MultiplexedConnection| {
                redis::cmd("ASKING").exec_async(link).await?;
                command.query_async(link).await
            };
            outcome = self.direct().with_connection(&node, db, asking).await;
        }
        outcome
    }

    pub async fn query_on<T: FromRedisValue>(
        &self,
        node: &Address,
        db: u32,
        command: &Cmd,
    ) -> RedisResult<T> {
        self.direct().query_on(node, db, command).await
    }

    /// The time since the Unix epoch on that server.
    pub async fn time_on(&self, node: &Address) -> RedisResult<Duration> {
        let (seconds, micros): (u32, u32) = self.query_on(node, 0, &redis::cmd("TIME")).await?;
        Ok(Duration::from_secs(seconds.into()) + Duration::from_micros(micros.into()))
    }

    pub async fn pipeline_on<T: FromRedisValue>(
        &self,
        node: &Address,
        db: u32,
        commands: &Pipeline,
    ) -> RedisResult<T> {
        self.direct().pipeline_on(node, db, commands).await
    }

    /// A connection that has been sent `MONITOR`. Its replies are lines, and so is any refusal.
    pub async fn monitor(&self, node: &Address) -> io::Result<Stream> {
        let mut request = Vec::new();
        if let Some(credentials) = self.credentials() {
            encode::command(&mut request, &credentials.auth_command());
        }
        encode::command(&mut request, &[b"MONITOR"]);
        let mut stream = self.shared.dialer.dial(node).await?;
        stream.write_all(&request).await?;
        stream.flush().await.map(|()| stream)
    }

    /// Asks afresh where the primaries are. The layout has at least one.
    pub async fn layout(&self) -> RedisResult<Layout> {
        let (shared, client) = (&self.shared, self.direct());
        let layout = match &shared.topology {
            Topology::Single(address) => Layout::one(address.clone()),
            Topology::Sentinel { sentinels, name, .. } => {
                Layout::one(shared.sentinels.primary(&client, sentinels, name).await?)
            }
            Topology::Cluster(seeds) => shared.cluster.layout(&client, seeds).await?,
        };
        shared.layout.replace(Some(layout.clone()));
        Ok(layout)
    }

    /// The servers that the Sentinels or the Cluster take for this primary's replicas.
    pub async fn replicas_of(&self, primary: &Address) -> RedisResult<Vec<Address>> {
        let (shared, client) = (&self.shared, self.direct());
        match &shared.topology {
            Topology::Sentinel { sentinels, name, .. } => {
                shared.sentinels.replicas(&client, sentinels, name).await
            }
            _ => shared.cluster.replicas_of(&client, primary).await,
        }
    }

    pub(in crate::upstream) async fn failed_slots(&self) -> RedisResult<Vec<u16>> {
        self.shared.cluster.failed_slots(&self.direct()).await
    }

    pub async fn features_of(&self, node: &Address) -> RedisResult<Features> {
        Features::ask(&self.direct(), node).await
    }

    fn direct(&self) -> DirectClient {
        let (pools, dialer) = (self.shared.pools.clone(), self.shared.dialer.clone());
        DirectClient { pools, dialer, credentials: self.credentials(), timeout: self.timeout }
    }

    pub(in crate::upstream) fn close_all_to(&self, node: &Address) {
        self.shared.pools.close(|target| target.server == *node);
    }

    pub(in crate::upstream) fn close_all_of(&self, user: Option<&Credentials>) {
        self.shared.pools.close(|target| target.credentials.as_ref() == user);
    }

    pub(in crate::upstream) fn sweep(&self) {
        self.shared.pools.drop_empty();
    }
}
