//! Finds out whether a server is down, and when it is back. A healthy one is not asked.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::{Batch, Failure, Link, Node, Upstream, link::Opening};

const TICK: Duration = Duration::from_millis(50);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn watch(upstream: Rc<Upstream>, node: Rc<Node>) {
    let mut probe = None;
    while !node.is_retired.get() {
        sleep(if upstream.breaker.get().is_some() { TICK } else { TICK * 4 }).await;
        // Without a breaker, a slow Redis is waited for, as a direct client would.
        if node.is_down() || upstream.breaker.get().is_some() && node.has_stalled_link(Instant::now()) {
            upstream.examine_on(&node, &mut probe).await;
        } else {
            probe = None;
        }
    }
}

impl Upstream {
    /// Settles whether a failure on the key's server was an outage, if that makes any difference.
    pub async fn examine_for(&self, key: Option<&[u8]>) {
        // With the breaker open, a queue for the lock could outlast the outage and end in errors.
        let is_in_doubt = |node: &Rc<Node>| self.breaker.get().is_some() && !node.is_down();
        let Some(node) = self.node_for(key).filter(is_in_doubt) else { return };
        let asked = Instant::now();
        // A broken connection fails many commands at once, and one answer does for them all.
        let mut examined = node.examined.lock().await;
        if !node.is_down() && examined.is_none_or(|at| at < asked) {
            self.examine_on(&node, &mut None).await;
            *examined = Some(Instant::now());
        }
    }

    async fn examine_on(&self, node: &Rc<Node>, probe: &mut Option<Rc<Link>>) {
        let canary = node.canary.borrow().clone();
        let (link, question) = match &canary {
            Some((identity, key)) => (identity.private_link(node), Batch::of(&[b"EXISTS", key])),
            None => {
                let link = probe.take().filter(|link| link.is_open());
                (
                    probe.insert(link.unwrap_or_else(|| Link::open(node, Opening::default()))).clone(),
                    Batch::of(&[b"PING"]),
                )
            }
        };
        // A new connection may cost several round trips, which a distant server must be allowed.
        let patience = self.breaker.get().filter(|_| !node.is_down()).unwrap_or(PING_TIMEOUT);
        match timeout(patience, link.call(&question)).await {
            Ok(Ok(frame)) if Node::is_outage_reply(&frame) => node.mark_down(Failure::Refused(frame.into())),
            Ok(Ok(_) | Err(Failure::Refused(_))) => node.mark_up(),
            // Whoever dialled has judged whether that was the server's fault.
            Ok(Err(Failure::NotSent(_))) => {}
            Ok(Err(failure)) => node.mark_down(failure),
            Err(_) => {
                let reason = "it does not answer";
                node.mark_down(reason);
                link.0.close(reason);
                let given_up = node
                    .pipes()
                    .into_iter()
                    .filter(|pipe| pipe.listener.is_none() || pipe.is_awaited_promptly());
                given_up.filter(|_| self.breaker.get().is_some()).for_each(|pipe| pipe.close(reason));
            }
        }
    }
}
