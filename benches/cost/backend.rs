//! The Redis behind a contender: one server, one that is reached over TLS, or a Cluster.

use std::{fs, time::Duration};

use tempfile::TempDir;

use crate::{
    relay,
    support::{
        machine,
        server::{Server, free_port, wait_until},
    },
};

/// The first and last slot of each node of a Cluster.
const SLOTS: [[u16; 2]; 3] = [[0, 5460], [5461, 10922], [10923, 16383]];

pub struct Backend {
    pub nodes: Vec<Server>,
    /// The port on which clients reach each node. For a distant Redis, that is a relay's.
    pub ports: Vec<u16>,
    /// How snowshed reaches it.
    pub url: String,
    pub settings: String,
    _certificates: Option<TempDir>,
}

impl Backend {
    pub fn single() -> Self {
        Self::single_at(None)
    }

    /// One server, whose replies take `delay` longer if there is one.
    pub fn single_at(delay: Option<Duration>) -> Self {
        Self::plain("redis", vec![Server::redis()], delay)
    }

    pub fn cluster() -> Self {
        Self::cluster_at(None)
    }

    pub fn cluster_at(delay: Option<Duration>) -> Self {
        let bus_ports = SLOTS.map(|_| free_port());
        let nodes =
            bus_ports.map(|bus| Server::redis_with(&format!("cluster-enabled yes\ncluster-port {bus}")));
        let [first, first_bus] = [nodes[0].port(), bus_ports[0]].map(|port| port.to_string());
        let cluster = Self::plain("redis+cluster", nodes.into(), delay);
        for (index, node) in cluster.nodes.iter().enumerate() {
            let (mut client, [from, to]) = (node.client(), SLOTS[index].map(|slot| slot.to_string()));
            client.call(&["CONFIG", "SET", "cluster-announce-port", &cluster.ports[index].to_string()]);
            client.call(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            client.call(&["CLUSTER", "ADDSLOTSRANGE", &from, &to]);
            client.call(&["CLUSTER", "MEET", "127.0.0.1", &first, &first_bus]);
        }
        for node in &cluster.nodes {
            let info = || node.client().call(&["CLUSTER", "INFO"]).unwrap_or_default();
            wait_until("the Cluster forms", || info().contains("cluster_state:ok"));
        }
        cluster
    }

    /// It keeps a plain port for the benchmark's own questions.
    pub fn over_tls() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).expect("a certificate");
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name));
        fs::write(&cert, identity.cert.pem()).expect("a certificate file");
        fs::write(&key, identity.signing_key.serialize_pem()).expect("a key file");
        let port = free_port();
        let tls =
            format!("tls-port {port}\ntls-cert-file {cert:?}\ntls-key-file {key:?}\ntls-auth-clients no");
        Self {
            nodes: vec![Server::redis_with(&tls)],
            ports: vec![port],
            url: format!("rediss://127.0.0.1:{port}"),
            settings: format!("upstream_ca = {cert:?}\n"),
            _certificates: Some(folder),
        }
    }

    fn plain(scheme: &str, nodes: Vec<Server>, delay: Option<Duration>) -> Self {
        let port_of = |node: &Server| delay.map_or(node.port(), |delay| relay::start(node.port(), delay));
        let ports: Vec<u16> = nodes.iter().map(port_of).collect();
        let url = format!("{scheme}://127.0.0.1:{}", ports[0]);
        Self { nodes, ports, url, settings: String::new(), _certificates: None }
    }

    /// The index of the node that holds `key`.
    pub fn node_of(&self, key: &str) -> usize {
        let slot = redis_protocol::redis_keyslot(key.as_bytes());
        SLOTS.iter().take(self.nodes.len() - 1).filter(|[_, last]| *last < slot).count()
    }

    pub fn flush(&self) {
        for node in &self.nodes {
            node.client().call(&["FLUSHALL"]);
        }
    }

    /// A counter from `INFO`, over all nodes.
    pub fn info(&self, field: &str) -> f64 {
        self.nodes.iter().map(|node| node.client().info(field)).sum()
    }

    /// Runs `job`, and says how much a counter from `INFO` grew meanwhile.
    pub fn count<T>(&self, field: &str, job: impl FnOnce() -> T) -> (T, f64) {
        let before = self.info(field);
        (job(), self.info(field) - before)
    }

    pub fn cpu_time(&self) -> Duration {
        self.nodes.iter().map(machine::cpu_time).sum()
    }
}
