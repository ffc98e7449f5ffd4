//! Pooled connections for snowshed's own work, where replies are parsed and speed is no concern.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use bb8_redis::RedisConnectionManager;
use redis::{
    ClientTlsConfig, Cmd, ConnectionAddr, FromRedisValue, IntoConnectionInfo, Pipeline, RedisConnectionInfo,
    RedisResult, TlsCertificates, aio::MultiplexedConnection,
};

use super::{Layout, dial::read_pem};
use crate::config::{self, Address, Credentials};

const MAX_POOLS: usize = 256;
const MAX_REDIRECTS: usize = 8;

type Pool = bb8::Pool<RedisConnectionManager>;
type PoolKey = (Address, u32, Option<Credentials>);

pub(super) struct Shared {
    pub settings: config::Upstream,
    pub layout: RefCell<Option<Layout>>,
    pub members: RefCell<Vec<Address>>,
    certificates: Option<TlsCertificates>,
    borrowed: RefCell<Option<Credentials>>,
    pools: RefCell<foldhash::HashMap<PoolKey, Pool>>,
}

#[derive(Clone)]
pub struct ControlClient {
    pub(super) shared: Rc<Shared>,
    acting_as: Option<Option<Credentials>>,
    patience: Duration,
}

impl ControlClient {
    pub fn new(settings: &config::Upstream) -> io::Result<Self> {
        let certificates = settings.tls.as_ref().map(|tls| {
            let client = |pair: &config::KeyPair| {
                io::Result::Ok(ClientTlsConfig {
                    client_cert: read_pem(&pair.cert)?,
                    client_key: read_pem(&pair.key)?,
                })
            };
            io::Result::Ok(TlsCertificates {
                client_tls: tls.client.as_ref().map(client).transpose()?,
                root_cert: tls.ca.as_deref().map(read_pem).transpose()?,
            })
        });
        let shared = Shared {
            settings: settings.clone(),
            layout: RefCell::default(),
            members: RefCell::default(),
            certificates: certificates.transpose()?,
            borrowed: RefCell::default(),
            pools: RefCell::default(),
        };
        Ok(Self { shared: shared.into(), acting_as: None, patience: Duration::from_secs(10) })
    }

    /// The same pools, for work that a client asked for and that needs its permissions.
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
            || self.shared.settings.credentials.clone().or_else(|| self.shared.borrowed.borrow().clone());
        self.acting_as.clone().unwrap_or_else(own)
    }

    pub fn has_own_credentials(&self) -> bool {
        self.shared.settings.credentials.is_some()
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
            let is_cluster = matches!(self.shared.settings.topology, config::Topology::Cluster(_));
            let Some(next) =
                error.redirect_node().filter(|_| is_cluster).and_then(|(to, _)| node.redirected_to(to))
            else {
                break;
            };
            node = next;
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

    async fn with_connection<T>(
        &self,
        node: &Address,
        db: u32,
        work: impl AsyncFnOnce(&mut MultiplexedConnection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        let key = (node.clone(), db, self.credentials());
        let pool = self.pool(&key)?;
        if pool.state().idle_connections == 0 {
            // The pool would retry in silence, where the caller wants the reason.
            drop(pool.add(pool.dedicated_connection().await?));
        }
        let mut connection = pool.get().await.map_err(io::Error::other)?;
        connection.set_response_timeout(self.patience);
        let outcome = work(&mut connection).await;
        if outcome.as_ref().is_err_and(|error| {
            error.is_io_error() || error.is_unrecoverable_error() || error.code() == Some("NOAUTH")
        }) {
            self.shared.pools.borrow_mut().remove(&key);
        }
        outcome
    }

    fn pool(&self, key: &PoolKey) -> RedisResult<Pool> {
        let mut pools = self.shared.pools.borrow_mut();
        if let Some(pool) = pools.get(key) {
            return Ok(pool.clone());
        } else if pools.len() >= MAX_POOLS {
            pools.clear();
        }
        let builder = Pool::builder().test_on_check_out(false).idle_timeout(Duration::from_secs(60));
        let pool = builder.build_unchecked(self.manager(key)?);
        pools.insert(key.clone(), pool.clone());
        Ok(pool)
    }

    fn manager(&self, (node, db, credentials): &PoolKey) -> RedisResult<RedisConnectionManager> {
        let mut login = RedisConnectionInfo::default().set_db((*db).into()).set_skip_set_lib_name();
        if let Some(Credentials { user, password }) = credentials {
            login = login.set_password(String::from_utf8_lossy(&password.0));
            login = user.iter().fold(login, |login, user| login.set_username(String::from_utf8_lossy(user)));
        }
        let info = |address: ConnectionAddr| Ok(address.into_connection_info()?.set_redis_settings(login));
        RedisConnectionManager::new(match (node.clone(), &self.shared.certificates) {
            (Address::Unix(path), _) => info(ConnectionAddr::Unix(path)),
            (Address::Tcp { host, port }, None) => info(ConnectionAddr::Tcp(host, port)),
            (Address::Tcp { host, port }, Some(certificates)) => {
                let info = info(ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None })?;
                redis::Client::build_with_tls(info, certificates.clone())
                    .map(|client| client.get_connection_info().clone())
            }
        }?)
    }
}
