//! Connections on which Redis speaks unasked: pub/sub, tracking, `MONITOR` and replication.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
};

use crate::{
    client::{
        connection::{Client, Outcome},
        special::own_keys,
    },
    command::{Channels, Class, Command, Connection},
    resp::{Request, encode, reply},
    upstream::{Batch, Failure, Lane, Link, Redirect},
};

const ONLY_LISTENING: &str =
    "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";
const MAX_REDIRECTS: usize = 16;

pub struct Subscriptions {
    client: Rc<Client>,
    /// This is made when it is first needed, since most clients never listen.
    state: RefCell<Option<Box<State>>>,
    /// The client's own connection has just had a reply, which its task has yet to see.
    pub has_fresh_reply: Cell<bool>,
}

#[derive(Default)]
struct State {
    /// The client's subscriptions, for each kind of [`Channels`].
    channels: [foldhash::HashSet<Vec<u8>>; 3],
    /// Confirmations look like any other push, so they have to be counted.
    confirmations_due: usize,
    /// The error that came in place of the confirmations, if a sharded channel's slot has moved.
    redirect: Option<Vec<u8>>,
    is_monitor: bool,
    is_replica: bool,
    /// The connections that Redis speaks on. The client may have others, which it can do without.
    links: Vec<Rc<Link>>,
}

impl State {
    fn has_channels(&self) -> bool {
        self.channels.iter().any(|channels| !channels.is_empty())
    }

    fn is_listening(&self) -> bool {
        self.has_channels() || self.confirmations_due > 0 || self.is_monitor || self.is_replica
    }

    fn listen_on(&mut self, links: impl IntoIterator<Item = Rc<Link>>) {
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

impl Subscriptions {
    pub fn new(client: Rc<Client>) -> Self {
        Self { client, state: RefCell::default(), has_fresh_reply: Cell::new(false) }
    }

    /// The borrow must not be kept across an `await`.
    fn state(&self) -> RefMut<'_, State> {
        RefMut::map(self.state.borrow_mut(), |state| &mut **state.get_or_insert_default())
    }

    #[inline]
    fn is(&self, test: impl FnOnce(&State) -> bool) -> bool {
        self.state.borrow().as_deref().is_some_and(test)
    }

    /// Whether Redis would run none of the client's ordinary commands.
    #[inline]
    pub fn is_only_listening(&self) -> bool {
        self.is(|it| it.is_replica || it.has_channels() && !self.client.session().current().resp3)
    }

    pub fn is_replica(&self) -> bool {
        self.is(|it| it.is_replica)
    }

    pub fn reset(&self) {
        self.state.take();
    }

    /// Forgets the connections that have closed, and says whether the client was listening on one.
    pub fn take_loss(&self) -> bool {
        let Some(state) = &mut *self.state.borrow_mut() else { return false };
        state.links.extract_if(.., |link| !link.is_open()).count() > 0 && state.is_listening()
    }

    /// Runs any kind of `SUBSCRIBE` or `UNSUBSCRIBE`. Its confirmations go out as pushes.
    pub async fn change(&self, command: &Command) -> Outcome {
        let request = &command.request;
        let (current, is_sharded): (Vec<_>, _) = match command.class {
            Class::Connection(Connection::Unsubscribe(kind)) if request.arity() == 1 => {
                (self.state().channels[kind as usize].iter().cloned().collect(), kind == Channels::Sharded)
            }
            _ => (Vec::new(), false),
        };
        if is_sharded && self.client.upstream().is_cluster() && !current.is_empty() {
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
            let link = self.client.session().link_for(key, Lane::Main).await?;
            self.state().confirmations_due = count;
            self.state().listen_on([link.clone()]);
            link.post(&Batch { frames: 0, ..request.into() });
            self.client.until(|| !link.is_open() || self.state().confirmations_due == 0).await;
            let frame = self.state().redirect.take().unwrap_or_default();
            let Some(redirect) = Redirect::find(&frame, None) else {
                return link.failure().map_or(Ok(()), Err);
            };
            self.client.upstream().redirects.apply(redirect, link.node());
        }
        Err(Failure::not_sent("the Cluster keeps redirecting this command"))
    }

    /// Forwards the command of a client that is only listening. Redis refuses all but a `PING`.
    pub async fn forward(&self, command: &Command) -> Outcome {
        // Redis would redirect it before refusing it, perhaps to a node where it could run.
        if self.client.upstream().is_cluster() && !command.positions.is_empty() {
            let name = command.request.arg(0).to_ascii_lowercase();
            return Ok(encode::error_reply(format_args!(
                "ERR Can't execute '{}': {ONLY_LISTENING}",
                name.escape_ascii()
            )));
        }
        // In a Cluster, only its connections that have a subscription answer as to a subscriber.
        let channel = self.state().channels[Channels::Sharded as usize].iter().next().cloned();
        self.client
            .session()
            .exchange(channel.as_deref(), &Batch::from(&command.request), command.writes)
            .await
    }

    pub async fn monitor(&self, command: &Command) -> Outcome {
        // Redis ignores a second `MONITOR`.
        if self.is(|it| it.is_monitor) && command.request.arity() == 1 {
            return Ok(Vec::new());
        }
        let reply = self.client.forward(command).await?;
        if reply == reply::OK {
            self.adopt(Connection::Monitor, &reply);
        }
        Ok(reply)
    }

    pub async fn become_replica(&self, request: &Request) -> Outcome {
        // Whatever set the connection up must have been answered before the bytes stop being RESP.
        let pong = self.client.session().exchange(None, &Batch::of(&[b"PING"]), false).await?;
        self.adopt(Connection::Sync, &pong);
        self.relay(request).await
    }

    pub async fn relay(&self, request: &Request) -> Outcome {
        self.client.session().link_for(None, Lane::Main).await?.post(&Batch { frames: 0, ..request.into() });
        Ok(Vec::new())
    }

    /// Takes on the state that Redis has just granted with this reply.
    pub fn adopt(&self, kind: Connection, reply: &[u8]) {
        let mut state = self.state();
        state.is_monitor |= kind == Connection::Monitor;
        state.is_replica |= kind == Connection::Sync;
        state.observe(reply);
        state.listen_on(self.client.session().own_links());
    }

    /// Sees each frame on the client's own connections, and takes those that are no reply.
    pub fn intercept(&self, frame: &[u8], awaited: bool) -> bool {
        let is_unasked = frame.first() == Some(&b'>') || !awaited;
        let is_pubsub =
            (is_unasked || self.is_only_listening()) && !self.is_replica() && self.state().observe(frame);
        let is_taken = is_pubsub
            || self.is_replica()
            || is_unasked
            || matches!(frame, [b'+', b'0'..=b'9', ..]) && self.is(|it| it.is_monitor);
        if is_taken {
            self.push(frame, awaited);
        } else {
            self.has_fresh_reply.set(true);
        }
        self.client.wake();
        is_taken
    }

    fn push(&self, frame: &[u8], awaited: bool) {
        let client = &self.client;
        let is_refusal = reply::is_error(frame) && std::mem::take(&mut self.state().confirmations_due) > 0;
        let shown = if self.is_replica() {
            Some(frame.into())
        } else if is_refusal && client.upstream().is_cluster() && Redirect::find(frame, None).is_some() {
            self.state().redirect = Some(frame.into());
            None
        } else {
            self.recounted(frame).map(Into::into).or_else(|| own_keys::about_users_keys(frame))
        };
        if let Some(frame) = shown {
            let is_still_blocked = client.is_blocked.get() && (awaited || !self.has_fresh_reply.get());
            client.replies.borrow_mut().push(&frame, is_still_blocked);
        }
    }

    /// Each node of a Cluster counts only its own sharded channels, and clients stop listening at zero.
    fn recounted(&self, frame: &[u8]) -> Option<Vec<u8>> {
        let mut parts = reply::elements(frame).filter(|_| self.client.upstream().is_cluster())?;
        parts.next().and_then(reply::bulk).filter(|kind| matches!(*kind, b"ssubscribe" | b"sunsubscribe"))?;
        let count = self.state().channels[Channels::Sharded as usize].len();
        Some([frame.strip_suffix(parts.nth(1)?)?, &encode::integer_reply(count as i64)].concat())
    }
}
