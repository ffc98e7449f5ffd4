//! Has Redis report every change to the keys that the local tier may copy.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use super::near_cache::NearCache;
use crate::{
    resp::reply,
    stats::Throttle,
    upstream::{Account, Batch, Failure, Identity, Link, Listener, Node, Upstream},
};

const RETRY: Duration = Duration::from_secs(1);

pub struct Trackers {
    request: Batch,
    near_cache: Rc<NearCache>,
    all: RefCell<Vec<Rc<Tracker>>>,
    warning: Rc<Throttle>,
}

struct Tracker {
    node: Rc<Node>,
    account: Rc<Account>,
    near_cache: Rc<NearCache>,
    link: OnceCell<Rc<Link>>,
    state: Cell<State>,
}

#[derive(Clone, Copy)]
enum State {
    Starting,
    WatchingSince(Instant),
    FailedAt(Instant),
}

impl Trackers {
    pub fn new(mut prefixes: Vec<Vec<u8>>, near_cache: Rc<NearCache>) -> Self {
        // Redis refuses prefixes that overlap.
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
        let options = prefixes.iter().flat_map(|prefix| [&b"PREFIX"[..], prefix]);
        let request: Vec<_> =
            [&b"CLIENT"[..], b"TRACKING", b"ON", b"BCAST"].into_iter().chain(options).collect();
        Self { request: Batch::of(&request), near_cache, all: RefCell::default(), warning: Rc::default() }
    }

    /// Whether any change to the key after `moment` will be reported. If not, this starts a tracker for later.
    pub fn has_watched_since(
        &self,
        upstream: &Upstream,
        reader: &Identity,
        key: &[u8],
        moment: Instant,
    ) -> bool {
        let Some(node) = upstream.node_for(Some(key)) else { return false };
        let (mut all, has_own_user) = (self.all.borrow_mut(), upstream.control.has_own_credentials());
        let is_for_reader = |tracker: &&Rc<Tracker>| {
            Rc::ptr_eq(&tracker.node, &node)
                && (has_own_user || Rc::ptr_eq(&tracker.account, &reader.account))
        };
        match all.iter().find(is_for_reader).map(|tracker| tracker.state.get()) {
            Some(State::WatchingSince(since)) => return since < moment,
            Some(State::FailedAt(at)) if moment >= at + RETRY => {}
            Some(_) => return false,
            None => {}
        }
        // An account that only its tracker still holds has no clients and no copies.
        all.retain(|tracker| match tracker.state.get() {
            State::FailedAt(at) => moment < at + RETRY,
            _ => has_own_user || Rc::strong_count(&tracker.account) > 2,
        });
        let account =
            if has_own_user { upstream.own_identity(0).account.clone() } else { reader.account.clone() };
        all.push(self.start(upstream, node, account));
        false
    }

    fn start(&self, upstream: &Upstream, node: Rc<Node>, account: Rc<Account>) -> Rc<Tracker> {
        let identity = upstream.identity(&account, 0, true);
        let tracker = Rc::new(Tracker {
            node,
            account,
            near_cache: self.near_cache.clone(),
            link: OnceCell::new(),
            state: State::Starting.into(),
        });
        let listener: Weak<dyn Listener> = Rc::<Tracker>::downgrade(&tracker);
        let link = tracker.link.get_or_init(|| identity.dedicated_link(&tracker.node, listener));
        link.mark_dirty();
        let (answer, warning, starting) =
            (link.call(&self.request), self.warning.clone(), Rc::downgrade(&tracker));
        tokio::task::spawn_local(async move {
            let (answer, now) = (answer.await, Instant::now());
            let Some(tracker) =
                starting.upgrade().filter(|tracker| matches!(tracker.state.get(), State::Starting))
            else {
                return;
            };
            tracker.state.set(if answer.as_ref().is_ok_and(|answer| answer == reply::OK) {
                State::WatchingSince(now)
            } else {
                State::FailedAt(now)
            });
            if let Some(refusal) =
                answer.as_ref().ok().and_then(|answer| reply::error(answer)).filter(|_| warning.allows(now))
            {
                tracing::warn!(
                    "`local` is off until Redis allows CLIENT TRACKING: {}",
                    refusal.escape_ascii()
                );
            }
        });
        tracker
    }
}

impl Listener for Tracker {
    fn intercept(&self, frame: &[u8], awaited: bool) -> bool {
        let is_notice = frame.first() == Some(&b'>') || !awaited;
        if is_notice {
            match reply::elements(frame).and_then(|mut parts| reply::elements(parts.nth(1)?)) {
                Some(keys) => {
                    let now = Instant::now();
                    keys.filter_map(reply::bulk).for_each(|key| self.near_cache.evict(key, now));
                }
                // A flush names no keys.
                None => self.near_cache.clear(),
            }
        }
        is_notice
    }

    fn is_tunnel(&self) -> bool {
        false
    }

    fn has_room(&self) -> bool {
        true
    }

    fn lost(&self, _: &Failure) {
        self.state.set(State::FailedAt(Instant::now()));
        self.near_cache.clear();
    }
}
