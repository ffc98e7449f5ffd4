//! What a run consists of: its fleet, its clients, its network and its database.

use std::time::Duration;

use snowshed::protect::{
    coordinator::{Coordinator, Library, Settings},
    rules::{Caps, Rule},
};

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
/// The `lease` of a rule with a fence, which must outlast every query for its promise to hold.
pub const FENCED_LEASE: Duration = Duration::from_secs(3);
/// The delay between an application and its sidecar.
pub const LOOPBACK: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub sidecars: usize,
    /// `None` is plain Redis.
    pub policy: Option<Settings>,
    /// Constructs each sidecar's coordinator from its seed. An ablation replaces this.
    pub coordinator: fn(u64) -> Coordinator,
    /// Whether the sidecars shorten TTLs and refresh hot keys early.
    pub spreads_expiry: bool,
    pub client: Client,
    /// The clients of every second and every third instance, where they differ from `client`.
    pub other_clients: [Option<Client>; 2],
    pub network: Network,
    /// What a query for each shape of row takes, with a core to itself.
    pub query_times: [Duration; 3],
    pub capacity: Capacity,
    pub storage: Storage,
    pub ttl: Duration,
}

impl Setup {
    /// Three sidecars with a bare rule, and redis-py with no bound on its pool.
    pub fn new(query_time: Duration) -> Self {
        let client = Client {
            connections: Connections::BlockingPool(usize::MAX),
            library: Library::named(b"redis-py"),
            timeout: SECOND * 5,
            rereads: 0,
            fills_with_nx: false,
            lag: LOOPBACK,
        };
        Self {
            sidecars: 3,
            policy: Some((&Rule::with_defaults("cache:*")).into()),
            coordinator: default_coordinator,
            spreads_expiry: true,
            client,
            other_clients: [None; 2],
            network: Network::LOCAL,
            query_times: [query_time; 3],
            capacity: Capacity::AMPLE,
            storage: Storage::String,
            ttl: SECOND * 86_400,
        }
    }

    pub fn client_of(&self, instance: usize) -> Client {
        [None, self.other_clients[0], self.other_clients[1]][instance % 3].unwrap_or(self.client)
    }

    pub fn is_fenced(&self) -> bool {
        self.policy.is_some_and(|policy| policy.fence)
    }
}

/// The coordinator of a sidecar that was started with nothing but `--protect`.
pub fn default_coordinator(seed: u64) -> Coordinator {
    let mut coordinator = Coordinator::new(seed);
    coordinator.set_caps(Caps::default(), true);
    coordinator
}

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub connections: Connections,
    pub library: Library,
    pub timeout: Duration,
    /// How often it reads a key again after a nil, before it asks the database.
    pub rereads: u32,
    pub fills_with_nx: bool,
    /// How long a reply takes to be acted on.
    pub lag: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connections {
    /// This many requests run at once, each on its worker's own connection.
    Workers(usize),
    /// It lends the connection that came back last. A blocking client in an event loop is a pool of one.
    BlockingPool(usize),
    RaisingPool(usize),
    Shared,
}

/// How the application keeps a row in Redis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    String,
    /// A hash for each row, filled by `HSET` and `EXPIRE` in one pipeline.
    Hash,
    /// A field for each row, in one hash that never expires.
    Field,
}

#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// One way takes from half of this to all of it.
    pub delay: Duration,
    /// The share of claims that Redis sits on until the sidecar has given up.
    pub pauses: f64,
}

impl Network {
    pub const LOCAL: Self = Self { delay: Duration::from_micros(200), pauses: 0.0 };
}

/// The database's running queries share its cores, and are killed at the timeout.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub cores: f64,
    pub timeout: Duration,
}

impl Capacity {
    pub const AMPLE: Self = Self { cores: f64::INFINITY, timeout: Duration::from_secs(600) };
}
