//! Connections for snowshed's own work, where replies are parsed and speed is no concern.

use std::{
    cell::RefCell,
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, RedisConnectionInfo, RedisResult,
    aio::MultiplexedConnection,
};
use tokio::io::AsyncWriteExt;

use super::{Dialer, Layout, Stream, connect::naming, redirect::is_unnamed};
use crate::{
    config::{self, Address, Credentials, Topology},
    resp::encode,
};

const MAX_IDLE: usize = 256;
const IDLE: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 8;

/// A server, a database and a user.
type Place = (Address, u32, Option<Credentials>);

pub(super) struct Shared {
    pub topology: Topology,
    pub credentials: RefCell<Option<Credentials>>,
    pub sentinel_credentials: RefCell<Option<Credentials>>,
    /// The primary that the Sentinels were last believed about, and its epoch.
    pub followed: RefCell<Option<(u64, Address)>>,
    pub dialer: Rc<Dialer>,
    pub layout: RefCell<Option<Layout>>,
    pub members: RefCell<Vec<Address>>,
    borrowed: RefCell<Option<Credentials>>,
    /// The latest last. Each serves one caller at a time, so that a paused write holds up no other.
    idle: RefCell<Vec<(Place, Instant, MultiplexedConnection)>>,
}

#[derive(Clone)]
pub struct ControlClient {
    pub(super) shared: Rc<Shared>,
    acting_as: Option<Option<Credentials>>,
    patience: Duration,
}

impl ControlClient {
    pub fn new(settings: &config::Upstream) -> io::Result<Self> {
        let dialer = Rc::new(Dialer::default());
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
            idle: RefCell::default(),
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
        let place = (node.clone(), db, self.credentials());
        let position = self.shared.idle.borrow().iter().rposition(|(known, ..)| *known == place);
        let mut connection = match position {
            Some(position) => self.shared.idle.borrow_mut().remove(position).2,
            None => self.connect(node, db).await?,
        };
        connection.set_response_timeout(self.patience);
        let outcome = work(&mut connection).await;
        let mut idle = self.shared.idle.borrow_mut();
        if outcome.as_ref().is_err_and(|error| {
            error.is_io_error() || error.is_unrecoverable_error() || error.code() == Some("NOAUTH")
        }) {
            // Its siblings have most likely met the same end.
            idle.retain(|(known, ..)| *known != place);
        } else if idle.len() < MAX_IDLE {
            idle.push((place, Instant::now(), connection));
        }
        outcome
    }

    pub(super) async fn connect(&self, node: &Address, db: u32) -> RedisResult<MultiplexedConnection> {
        let mut login = RedisConnectionInfo::default().set_db(db.into()).set_skip_set_lib_name();
        if let Some(Credentials { user, password }) = self.credentials() {
            login = login.set_password(String::from_utf8_lossy(&password.0));
            login = user.iter().fold(login, |login, user| login.set_username(String::from_utf8_lossy(user)));
        }
        let stream = self.shared.dialer.dial(node).await?;
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(self.patience));
        let opening = MultiplexedConnection::new_with_config(&login, stream, config);
        let (mut connection, driver) =
            tokio::time::timeout(self.patience, opening).await.map_err(io::Error::from)??;
        tokio::task::spawn_local(driver);
        match Cmd::new().arg(&naming(false)).exec_async(&mut connection).await {
            Err(error) if error.is_io_error() => Err(error),
            _ => Ok(connection),
        }
    }

    pub(super) fn close_all_to(&self, node: &Address) {
        self.shared.idle.borrow_mut().retain(|((known, ..), ..)| known != node);
    }

    pub(super) fn close_all_of(&self, user: Option<&Credentials>) {
        self.shared.idle.borrow_mut().retain(|((.., known), ..)| known.as_ref() != user);
    }

    pub(super) fn close_idle(&self, now: Instant) {
        self.shared.idle.borrow_mut().retain(|(_, since, _)| now < *since + IDLE);
    }
}
