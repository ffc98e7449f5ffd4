//! Unwrapping, degradation, soft expiry, warm-up and loaders, on each kind of deployment.

mod degrade;
mod expire;
mod loader;
mod outage;
mod unwrap;
mod warm;

use crate::support::{Client, Cluster, Redis, Sentinel, Sidecar, until};

enum Deployment {
    /// Only clients know the password.
    Password(Redis),
    Sentinel {
        primary: Redis,
        sentinel: Box<Redis>,
    },
    Cluster(Cluster),
}

/// Makes a function of a [`Deployment`] into one test for each kind.
macro_rules! on_each_deployment {
    ($test:ident) => {
        mod $test {
            use crate::operations::Deployment;

            #[test]
            fn with_a_password() {
                super::$test(Deployment::password());
            }

            #[test]
            fn with_sentinel() {
                super::$test(Deployment::sentinel());
            }

            #[test]
            fn on_a_cluster() {
                super::$test(Deployment::cluster());
            }
        }
    };
}
use on_each_deployment;

impl Deployment {
    fn password() -> Self {
        Self::Password(Redis::with("--requirepass secret"))
    }

    fn sentinel() -> Self {
        let primary = Redis::start();
        Self::Sentinel { sentinel: Sentinel::watching(&primary).into(), primary }
    }

    fn cluster() -> Self {
        Self::Cluster(Cluster::start())
    }

    fn url(&self) -> String {
        match self {
            Self::Password(redis) => redis.url(),
            Self::Sentinel { sentinel, .. } => Sentinel::url_of(sentinel),
            Self::Cluster(cluster) => cluster.url(),
        }
    }

    fn sidecar(&self, rule: &str) -> Sidecar {
        Sidecar::to(self.url()).rule(rule).start()
    }

    fn log_in(&self, mut client: Client) -> Client {
        if let Self::Password(_) = self {
            client.ok("AUTH secret");
        }
        client
    }

    /// A direct client of each primary.
    fn primaries(&self) -> Vec<Client> {
        let nodes = match self {
            Self::Password(primary) | Self::Sentinel { primary, .. } => std::slice::from_ref(primary),
            Self::Cluster(cluster) => &cluster.nodes,
        };
        nodes.iter().map(|node| self.log_in(node.client())).collect()
    }

    fn flush(&self) {
        self.primaries().iter_mut().for_each(|primary| primary.ok("FLUSHALL"));
    }

    /// Restarts every primary, empty.
    fn restart(&mut self) {
        match self {
            Self::Password(primary) | Self::Sentinel { primary, .. } => primary.restart(),
            Self::Cluster(cluster) => {
                cluster.nodes.iter_mut().for_each(Redis::restart);
                for node in &cluster.nodes {
                    until("the cluster to form", || {
                        node.client().call("CLUSTER INFO").text().contains("cluster_state:ok")
                    });
                }
            }
        }
    }
}

/// Waits until the sidecar has seen Redis as it is, and so will notice a restart or flush.
fn await_watch(sidecar: &Sidecar) {
    sidecar.await_log("watching Redis for restarts and flushes");
}
