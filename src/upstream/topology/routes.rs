//! The table of which server each key is sent to, and the servers that are in use.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use redis_protocol::redis_keyslot;
use tokio::{sync::Notify, task::spawn_local, time::sleep};

use super::health::Health;
use crate::{
    config::{Address, Topology},
    upstream::{
        control::Layout,
        link::{Node, clock::Clock},
    },
};

const SLOTS: usize = redis_protocol::types::REDIS_CLUSTER_SLOTS as usize;
/// How long a former primary's connections stay open, so that a demoted one can finish what it was sent.
const RETIREMENT_GRACE: Duration = Duration::from_millis(500);
/// How long a node that is in no layout is kept after it was last wanted, as while it imports a slot.
const KEEP_WANTED: Duration = Duration::from_secs(10);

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
            Some(key) => self.owner_of(redis_keyslot(key)),
            None => self.primaries.iter().find(|node| !node.is_down()).or(self.primaries.first()),
        }
    }

    #[inline(always)]
    pub(super) fn owner_of(&self, slot: u16) -> Option<&Rc<Node>> {
        self.primaries.get(usize::from(*self.owners.get(usize::from(slot))?))
    }
}

pub struct Router {
    pub(in crate::upstream) health: Rc<Health>,
    /// Notified whenever a server turns out to be gone, rather than slow.
    pub server_lost: Rc<Notify>,
    /// Notified when the routes may be out of date.
    pub(super) may_be_outdated: Notify,
    /// The clock that is read while no primary is known.
    pub(in crate::upstream) clock: Clock,
    pub(in crate::upstream) routes: RefCell<Rc<Routes>>,
    /// The routes' nodes, and those that a redirect has named or that are read as replicas.
    pub(in crate::upstream) nodes: RefCell<Vec<Rc<Node>>>,
    /// The layout that the routes were made from, unless a redirect has changed them since.
    adopted: RefCell<Option<Layout>>,
    is_under_sentinel: bool,
}

impl Router {
    /// Starts with the servers that the settings name.
    pub fn start(topology: &Topology, health: Health) -> Rc<Self> {
        let router = Rc::new(Self {
            health: health.into(),
            server_lost: Rc::default(),
            may_be_outdated: Notify::new(),
            clock: Clock::default(),
            routes: RefCell::default(),
            nodes: RefCell::default(),
            adopted: RefCell::default(),
            is_under_sentinel: matches!(topology, Topology::Sentinel { .. }),
        });
        match topology {
            Topology::Single(address) => router.adopt(Layout::one(address.clone())),
            Topology::Cluster(seeds) => {
                let primaries = seeds.iter().map(|seed| router.node_at(seed)).collect();
                router.install(Routes { primaries, is_complete: false, owners: vec![0; SLOTS] });
            }
            Topology::Sentinel { .. } => {}
        }
        router
    }

    pub fn is_cluster(&self) -> bool {
        self.health.is_cluster
    }

    /// Whether some rule wants outages declared, so that commands fail at once while a server is down.
    pub fn has_breaker(&self) -> bool {
        self.health.breaker.get().is_some()
    }

    pub fn routes(&self) -> Rc<Routes> {
        self.routes.borrow().clone()
    }

    #[inline]
    pub fn node_for(&self, key: Option<&[u8]>) -> Option<Rc<Node>> {
        self.routes.borrow().node_for(key).cloned()
    }

    /// Has the Sentinels or the Cluster asked for the routes without the usual wait.
    pub fn recheck_soon(&self) {
        self.may_be_outdated.notify_one();
    }

    /// After a command on this key has failed, finds out whether its server is down.
    pub async fn check_health(&self, key: Option<&[u8]>) {
        if let Some(node) = self.node_for(key) {
            self.health.examine(&node).await;
        }
    }

    /// Returns the node at an address, and keeps it for [`KEEP_WANTED`] even if it is not a primary.
    pub fn wanted_node(&self, address: &Address) -> Rc<Node> {
        let node = self.node_at(address);
        node.last_asked.set(Some(Instant::now()));
        node
    }

    pub(super) fn node_at(&self, address: &Address) -> Rc<Node> {
        let (mut nodes, logins) = (self.nodes.borrow_mut(), &self.health.logins);
        if let Some(node) = nodes.iter().find(|node| node.address == *address) {
            return node.clone();
        }
        let node = Rc::new(Node::new(
            address.clone(),
            self.clock.sibling(),
            logins.control.dialer().clone(),
            logins.counters.clone(),
            self.server_lost.clone(),
        ));
        self.health.watch(node.clone());
        nodes.push(node.clone());
        node
    }

    fn install(&self, routes: Routes) {
        self.routes.replace(routes.into());
        self.health.logins.begin_epoch();
    }

    /// Routes keys by this layout, and retires the servers that have left it.
    pub(super) fn adopt(&self, layout: Layout) {
        if self.adopted.borrow().as_ref() != Some(&layout) {
            let mut owners = vec![0; if self.is_cluster() { SLOTS } else { 0 }];
            for (slots, owner) in &layout.slots {
                let slots = usize::from(*slots.start())..=usize::from(*slots.end());
                owners.get_mut(slots).unwrap_or_default().fill(*owner as u16);
            }
            if self.is_under_sentinel {
                tracing::info!("the primary is {}", layout.primaries[0]);
            }
            let primaries = layout.primaries.iter().map(|address| self.node_at(address)).collect();
            self.install(Routes { primaries, is_complete: true, owners });
            if !self.is_cluster() {
                self.health.features.mark_outdated();
            }
        }
        let is_wanted = |node: &Node| node.last_asked.get().is_some_and(|at| at.elapsed() < KEEP_WANTED);
        let is_former = |node: &mut Rc<Node>| !layout.primaries.contains(&node.address) && !is_wanted(node);
        for node in self.nodes.borrow_mut().extract_if(.., is_former) {
            spawn_local(retire(node));
        }
        self.adopted.replace(Some(layout));
    }

    pub(super) fn note_moved(&self, slot: u16, to: &Address) {
        // The next layout may come from a node that has not heard of the move, and must not retire this one.
        let node = self.wanted_node(to);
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
            self.adopted.take();
            self.recheck_soon();
        }
    }
}

async fn retire(node: Rc<Node>) {
    node.is_retired.set(true);
    sleep(RETIREMENT_GRACE).await;
    node.canary.take();
    node.pipes().iter().for_each(|pipe| pipe.close("it is no longer a primary"));
}
