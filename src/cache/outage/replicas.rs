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

/// The replica that stands in for one primary during one outage.
struct Standby {
    upstream: Rc<Upstream>,
    primary: Rc<Node>,
    /// When the primary was last heard from.
    since: Instant,
    /// Reads wait for the first search, and not for later ones.
    first_search: OnceCell<()>,
    next_search: Cell<Instant>,
    /// Once chosen it stays so, even after its promotion, until it fails.
    replica: RefCell<Option<Address>>,
    /// They are not shared with other work, because `READONLY` must not outlast the outage.
    links: RefCell<Vec<(Rc<Identity>, Rc<Link>)>>,
    warning: Throttle,
}

impl Replicas {
    pub fn new(upstream: Rc<Upstream>) -> Self {
        Self { upstream, standbys: RefCell::default() }
    }

    /// A replica's reply to a read of one server's keys. It runs as the client's user, so ACLs apply.
    pub async fn read(&self, identity: &Rc<Identity>, command: &Command) -> Option<Vec<u8>> {
        let standby = self.standby_for(self.upstream.node_for(Some(command.key()))?)?;
        let link = standby.link(identity).await?;
        let patience =
            self.upstream.breaker.get()? + if link.is_connecting() { SEARCH_EVERY } else { Duration::ZERO };
        let Ok(Ok(frames)) = timeout(patience, link.call(&Batch::from(&command.request))).await else {
            // A user whom the replica refuses says nothing about its use to others.
            if !matches!(link.failure(), Some(Failure::Refused(_))) {
                standby.replica.take();
                standby.links.take();
            }
            return None;
        };
        Frames(&frames).next().filter(|frame| !reply::is_error(frame)).map(Vec::from)
    }

    fn standby_for(&self, primary: Rc<Node>) -> Option<Rc<Standby>> {
        let since =
            primary.away_since().filter(|_| !matches!(self.upstream.topology, Topology::Single(_)))?;
        let mut standbys = self.standbys.borrow_mut();
        let known =
            standbys.iter().find(|it| Rc::ptr_eq(&it.primary, &primary) && it.since == since).cloned();
        known.or_else(|| Some(standbys.push_mut(Standby::new(self.upstream.clone(), primary, since)).clone()))
    }

    /// Closes the connections for the outages that have ended.
    pub fn sweep(&self) {
        let routes = self.upstream.routes();
        self.standbys.borrow_mut().retain(|it| {
            it.primary.away_since() == Some(it.since)
                && routes.primaries.iter().any(|primary| Rc::ptr_eq(primary, &it.primary))
        });
    }
}

impl Standby {
    fn new(upstream: Rc<Upstream>, primary: Rc<Node>, since: Instant) -> Rc<Self> {
        Rc::new(Self {
            upstream,
            primary,
            since,
            first_search: OnceCell::new(),
            next_search: Cell::new(Instant::now() + SEARCH_EVERY),
            replica: RefCell::default(),
            links: RefCell::default(),
            warning: Throttle::default(),
        })
    }

    async fn link(self: &Rc<Self>, identity: &Rc<Identity>) -> Option<Rc<Link>> {
        self.first_search.get_or_init(|| self.clone().search()).await;
        let Some(replica) = self.replica.borrow().clone() else {
            if Instant::now() >= self.next_search.get() {
                self.next_search.set(Instant::now() + SEARCH_EVERY);
                spawn_local(self.clone().search());
            }
            return None;
        };
        let (node, mut links) = (self.upstream.replica_at(&replica), self.links.borrow_mut());
        links.retain(|(_, link)| link.is_open());
        if let Some((_, link)) = links.iter().find(|(user, _)| Rc::ptr_eq(user, identity)) {
            return Some(link.clone());
        }
        let link = identity.private_link(&node);
        if self.upstream.is_cluster() {
            link.post(&Batch::of(&[b"READONLY"]));
        }
        links.push((identity.clone(), link.clone()));
        Some(link)
    }

    /// Of the replicas that are in sync, chooses the one that has the most, as a failover would.
    async fn search(self: Rc<Self>) {
        let (upstream, primary) = (&self.upstream, &self.primary.address);
        let credentials = BorrowedCredentials::default();
        let list = async |control: ControlClient| control.replicas_of(primary).await;
        let judge = async |replica: Address| {
            let ask = async |control: ControlClient| {
                control.hurried().query_on(&replica, 0, redis::cmd("INFO").arg("replication")).await
            };
            let info = BorrowedCredentials::default().run(upstream, ask).await.ok()?;
            Some((offset_if_in_sync(&info, primary, self.since.elapsed())?, replica))
        };
        let replicas = credentials.run(upstream, list).await.unwrap_or_default();
        let in_sync = join_all(replicas.into_iter().map(judge)).await.into_iter().flatten();
        if let Some((_, replica)) = in_sync.max_by_key(|(offset, _)| *offset) {
            tracing::info!("reading from the replica at {replica} while {primary} is away");
            self.replica.replace(Some(replica));
        } else if self.warning.allows(Instant::now()) {
            tracing::warn!("no replica of {primary} says in INFO that it is in sync, so reads will miss");
        }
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
