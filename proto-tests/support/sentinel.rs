//! A primary, its replica and one Sentinel that watches them.

use super::{Port, Redis, until};

pub struct Sentinel {
    pub sentinel: Redis,
    pub primary: Redis,
    pub replica: Redis,
}

impl Sentinel {
    pub const NAME: &str = "main";

    /// Returns once the Sentinel is able to promote the replica.
    pub fn start() -> Self {
        let primary = Redis::start();
        let replica = primary.replica();
        let sentinel = Self::watching(&primary);
        let mut client = sentinel.client();
        until("the Sentinel to reach the replica", || {
            let replicas = client.call(["SENTINEL", "REPLICAS", Self::NAME]);
            let linked = |fields: &[_]| fields == ["master-link-status", "ok"];
            replicas.items().iter().any(|replica| replica.items().chunks(2).any(linked))
        });
        Self { sentinel, primary, replica }
    }

    /// Only the Sentinel.
    pub fn watching(primary: &Redis) -> Redis {
        Self::watching_port(&primary.port, "")
    }

    pub fn watching_port(primary: &Port, options: &str) -> Redis {
        let name = Self::NAME;
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {primary} 1\n\
             sentinel down-after-milliseconds {name} 2000\n\
             sentinel failover-timeout {name} 3000\n"
        );
        Redis::configured(&config, &format!("--sentinel {options}"))
    }

    pub fn url(&self) -> String {
        Self::url_of(&self.sentinel)
    }

    pub fn url_of(sentinel: &Redis) -> String {
        format!("redis+sentinel://{}/{}", sentinel.port.address(), Self::NAME)
    }
}
