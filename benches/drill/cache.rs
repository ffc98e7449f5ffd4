//! The servers that the application uses as its cache: Redis, and perhaps sidecars and a Sentinel.

use std::time::Duration;

use crate::{
    app::{self, OnMiss, Worker},
    connection::{Endpoint, SENTINEL_GROUP},
    origin::Origin,
    support::{
        client::Client,
        server::{Address, Server, wait_until},
    },
};

/// How long Sentinel waits for a silent primary before it promotes the replica.
pub const DOWN_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    Snowshed,
}

impl Route {
    pub const BOTH: [Self; 2] = [Self::Direct, Self::Snowshed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Snowshed => "snowshed",
        }
    }

    fn sidecars(self, count: usize, start: impl Fn() -> Server) -> Vec<Server> {
        let count = if self == Self::Direct { 0 } else { count };
        (0..count).map(|_| start()).collect()
    }
}

/// An empty Redis, with sidecars in front of it unless the route is direct.
pub struct Cache {
    pub sidecars: Vec<Server>,
    pub redis: Server,
    standby: Option<Standby>,
}

impl Cache {
    pub fn start(route: Route, sidecars: usize, settings: &str) -> Self {
        Self::start_with(route, sidecars, |redis| Server::snowshed(redis, settings))
    }

    /// `sidecar` is given Redis's port.
    pub fn start_with(route: Route, sidecars: usize, sidecar: impl Fn(u16) -> Server) -> Self {
        let redis = Server::redis();
        Self { sidecars: route.sidecars(sidecars, || sidecar(redis.port())), redis, standby: None }
    }

    /// Redis has a replica and a Sentinel, which the sidecars or else the application ask for the primary.
    pub fn start_under_sentinel(route: Route, sidecars: usize, settings: &str) -> Self {
        let redis = Server::redis_with("repl-diskless-sync-delay 0");
        let standby = Standby::start(&redis);
        let upstream = format!("redis+sentinel://{}/{SENTINEL_GROUP}", standby.sentinel.address);
        let sidecar = || Server::snowshed_at(&upstream, Address::free_port(), &[], settings);
        Self { sidecars: route.sidecars(sidecars, sidecar), redis, standby: Some(standby) }
    }

    pub fn client(&self) -> Client {
        self.sidecars.first().unwrap_or(&self.redis).client()
    }

    /// Where the application's instance of that number connects.
    pub fn endpoint(&self, instance: usize) -> Endpoint {
        match (self.sidecars.iter().cycle().nth(instance), &self.standby) {
            (Some(sidecar), _) => Endpoint::Server(sidecar.port()),
            (None, Some(standby)) => Endpoint::Sentinel(standby.sentinel.port()),
            (None, None) => Endpoint::Server(self.redis.port()),
        }
    }

    /// Workers that query on every miss, connected and spread evenly over the sidecars.
    pub fn workers<'a>(&self, count: usize, origin: &'a Origin, ttl: Duration) -> Vec<Worker<'a>> {
        (0..count).map(|number| Worker::new(self.endpoint(number), origin, ttl, OnMiss::Query)).collect()
    }

    /// Writes the posts in one go, as a deploy script would.
    pub fn prime(&self, ids: impl Iterator<Item = usize>, ttl: Duration) {
        let keys: Vec<String> = ids.map(app::key).collect();
        self.client().call_for_each("SET", &keys, &["the body of a post", "EX", &ttl.as_secs().to_string()]);
    }

    /// Takes the same time off every post's TTL in Redis, so that the first to expire has `left` to live.
    pub fn age(&self, ids: impl Iterator<Item = usize>, left: Duration) {
        let (mut redis, keys) = (self.redis.client(), ids.map(app::key).collect::<Vec<_>>());
        let ttls = redis.call_for_each("PTTL", &keys, &[]).into_iter();
        let ttls: Vec<u128> =
            ttls.map(|ttl| ttl?.parse().ok()).collect::<Option<_>>().expect("every post has a TTL");
        let shortest = ttls.iter().min().expect("at least one post");
        let aged: Vec<String> =
            ttls.iter().map(|ttl| (ttl - shortest + left.as_millis()).to_string()).collect();
        redis.pipeline(
            &keys.iter().zip(&aged).map(|(key, ttl)| vec!["PEXPIRE", key, ttl]).collect::<Vec<_>>(),
        );
    }

    /// Waits until Sentinel has made the replica the primary.
    pub fn await_failover(&self) {
        let Standby { sentinel, replica } = self.standby.as_ref().expect("the cache has a Sentinel");
        let primary = Endpoint::Sentinel(sentinel.port());
        wait_until("Sentinel promotes the replica", || {
            primary.resolve().is_ok_and(|port| port == replica.port())
        });
    }
}

/// A replica, and the Sentinel that will promote it.
struct Standby {
    sentinel: Server,
    replica: Server,
}

impl Standby {
    fn start(primary: &Server) -> Self {
        let port = primary.port();
        let replica = Server::redis_with(&format!("replicaof 127.0.0.1 {port}"));
        let says = |server: &Server, command: &[&str], text| {
            server.client().call(command).is_some_and(|reply| reply.contains(text))
        };
        // Sentinel looks for replicas when it starts, and then only every ten seconds.
        wait_until("the replica is in sync", || {
            says(&replica, &["INFO", "replication"], "master_link_status:up")
        });
        let sentinel = Server::sentinel(&format!(
            "sentinel monitor {SENTINEL_GROUP} 127.0.0.1 {port} 1
             sentinel down-after-milliseconds {SENTINEL_GROUP} {}",
            DOWN_AFTER.as_millis(),
        ));
        wait_until("Sentinel knows the replica", || {
            says(&sentinel, &["SENTINEL", "REPLICAS", SENTINEL_GROUP], "master-link-status ok")
        });
        Self { sentinel, replica }
    }
}
