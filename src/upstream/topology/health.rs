//! Finds out whether a server is down, when it is back, and whether its connections still lead to it.

use std::{
    cell::Cell,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use super::health_link::HealthLink;
use crate::{
    stats::Throttle,
    upstream::{
        control::KnownFeatures,
        link::{Batch, Canary, Failure, Link, Node, Pipe, Purpose, STALL},
        login::Logins,
    },
};

const TICK: Duration = Duration::from_millis(50);
/// A server that has said nothing for this long is asked whether it is still there.
const HEARTBEAT: Duration = Duration::from_secs(11);
/// A reply that takes longer than this is investigated. It is also the least time between investigations.
const SLOW_REPLY: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a silent connection that has been replaced is kept, in case it is only running a slow command.
const GIVE_UP: Duration = Duration::from_secs(6);
const GIVE_UP_IF_MAYBE_PAUSED: Duration = Duration::from_secs(30);
const NO_ANSWER: &str = "it does not answer";

/// What the watchers of all servers share.
pub struct Health {
    /// How long a `PING` may go unanswered before the breaker opens, if there is a breaker.
    pub breaker: Rc<Cell<Option<Duration>>>,
    pub is_cluster: bool,
    pub logins: Rc<Logins>,
    pub features: Rc<KnownFeatures>,
}

impl Health {
    /// Watches the server until it is retired.
    pub(super) fn watch(self: &Rc<Self>, node: Rc<Node>) {
        spawn_local(Watcher::new(self.clone(), node).run());
    }

    /// Finds out whether a failure on this server was an outage. That matters only if there is a breaker.
    pub(super) async fn examine(self: &Rc<Self>, node: &Rc<Node>) {
        // With the breaker open, a queue for the lock could outlast the outage and end in errors.
        let Some(time_limit) = self.breaker.get().filter(|_| !node.is_down()) else { return };
        let asked = Instant::now();
        // A broken connection fails many commands at once, and one answer does for them all.
        let mut examined = node.examined.lock().await;
        if !node.is_down() && examined.is_none_or(|at| at < asked) {
            Watcher::new(self.clone(), node.clone()).examine(time_limit).await;
            *examined = Some(Instant::now());
        }
    }

    /// New connections may lead to another server, whose features may differ.
    fn reconnect(&self, node: &Rc<Node>) {
        self.logins.reconnect(node);
        self.features.mark_outdated();
    }
}

struct Watcher {
    health: Rc<Health>,
    node: Rc<Node>,
    /// This connection stays open, so that a server which stops is noticed at once.
    health_link: Option<HealthLink>,
    next_investigation: Instant,
    replica_warning: Throttle,
}

impl Watcher {
    fn new(health: Rc<Health>, node: Rc<Node>) -> Self {
        Self {
            health,
            node,
            health_link: None,
            next_investigation: Instant::now(),
            replica_warning: Throttle::default(),
        }
    }

    async fn run(mut self) {
        while !self.node.is_retired.get() {
            let breaker = self.health.breaker.get();
            let tick = if breaker.is_some() { TICK } else { TICK * 4 };
            drop(timeout(tick, self.node.needs_a_look.notified()).await);
            // A new connection may cost several round trips, which a distant server must be allowed.
            if self.node.is_down() {
                self.examine(PING_TIMEOUT * 2).await;
            } else if let Some(time_limit) = breaker.filter(|_| self.node.silence(Instant::now()) >= STALL) {
                self.examine(time_limit).await;
            }
            if !self.node.is_down() && Instant::now() >= self.next_investigation && self.investigate().await {
                self.next_investigation = Instant::now() + SLOW_REPLY;
            }
        }
    }

    /// Investigates any sign of trouble, and returns false if there was none.
    async fn investigate(&mut self) -> bool {
        let node = self.node.clone();
        if node.silence(Instant::now()) >= SLOW_REPLY {
            self.investigate_silence().await;
        } else if node.has_said_readonly.take() && !self.health.is_cluster {
            self.leave_replica().await;
        } else if node.has_lost_link.take() {
            self.examine(PING_TIMEOUT).await;
        } else if node.last_heard.get().elapsed() >= HEARTBEAT {
            match timeout(SLOW_REPLY, self.health_link().greet()).await {
                Ok(Ok(_)) => {}
                Ok(Err(_)) => self.examine(PING_TIMEOUT).await,
                Err(_) => self.investigate_silence().await,
            }
        } else {
            return false;
        }
        true
    }

    fn health_link(&mut self) -> &mut HealthLink {
        self.health_link.take_if(|link| !link.is_open());
        self.health_link.get_or_insert_with(|| HealthLink::open(&self.node, &self.health.logins.control))
    }

    /// Marks the server up or down, by a `PING` or by repeating the read that it last turned away.
    async fn examine(&mut self, time_limit: Duration) {
        let (node, canary) = (self.node.clone(), self.node.canary.borrow().clone());
        let answer = match &canary {
            Some(Canary { login, key }) => {
                let link = Link::open(&node, login.opening(&node, Purpose::Private));
                let answer = timeout(time_limit, link.call(&Batch::of(&[b"EXISTS", key]))).await;
                link.pipe.close("closed");
                answer
            }
            None => timeout(time_limit, self.health_link().ping()).await,
        };
        match answer {
            Ok(Ok(frame)) if Node::is_outage_reply(&frame) => node.mark_down(Failure::Refused(frame.into())),
            Ok(Ok(_) | Err(Failure::Refused(_))) => node.mark_up(),
            // The code that failed to connect has already marked the server down, if it was to blame.
            Ok(Err(Failure::NotSent(_))) => {}
            Ok(Err(failure)) => node.mark_down(failure),
            Err(_) => {
                node.mark_down(NO_ANSWER);
                self.health_link = None;
                // Without a breaker, a slow Redis is waited for, as a direct client would.
                if self.health.breaker.get().is_some() {
                    let is_given_up = |pipe: &Rc<Pipe>| pipe.listener.is_none() || pipe.is_awaited_promptly();
                    node.pipes().into_iter().filter(is_given_up).for_each(|pipe| pipe.close(NO_ANSWER));
                }
            }
        }
    }

    /// Replaces the silent connections if new ones work, since a NAT or a balancer may have forgotten them.
    async fn investigate_silence(&mut self) {
        // The old link may be one of the silent connections, so the question goes on a new one.
        let (_old_link, began) = (self.health_link.take(), Instant::now());
        self.examine(PING_TIMEOUT).await;
        // A client with a connection to itself can reconnect, as it would to Redis.
        let is_silent = |pipe: &Rc<Pipe>| {
            pipe.listener.is_none()
                && pipe.silent_since.get().is_some_and(|since| since + SLOW_REPLY - TICK <= began)
        };
        if self.node.is_down() || !self.node.pipes().iter().any(is_silent) {
            return;
        }
        let limit = match timeout(SLOW_REPLY, self.health_link().write()).await {
            Ok(Ok(true)) => GIVE_UP,
            Ok(Ok(false)) => GIVE_UP_IF_MAYBE_PAUSED,
            _ => return self.health_link = None,
        };
        // A server that has just woken up needs a moment to get round to everybody.
        sleep(TICK * 2).await;
        let silent: Vec<_> = self.node.pipes().into_iter().filter(is_silent).collect();
        if silent.iter().any(|pipe| self.node.is_current(pipe)) {
            tracing::warn!(
                "Redis at {} answers new connections but not old ones; reconnecting",
                self.node.address
            );
            self.health.reconnect(&self.node);
        }
        for pipe in silent {
            pipe.recall_from(0);
            let is_overdue = pipe.silent_since.get().is_some_and(|since| since.elapsed() >= limit);
            if is_overdue || matches!(pipe.purpose, Purpose::AuthCheck | Purpose::HealthCheck) {
                pipe.close("the connection has gone silent");
            }
        }
    }

    /// Reconnects after a `READONLY`, since after a failover the same address often leads to the new primary.
    async fn leave_replica(&mut self) {
        self.health_link = None;
        let Ok(Ok(is_replica)) = timeout(PING_TIMEOUT, self.health_link().greet()).await else {
            return self.health_link = None;
        };
        let address = &self.node.address;
        if !is_replica {
            tracing::warn!("Redis at {address} has answered READONLY; reconnecting to reach the primary");
            self.health.reconnect(&self.node);
        } else if self.replica_warning.allows(Instant::now()) {
            tracing::warn!("Redis at {address} is a replica, and refuses writes");
        }
    }
}
