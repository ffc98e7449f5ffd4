//! Lets Redis judge every new client, without opening a connection for each.
//!
//! Redis 8 gives no reply at all to a wrong password that is pipelined behind another command. So a
//! link serves one check at a time, and `AUTH` comes first in it.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{sync::Semaphore, time::timeout};

use super::{
    control::{Feature, KnownFeatures},
    link::{Batch, Failure, Link, Mode, Node, Opening, Purpose, naming},
    login::{Account, Logins},
    topology::{Discovery, Router},
};
use crate::{
    config::Credentials,
    resp::{
        Request,
        reply::{self, Frames},
    },
};

const MAX_CHECKS_AT_ONCE: usize = 128;
/// How long one node of a Cluster has to answer before another is asked.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

type Answer = Result<Vec<u8>, Failure>;

pub struct AuthChecks {
    router: Rc<Router>,
    discovery: Rc<Discovery>,
    logins: Rc<Logins>,
    features: Rc<KnownFeatures>,
    turns: Semaphore,
    /// Idle connections on which new clients with no password are checked. The latest is last.
    anonymous: RefCell<Vec<AnonymousLink>>,
}

struct AnonymousLink {
    link: Rc<Link>,
    /// Whether Redis let this connection in without a password. It stays let in even if a password is set
    /// later, so it has to be reset before it can stand for a new client.
    is_let_in: bool,
    last_used: Instant,
}

impl AnonymousLink {
    fn is_usable(&self) -> bool {
        self.link.is_open() && self.link.is_current()
    }
}

impl AuthChecks {
    pub fn new(router: Rc<Router>, discovery: Rc<Discovery>) -> Self {
        let (logins, features) = (router.health.logins.clone(), router.health.features.clone());
        Self {
            router,
            discovery,
            logins,
            features,
            turns: Semaphore::new(MAX_CHECKS_AT_ONCE),
            anonymous: RefCell::default(),
        }
    }

    pub fn close_idle(&self, now: Instant) {
        self.anonymous.borrow_mut().retain(|it| it.is_usable() && now < it.last_used + IDLE_TIMEOUT);
    }

    fn take_anonymous(&self, node: &Rc<Node>) -> Option<AnonymousLink> {
        let mut idle = self.anonymous.borrow_mut();
        let position = idle.iter().rposition(|it| Rc::ptr_eq(it.link.node(), node) && it.is_usable())?;
        Some(idle.remove(position))
    }

    /// Asks whether a new connection may use this account. If it may not, the inner error is Redis's reply.
    pub async fn check_account(&self, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        let ask = self.check(async |node| match &account.credentials {
            Some(credentials) => ask_with_password(&self.features, node, account, credentials).await,
            None => self.ask_without_password(node, account).await,
        });
        let answer = match account.auth_check.get(ask).await {
            Ok(answer) => answer,
            Err(failure) => {
                Box::pin(self.router.check_health(None)).await;
                return Err(failure);
            }
        };
        // Redis checks for a password first, so any other error in reply to a `PING` shows that none is needed.
        if reply::has_code(&answer, "NOAUTH") || account.credentials.is_some() && reply::is_error(&answer) {
            account.note_refused();
            return Ok(Err(answer));
        }
        account.note_accepted(Instant::now());
        self.logins.control.offer_credentials(account.credentials.as_ref());
        if let Some(node) = self.router.node_for(None) {
            self.features
                .learn(&self.logins.control.acting_as(account.credentials.clone()), &node.address)
                .await;
        }
        Ok(Ok(()))
    }

    /// Returns Redis's reply to an `AUTH` or `HELLO` that is the first command of a new connection.
    pub async fn check_auth(&self, request: &Request) -> Answer {
        self.check(async |node| {
            Link::open(node, Opening::bare(Purpose::AuthCheck)).call(&request.into()).await
        })
        .await
    }

    async fn check(&self, ask: impl AsyncFn(&Rc<Node>) -> Answer) -> Answer {
        let _turn = self.turns.acquire().await;
        // The second try finds another server, or replaces a connection that died idle.
        let mut answer = Err(Failure::not_sent("no primary is known"));
        for _ in 0..2 {
            let node = self.discovery.reachable_node(None).await?;
            // One silent node of a Cluster must not keep new clients from the others.
            let has_alternative = !self.router.has_breaker()
                && self
                    .router
                    .routes()
                    .primaries
                    .iter()
                    .any(|other| !Rc::ptr_eq(other, &node) && !other.is_down());
            let time_limit = if has_alternative { CHECK_TIMEOUT } else { Duration::MAX };
            answer = timeout(time_limit, ask(&node)).await.unwrap_or_else(|_| {
                node.mark_down("it does not answer");
                Err(Failure::not_sent(format_args!("{} does not answer", node.address)))
            });
            if let Ok(frame) = &answer {
                // The server is up, which its health watcher would find out only at its next tick.
                if node.canary.borrow().is_none() && !Node::is_outage_reply(frame) {
                    node.mark_up();
                }
                break;
            }
            self.anonymous.borrow_mut().retain(|it| !Rc::ptr_eq(it.link.node(), &node));
        }
        // Whatever became of the check, the client's own command has not been sent.
        answer.map_err(|failure| match failure {
            Failure::MaybeApplied(reason) => Failure::NotSent(reason),
            other => other,
        })
    }

    /// Asks whether a client that sends no password is let in.
    async fn ask_without_password(&self, node: &Rc<Node>, account: &Account) -> Answer {
        let mut idle = self.take_anonymous(node);
        loop {
            let (link, is_let_in) = match idle.take() {
                Some(idle) => (idle.link, Some(idle.is_let_in)),
                None => (Link::open(node, Opening::bare(Purpose::AuthCheck)), None),
            };
            let mut batch = if is_let_in == Some(true) { self.reset_command() } else { Batch::default() };
            let (resets, is_named) = (batch.frames, is_let_in == Some(false));
            batch = batch.and(&[b"PING"]);
            let frames = link.call(&if is_named { batch } else { batch.and(&naming(false)) }).await?;
            let mut frames = Frames(&frames);
            if !reply::is_error(frames.take_frames(resets)) {
                let answer = frames.take_frames(1);
                let is_let_in = !reply::has_code(answer, "NOAUTH");
                if is_let_in {
                    account.rights.review(&self.features.get(), &link).await;
                }
                if link.is_current() {
                    self.anonymous.borrow_mut().push(AnonymousLink {
                        link,
                        is_let_in,
                        last_used: Instant::now(),
                    });
                }
                return Ok(answer.into());
            }
        }
    }

    /// A command that has Redis judge a connection afresh, by its current rules for the default user.
    fn reset_command(&self) -> Batch {
        if !self.features.lacks(Feature::Reset) {
            return Batch::of(&[b"RESET"]);
        }
        // A random password is accepted only if the user needs none.
        Batch::of(&[b"AUTH", b"default", hex::encode(rand::random::<[u8; 16]>()).as_bytes()])
    }
}

/// Asks on one of the account's own connections, which stays logged in whatever the answer.
async fn ask_with_password(
    features: &KnownFeatures,
    node: &Rc<Node>,
    account: &Account,
    credentials: &Credentials,
) -> Answer {
    let (pool, question) = (account.pool(node), Batch::of(&credentials.auth_command()));
    let connection = pool.take_even_the_reserve(Mode::default());
    let is_new = connection.is_none();
    let link =
        Link::open(node, Opening { pool: Some(pool), connection, ..Opening::bare(Purpose::AuthCheck) });
    link.mark_dirty();
    let frames = link.call(&if is_new { question.and(&naming(false)) } else { question }).await?;
    let answer = Frames(&frames).take_frames(1);
    if !reply::is_error(answer) {
        account.rights.review(&features.get(), &link).await;
    }
    link.pipe.is_reusable.set(!is_new || !reply::is_error(answer));
    Ok(answer.into())
}
