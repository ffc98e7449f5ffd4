//! Which primary holds which keys.

use std::ops::RangeInclusive;

use redis_protocol::redis_keyslot;

use crate::config::Address;

/// What a Cluster that prefers host names calls a node that has none.
pub const UNKNOWN_HOST: &str = "?";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub primaries: Vec<Address>,
    /// In a Cluster, the slots of each primary, by its position.
    pub slots: Vec<(RangeInclusive<u16>, usize)>,
}

impl Layout {
    pub fn one(primary: Address) -> Self {
        Self { primaries: vec![primary], slots: Vec::new() }
    }

    pub fn owner(&self, key: &[u8]) -> &Address {
        let slot = redis_keyslot(key);
        &self.primaries
            [self.slots.iter().find(|(slots, _)| slots.contains(&slot)).map_or(0, |(_, owner)| *owner)]
    }
}

/// Whether a redirect leaves out the host that it redirects to.
pub fn is_unnamed(endpoint: &str) -> bool {
    endpoint.rsplit_once(':').is_some_and(|(host, _)| host == UNKNOWN_HOST)
}
