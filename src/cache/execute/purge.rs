//! Voids the leases that a `KEYS` or a `SCAN` with a pattern has met.
//!
//! Its caller may be about to delete the keys that it finds. A key that is being filled is not among
//! them, although its row may be outdated too.

use super::caller::Caller;
use crate::{
    cache::miss::voids,
    command::{Class, Command},
    protect::own_keys,
    resp::reply,
    upstream::{Batch, Lane},
};

/// Takes in Redis's reply, from which snowshed's own keys have yet to be left out.
pub fn void_listed_leases(caller: &Caller, command: &Command, reply: &[u8], db: u32) {
    let (cache, request) = (&caller.cache, &command.request);
    let listing = match command.class {
        Class::Keys => Some(reply),
        _ if (2..request.arity()).any(|at| request.arg_is(at, "match")) => {
            reply::elements(reply).and_then(Iterator::last)
        }
        _ => None,
    };
    let names = listing.and_then(reply::elements).into_iter().flatten().filter_map(reply::bulk);
    let (rules, identity) =
        (cache.rules(), cache.upstream.identity(&caller.session.current().account, db, false));
    for (name, key) in names.filter_map(|name| Some((name, own_keys::leased_key(name)?))) {
        let Some((rule, node)) = rules.find(db, key).zip(cache.upstream.node_for(Some(name))) else {
            continue;
        };
        let mut batch = voids::and_void(Batch::default(), name);
        if rule.fence {
            batch = cache.fencer().and_mark(batch, rule, key);
        }
        identity.link(&node, Lane::Main).post(&batch);
    }
}
