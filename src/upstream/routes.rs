//! Which server each key is sent to, kept up to date.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Mutex, Notify},
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    Activity, BorrowedCredentials, ControlClient, Failure, Layout, Node, Upstream, link::STALL, slot_of,
};
use crate::{
    config::{Address, Topology},
    stats::Throttle,
};

const SLOTS: usize = redis_protocol::types::REDIS_CLUSTER_SLOTS as usize;
const OFTEN: Duration = Duration::from_millis(250);
/// In a Cluster at rest, counted in turns of [`OFTEN`].
const SELDOM: u32 = 20;
/// Lets a server that is merely demoted finish what it was sent.
const GRACE: Duration = Duration::from_millis(500);
const IMPORTING: Duration = Duration::from_secs(10);
const SWEEP: Duration = Duration::from_secs(1);
const UPKEEP: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Routes {
    pub primaries: Vec<Rc<Node>>,
    /// False while only a Cluster's seed nodes are known.
    pub is_complete: bool,
    /// For each Cluster slot, a position in `primaries`.
    owners: Vec<u16>,
}

impl Routes {
    /// A command with no key goes to any server that is up.
    #[inline(always)]
    pub fn node_for(&self, key: Option<&[u8]>) -> Option<&Rc<Node>> {
        if self.owners.is_empty() { self.primaries.first() } else { self.cluster_node_for(key) }
    }

    #[inline(never)]
    fn cluster_node_for(&self, key: Option<&[u8]>) -> Option<&Rc<Node>> {
        match key {
            Some(key) => self.owner_of(slot_of(key)),
            None => self.primaries.iter().find(|node| !node.is_down()).or(self.primaries.first()),
        }
    }

    #[inline(always)]
    fn owner_of(&self, slot: u16) -> Option<&Rc<Node>> {
        self.primaries.get(usize::from(*self.owners.get(usize::from(slot))?))
    }
}

pub struct Discovery {
    wanted: Notify,
    /// When the last attempt began, and how it went.
    last: Mutex<Option<(Instant, Result<(), Failure>)>>,
    adopted: RefCell<Option<Layout>>,
    credentials: BorrowedCredentials,
    /// For asking which nodes have failed, which is another permission.
    witness: BorrowedCredentials,
    warning: Throttle,
}

impl Default for Discovery {
    fn default() -> Self {
        Self {
            wanted: Notify::new(),
            last: Mutex::default(),
            adopted: RefCell::default(),
            credentials: BorrowedCredentials::resting(SWEEP),
            witness: BorrowedCredentials::resting(UPKEEP),
            warning: Throttle::default(),
        }
    }
}

impl Upstream {
    pub(super) fn start_routing(self: &Rc<Self>) {
        spawn_local(self.clone().sweep());
        spawn_local(self.clone().keep_up());
        match &self.topology {
            Topology::Single(address) => return self.adopt(Layout::one(address.clone())),
            Topology::Cluster(seeds) => {
                let primaries = seeds.iter().map(|seed| self.node_at(seed)).collect();
                self.install(Routes { primaries, is_complete: false, owners: vec![0; SLOTS] });
            }
            Topology::Sentinel { .. } => {}
        }
        spawn_local(self.clone().follow_topology());
    }

    async fn sweep(self: Rc<Self>) {
        loop {
            sleep(SWEEP).await;
            let now = Instant::now();
            self.sweep_identities(now);
            self.nodes.borrow().iter().for_each(|node| node.close_idle(now));
            self.control.sweep();
        }
    }

    async fn keep_up(self: Rc<Self>) {
        let mut activity = Activity::of(&self);
        loop {
            sleep(UPKEEP).await;
            activity.take();
            activity.next().await;
            self.set_clocks();
            self.refresh_features().await;
            self.review_operators().await;
        }
    }

    async fn follow_topology(self: Rc<Self>) {
        let mut activity = Activity::of(&self);
        loop {
            drop(self.discover().await);
            self.find_failed_nodes().await;
            sleep(OFTEN / 5).await;
            for turn in 1.. {
                let is_wanted = timeout(OFTEN, self.discovery.wanted.notified()).await.is_ok();
                let (routes, now) = (self.routes(), Instant::now());
                let is_troubled =
                    routes.primaries.iter().any(|node| node.is_down() || node.silence(now) >= STALL);
                let is_due = !routes.is_complete || !self.is_cluster() || turn >= SELDOM && activity.take();
                if is_wanted || is_troubled || is_due {
                    break;
                }
            }
        }
    }

    /// A silent node is waited for, as a direct client would, until its Cluster gives it up.
    async fn find_failed_nodes(&self) {
        let is_suspect =
            |node: &Rc<Node>| !node.has_failed() && (node.is_down() || node.silence(Instant::now()) >= OFTEN);
        if self.is_cluster() && self.routes().primaries.iter().any(is_suspect) {
            let ask = async |control: ControlClient| control.failed_slots().await;
            let (slots, routes) =
                (self.discovery.witness.run(self, ask).await.unwrap_or_default(), self.routes());
            let owners = slots.into_iter().filter_map(|slot| routes.owner_of(slot));
            owners.filter(|node| is_suspect(node)).for_each(|node| node.mark_failed());
        }
    }

    /// Has the topology looked at soon.
    pub fn doubt_routes(&self) {
        self.discovery.wanted.notify_one();
    }

    /// Callers that arrive together share one attempt.
    pub async fn discover(self: &Rc<Self>) -> Result<(), Failure> {
        let asked = Instant::now();
        let mut last = self.discovery.last.lock().await;
        if let Some((_, outcome)) = last.as_ref().filter(|(began, _)| *began >= asked) {
            return outcome.clone();
        }
        let began = Instant::now();
        let layout = match self.is_cluster() {
            true => self.discovery.credentials.run(self, async |control| control.layout().await).await,
            false => self.control.layout().await,
        };
        let outcome = layout.map(|layout| self.adopt(layout)).map_err(|error| {
            if self.discovery.warning.allows(began) {
                tracing::warn!("cannot find Redis's primaries: {error}");
            }
            Failure::not_sent(error)
        });
        last.insert((began, outcome)).1.clone()
    }

    /// The server for a key, unless the breaker is open for it.
    pub async fn reachable_node(self: &Rc<Self>, key: Option<&[u8]>) -> Result<Rc<Node>, Failure> {
        // Before a command is failed, the topology is asked afresh, as a direct client would on reconnecting.
        let looks_first = self.breaker.get().is_none() && !matches!(self.topology, Topology::Single(_));
        if self.node_for(key).is_none_or(|node| node.is_down() && (looks_first || !self.routes().is_complete))
        {
            let outcome = self.discover().await;
            self.node_for(key).map_or(outcome, |_| Ok(()))?;
        }
        match self.node_for(key) {
            Some(node) if !self.is_out(key) => Ok(node),
            Some(node) => Err(Failure::not_sent(format_args!("{} is down", node.address))),
            None => Err(Failure::not_sent("no primary is known")),
        }
    }

    fn install(&self, routes: Routes) {
        self.routes.replace(routes.into());
        self.begin_epoch();
    }

    fn adopt(self: &Rc<Self>, layout: Layout) {
        if self.discovery.adopted.borrow().as_ref() != Some(&layout) {
            let mut owners = vec![0; if self.is_cluster() { SLOTS } else { 0 }];
            for (slots, owner) in &layout.slots {
                let slots = usize::from(*slots.start())..=usize::from(*slots.end());
                owners.get_mut(slots).unwrap_or_default().fill(*owner as u16);
            }
            if matches!(self.topology, Topology::Sentinel { .. }) {
                tracing::info!("the primary is {}", layout.primaries[0]);
            }
            let primaries = layout.primaries.iter().map(|address| self.node_at(address)).collect();
            self.install(Routes { primaries, is_complete: true, owners });
            if !self.is_cluster() {
                self.doubt_features();
            }
        }
        let is_importing = |node: &Node| node.last_asked.get().is_some_and(|at| at.elapsed() < IMPORTING);
        let is_former =
            |node: &mut Rc<Node>| !layout.primaries.contains(&node.address) && !is_importing(node);
        for node in self.nodes.borrow_mut().extract_if(.., is_former) {
            spawn_local(retire(node));
        }
        self.discovery.adopted.replace(Some(layout));
    }

    pub(super) fn note_moved(self: &Rc<Self>, slot: u16, to: &Address) -> Rc<Node> {
        let node = self.node_at(to);
        // The node that is asked for the layout may be the last to hear of this.
        node.last_asked.set(Some(Instant::now()));
        let mut routes = Routes::clone(&self.routes());
        let owner = routes.primaries.iter().position(|known| Rc::ptr_eq(known, &node)).unwrap_or_else(|| {
            routes.primaries.push(node.clone());
            routes.primaries.len() - 1
        });
        if let Some(place) =
            routes.owners.get_mut(usize::from(slot)).filter(|place| usize::from(**place) != owner)
        {
            *place = owner as u16;
            self.install(routes);
            self.discovery.adopted.take();
            self.doubt_routes();
        }
        node
    }
}

async fn retire(node: Rc<Node>) {
    node.is_retired.set(true);
    sleep(GRACE).await;
    node.auth_links.take();
    node.canary.take();
    node.pipes().iter().for_each(|pipe| pipe.close("it is no longer a primary"));
}
