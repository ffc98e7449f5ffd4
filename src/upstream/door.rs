//! Lets Redis judge every new client, without opening a connection for each.

use std::{rc::Rc, time::Instant};

use tokio::sync::Semaphore;

use super::{Account, Batch, Failure, Link, Upstream, link::Opening};
use crate::{
    config::Credentials,
    resp::{
        Request,
        reply::{self, Frames},
    },
};

/// Redis drops a connection that is not logged in once a kilobyte of replies piles up.
const AT_ONCE: usize = 8;
/// It also drops one for a long command.
const LONGEST: (usize, usize) = (10, 16 << 10);

pub struct Door(Semaphore);

impl Default for Door {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

impl Upstream {
    /// Whether a new connection may use this account. If not, Redis's reply.
    pub async fn check_account(self: &Rc<Self>, account: &Account) -> Result<Result<(), Vec<u8>>, Failure> {
        let question = account.credentials.as_ref().map_or(vec![&b"PING"[..]], Credentials::auth_command);
        let answer = match self.knock(&Request::new(question[0], &question[1..])).await {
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
        self.chores.offer_stand_in(account.credentials.as_ref());
        Ok(Ok(()))
    }

    /// What Redis replies to this as the first command of a new connection.
    pub async fn knock(self: &Rc<Self>, request: &Request) -> Result<Vec<u8>, Failure> {
        let _turn = self.door.0.acquire().await;
        // The second try finds another server, or replaces a connection that died idle.
        match self.knock_once(request).await {
            Err(_) => self.knock_once(request).await,
            answer => answer,
        }
    }

    async fn knock_once(self: &Rc<Self>, request: &Request) -> Result<Vec<u8>, Failure> {
        let node = self.reachable_node(None).await?;
        let link = if request.arity() > LONGEST.0 || request.bytes().len() > LONGEST.1 {
            Link::open(&node, Opening::default())
        } else {
            let link = node.doorman.take().filter(|link| link.is_open());
            node.doorman
                .borrow_mut()
                .insert(link.unwrap_or_else(|| Link::open(&node, Opening::default())))
                .clone()
        };
        // RESET drops the last caller's login, and applies today's rules for the default user.
        let frames = link.call(&Batch::of(&[b"RESET"]).then(request)).await?;
        let mut frames = Frames(&frames);
        if frames.next() != Some(b"+RESET\r\n") {
            node.doorman.take();
        }
        Ok(frames.0.into())
    }
}
