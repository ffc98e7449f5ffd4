//! Picks the link for a client's next command. Commands that are in flight together must take the same
//! route, or they could overtake each other.

use std::{cell::Cell, rc::Rc, time::Instant};

use crate::{
    client::{connection::Client, features},
    config::Topology,
    upstream::{Lane, Link, Node},
};

pub struct Route {
    /// The upstream's epoch when the first of the commands in flight was sent.
    epoch: Cell<u64>,
    lane: Cell<Lane>,
}

impl Route {
    pub fn new() -> Self {
        Self { epoch: Cell::new(0), lane: Cell::new(Lane::Main) }
    }

    /// Gives no link if the command has to wait for those in flight, or needs the slow path to find its
    /// server.
    #[inline(always)]
    pub fn link(&self, client: &Client, key: Option<&[u8]>, writes: bool, now: Instant) -> Option<Rc<Link>> {
        let (upstream, session) = (client.upstream(), client.session());
        // A server that is down may have been replaced, which the slow path finds out. In a Cluster, that
        // also keeps the other nodes from running what follows a command that cuts its client off.
        let is_worth_trying = |node: &Rc<Node>| {
            !node.is_down()
                || !features::are_outages_hidden(upstream) && matches!(upstream.topology, Topology::Single(_))
        };
        let node = session.node_for(key).filter(is_worth_trying)?;
        let best_lane = || session.current().lane_for(&node, writes, now);
        if client.replies.borrow().on_the_wire() == 0 {
            self.epoch.set(upstream.epoch());
            self.lane.set(best_lane());
        }
        let lane = self.lane.get();
        let is_usable =
            self.epoch.get() == upstream.epoch() && (lane == Lane::Main || !writes || lane == best_lane());
        is_usable.then(|| session.link(&node, lane))
    }
}
