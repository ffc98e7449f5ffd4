//! The ways in which a connection reaches Redis: directly, through a TCP relay, or through snowshed.

use std::{thread, time::Duration};

use super::script::Script;
use crate::{
    backend::Backend,
    contender,
    method::list,
    support::{
        machine,
        server::{Address, Server},
    },
};

/// A new sidecar takes extra steps until its sample of the keys has found no envelopes.
const START_UP: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, PartialEq)]
pub enum Topology {
    Server,
    Cluster,
}

impl Topology {
    /// Those that `TOPOLOGIES` names, or else both.
    pub fn chosen() -> Vec<Self> {
        let named = |name: &String| match name.as_str() {
            "server" => Self::Server,
            "cluster" => Self::Cluster,
            _ => panic!("TOPOLOGIES names `{name}`, which is neither `server` nor `cluster`"),
        };
        list("TOPOLOGIES")
            .map_or(vec![Self::Server, Self::Cluster], |names| names.iter().map(named).collect())
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Server => "One server",
            Self::Cluster => "Cluster",
        }
    }

    /// Starts a Redis whose replies take `delay` longer, if there is one.
    pub fn start(self, delay: Option<Duration>) -> Backend {
        match self {
            Self::Server => Backend::single_at(delay),
            Self::Cluster => Backend::cluster_at(delay),
        }
    }
}

/// Each route empties its Redis and starts new proxies, so that no row inherits what another left.
pub struct Route<'a> {
    pub redis: &'a Backend,
    proxies: Vec<Server>,
    /// For each of Redis's nodes, the port on which a client sends the commands for its keys.
    ports: Vec<u16>,
}

impl<'a> Route<'a> {
    pub fn direct(redis: &'a Backend) -> Self {
        redis.flush();
        Self { redis, proxies: Vec::new(), ports: redis.ports.clone() }
    }

    /// A relay cannot route, so each node has its own, and the client picks the right one.
    pub fn relay(redis: &'a Backend) -> Self {
        redis.flush();
        let start = |&port| contender::haproxy(Address::free_port(), &Address::Port(port));
        let proxies: Vec<Server> = redis.ports.iter().map(start).collect();
        Self { redis, ports: proxies.iter().map(Server::port).collect(), proxies }
    }

    pub fn snowshed(redis: &'a Backend, settings: &str) -> Self {
        redis.flush();
        let sidecar = Server::snowshed_at(&redis.url, Address::free_port(), &[], settings);
        thread::sleep(START_UP);
        Self { redis, ports: vec![sidecar.port(); redis.nodes.len()], proxies: vec![sidecar] }
    }

    /// An empty script for the connection with this number, and the port that it is played on.
    pub fn script(&self, connection: usize) -> (Script, u16) {
        // In a Cluster, a hash tag keeps a connection's keys in one slot, as commands with many keys need.
        let owner = if self.ports.len() > 1 { format!("{{{connection}}}") } else { connection.to_string() };
        let port = self.ports[self.redis.node_of(&owner)];
        (Script::new(owner), port)
    }

    pub fn proxy_cpu_time(&self) -> Duration {
        self.proxies.iter().map(machine::cpu_time).sum()
    }
}
