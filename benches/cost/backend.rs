//! The Redis behind a contender: one server, one that is reached over TLS, or a Cluster.

use std::{fs, time::Duration};

use tempfile::TempDir;

use crate::support::{
    machine,
    server::{Server, free_port, wait_until},
};

const SLOTS: [[&str; 2]; 3] = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];

pub struct Backend {
    pub nodes: Vec<Server>,
    /// How snowshed reaches it.
    pub url: String,
    pub settings: String,
    _certificates: Option<TempDir>,
}

impl Backend {
    pub fn single() -> Self {
        Self::plain("redis", vec![Server::redis()])
    }

    pub fn cluster() -> Self {
        let bus_ports = SLOTS.map(|_| free_port());
        let nodes =
            bus_ports.map(|bus| Server::redis_with(&format!("cluster-enabled yes\ncluster-port {bus}")));
        let [first, first_bus] = [nodes[0].port(), bus_ports[0]].map(|port| port.to_string());
        for (epoch, (node, [from, to])) in (1..).zip(nodes.iter().zip(SLOTS)) {
            let mut client = node.client();
            client.call(&["CLUSTER", "SET-CONFIG-EPOCH", &epoch.to_string()]);
            client.call(&["CLUSTER", "ADDSLOTSRANGE", from, to]);
            client.call(&["CLUSTER", "MEET", "127.0.0.1", &first, &first_bus]);
        }
        for node in &nodes {
            let info = || node.client().call(&["CLUSTER", "INFO"]).unwrap_or_default();
            wait_until("the Cluster forms", || info().contains("cluster_state:ok"));
        }
        Self::plain("redis+cluster", nodes.into())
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
            url: format!("rediss://127.0.0.1:{port}"),
            settings: format!("upstream_ca = {cert:?}\n"),
            _certificates: Some(folder),
        }
    }

    fn plain(scheme: &str, nodes: Vec<Server>) -> Self {
        let url = format!("{scheme}://{}", nodes[0].address);
        Self { nodes, url, settings: String::new(), _certificates: None }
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
