//! Clients see a Cluster as one server.

mod changes;
mod commands;
mod fence;

use crate::support::{Cluster, Sidecar};

const RULE: &str = "cache:* jitter=0% stale=60s wait=60s lease=60s";

fn sidecar(cluster: &Cluster) -> Sidecar {
    Sidecar::to(cluster.url()).rule(RULE).start()
}
