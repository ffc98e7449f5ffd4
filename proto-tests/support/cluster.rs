//! A Redis Cluster of three primaries.

use super::{Authority, Port, Redis, until};

const SLOTS: [(u16, u16); 3] = [(0, 5460), (5461, 10922), (10923, 16383)];

pub struct Cluster {
    /// The primaries in the order of their slots, then any replicas.
    pub nodes: Vec<Redis>,
    bus_ports: Vec<Port>,
    tls_options: Option<String>,
    pub tls_ports: Vec<Port>,
}

impl Cluster {
    pub fn start() -> Self {
        Self::form(None)
    }

    /// Its nodes keep a plain port for the test's own use.
    pub fn over_tls(authority: &Authority, name: &str) -> Self {
        Self::form(Some(authority.options(name, false)))
    }

    fn form(tls_options: Option<String>) -> Self {
        let mut cluster =
            Self { nodes: Vec::new(), bus_ports: Vec::new(), tls_options, tls_ports: Vec::new() };
        for (epoch, (first, last)) in (1..).zip(SLOTS) {
            cluster.add_node(&[
                format!("CLUSTER SET-CONFIG-EPOCH {epoch}"),
                format!("CLUSTER ADDSLOTSRANGE {first} {last}"),
            ]);
        }
        cluster.await_agreement();
        cluster
    }

    fn add_node(&mut self, setup: &[String]) {
        let bus = Port::reserve();
        let tls = self.tls_options.as_ref().map_or(String::new(), |options| {
            let port = Port::reserve();
            let options = format!("--tls-cluster yes --tls-port {port} {options}");
            self.tls_ports.push(port);
            options
        });
        let node = Redis::with(&format!(
            "--cluster-enabled yes --cluster-port {bus} --cluster-node-timeout 5000 \
             --cluster-require-full-coverage no {tls}"
        ));
        let mut client = node.client();
        setup.iter().for_each(|command| client.ok(command));
        for (other, other_bus) in self.nodes.iter().zip(&self.bus_ports) {
            client.ok(format!("CLUSTER MEET 127.0.0.1 {} {other_bus}", other.port));
        }
        self.nodes.push(node);
        self.bus_ports.push(bus);
    }

    fn await_agreement(&self) {
        for node in &self.nodes {
            until("the cluster to form", || {
                let [info, peers] =
                    ["CLUSTER INFO", "CLUSTER NODES"].map(|ask| node.client().call(ask).text());
                info.contains("cluster_state:ok")
                    && info.contains("cluster_slots_ok:16384")
                    && peers.lines().filter(|peer| !peer.contains("handshake")).count() == self.nodes.len()
            });
        }
    }

    /// Returns the index of a new node with no slots.
    pub fn add_empty(&mut self) -> usize {
        self.add_node(&[]);
        self.await_agreement();
        self.nodes.len() - 1
    }

    /// Returns the index of a new node that has caught up with `primary`.
    pub fn add_replica(&mut self, primary: usize) -> usize {
        let index = self.add_empty();
        self.nodes[index].client().ok(["CLUSTER", "REPLICATE", &self.id(primary)]);
        self.nodes[index].await_info("replication", "master_link_status", "up");
        index
    }

    /// Names one node, so the rest must be discovered.
    pub fn url(&self) -> String {
        format!("redis+cluster://{}", self.nodes[0].port.address())
    }

    pub fn id(&self, node: usize) -> String {
        self.nodes[node].client().call("CLUSTER MYID").text()
    }

    pub fn slot(&self, key: &str) -> u16 {
        self.nodes[0].client().call(["CLUSTER", "KEYSLOT", key]).int().try_into().expect("a slot")
    }

    /// The node that was given the key's slot at the start.
    pub fn home(&self, key: &str) -> usize {
        let slot = self.slot(key);
        SLOTS.iter().position(|(_, last)| slot <= *last).expect("every slot has a node")
    }

    /// The first key of the form `<prefix><n>` whose home is `node`.
    pub fn key_on(&self, node: usize, prefix: &str) -> String {
        (0..100)
            .map(|n| format!("{prefix}{n}"))
            .find(|key| self.home(key) == node)
            .expect("a key on that node")
    }

    /// From here on, `from` answers `ASK` for keys of the slot that it does not have.
    pub fn begin_move(&self, slot: u16, from: usize, to: usize) {
        self.nodes[to].client().ok(format!("CLUSTER SETSLOT {slot} IMPORTING {}", self.id(from)));
        self.nodes[from].client().ok(format!("CLUSTER SETSLOT {slot} MIGRATING {}", self.id(to)));
    }

    pub fn move_slot(&self, key: &str, from: usize, to: usize) {
        self.begin_move(self.slot(key), from, to);
        self.finish_move(self.slot(key), from, to);
    }

    /// Moves the slot's keys one at a time, then the slot itself.
    pub fn finish_move(&self, slot: u16, from: usize, to: usize) {
        let (mut source, port) = (self.nodes[from].client(), self.nodes[to].port.to_string());
        while let [key] = source.call(format!("CLUSTER GETKEYSINSLOT {slot} 1")).items() {
            let moved = source.call(["MIGRATE", "127.0.0.1", &port, &key.text(), "0", "10000"]);
            assert!(!moved.is_error(), "{moved:?}");
        }
        for node in [to, from] {
            self.nodes[node].client().ok(format!("CLUSTER SETSLOT {slot} NODE {}", self.id(to)));
        }
    }
}
