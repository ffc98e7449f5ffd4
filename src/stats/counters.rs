//! Each counter is declared once, here, and `INFO`, the metrics and the dashboard all list it from that.

use std::cell::Cell;

#[derive(Debug, Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    #[inline]
    pub fn add_one(&self) {
        self.0.set(self.0.get() + 1);
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

/// A counter's value at one moment, with its name and description.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub name: &'static str,
    pub help: &'static str,
    pub value: u64,
}

macro_rules! counters {
    ($group:ident { $($name:ident: $help:literal,)* }) => {
        #[derive(Debug, Default)]
        pub struct $group {
            $(#[doc = $help] pub $name: Counter,)*
        }

        impl $group {
            pub fn figures(&self) -> Vec<Figure> {
                vec![$(Figure { name: stringify!($name), help: $help, value: self.$name.get() },)*]
            }
        }
    };
}

counters!(RuleCounters {
    hits: "Reads answered with a fresh value",
    local_hits: "Hits answered from the sidecar's own memory",
    misses: "Nils given",
    stale_served: "Reads answered with an expired value",
    leases_granted: "Nils given together with the lease",
    takeovers: "Further nils given because a fill was late",
    fills_awaited: "Nils whose key was then watched for a fill",
    fills: "Misses answered by a write",
    duplicate_fills: "Further writes in answer to one miss",
    hits_overwritten: "Writes over a hit that another caller had just read and overwritten too",
    fills_fenced: "Writes that the fence deleted because they were in doubt",
    fills_after_errors: "Writes that answered an error from the rule, as if it had been a nil",
    leases_unfilled: "Leases that lapsed with no write",
    reads_held: "Reads that waited for another caller's fill",
    holds_timed_out: "Holds that ended with nil at their deadline",
    origin_calls_saved: "Reads that got a held, old or substitute answer in place of a nil",
    ttls_jittered: "Writes whose TTL was given jitter",
    reads_queued: "Reads that queued for a fill permit",
    overflows: "Reads that got no fill permit in time",
    loads: "Values that the loader refreshed",
    loads_failed: "Requests to the loader that gave no value to store",
    loads_discarded: "Loaded values dropped because their key changed meanwhile",
    degraded_reads: "Misses kept from the database because their rule is degraded",
    fallbacks_served: "Reads answered with their rule's fallback",
    reads_failed: "Reads that got an error from their rule, or that an outage failed",
    refusals: "Misses answered with the not-found marker",
    refusals_lifted: "Ids that a filter had refused and that got nil when asked for again",
    refusals_shadowed: "Misses that got nil only because their rule's guard is in shadow mode",
    refusals_wrong: "Lifted or shadowed refusals whose key was then filled with a real value",
});

counters!(SidecarCounters {
    commands: "Commands received",
    connections_received: "Client connections accepted",
    connections_rejected: "Client connections refused",
    clients_evicted: "Clients closed to stay under the memory limit",
    protocol_errors: "Clients closed for a malformed frame",
    upstream_connections_opened: "Connections opened to Redis",
    upstream_failures: "Connections to Redis that failed or broke",
    leases_kept_local: "Leases that were not recorded in Redis",
    caps_engaged: "Times that max_fills = auto began to cap fills",
    outages: "Times that a Redis server was found to be down",
    replica_reads: "Values read from a replica while its primary was away",
    dashboard_refreshes: "Times that a dashboard asked for the figures",
    warm_requests: "Pages requested to warm the cache",
    reloads_failed: "Reloads that were refused, in whole or in part",
    flushes: "FLUSHALL, FLUSHDB and SWAPDB commands",
});
