//! Lets Redis judge every new client, without opening a connection for each.
//!
//! Redis 8 gives no reply at all to a wrong password that is pipelined behind another command. So a
//! link serves one check at a time, and `AUTH` comes first in it.

use std::{
    cell::RefCell,
    iter,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{sync::Semaphore, time::timeout};

use super::{
    Account, Batch, Failure, Feature, Link, Node, Upstream,
    connect::naming,
    link::{Opening, Purpose},
    pool::Mode,
};
use crate::{
    config::Credentials,
    resp::{
        Request,
        reply::{self, Frames},
    },
};

const AT_ONCE: usize = 128;
const AT_ONCE_PER_ACCOUNT: usize = 8;
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(10);

type Answer = Result<Vec<u8>, Failure>;

pub struct AuthChecks(Semaphore);

impl Default for AuthChecks {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

/// One answer does for every client of an account that had arrived when it was asked for.
pub struct SharedCheck {
    turns: Semaphore,
    latest: RefCell<Option<(Instant, Answer)>>,
}

impl Default for SharedCheck {
    fn default() -> Self {
        Self { turns: Semaphore::new(AT_ONCE_PER_ACCOUNT), latest: RefCell::default() }
    }
}

impl SharedCheck {
    async fn answer(&self, ask: impl Future<Output = Answer>) -> Answer {
        let arrived = Instant::now();
        let _turn = self.turns.acquire().await;
        if let Some((_, answer)) = self.latest.borrow().as_ref().filter(|(asked, _)| *asked > arrived) {
            return answer.clone();
        }
        let (asked, answer) = (Instant::now(), ask.await);
        self.latest.replace(Some((asked, answer.clone())));
        answer
    }
}

pub struct AnonymousLink {
    link: Rc<Link>,
    /// Redis asked it for no password, and would not if it had one now.
    is_let_in: bool,
    last_used: Instant,
}

impl AnonymousLink {
    pub fn has_idled(&self, now: Instant) -> bool {
        now >= self.last_used + IDLE
    }
}

impl Upstream {
    /// Whether a new connection may use this account. If not, Redis's reply.
    pub async fn check_account(self: &Rc<Self>, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        let ask = self.check(async |node| match &account.credentials {
            Some(credentials) => ask_with_password(self, node, account, credentials).await,
            None => self.ask_with_none(node, account).await,
        });
        let answer = match account.check.answer(ask).await {
            Ok(answer) => answer,
            Err(failure) => {
                Box::pin(self.examine_for(None)).await;
                return Err(failure);
            }
        };
        // Redis looks for a password before any other reason to refuse a PING.
        if reply::has_code(&answer, "NOAUTH") || account.credentials.is_some() && reply::is_error(&answer) {
            account.note_refused();
            return Ok(Err(answer));
        }
        account.note_accepted(Instant::now());
        self.control.offer_credentials(account.credentials.as_ref());
        self.learn_features(account.credentials.as_ref()).await;
        Ok(Ok(()))
    }

    /// What Redis replies to this as the first command of a new connection.
    pub async fn check_auth(self: &Rc<Self>, request: &Request) -> Answer {
        self.check(async |node| {
            Link::open(node, Opening::bare(Purpose::AuthCheck)).call(&request.into()).await
        })
        .await
    }

    async fn check(self: &Rc<Self>, ask: impl AsyncFn(&Rc<Node>) -> Answer) -> Answer {
        let _turn = self.auth_checks.0.acquire().await;
        // The second try finds another server, or replaces a connection that died idle.
        let mut answer = Err(Failure::not_sent("no primary is known"));
        for _ in 0..2 {
            let node = self.reachable_node(None).await?;
            // One silent node of a Cluster must not keep new clients from the others.
            let has_alternative = self.breaker.get().is_none()
                && self.routes().primaries.iter().any(|other| !Rc::ptr_eq(other, &node) && !other.is_down());
            let patience = if has_alternative { CHECK_TIMEOUT } else { Duration::MAX };
            answer = timeout(patience, ask(&node)).await.unwrap_or_else(|_| {
                node.mark_down("it does not answer");
                Err(Failure::not_sent(format_args!("{} does not answer", node.address)))
            });
            if let Ok(frame) = &answer {
                // Its health watcher would find this out only at its next tick.
                if node.canary.borrow().is_none() && !Node::is_outage_reply(frame) {
                    node.mark_up();
                }
                break;
            }
            node.auth_links.take();
        }
        // Whatever became of the check, the client's own command has not been sent.
        answer.map_err(|failure| match failure {
            Failure::MaybeApplied(reason) => Failure::NotSent(reason),
            other => other,
        })
    }

    async fn ask_with_none(&self, node: &Rc<Node>, account: &Account) -> Answer {
        let mut idle = iter::from_fn(|| node.auth_links.borrow_mut().pop()).find(|it| it.link.is_open());
        loop {
            let (link, is_let_in) = match idle.take() {
                Some(idle) => (idle.link, Some(idle.is_let_in)),
                None => (Link::open(node, Opening::bare(Purpose::AuthCheck)), None),
            };
            let mut batch = if is_let_in == Some(true) { self.renewal() } else { Batch::default() };
            let (renewals, is_named) = (batch.frames, is_let_in == Some(false));
            batch = batch.and(&[b"PING"]);
            let frames = link.call(&if is_named { batch } else { batch.and(&naming(false)) }).await?;
            let mut frames = Frames(&frames);
            if !reply::is_error(frames.take_frames(renewals)) {
                let answer = frames.take_frames(1);
                let is_let_in = !reply::has_code(answer, "NOAUTH");
                if is_let_in {
                    account.rights.review(self, &link).await;
                }
                if link.0.is_current() {
                    node.auth_links.borrow_mut().push(AnonymousLink {
                        link,
                        is_let_in,
                        last_used: Instant::now(),
                    });
                }
                return Ok(answer.into());
            }
        }
    }

    /// Applies today's rules for the default user to a connection that was let in earlier, or fails.
    fn renewal(&self) -> Batch {
        if !self.lacks(Feature::Reset) {
            return Batch::of(&[b"RESET"]);
        }
        // Only a user who needs no password is let in with any.
        Batch::of(&[b"AUTH", b"default", hex::encode(rand::random::<[u8; 16]>()).as_bytes()])
    }
}

/// On one of the account's own connections, which stays logged in whatever the answer.
async fn ask_with_password(
    upstream: &Upstream,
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
        account.rights.review(upstream, &link).await;
    }
    link.0.is_reusable.set(!is_new || !reply::is_error(answer));
    Ok(answer.into())
}
