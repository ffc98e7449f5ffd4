//! Asks the servers what time it is.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use super::{
    link::{Batch, Failure, Link, Node, Recipient, clock},
    login::Logins,
    topology::Router,
};
use crate::{protect::envelope::UnixMillis, resp::reply};

/// The least time between two attempts to work out the time from a key's TTL.
const BETWEEN_INFERENCES: Duration = Duration::from_millis(100);
/// How long to wait after Redis has refused the question, since each refusal lands in its `ACL LOG`.
const AFTER_REFUSAL: Duration = Duration::from_secs(60);

pub struct Clocks {
    pub router: Rc<Router>,
    pub logins: Rc<Logins>,
}

impl Clocks {
    /// The time on the server that holds the key.
    ///
    /// Every connection sends `TIME` before it carries a command. If no user may do that, the time is worked
    /// out from a key's `PEXPIRETIME` and `PTTL`. Until then it is zero, so only Redis's own TTL ends a value.
    #[inline(always)]
    pub fn time_at(&self, key: &[u8], now: Instant) -> UnixMillis {
        let time = self
            .router
            .routes
            .borrow()
            .node_for(Some(key))
            .map_or(&self.router.clock, |node| &node.clock)
            .read(now);
        time.unwrap_or_else(|| self.infer_time(key, now))
    }

    #[cold]
    fn infer_time(&self, key: &[u8], now: Instant) -> UnixMillis {
        if let Some(node) = self.router.node_for(Some(key)).filter(|node| node.next_inference.get() <= now) {
            node.next_inference.set(now + BETWEEN_INFERENCES);
            let question = Batch::of(&[b"PEXPIRETIME", key]).and(&[b"PTTL", key]).and(&[b"PEXPIRETIME", key]);
            for link in self.logins.open_main_links().iter().filter(|link| Rc::ptr_eq(link.node(), &node)) {
                ask(link, &question, clock::told_by_expiry);
            }
        }
        UnixMillis::default()
    }

    /// Asks every server for the time, on the connections that are open anyway.
    pub fn set_all(&self) {
        self.logins.open_main_links().iter().for_each(|link| ask_time(link));
    }
}

/// The clock is set before any later reply on this link is handed out.
pub(super) fn ask_time(link: &Link) {
    ask(link, &Batch::of(&[b"TIME"]), clock::told_by_time);
}

fn ask(link: &Link, question: &Batch, read: fn(&[u8]) -> Option<Duration>) {
    let recipient = TimeQuestion { node: link.node().clone(), asked: Instant::now(), read };
    link.send_batch(Some(Rc::new(recipient)), question);
}

struct TimeQuestion {
    node: Rc<Node>,
    asked: Instant,
    read: fn(&[u8]) -> Option<Duration>,
}

impl Recipient for TimeQuestion {
    fn receive(self: Rc<Self>, _: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        let Ok(frames) = frames else { return };
        if let Some(told) = (self.read)(frames) {
            self.node.clock.set(told, self.asked, now);
        } else if reply::is_error(frames) && reply::Frames(frames).count() > 1 {
            self.node.next_inference.set(now + AFTER_REFUSAL);
        }
    }
}
