//! Connections for snowshed's own work, where replies are parsed and speed is no concern.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use redis::{Cmd, FromRedisValue, Pipeline, RedisResult, aio::MultiplexedConnection};
use tokio::io::AsyncWriteExt;

use super::{
    Dialer, Layout, Stream,
    control_pool::{ControlManager, ControlPool, Target},
    redirect::is_unnamed,
};
use crate::{
    config::{self, Address, Credentials, Topology},
    resp::encode,
};

const MAX_REDIRECTS: usize = 8;

pub(super) struct Shared {
    pub topology: Topology,
    pub credentials: RefCell<Option<Credentials>>,
    pub sentinel_credentials: RefCell<Option<Credentials>>,
    /// The primary that the Sentinels were last believed about, and its epoch.
    pub followed: RefCell<Option<(u64, Address)>>,
    pub dialer: Dialer,
    pub layout: RefCell<Option<Layout>>,
    pub members: RefCell<Vec<Address>>,
    borrowed: RefCell<Option<Credentials>>,
    pool: ControlPool,
}

#[derive(Clone)]
pub struct ControlClient {
    pub(super) shared: Rc<Shared>,
    acting_as: Option<Option<Credentials>>,
    patience: Duration,
}

impl ControlClient {
    pub fn new(settings: &config::Upstream) -> io::Result<Self> {
        let dialer = Dialer::default();
        dialer.load(settings.tls.as_ref())?;
        let shared = Shared {
            topology: settings.topology.clone(),
            credentials: settings.credentials.clone().into(),
            sentinel_credentials: settings.sentinel_credentials().cloned().into(),
            followed: RefCell::default(),
            layout: RefCell::default(),
            members: RefCell::default(),
            dialer,
            borrowed: RefCell::default(),
            pool: ControlPool::default(),
        };
        Ok(Self { shared: shared.into(), acting_as: None, patience: Duration::from_secs(10) })
    }

    /// The same connections, for work that a client asked for and that needs its permissions.
    pub fn acting_as(&self, credentials: Option<Credentials>) -> Self {
        Self { acting_as: Some(credentials), ..self.clone() }
    }

    /// For questions that someone else can answer too.
    pub fn hurried(&self) -> Self {
        Self { patience: Duration::from_millis(500), ..self.clone() }
    }

    /// Those in the settings or, lacking any, those of the client that logged in last.
    pub fn credentials(&self) -> Option<Credentials> {
        let own =
            || self.shared.credentials.borrow().clone().or_else(|| self.shared.borrowed.borrow().clone());
        self.acting_as.clone().unwrap_or_else(own)
    }

    pub fn has_own_credentials(&self) -> bool {
        self.shared.credentials.borrow().is_some()
    }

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
            let is_cluster = matches!(self.shared.topology, Topology::Cluster(_));
            let Some((to, _)) = error.redirect_node().filter(|_| is_cluster) else { break };
            node = match node.redirected_to(to).filter(|_| !is_unnamed(to)) {
                Some(next) => next,
                None => self.layout().await?.owner(key).clone(),
            };
            let asking = async |link: &mut MultiplexedConnection| {
                redis::cmd("ASKING").exec_async(link).await?;
                command.query_async(link).await
            };
            outcome = self.with_connection(&node, db, asking).await;
        }
        outcome
    }

    pub async fn query_on<T: FromRedisValue>(
        &self,
        node: &Address,
        db: u32,
        command: &Cmd,
    ) -> RedisResult<T> {
        self.with_connection(node, db, async |link| command.query_async(link).await).await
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
        self.with_connection(node, db, async |link| commands.query_async(link).await).await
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

    async fn with_connection<T>(
        &self,
        node: &Address,
        db: u32,
        work: impl AsyncFnOnce(&mut MultiplexedConnection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        self.shared.pool.run(self.manager(node, db), work).await
    }

    pub(super) fn manager(&self, node: &Address, db: u32) -> ControlManager {
        let target = Target { server: node.clone(), db, credentials: self.credentials() };
        ControlManager { dialer: self.shared.dialer.clone(), target, patience: self.patience }
    }

    pub(super) fn close_all_to(&self, node: &Address) {
        self.shared.pool.0.close(|target| target.server == *node);
    }

    pub(super) fn close_all_of(&self, user: Option<&Credentials>) {
        self.shared.pool.0.close(|target| target.credentials.as_ref() == user);
    }

    pub(super) fn sweep(&self) {
        self.shared.pool.0.drop_empty();
    }
}
