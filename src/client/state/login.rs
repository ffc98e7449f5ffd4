//! Who a client is to Redis: its user, database, protocol and name, and the options of its connection.

use std::{
    cell::{Cell, RefCell, RefMut},
    pin::pin,
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::{Either, join_all, select};
use tokio::time::sleep;

use super::labels::Labels;
use crate::{
    client::{
        connection::{Client, Outcome},
        features,
        replies::ReplyMode,
    },
    command::{Connection, Hello},
    config::{Credentials, Secret},
    protect::coordinator::Library,
    resp::{self, Request, encode, reply},
    upstream::{Account, Batch, CONNECTION_NAME, Failure, Identity, Lane},
};

const DENIED: &str = "DENIED snowshed is in protected mode: Redis asks for no password, so only clients on this host \
    may connect. Give Redis a password, or set protected_mode = false.";

/// How often a login that waits for Redis sees whether Redis has been found down.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub struct Login {
    client: Rc<Client>,
    /// The client is on another host, and Redis is not yet known to need a password.
    is_remote: Cell<bool>,
    /// Redis has accepted the client's credentials, or its lack of any.
    is_admitted: Cell<bool>,
    labels: RefCell<Option<Box<Labels>>>,
}

impl Login {
    pub fn new(client: Rc<Client>, is_remote: bool) -> Self {
        Self { client, is_remote: is_remote.into(), is_admitted: false.into(), labels: RefCell::default() }
    }

    #[inline]
    pub fn is_admitted(&self) -> bool {
        self.is_admitted.get()
    }

    /// The borrow must not be kept across an `await`.
    fn labels(&self) -> RefMut<'_, Labels> {
        RefMut::map(self.labels.borrow_mut(), |labels| &mut **labels.get_or_insert_default())
    }

    /// Gives the client connections of its own for good. Nothing may be in flight on shared ones.
    pub fn pin(&self) {
        self.client.session().pin(self.labels().setup());
    }

    /// Asks whether Redis lets a new connection in with these credentials. The inner error is its refusal.
    async fn try_login(&self, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        match self.verdict_on(account).await? {
            // An outage may have left open whether Redis asks for a password at all.
            Ok(()) if self.is_remote.get() => Ok(Box::pin(self.refuse_remote()).await),
            verdict => Ok(verdict),
        }
    }

    async fn verdict_on(&self, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        let check = pin!(self.client.upstream().auth_checks.check_account(account));
        // A frozen Redis would keep an operator waiting for good.
        let given_up = pin!(async {
            sleep(LOOK_AGAIN).await;
            while !self.can_stand_in(account) {
                sleep(LOOK_AGAIN).await;
            }
        });
        match select(check, given_up).await {
            Either::Left((verdict, _)) if verdict.is_ok() || !self.can_stand_in(account) => verdict,
            _ => Ok(Ok(())),
        }
    }

    /// Whether the sidecar may answer a login in Redis's place. Redis must be down and have let this account
    /// in lately, and the sidecar alone must be of some use to it.
    fn can_stand_in(&self, account: &Account) -> bool {
        let upstream = self.client.upstream();
        upstream.is_down(None)
            && account.is_authenticated(Instant::now())
            && (upstream.is_breaker_open(None) || account.rights.has_any())
    }

    /// Lets Redis judge a client that has not logged in.
    pub async fn admit(&self) -> Result<(), Vec<u8>> {
        // Unless outages are hidden, the command needs Redis anyway, so standing in for it gains nothing.
        self.admit_if(features::are_outages_hidden(self.client.upstream())).await
    }

    /// As [`Self::admit`], for a command that the sidecar can answer while Redis is down.
    pub async fn admit_operator(&self) -> Result<(), Vec<u8>> {
        self.admit_if(true).await
    }

    async fn admit_if(&self, may_stand_in: bool) -> Result<(), Vec<u8>> {
        if !self.is_admitted.get() {
            self.refuse_remote().await?;
            let account = self.client.identity().account.clone();
            let verdict = match may_stand_in || self.is_remote.get() {
                true => self.try_login(&account).await,
                false => self.client.upstream().auth_checks.check_account(&account).await,
            };
            verdict.map_err(|failure| self.client.report_next_failure(&failure))??;
            self.is_admitted.set(true);
        }
        Ok(())
    }

    pub async fn refuse_remote(&self) -> Result<(), Vec<u8>> {
        if !self.is_remote.get() {
            return Ok(());
        }
        match self.verdict_on(&self.client.upstream().account(None)).await {
            Ok(Ok(())) => {
                self.client.upstream().counters.connections_rejected.add_one();
                self.client.close();
                return Err(encode::error_reply(DENIED));
            }
            Err(failure) if !self.client.upstream().is_down(None) => {
                return Err(self.client.report_next_failure(&failure));
            }
            Err(_) => {}
            Ok(Err(_)) => self.is_remote.set(false),
        }
        Ok(())
    }

    /// Runs a command on each connection that the client has to itself. With none, there is no reply.
    pub async fn on_own_links(&self, request: &Request) -> Result<Option<Vec<u8>>, Failure> {
        let (links, batch) = (self.client.session().own_links(), Batch::from(request));
        links.iter().for_each(|link| link.mark_dirty());
        let replies = join_all(links.iter().map(|link| link.call(&batch)))
            .await
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        if replies.iter().any(|reply| reply::is_error(reply) != reply::is_error(&replies[0])) {
            // The Cluster's nodes disagree, and the connection would be in two states.
            self.client.close();
        }
        Ok(replies.into_iter().max_by_key(|reply| reply::is_error(reply)))
    }

    /// Takes on the state that Redis has just granted with this command.
    pub fn adopt(&self, request: &Request, kind: Connection) {
        let (upstream, current) = (self.client.upstream(), self.client.identity());
        let (mut account, mut db, mut resp3) = (current.account.clone(), current.db, current.resp3);
        match kind {
            Connection::Auth => account = upstream.account(credentials_in(request)),
            Connection::Select => db = database_in(request).unwrap_or(db),
            Connection::Hello => {
                let hello = Hello::parse(request).unwrap_or_default();
                account = hello.login.map_or(account, |login| upstream.account(Some(credentials(login))));
                resp3 = hello.resp3.unwrap_or(resp3);
                if let Some(name) = hello.name {
                    self.labels().name = name.into();
                }
            }
            Connection::SetName => self.labels().name = request.arg(2).into(),
            Connection::SetInfo => self.labels().set_info(request),
            Connection::Switch => self.labels().set_switch(request),
            Connection::Tracking => {
                let links = self.client.session().own_links();
                self.labels().tracking = request
                    .arg_is(2, "on")
                    .then(|| (Request::new(request.arg(0), request.args_from(1)), links));
            }
            _ => {}
        }
        if matches!(kind, Connection::Auth | Connection::Hello) {
            self.is_admitted.set(true);
        }
        if !Rc::ptr_eq(&account, &current.account) || (db, resp3) != (current.db, current.resp3) {
            self.client.session().set_identity(upstream.identity(&account, db, resp3));
        }
        if self.client.session().is_pinned() {
            self.pin();
        }
    }

    fn adopt_if_granted(&self, request: &Request, kind: Connection, reply: Vec<u8>) -> Outcome {
        if !reply::is_error(&reply) {
            self.adopt(request, kind);
        }
        Ok(reply)
    }

    /// Asks on the connection that the client would move to, which shows that it can be opened.
    async fn ask_as(
        &self,
        identity: &Identity,
        question: &Batch,
        stand_in: impl FnOnce() -> Vec<u8>,
    ) -> Outcome {
        match self.client.upstream().exchange(identity, Lane::Reads, None, question).await {
            Err(failure @ (Failure::NotSent(_) | Failure::MaybeApplied(_))) => {
                self.client.upstream().router.check_health(None).await;
                // Unless outages are hidden, a library must not be led to think that it is connected.
                let stands_in =
                    self.client.upstream().is_breaker_open(None) && self.can_stand_in(&identity.account);
                stands_in.then(stand_in).ok_or(failure)
            }
            outcome => outcome,
        }
    }

    /// A user who may not `SELECT` keeps the database that the connection is in, so it cannot move.
    async fn stays_where_it_is(&self, account: &Rc<Account>) -> Result<bool, Failure> {
        let current = self.client.identity();
        if current.db == 0 || self.client.session().is_dedicated() {
            return Ok(false);
        }
        let identity = self.client.upstream().identity(account, current.db, current.resp3);
        let is_refused = matches!(
            self.ask_as(&identity, &Batch::of(&[b"PING"]), Vec::new).await,
            Err(Failure::Refused(_))
        );
        if is_refused {
            self.pin();
            self.client.session().link_for(None, Lane::Main).await?;
        }
        Ok(is_refused)
    }

    pub async fn auth(&self, request: &Request) -> Outcome {
        let Some(credentials) = credentials_in(request) else {
            return self.client.upstream().auth_checks.check_auth(request).await;
        };
        let account = self.client.upstream().account(Some(credentials));
        if let Err(refusal) = self.try_login(&account).await? {
            return Ok(refusal);
        }
        self.stays_where_it_is(&account).await?;
        let reply = self.on_own_links(request).await?.unwrap_or(reply::OK.into());
        self.adopt_if_granted(request, Connection::Auth, reply)
    }

    pub async fn hello(&self, request: &Request) -> Outcome {
        let (upstream, current) = (self.client.upstream(), self.client.identity());
        let Some(hello) = Hello::parse(request) else {
            return upstream.auth_checks.check_auth(request).await;
        };
        let account =
            hello.login.map_or(current.account.clone(), |login| upstream.account(Some(credentials(login))));
        if hello.login.is_some() || !self.is_admitted.get() {
            match self.try_login(&account).await? {
                Err(_) if hello.login.is_none() => return Ok(encode::error_reply(Hello::NEEDS_LOGIN)),
                Err(refusal) => return Ok(refusal),
                Ok(()) => self.stays_where_it_is(&account).await?,
            };
        }
        let reply = match self.on_own_links(request).await? {
            Some(reply) => reply,
            None if hello.name.is_some_and(|name| !name.iter().all(u8::is_ascii_graphic)) => {
                encode::error_reply(Hello::BAD_NAME)
            }
            // An operator's client may have no other way to log in.
            None if hello.login.is_some() && self.can_stand_in(&account) => {
                self.own_greeting(hello.resp3.unwrap_or(current.resp3))
            }
            None => {
                let identity = upstream.identity(&account, current.db, hello.resp3.unwrap_or(current.resp3));
                // To Dragonfly, a bare `HELLO` means RESP2.
                let question = Batch::of(&[b"HELLO", if identity.resp3 { b"3" } else { b"2" }]);
                self.ask_as(&identity, &question, || self.own_greeting(identity.resp3)).await?
            }
        };
        self.adopt_if_granted(request, Connection::Hello, reply)
    }

    fn own_greeting(&self, resp3: bool) -> Vec<u8> {
        let (version, id) = (self.client.shared.redis_version.borrow(), self.client.caller.id);
        let text = |text: &str| encode::bulk_reply(text.as_bytes());
        let mode = if self.client.upstream().is_cluster() { "cluster" } else { "standalone" };
        let fields = [
            ("server", text("redis")),
            ("version", text(&version)),
            ("proto", encode::integer_reply(if resp3 { 3 } else { 2 })),
            ("id", encode::integer_reply(id as i64)),
            ("mode", text(mode)),
            ("role", text("master")),
            ("modules", b"*0\r\n".into()),
        ];
        encode::map_reply(&fields, resp3)
    }

    pub async fn select(&self, request: &Request) -> Outcome {
        let current = self.client.identity();
        let reply = match self.on_own_links(request).await? {
            Some(reply) => reply,
            None => {
                let identity = self.client.upstream().identity(
                    &current.account,
                    database_in(request).unwrap_or(current.db),
                    current.resp3,
                );
                let stand_in = || match database_in(request) {
                    Some(_) => reply::OK.into(),
                    None => encode::error_reply("ERR invalid DB index"),
                };
                self.ask_as(&identity, &request.into(), stand_in).await?
            }
        };
        self.adopt_if_granted(request, Connection::Select, reply)
    }

    /// Redis checks the command on a shared connection, which then gets its own name back.
    pub async fn label(&self, request: &Request, kind: Connection) -> Outcome {
        // Before 7.2 Redis refuses this, and the library's timeout is the same for all that.
        if kind == Connection::SetInfo && request.arg_is(2, "lib-name") {
            self.client.caller.library.set(Library::named(request.arg(3)));
            self.client.has_named_library.set(true);
        }
        let own = if self.client.session().is_pinned() { self.on_own_links(request).await? } else { None };
        let question = if kind == Connection::SetName {
            Batch::from(request).and(&[b"CLIENT", b"SETNAME", CONNECTION_NAME.as_bytes()])
        } else {
            request.into()
        };
        let replies = match own {
            Some(reply) => reply,
            None => self.ask_as(&self.client.identity(), &question, || reply::OK.into()).await?,
        };
        match reply::Frames(&replies).take_frames(1) {
            reply if kind == Connection::GetName && !reply::is_error(reply) => Ok(self.name_reply()),
            reply => self.adopt_if_granted(request, kind, reply.into()),
        }
    }

    pub fn name_reply(&self) -> Vec<u8> {
        match &self.labels().name[..] {
            [] => encode::nil(self.client.identity().resp3).into(),
            name => encode::bulk_reply(name),
        }
    }

    /// Serves `CLIENT REPLY`. Redis keeps replying, and the replies are dropped here.
    pub async fn set_reply_mode(&self, request: &Request, seq: u64) -> Outcome {
        let modes = [("on", ReplyMode::On), ("off", ReplyMode::Off), ("skip", ReplyMode::SkipNext)];
        let mode = modes.into_iter().find(|(name, _)| request.arity() == 3 && request.arg_is(2, name));
        let Some((_, mode)) = mode else { return self.client.ask(&request.into()).await };
        let reply = self.client.ask(&Batch::of(&[b"CLIENT", b"REPLY", b"ON"])).await?;
        if !reply::is_error(&reply) {
            self.client.replies.borrow_mut().set_mode(mode, seq);
        }
        Ok(reply)
    }

    pub async fn track(&self, request: &Request) -> Outcome {
        self.pin();
        if self.client.upstream().is_cluster() {
            if (3..request.arity()).any(|at| request.arg_is(at, "redirect")) {
                return Ok(encode::error_reply(
                    "ERR snowshed: a client has no one id in a Cluster; track with RESP3 instead of REDIRECT",
                ));
            }
            self.client
                .upstream()
                .routes()
                .primaries
                .iter()
                .for_each(|node| drop(self.client.session().link(node, Lane::Main)));
        }
        self.set_option(request, Connection::Tracking).await
    }

    /// Runs the command on the client's own connections, and keeps it for those that are opened later.
    pub async fn set_option(&self, request: &Request, kind: Connection) -> Outcome {
        self.pin();
        self.client.session().link_for(None, Lane::Main).await?;
        let reply = self
            .on_own_links(request)
            .await?
            .ok_or_else(|| Failure::not_sent("the connection has closed"))?;
        self.adopt_if_granted(request, kind, reply)
    }

    /// Whether a connection that tracked keys has closed. In a Cluster, connections that were opened later
    /// track keys too, so any loss counts.
    pub fn has_lost_tracking(&self) -> bool {
        self.labels().tracking.as_ref().is_some_and(|(_, links)| {
            self.client.upstream().is_cluster() || links.iter().any(|link| !link.is_open())
        })
    }

    /// Takes on what a `RESET` does, and gives its reply.
    pub fn reset(&self, seq: u64) -> Vec<u8> {
        let library = std::mem::take(&mut self.labels().library);
        *self.labels() = Labels { library, ..Labels::default() };
        self.client.replies.borrow_mut().set_mode(ReplyMode::On, seq);
        self.client.session().set_identity(self.client.upstream().anonymous());
        self.is_admitted.set(false);
        if self.client.session().is_pinned() {
            self.pin();
        }
        b"+RESET\r\n".into()
    }
}

fn credentials((user, password): (&[u8], &[u8])) -> Credentials {
    Credentials { user: Some(user.into()), password: Secret(password.into()) }
}

fn credentials_in(auth: &Request) -> Option<Credentials> {
    match auth.arity() {
        2 => Some(Credentials { user: None, password: Secret(auth.arg(1).into()) }),
        3 => Some(credentials((auth.arg(1), auth.arg(2)))),
        _ => None,
    }
}

pub fn database_in(select: &Request) -> Option<u32> {
    resp::integer(select.arg(1)).and_then(|db| u32::try_from(db).ok()).filter(|_| select.arity() == 2)
}
