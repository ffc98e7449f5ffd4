//! Lets Redis judge every new client, without opening a connection for each.

use std::{
    iter,
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join;
use tokio::{sync::Semaphore, time::timeout};

use super::{Account, Batch, Failure, Link, Upstream, link::Opening};
use crate::{
    config::Credentials,
    resp::{Request, reply},
};

/// The most connections that are kept for this.
const AT_ONCE: usize = 8;
/// Redis drops a connection that is not logged in for a longer command.
const LONGEST: (usize, usize) = (10, 16 << 10);
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AuthChecks(Semaphore);

impl Default for AuthChecks {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

impl Upstream {
    /// Whether a new connection may use this account. If not, Redis's reply.
    pub async fn check_account(self: &Rc<Self>, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        let question = account.credentials.as_ref().map_or(vec![&b"PING"[..]], Credentials::auth_command);
        let answer = match self.check_auth(&Request::new(question[0], &question[1..])).await {
            Ok(answer) => answer,
            Err(failure) => {
                self.examine_for(None).await;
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
    pub async fn check_auth(self: &Rc<Self>, request: &Request) -> Result<Vec<u8>, Failure> {
        let _turn = self.auth_checks.0.acquire().await;
        // The second try finds another server, or replaces a connection that died idle.
        match self.check_auth_once(request).await {
            Err(_) => self.check_auth_once(request).await,
            answer => answer,
        }
    }

    async fn check_auth_once(self: &Rc<Self>, request: &Request) -> Result<Vec<u8>, Failure> {
        let node = self.reachable_node(None).await?;
        let is_long = request.arity() > LONGEST.0 || request.bytes().len() > LONGEST.1;
        let idle = || iter::from_fn(|| node.auth_links.borrow_mut().pop()).find(|link| link.is_open());
        let link = (!is_long).then(idle).flatten().unwrap_or_else(|| Link::open(&node, Opening::default()));
        // One silent node of a Cluster must not keep new clients from the others.
        let has_alternative = self.breaker.get().is_none()
            && self.routes().primaries.iter().any(|other| !Rc::ptr_eq(other, &node) && !other.is_down());
        let outcome = timeout(
            if has_alternative { CHECK_TIMEOUT } else { Duration::MAX },
            ask_as_new_client(&link, request),
        );
        let outcome = outcome.await.unwrap_or_else(|_| {
            node.mark_down("it does not answer");
            link.0.close("it does not answer");
            Err(Failure::not_sent(format_args!("{} does not answer", node.address)))
        });
        let (answer, is_reusable) = outcome.inspect_err(|_| drop(node.auth_links.take()))?;
        if is_reusable && !is_long {
            node.auth_links.borrow_mut().push(link);
        }
        Ok(answer)
    }
}

/// Also says whether the link will do for the next caller.
///
/// Redis 8 gives no reply at all to a wrong password that is pipelined behind another
/// command. So a link serves one caller at a time, and anything that may log in is sent alone.
async fn ask_as_new_client(link: &Link, request: &Request) -> Result<(Vec<u8>, bool), Failure> {
    if request.arg_is(0, "auth") {
        return Ok((link.call(&request.into()).await?, true));
    }
    // RESET drops the last caller's login, and applies today's rules for the default user.
    let reset = link.call(&Batch::of(&[b"RESET"]));
    let (reset, answer) = if request.arg_is(0, "ping") {
        join(reset, link.call(&request.into())).await
    } else {
        (reset.await, link.call(&request.into()).await)
    };
    Ok((answer?, reset? == b"+RESET\r\n"))
}
