//! The proxies that are compared, each with one worker thread and a Redis of its own.

use std::{path::PathBuf, process::Command, time::Duration};

use crate::{
    backend::Backend,
    support::{
        machine,
        server::{self, Address, Server, free_port},
    },
};

/// Protects every key that the benchmark uses, with the default settings.
pub const RULE: &str = "[[rule]]\nmatch = 'cache:*'\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Direct,
    Haproxy,
    Twemproxy,
    Predixy,
    Snowshed,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Direct, Self::Haproxy, Self::Twemproxy, Self::Predixy, Self::Snowshed];

    pub fn available() -> Vec<Self> {
        let has_predixy = server::binary_named_by("PREDIXY").is_some();
        Self::ALL.into_iter().filter(|&kind| kind != Self::Predixy || has_predixy).collect()
    }

    pub fn named(name: &str) -> Self {
        let kind = Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name));
        kind.unwrap_or_else(|| panic!("`{name}` is not one of {}", Self::ALL.map(Self::name).join(", ")))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Haproxy => "HAProxy",
            Self::Twemproxy => "twemproxy",
            Self::Predixy => "predixy",
            Self::Snowshed => "snowshed",
        }
    }

    /// Only for the peers: Redis's and snowshed's are always printed.
    pub fn version(self) -> Option<String> {
        let (program, flag) = match self {
            Self::Direct | Self::Snowshed => return None,
            Self::Haproxy => ("haproxy".into(), "-v"),
            Self::Twemproxy => ("nutcracker".into(), "--version"),
            Self::Predixy => (predixy_binary(), "--version"),
        };
        Some(machine::version(self.name(), program, flag))
    }
}

pub struct Contender {
    pub kind: Kind,
    pub proxy: Option<Server>,
    pub redis: Backend,
}

impl Contender {
    pub fn start_all(kinds: &[Kind]) -> Vec<Self> {
        kinds.iter().map(|&kind| Self::start(kind)).collect()
    }

    pub fn start(kind: Kind) -> Self {
        Self::deploy(kind, Backend::single(), Address::free_port(), RULE)
    }

    pub fn snowshed_with(settings: &str) -> Self {
        Self::deploy(Kind::Snowshed, Backend::single(), Address::free_port(), settings)
    }

    /// `settings` is for snowshed alone.
    pub fn deploy(kind: Kind, redis: Backend, listen: Address, settings: &str) -> Self {
        let proxy = match kind {
            Kind::Direct => None,
            Kind::Haproxy => Some(haproxy(listen, &redis.nodes[0].address)),
            Kind::Twemproxy => Some(twemproxy(listen, &redis.nodes[0].address)),
            Kind::Predixy => Some(predixy(listen, &redis.nodes)),
            Kind::Snowshed => {
                Some(Server::snowshed_at(&redis.url, listen, &[], &(redis.settings.clone() + settings)))
            }
        };
        Self { kind, proxy, redis }
    }

    /// What clients connect to.
    pub fn front(&self) -> &Server {
        self.proxy.as_ref().unwrap_or(&self.redis.nodes[0])
    }

    /// Runs `job`, which does this many `operations`, and reports the CPU time that each took.
    pub fn meter<T>(&self, operations: usize, job: impl FnOnce() -> T) -> (T, Cpu) {
        let proxy_time = || self.proxy.as_ref().map(machine::cpu_time).unwrap_or_default();
        let (proxy_before, redis_before) = (proxy_time(), self.redis.cpu_time());
        let result = job();
        let each = |time: Duration| time.as_secs_f64() * 1e6 / operations as f64;
        let proxy = each(proxy_time() - proxy_before);
        (result, Cpu { proxy, redis: each(self.redis.cpu_time() - redis_before) })
    }

    /// A dash where there is no proxy to have the figure.
    pub fn proxy_figure(&self, figure: f64) -> String {
        self.proxy.as_ref().map_or("-".to_owned(), |_| format!("{figure:.2}"))
    }
}

/// Microseconds per operation.
pub struct Cpu {
    pub proxy: f64,
    pub redis: f64,
}

pub fn haproxy(listen: Address, upstream: &Address) -> Server {
    let settings = format!(
        "global
           nbthread 1
           maxconn 6000
         listen redis
           mode tcp
           bind {listen}
           timeout connect 5s
           timeout client 10m
           timeout server 10m
           server redis {upstream}\n"
    );
    let mut command = Command::new("haproxy");
    command.args(["-db", "-f"]);
    Server::start(command, listen, &settings)
}

fn twemproxy(listen: Address, upstream: &Address) -> Server {
    let settings = format!("pool:\n  listen: {listen}\n  redis: true\n  servers:\n    - {upstream}:1\n");
    let mut command = Command::new("nutcracker");
    command.args(["--stats-addr", "127.0.0.1", "--stats-port", &free_port().to_string(), "--conf-file"]);
    Server::start(command, listen, &settings)
}

fn predixy(listen: Address, nodes: &[Server]) -> Server {
    let servers: String = nodes.iter().map(|node| format!("+ {}\n", node.address)).collect();
    let pool = match nodes {
        [_] => "StandaloneServerPool {\nRefreshMethod fixed\nGroup only",
        _ => "ClusterServerPool {\nServers",
    };
    let settings = format!("Bind {listen}\nWorkerThreads 1\n{pool} {{\n{servers}}}\n}}\n");
    let server = Server::start(Command::new(predixy_binary()), listen, &settings);
    server::wait_until("predixy reaches Redis", || server.client().try_call(&["GET", "probe"]).is_ok());
    server
}

fn predixy_binary() -> PathBuf {
    server::binary_named_by("PREDIXY").expect("PREDIXY must name predixy's binary")
}
