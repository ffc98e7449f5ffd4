//! Who a client is to Redis: its user, database, protocol and name.

use std::{rc::Rc, time::Instant};

use futures_util::future::join_all;

use super::{
    Client,
    barrier::Outcome,
    state::{ReplyMode, State},
};
use crate::{
    command::{Class, Command, Connection, Hello},
    config::{Credentials, Secret},
    resp::{self, Request, encode, reply},
    upstream::{Account, Batch, Failure, Identity, Lane},
};

const DENIED: &str = "DENIED snowshed is in protected mode: Redis asks for no password, so only clients on this host \
    may connect. Give Redis a password, or set protected_mode = false.";

impl Client {
    /// Whether Redis lets a new connection in with these credentials. If not, its reply.
    async fn try_login(&self, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        let verdict = self.upstream().check_account(account).await;
        verdict.or_else(|failure| if self.can_stand_in(account) { Ok(Ok(())) } else { Err(failure) })
    }

    fn can_stand_in(&self, account: &Account) -> bool {
        self.upstream().is_out(None) && account.is_authenticated(Instant::now())
    }

    pub(super) async fn admit(&self) -> Result<(), Vec<u8>> {
        if !self.is_admitted.get() {
            self.refuse_remote().await?;
            self.try_login(&self.identity().account).await.map_err(|failure| failure.reply())??;
            self.is_admitted.set(true);
        }
        Ok(())
    }

    pub(super) async fn refuse_remote(&self) -> Result<(), Vec<u8>> {
        if !self.is_remote.get() {
            return Ok(());
        }
        match self.try_login(&self.upstream().account(None)).await {
            Ok(Ok(())) => {
                self.upstream().counters.connections_rejected.add_one();
                self.close();
                return Err(encode::error_reply(DENIED));
            }
            Err(failure) if !self.upstream().is_out(None) => return Err(failure.reply()),
            _ => self.is_remote.set(false),
        }
        Ok(())
    }

    /// Runs a command on each connection that the client has to itself. `None` if it has none.
    pub(super) async fn on_own_links(&self, request: &Request) -> Result<Option<Vec<u8>>, Failure> {
        let (links, batch) = (self.session().own_links(), Batch::from(request));
        links.iter().for_each(|link| link.mark_dirty());
        let replies = join_all(links.iter().map(|link| link.call(&batch)))
            .await
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        if replies.iter().any(|reply| reply::is_error(reply) != reply::is_error(&replies[0])) {
            // The Cluster's nodes disagree, and the connection would be in two states.
            self.close();
        }
        Ok(replies.into_iter().max_by_key(|reply| reply::is_error(reply)))
    }

    /// Takes on the state that Redis has just granted with this command.
    pub(super) fn adopt(&self, request: &Request, kind: Connection) {
        let (upstream, current) = (self.upstream(), self.identity());
        let (mut account, mut db, mut resp3) = (current.account.clone(), current.db, current.resp3);
        match kind {
            Connection::Auth => account = upstream.account(credentials_in(request)),
            Connection::Select => db = database_in(request).unwrap_or(db),
            Connection::Hello => {
                let hello = Hello::parse(request).unwrap_or_default();
                account = hello.login.map_or(account, |login| upstream.account(Some(credentials(login))));
                resp3 = hello.resp3.unwrap_or(resp3);
                hello.name.inspect(|name| self.state().name = name.to_vec());
            }
            Connection::SetName => self.state().name = request.arg(2).into(),
            Connection::SetInfo => {
                let (library, attribute) = (&mut self.state().library, request.arg(2).to_ascii_lowercase());
                library.retain(|(known, _)| *known != attribute);
                library.push((attribute, request.arg(3).into()));
            }
            Connection::Tracking => {
                self.state().tracking =
                    request.arg_is(2, "on").then(|| Request::new(request.arg(0), request.args_from(1)));
            }
            _ => {}
        }
        if matches!(kind, Connection::Auth | Connection::Hello) {
            self.is_admitted.set(true);
        }
        if !Rc::ptr_eq(&account, &current.account) || (db, resp3) != (current.db, current.resp3) {
            self.session().assume(upstream.identity(&account, db, resp3));
        }
        if self.session().is_pinned() {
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
        match self.upstream().exchange(identity, Lane::Reads, None, question).await {
            Err(failure @ (Failure::NotSent(_) | Failure::MaybeApplied(_))) => {
                self.upstream().examine_for(None).await;
                self.can_stand_in(&identity.account).then(stand_in).ok_or(failure)
            }
            outcome => outcome,
        }
    }

    /// A user who may not `SELECT` keeps the database that the connection is in, so it cannot move.
    async fn stays_where_it_is(&self, account: &Rc<Account>) -> Result<bool, Failure> {
        let current = self.identity();
        if current.db == 0 || self.session().is_dedicated() {
            return Ok(false);
        }
        let identity = self.upstream().identity(account, current.db, current.resp3);
        let is_refused = matches!(
            self.ask_as(&identity, &Batch::of(&[b"PING"]), Vec::new).await,
            Err(Failure::Refused(_))
        );
        if is_refused {
            self.pin();
            self.session().link_for(None, Lane::Main).await?;
        }
        Ok(is_refused)
    }

    pub(super) async fn auth(&self, request: &Request) -> Outcome {
        let Some(credentials) = credentials_in(request) else {
            return self.upstream().check_auth(request).await;
        };
        let account = self.upstream().account(Some(credentials));
        if let Err(refusal) = self.try_login(&account).await? {
            return Ok(refusal);
        }
        self.stays_where_it_is(&account).await?;
        let reply = self.on_own_links(request).await?.unwrap_or(reply::OK.into());
        self.adopt_if_granted(request, Connection::Auth, reply)
    }

    pub(super) async fn hello(&self, request: &Request) -> Outcome {
        let (upstream, current) = (self.upstream(), self.identity());
        let Some(hello) = Hello::parse(request) else { return upstream.check_auth(request).await };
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
            None => {
                let identity = upstream.identity(&account, current.db, hello.resp3.unwrap_or(current.resp3));
                self.ask_as(&identity, &Batch::of(&[b"HELLO"]), || self.own_greeting(identity.resp3)).await?
            }
        };
        self.adopt_if_granted(request, Connection::Hello, reply)
    }

    fn own_greeting(&self, resp3: bool) -> Vec<u8> {
        let (version, id) = (self.service.redis_version.borrow(), self.caller.id);
        let text = |text: &str| encode::bulk_reply(text.as_bytes());
        let mode = if self.upstream().is_cluster() { "cluster" } else { "standalone" };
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

    pub(super) async fn select(&self, request: &Request) -> Outcome {
        let current = self.identity();
        let reply = match self.on_own_links(request).await? {
            Some(reply) => reply,
            None => {
                let identity = self.upstream().identity(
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

    /// Redis checks the command on a shared connection, which is left without the name.
    pub(super) async fn label(&self, command: &Command) -> Outcome {
        let (request, Class::Connection(kind)) = (&command.request, command.class) else {
            return self.forward(command).await;
        };
        let own = if self.session().is_pinned() { self.on_own_links(request).await? } else { None };
        let question = if kind == Connection::SetName {
            Batch::from(request).and(&[b"CLIENT", b"SETNAME", b""])
        } else {
            request.into()
        };
        let replies = match own {
            Some(reply) => reply,
            None => self.ask_as(&self.identity(), &question, || reply::OK.into()).await?,
        };
        match reply::Frames(&replies).take_frames(1) {
            reply if kind == Connection::GetName && !reply::is_error(reply) => Ok(self.name_reply()),
            reply => self.adopt_if_granted(request, kind, reply.into()),
        }
    }

    pub(super) fn name_reply(&self) -> Vec<u8> {
        match &self.state().name[..] {
            [] => encode::nil(self.identity().resp3).into(),
            name => encode::bulk_reply(name),
        }
    }

    /// Redis keeps replying, and the replies are dropped here.
    pub(super) async fn set_reply_mode(&self, request: &Request, seq: u64) -> Outcome {
        let modes = [("on", ReplyMode::On), ("off", ReplyMode::Off), ("skip", ReplyMode::SkipNext)];
        let mode = modes.into_iter().find(|(name, _)| request.arity() == 3 && request.arg_is(2, name));
        let Some((_, mode)) = mode else { return self.ask(&request.into()).await };
        let reply = self.ask(&Batch::of(&[b"CLIENT", b"REPLY", b"ON"])).await?;
        if !reply::is_error(&reply) {
            let current = &mut self.state().reply_mode;
            *current =
                if (*current, mode) == (ReplyMode::Off, ReplyMode::SkipNext) { ReplyMode::Off } else { mode };
            self.replies.borrow_mut().set_muted(seq, mode != ReplyMode::On);
        }
        Ok(reply)
    }

    pub(super) async fn reset(&self, request: &Request, seq: u64) -> Outcome {
        self.on_own_links(request).await?;
        let library = std::mem::take(&mut self.state().library);
        *self.state() = State { library, ..State::default() };
        self.replies.borrow_mut().set_muted(seq, false);
        self.session().assume(self.upstream().anonymous());
        self.is_admitted.set(false);
        self.adopt(request, Connection::Reset);
        Ok(b"+RESET\r\n".into())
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

pub(super) fn database_in(select: &Request) -> Option<u32> {
    resp::integer(select.arg(1)).and_then(|db| u32::try_from(db).ok()).filter(|_| select.arity() == 2)
}
