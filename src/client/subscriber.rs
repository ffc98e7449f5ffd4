//! Connections on which Redis speaks unasked: pub/sub, tracking, `MONITOR` and replication.

use std::rc::Rc;

use super::{Client, barrier::Outcome, notices};
use crate::{
    command::{Channels, Command, Connection},
    resp::{Request, encode, reply},
    upstream::{Batch, Failure, Lane, Link, Listener, Redirect},
};

const MAX_REDIRECTS: usize = 16;

#[derive(Default)]
pub struct Subscriptions {
    /// For each kind of [`Channels`].
    channels: [foldhash::HashSet<Vec<u8>>; 3],
    /// Confirmations look like any other push, so they have to be counted.
    confirmations_due: usize,
    /// What came in their place, if a sharded channel's slot has moved.
    redirect: Option<Vec<u8>>,
    is_monitor: bool,
    is_replica: bool,
    /// The connections that Redis speaks on. The client may have others, which it can do without.
    links: Vec<Rc<Link>>,
}

impl Subscriptions {
    fn has_channels(&self) -> bool {
        self.channels.iter().any(|channels| !channels.is_empty())
    }

    pub fn is_listening(&self) -> bool {
        self.has_channels() || self.confirmations_due > 0 || self.is_monitor || self.is_replica
    }

    pub fn has_lost_a_link(&self) -> bool {
        self.links.iter().any(|link| !link.is_open())
    }

    pub fn listen_on(&mut self, links: impl IntoIterator<Item = Rc<Link>>) {
        for link in links {
            self.links.retain(|known| !Rc::ptr_eq(known, &link));
            self.links.push(link);
        }
    }

    /// Says whether the frame is a message or a confirmation.
    fn observe(&mut self, frame: &[u8]) -> bool {
        let mut parts = reply::elements(frame).into_iter().flatten().map(reply::bulk);
        let (kind, subscribes) = match parts.next().flatten().unwrap_or_default() {
            b"message" | b"pmessage" | b"smessage" => return true,
            b"subscribe" => (Channels::Named, true),
            b"psubscribe" => (Channels::Patterns, true),
            b"ssubscribe" => (Channels::Sharded, true),
            b"unsubscribe" => (Channels::Named, false),
            b"punsubscribe" => (Channels::Patterns, false),
            b"sunsubscribe" => (Channels::Sharded, false),
            _ => return false,
        };
        if let Some(channel) = parts.next().flatten() {
            let channels = &mut self.channels[kind as usize];
            if subscribes {
                channels.insert(channel.into())
            } else {
                channels.remove(channel)
            };
        }
        self.confirmations_due = self.confirmations_due.saturating_sub(1);
        true
    }
}

impl Client {
    fn subscriptions<T>(&self, act: impl FnOnce(&mut Subscriptions) -> T) -> T {
        act(self.state().subscriptions.get_or_insert_default())
    }

    #[inline]
    fn has_subscriptions(&self, test: impl FnOnce(&Subscriptions) -> bool) -> bool {
        self.state.borrow().as_ref().and_then(|state| state.subscriptions.as_deref()).is_some_and(test)
    }

    /// Redis would run none of its ordinary commands.
    #[inline]
    pub(super) fn is_only_listening(&self) -> bool {
        self.has_subscriptions(|it| it.is_replica || it.has_channels() && !self.session().current().resp3)
    }

    /// In a Cluster, only its connections that have a subscription answer as to a subscriber.
    pub(super) fn any_sharded_channel(&self) -> Option<Vec<u8>> {
        let state = self.state.borrow();
        state.as_ref()?.subscriptions.as_ref()?.channels[Channels::Sharded as usize].iter().next().cloned()
    }

    /// Each node of a Cluster counts only its own sharded channels, and clients stop listening at zero.
    fn recounted(&self, frame: &[u8]) -> Option<Vec<u8>> {
        let mut parts = reply::elements(frame).filter(|_| self.upstream().is_cluster())?;
        parts.next().and_then(reply::bulk).filter(|kind| matches!(*kind, b"ssubscribe" | b"sunsubscribe"))?;
        let count = self.subscriptions(|it| it.channels[Channels::Sharded as usize].len());
        Some([frame.strip_suffix(parts.nth(1)?)?, &encode::integer_reply(count as i64)].concat())
    }

    pub(super) fn is_replica(&self) -> bool {
        self.has_subscriptions(|it| it.is_replica)
    }

    pub(super) async fn subscribe(&self, command: &Command, kind: Channels, subscribes: bool) -> Outcome {
        self.pin();
        let request = &command.request;
        let current: Vec<_> = match request.arity() {
            1 if !subscribes => self.subscriptions(|it| it.channels[kind as usize].iter().cloned().collect()),
            _ => Vec::new(),
        };
        if kind == Channels::Sharded && self.upstream().is_cluster() && !current.is_empty() {
            for channel in &current {
                self.confirm(Some(channel), &Request::new(request.arg(0), [channel]), 1).await?;
            }
        } else {
            self.confirm(command.keys().next(), request, (request.arity() - 1).max(current.len()).max(1))
                .await?;
        }
        Ok(Vec::new())
    }

    async fn confirm(&self, key: Option<&[u8]>, request: &Request, count: usize) -> Result<(), Failure> {
        for _ in 0..MAX_REDIRECTS {
            let link = self.session().link_for(key, Lane::Main).await?;
            self.subscriptions(|it| it.confirmations_due = count);
            self.subscriptions(|it| it.listen_on([link.clone()]));
            link.post(&Batch { frames: 0, ..request.into() });
            self.until(|| !link.is_open() || self.subscriptions(|it| it.confirmations_due == 0)).await;
            let frame = self.subscriptions(|it| it.redirect.take()).unwrap_or_default();
            let Some(redirect) = Redirect::find(&frame, None) else {
                return link.failure().map_or(Ok(()), Err);
            };
            self.upstream().heed(redirect, link.node());
        }
        Err(Failure::not_sent("the Cluster keeps redirecting this command"))
    }

    pub(super) async fn track(&self, command: &Command) -> Outcome {
        let request = &command.request;
        self.pin();
        if self.upstream().is_cluster() {
            if (3..request.arity()).any(|at| request.arg_is(at, "redirect")) {
                return Ok(encode::error_reply(
                    "ERR snowshed: a client has no one id in a Cluster; track with RESP3 instead of REDIRECT",
                ));
            }
            self.upstream()
                .routes()
                .primaries
                .iter()
                .for_each(|node| drop(self.session().link(node, Lane::Main)));
        }
        self.session().link_for(None, Lane::Main).await?;
        let reply = self
            .on_own_links(request)
            .await?
            .ok_or_else(|| Failure::not_sent("the connection has closed"))?;
        if !reply::is_error(&reply) {
            self.adopt(request, Connection::Tracking);
            self.subscriptions(|it| it.listen_on(self.session().own_links()));
        }
        Ok(reply)
    }

    pub(super) async fn monitor(&self, command: &Command) -> Outcome {
        self.pin();
        // Redis ignores a second one.
        if self.subscriptions(|it| it.is_monitor) && command.request.arity() == 1 {
            return Ok(Vec::new());
        }
        let reply = self.forward(command).await?;
        self.subscriptions(|it| it.is_monitor |= reply == reply::OK);
        self.subscriptions(|it| it.listen_on(self.session().own_links()));
        Ok(reply)
    }

    pub(super) async fn become_replica(&self, request: &Request) -> Outcome {
        self.pin();
        // Whatever set the connection up must have been answered before the bytes stop being RESP.
        self.session().exchange(None, &Batch::of(&[b"PING"]), false).await?;
        self.subscriptions(|it| it.is_replica = true);
        self.subscriptions(|it| it.listen_on(self.session().own_links()));
        self.relay(request).await
    }

    pub(super) async fn relay(&self, request: &Request) -> Outcome {
        self.session().link_for(None, Lane::Main).await?.post(&Batch { frames: 0, ..request.into() });
        Ok(Vec::new())
    }

    pub(super) fn adopt_from_transaction(&self, command: &Command, kind: Connection, reply: &[u8]) {
        self.adopt(&command.request, kind);
        match kind {
            Connection::Subscribe(_) | Connection::Unsubscribe(_) => {
                self.subscriptions(|it| it.observe(reply));
            }
            Connection::Monitor => self.subscriptions(|it| it.is_monitor = true),
            Connection::Tracking | Connection::Pin => {}
            _ => return,
        }
        self.subscriptions(|it| it.listen_on(self.session().own_links()));
        self.pin();
    }
}

impl Listener for Client {
    fn intercept(&self, frame: &[u8], awaited: bool) -> bool {
        let is_push = frame.first() == Some(&b'>');
        let may_be_pubsub = is_push || !awaited || self.is_only_listening();
        let is_taken = self.is_replica()
            || may_be_pubsub && self.subscriptions(|it| it.observe(frame))
            || is_push
            || !awaited
            || matches!(frame, [b'+', b'0'..=b'9', ..]) && self.has_subscriptions(|it| it.is_monitor);
        if is_taken {
            let is_refusal = reply::is_error(frame)
                && self.subscriptions(|it| std::mem::take(&mut it.confirmations_due) > 0);
            let shown = if self.is_replica() {
                Some(frame.into())
            } else if is_refusal && self.upstream().is_cluster() && Redirect::find(frame, None).is_some() {
                self.subscriptions(|it| it.redirect = Some(frame.into()));
                None
            } else {
                self.recounted(frame).map(Into::into).or_else(|| notices::about_users_keys(frame))
            };
            if let Some(frame) = shown {
                let is_still_blocked = self.is_blocked.get() && (awaited || !self.has_fresh_reply.get());
                self.replies.borrow_mut().push(&frame, is_still_blocked);
            }
        } else {
            self.has_fresh_reply.set(true);
        }
        self.wake();
        is_taken
    }

    fn is_tunnel(&self) -> bool {
        self.is_replica()
    }

    fn has_room(&self) -> bool {
        !self.replies.borrow().is_congested()
    }

    fn is_patient(&self) -> bool {
        self.is_blocked.get() || self.is_only_listening() || !self.has_room()
    }

    fn lost(&self, failure: &Failure) {
        let is_cluster = self.upstream().is_cluster();
        if self.state.borrow().as_ref().is_some_and(|state| state.is_lost(is_cluster)) || failure.locks_out()
        {
            self.close();
        }
        self.subscriptions(|it| it.links.retain(|link| link.is_open()));
        self.wake();
    }
}
