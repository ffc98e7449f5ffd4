//! Settings that have been checked.

use std::{fmt, path::PathBuf, rc::Rc, time::Duration};

use crate::protect::rules::{Caps, RuleSet};

pub struct Settings {
    pub listen: Address,
    pub listen_tls: Option<KeyPair>,
    pub upstream: Upstream,
    pub protected_mode: bool,
    pub max_clients: usize,
    /// The memory limit in bytes. `None` follows the container's limit.
    pub max_memory: Option<u64>,
    pub drain: Duration,
    pub rules: Rc<RuleSet>,
    /// What the user should know about the rules, though nothing is wrong.
    pub notes: Vec<String>,
    /// The caps that all rules share.
    pub caps: Caps,
    /// Whether `max_fills` is "auto".
    pub has_automatic_cap: bool,
    pub slow_fill: Option<Duration>,
    pub outage_timeout: Duration,
    /// The memory of the local tier, in bytes.
    pub local_memory: u64,
    pub warm: Option<Warm>,
    pub admin: Option<Address>,
    pub admin_token: Option<Secret>,
    /// The config file, and every certificate, key, password and token that is read from a file.
    pub source_files: super::SourceFiles,
    pub history: Option<PathBuf>,
    pub log_format: LogFormat,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// An IPv6 host has no brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl Address {
    /// A Cluster node that this one names. An empty host means its own.
    pub fn neighbour(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp { host: own, .. } if host.is_empty() => Self::Tcp { host: own.clone(), port },
            _ => Self::Tcp { host: host.into(), port },
        }
    }

    /// Where a process on the same host reaches a listener with this address.
    pub fn as_seen_from_here(&self) -> Self {
        match self {
            Self::Tcp { host, port } if host == "0.0.0.0" => {
                Self::Tcp { host: "127.0.0.1".into(), port: *port }
            }
            Self::Tcp { host, port } if host == "::" => Self::Tcp { host: "::1".into(), port: *port },
            _ => self.clone(),
        }
    }

    /// Reads the `host:port` of a `MOVED` or `ASK`.
    pub fn redirected_to(&self, endpoint: &str) -> Option<Self> {
        let (host, port) = endpoint.rsplit_once(':')?;
        Some(self.neighbour(host, port.parse().ok()?))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    pub topology: Topology,
    /// The credentials for snowshed's own work. They are never lent to a client.
    pub credentials: Option<Credentials>,
    pub tls: Option<UpstreamTls>,
}

impl Upstream {
    /// Whether the two differ in nothing but their secrets.
    pub fn has_same_servers(&self, other: &Self) -> bool {
        let servers = |it: &Self| match it.topology.clone() {
            Topology::Sentinel { sentinels, name, .. } => {
                Topology::Sentinel { sentinels, name, credentials: None }
            }
            topology => topology,
        };
        servers(self) == servers(other) && self.tls.is_some() == other.tls.is_some()
    }

    pub fn sentinel_credentials(&self) -> Option<&Credentials> {
        if let Topology::Sentinel { credentials, .. } = &self.topology { credentials.as_ref() } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Single(Address),
    Sentinel { sentinels: Vec<Address>, name: String, credentials: Option<Credentials> },
    Cluster(Vec<Address>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Credentials {
    /// `None` is Redis's default user.
    pub user: Option<Vec<u8>>,
    pub password: Secret,
}

impl Credentials {
    pub fn auth_command(&self) -> Vec<&[u8]> {
        [Some(&b"AUTH"[..]), self.user.as_deref(), Some(&self.password.0)].into_iter().flatten().collect()
    }
}

/// Bytes that must not reach a log.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamTls {
    /// `None` trusts the system's roots.
    pub ca: Option<PathBuf>,
    /// What the certificate must be for, if not the host that is dialled.
    pub name: Option<String>,
    pub client: Option<KeyPair>,
}

/// The PEM files of a certificate and its private key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPair {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warm {
    pub base: url::Url,
    pub host: Option<String>,
    pub source: WarmSource,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WarmSource {
    Urls(PathBuf),
    AccessLog { path: PathBuf, top: usize },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
