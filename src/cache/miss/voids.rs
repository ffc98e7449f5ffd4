//! Voids leases. That tells the fleet that a key has been deleted, so the fill under way may carry an old row.
//!
//! Most deleted keys have no lease. A few leases are voided unseen, with one command each. For many, one
//! `MGET` first finds those that exist.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use crate::{
    protect::{coordinator::VOID, own_keys},
    resp::{encode, reply},
    upstream::{Batch, Identity, Lane, Upstream},
};

/// From this many keys on, it is cheaper to search for their leases than to void each one unseen.
pub const WORTH_A_SEARCH: usize = 8;

/// Appends the command that voids the lease with this name, if there is such a lease.
pub fn and_void(batch: Batch, lease: &[u8]) -> Batch {
    batch.and(&[b"SET", lease, VOID, b"XX", b"KEEPTTL"])
}

pub fn void_all<'k>(keys: impl Iterator<Item = &'k [u8]>, in_cluster: bool) -> Batch {
    keys.fold(Batch::default(), |batch, key| and_void(batch, &own_keys::lease_name(key, in_cluster)))
}

/// Appends the one command that finds out which of the keys have a lease.
pub fn write_search<'k>(out: &mut Vec<u8>, keys: impl ExactSizeIterator<Item = &'k [u8]>, in_cluster: bool) {
    encode::array(out, 1 + keys.len());
    encode::bulk(out, b"MGET");
    let mut name = Vec::new();
    for key in keys {
        own_keys::write_lease_name(&mut name, key, in_cluster);
        encode::bulk(out, &name);
    }
}

/// Voids the leases that a search for these keys has `found`, or all if Redis has refused the search.
/// Returns `None` if there is nothing to void.
pub fn void_found<'k>(
    upstream: &Rc<Upstream>,
    by: Rc<Identity>,
    keys: impl Iterator<Item = &'k [u8]> + Clone,
    found: &[u8],
) -> Option<LocalBoxFuture<'static, ()>> {
    let mut records = reply::elements(found).into_iter().flatten();
    let slot_key = keys.clone().next()?.to_vec();
    let batch = void_all(keys.filter(|_| !records.next().is_some_and(reply::is_nil)), upstream.is_cluster());
    let upstream = Some(upstream).filter(|_| batch.frames > 0)?.clone();
    Some(Box::pin(async move { drop(upstream.exchange(&by, Lane::Main, Some(&slot_key), &batch).await) }))
}
