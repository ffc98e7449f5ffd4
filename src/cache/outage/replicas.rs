//! Reads from a replica while its primary is away. Replicas are not contacted at any other time.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use redis::InfoDict;
use tokio::{sync::OnceCell, task::spawn_local, time::timeout};

use crate::{
    command::Command,
    config::{Address, Topology},
    resp::reply::{self, Frames},
    stats::Throttle,
    upstream::{Batch, BorrowedCredentials, ControlClient, Failure, Identity, Link, Node, Upstream},
};

const SEARCH_EVERY: Duration = Duration::from_secs(1);
/// A primary pings its replicas this often, unless `repl-ping-replica-period` has been changed.
const PING_PERIOD_SECONDS: u64 = 10;

pub struct Replicas {
    upstream: Rc<Upstream>,
    standbys: RefCell<Vec<Rc<Standby>>>,
}

/// Finds the replica that stands in for one primary during one outage.
struct Standby {
    upstream: Rc<Upstream>,
    primary: Rc<Node>,
    /// When the primary was last heard from.
    since: Instant,
    /// The replicas that have been found in sync, each with its `run_id`. A promoted replica no longer
    /// says whom it followed, so one stays fit to be read for as long as it is the same process.
    vetted: RefCell<foldhash::HashMap<Address, Option<String>>>,
    /// Reads wait for the first search and for one that follows a closed connection, but for no other.
    awaited_search: RefCell<Rc<OnceCell<()>>>,
    next_search: Cell<Instant>,
    chosen: RefCell<Option<Rc<Replica>>>,
    warning: Throttle,
}

/// The replica that a search has chosen.
struct Replica {
    address: Address,
    /// These links are not shared with other work, because `READONLY` must not outlast the outage.
    links: RefCell<Vec<(Rc<Identity>, Rc<Link>)>>,
}

impl Replicas {
    pub fn new(upstream: Rc<Upstream>) -> Self {
        Self { upstream, standbys: RefCell::default() }
    }

    /// A replica's reply to a read of one server's keys. It runs as the client's user, so ACLs apply.
    pub async fn read(&self, identity: &Rc<Identity>, command: &Command) -> Option<Vec<u8>> {
        let standby = self.standby_for(&self.upstream.node_for(Some(command.key()))?)?;
        let (request, patience) = (Batch::from(&command.request), self.upstream.breaker.get()?);
        for is_retry in [false, true] {
            let replica = standby.replica().await?;
            let link = replica.link(&self.upstream, identity);
            let patience = patience + if link.is_connecting() { SEARCH_EVERY } else { Duration::ZERO };
            match timeout(patience, link.call(&request)).await {
                Ok(Ok(frames)) => {
                    return Frames(&frames).next().filter(|frame| !reply::is_error(frame)).map(Vec::from);
                }
                // A user whom the replica refuses says nothing about its use to others.
                Ok(Err(Failure::Refused(_))) => break,
                // Sentinel closes every connection to a replica that it promotes or gives a new primary.
                Ok(Err(_)) if !is_retry => standby.search_again(&replica),
                _ => {
                    standby.give_up(&replica);
                    break;
                }
            }
        }
        None
    }

    fn standby_for(&self, primary: &Rc<Node>) -> Option<Rc<Standby>> {
        let has_replicas = !matches!(self.upstream.topology, Topology::Single(_));
        let since = primary.away_since().filter(|_| has_replicas && self.upstream.breaker.get().is_some())?;
        let mut standbys = self.standbys.borrow_mut();
        let known = standbys.iter().find(|it| Rc::ptr_eq(&it.primary, primary) && it.since == since).cloned();
        let new = || Standby::new(self.upstream.clone(), primary.clone(), since);
        known.or_else(|| Some(standbys.push_mut(new()).clone()))
    }

    /// Closes the connections for the outages that have ended, and prepares for those that have begun.
    pub fn sweep(&self) {
        let routes = self.upstream.routes();
        self.standbys.borrow_mut().retain(|it| {
            it.primary.away_since() == Some(it.since)
                && routes.primaries.iter().any(|primary| Rc::ptr_eq(primary, &it.primary))
        });
        // The first read may come only after the promotion, when it is too late to vet the replica.
        let known = self.standbys.borrow().len();
        routes.primaries.iter().for_each(|primary| drop(self.standby_for(primary)));
        for standby in self.standbys.borrow().iter().skip(known) {
            let standby = standby.clone();
            spawn_local(async move { standby.best_replica().await });
        }
    }
}

impl Standby {
    fn new(upstream: Rc<Upstream>, primary: Rc<Node>, since: Instant) -> Rc<Self> {
        Rc::new(Self {
            upstream,
            primary,
            since,
            vetted: RefCell::default(),
            awaited_search: RefCell::default(),
            next_search: Cell::new(Instant::now() + SEARCH_EVERY),
            chosen: RefCell::default(),
            warning: Throttle::default(),
        })
    }

    async fn replica(self: &Rc<Self>) -> Option<Rc<Replica>> {
        let awaited = self.awaited_search.borrow().clone();
        awaited.get_or_init(|| self.clone().search()).await;
        let chosen = self.chosen.borrow().clone();
        if chosen.is_none() && Instant::now() >= self.next_search.get() {
            self.next_search.set(Instant::now() + SEARCH_EVERY);
            spawn_local(self.clone().search());
        }
        chosen
    }

    /// Stops reading from the replica. Returns false if another read has given it up already.
    fn give_up(&self, replica: &Rc<Replica>) -> bool {
        self.chosen.borrow_mut().take_if(|chosen| Rc::ptr_eq(chosen, replica)).is_some()
    }

    /// A new connection might reach a process that has restarted with old data, so reads wait for a search.
    fn search_again(&self, replica: &Rc<Replica>) {
        if self.give_up(replica) {
            self.awaited_search.take();
        }
    }

    async fn search(self: Rc<Self>) {
        let primary = &self.primary.address;
        if let Some(address) = self.best_replica().await {
            tracing::info!("reading from the replica at {address} while {primary} is away");
            self.chosen.replace(Some(Rc::new(Replica { address, links: RefCell::default() })));
        } else if self.warning.allows(Instant::now()) {
            tracing::warn!("no replica of {primary} says in INFO that it is in sync, so reads will miss");
        }
    }

    /// Of the replicas that are fit to be read, the one that has the most data, as a failover would choose.
    async fn best_replica(&self) -> Option<Address> {
        let primary = &self.primary.address;
        let list = async |control: ControlClient| control.replicas_of(primary).await;
        let listed = BorrowedCredentials::default().run(&self.upstream, list).await.unwrap_or_default();
        // A promoted replica is no longer listed as one.
        let mut candidates: foldhash::HashSet<_> = self.vetted.borrow().keys().cloned().collect();
        candidates.extend(listed.into_iter().filter(|replica| replica != primary));
        let fit = join_all(candidates.into_iter().map(|replica| self.vet(replica))).await;
        fit.into_iter().flatten().max_by_key(|(offset, _)| *offset).map(|(_, replica)| replica)
    }

    /// How much of the primary's stream a replica has, if it is fit to be read.
    async fn vet(&self, replica: Address) -> Option<(u64, Address)> {
        let ask =
            async |control: ControlClient| control.hurried().query_on(&replica, 0, &redis::cmd("INFO")).await;
        let info: InfoDict = BorrowedCredentials::default().run(&self.upstream, ask).await.ok()?;
        let (mut vetted, run_id) = (self.vetted.borrow_mut(), info.get("run_id"));
        if let Some(offset) = offset_if_in_sync(&info, &self.primary.address, self.since.elapsed()) {
            vetted.insert(replica.clone(), run_id);
            return Some((offset, replica));
        }
        let is_same_process = run_id.is_some() && vetted.get(&replica) == Some(&run_id);
        Some((info.get("master_repl_offset").filter(|_| is_same_process)?, replica))
    }
}

impl Replica {
    /// This user's link. No new one is opened after another has been cut: the cut one is returned, so that
    /// the read fails and the replica is vetted again.
    fn link(&self, upstream: &Rc<Upstream>, identity: &Rc<Identity>) -> Rc<Link> {
        let (node, mut links) = (upstream.router.wanted_node(&self.address), self.links.borrow_mut());
        links.retain(|(_, link)| !matches!(link.failure(), Some(Failure::Refused(_))));
        if let Some((_, link)) =
            links.iter().find(|(user, link)| Rc::ptr_eq(user, identity) || !link.is_open())
        {
            return link.clone();
        }
        let link = identity.private_link(&node);
        if upstream.is_cluster() {
            link.post(&Batch::of(&[b"READONLY"]));
        }
        links.push((identity.clone(), link.clone()));
        link
    }
}

/// How much of the primary's stream a replica has, if it was following it until the primary went `away`.
fn offset_if_in_sync(info: &InfoDict, primary: &Address, away: Duration) -> Option<u64> {
    let Address::Tcp { port, .. } = primary else { return None };
    // Redis counts whole seconds. A link that has never been up has -1 here, which is no `u64`.
    let is_within = |field, slack| info.get(field).is_some_and(|it: u64| it <= away.as_secs() + 1 + slack);
    let was_following = match info.get::<String>("master_link_status")?.as_str() {
        "up" => is_within("master_last_io_seconds_ago", PING_PERIOD_SECONDS),
        _ => is_within("master_link_down_since_seconds", 0),
    };
    info.get("slave_repl_offset").filter(|_| was_following && info.get("master_port") == Some(*port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_in_sync_only_if_it_followed_this_primary_to_the_end() {
        let primary = Address::Tcp { host: "redis".into(), port: 6379 };
        let judge = |fields: &str| {
            let info = InfoDict::new(&format!("slave_repl_offset:7 {fields}").replace(' ', "\r\n"));
            offset_if_in_sync(&info, &primary, Duration::from_secs(2)).is_some()
        };
        let down = "master_port:6379 master_link_status:down master_link_down_since_seconds";
        assert_eq!([2, 4, -1].map(|seconds| judge(&format!("{down}:{seconds}"))), [true, false, false]);
        let up = "master_link_status:up master_last_io_seconds_ago";
        assert_eq!([12, 30].map(|seconds| judge(&format!("master_port:6379 {up}:{seconds}"))), [true, false]);
        assert!(!judge(&format!("master_port:6380 {up}:0")) && !judge("role:master"));
    }
}
