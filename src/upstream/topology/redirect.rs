//! Follows a Cluster's `MOVED`, `ASK` and `TRYAGAIN`.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use rand::seq::IteratorRandom;

use super::{discovery::Discovery, routes::Router};
use crate::{
    config::Address,
    protect::own_keys,
    resp::{
        Limits, Request, RequestScanner,
        reply::{self, Frames},
    },
    upstream::{
        control::is_unnamed,
        link::{Batch, Failure, Link, Node},
    },
};

/// A command whose keys are split between two servers has to wait for its slot to finish moving.
const REDIRECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// A command whose reply took this long was blocked in Redis, so that time does not count towards the timeout.
const BLOCKED: Duration = Duration::from_secs(1);
/// These errors are matched in full, since a script may use the same code for an error of its own.
const TRY_AGAIN: [&str; 2] =
    ["TRYAGAIN Multiple keys request during rehashing of slot", "TRYAGAIN Slot is being trimmed"];
const UNNAMED: &str =
    "the Cluster redirects to a node that it does not name; set its cluster-announce-hostname";

pub enum Redirect<'a> {
    Moved(u16, &'a str),
    Ask(&'a str),
    TryAgain,
}

impl<'a> Redirect<'a> {
    /// Finds a redirect in the `decisive` frame or, if there is none, in any frame.
    pub fn find(frames: &'a [u8], decisive: Option<u32>) -> Option<Self> {
        match decisive {
            Some(position) => Frames(frames).nth(position as usize).and_then(Self::parse),
            None => Frames(frames).find_map(Self::parse),
        }
    }

    fn parse(frame: &'a [u8]) -> Option<Self> {
        let error = str::from_utf8(reply::error(frame)?).ok()?;
        let mut words = error.split(' ');
        match (words.next()?, words.next()?.parse(), words.next()?) {
            ("MOVED", Ok(slot), to) if to.contains(':') => Some(Self::Moved(slot, to)),
            ("ASK", Ok(_), to) if to.contains(':') => Some(Self::Ask(to)),
            _ => TRY_AGAIN.contains(&error).then_some(Self::TryAgain),
        }
    }
}

pub struct Redirects {
    pub router: Rc<Router>,
    pub discovery: Rc<Discovery>,
}

impl Redirects {
    /// Sends a batch wherever the Cluster directs it, and returns its replies and the link that they came on.
    pub async fn follow(
        &self,
        key: Option<&[u8]>,
        batch: &Batch,
        link_to: impl Fn(&Rc<Node>) -> Rc<Link>,
    ) -> Result<(Vec<u8>, Rc<Link>), Failure> {
        let (mut asked, mut moved, mut first_redirect) = (None, None, None);
        for hop in 0.. {
            let link = link_to(&match asked.clone().or(moved.take()) {
                Some(node) => node,
                None => self.discovery.reachable_node(key).await?,
            });
            let sent = Instant::now();
            let outcome =
                if asked.take().is_some() { call_asking(&link, batch).await } else { link.call(batch).await };
            let frames = match outcome {
                Err(failure) if hop == 0 && self.can_try_elsewhere(key, &failure) => continue,
                outcome => outcome?,
            };
            let Some(redirect) =
                self.router.is_cluster().then(|| Redirect::find(&frames, batch.decisive)).flatten()
            else {
                return Ok((frames, link));
            };
            if !self.is_genuine(&redirect, key, batch, &link).await? {
                return Ok((frames, link));
            }
            first_redirect.take_if(|_| sent.elapsed() > BLOCKED && !has_script(batch));
            if first_redirect.get_or_insert_with(Instant::now).elapsed() > REDIRECT_TIMEOUT {
                break;
            }
            if let Redirect::Moved(_, to) | Redirect::Ask(to) = redirect
                && is_unnamed(to)
            {
                self.discovery.discover().await?;
                self.endpoint(link.node(), to).ok_or_else(|| Failure::not_sent(UNNAMED))?;
            }
            // With no key, as in `CLUSTERSCAN`, the routes could not lead to the slot's owner.
            if let (None, Redirect::Moved(_, to)) = (key, &redirect) {
                moved = self.endpoint(link.node(), to).map(|to| self.router.node_at(&to));
            }
            asked = self.apply(redirect, link.node());
            if hop > 1 {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        Err(Failure::not_sent("the Cluster keeps redirecting this command"))
    }

    /// Any primary of a Cluster will do for a command with no key.
    pub fn can_try_elsewhere(&self, key: Option<&[u8]>, failure: &Failure) -> bool {
        key.is_none() && self.router.is_cluster() && matches!(failure, Failure::NotSent(_))
    }

    /// Whether a redirect comes from the Cluster itself. A script can return any error, and a forged redirect
    /// would have every client's password sent to a server of the script's choosing.
    async fn is_genuine(
        &self,
        redirect: &Redirect<'_>,
        key: Option<&[u8]>,
        batch: &Batch,
        link: &Link,
    ) -> Result<bool, Failure> {
        let (Redirect::Moved(_, to) | Redirect::Ask(to)) = *redirect else { return Ok(true) };
        let address = self.endpoint(link.node(), to);
        let is_known =
            || self.router.nodes.borrow().iter().any(|node| Some(&node.address) == address.as_ref());
        if is_known() || !has_script(batch) {
            return Ok(true);
        }
        let Some(key) = key else { return Ok(false) };
        // Only a key that is absent is sure to be redirected while its slot is moving.
        let answer = link.call(&Batch::of(&[b"EXISTS", &own_keys::unused_name(key)])).await?;
        Ok(match Redirect::parse(&answer) {
            Some(Redirect::Moved(_, confirmed) | Redirect::Ask(confirmed)) => confirmed == to,
            _ => reply::is_error(&answer) && self.discovery.discover().await.is_ok() && is_known(),
        })
    }

    /// Returns the address that a redirect names. If it leaves out the host, the node is guessed from its
    /// port, and a wrong guess only brings another redirect.
    fn endpoint(&self, from: &Node, to: &str) -> Option<Address> {
        let named = from.address.redirected_to(to)?;
        let (true, Address::Tcp { port: wanted, .. }) = (is_unnamed(to), &named) else { return Some(named) };
        let fits =
            |it: &Address| *it != from.address && matches!(it, Address::Tcp { port, .. } if port == wanted);
        let (routes, neighbour) = (self.router.routes(), from.address.neighbour("", *wanted));
        let known = routes.primaries.iter().map(|node| node.address.clone()).filter(fits);
        known.choose(&mut rand::rng()).or(Some(neighbour).filter(fits))
    }

    /// Updates the routes after a `MOVED`. After an `ASK`, returns the server to try for this one command.
    pub fn apply(&self, redirect: Redirect<'_>, from: &Node) -> Option<Rc<Node>> {
        match redirect {
            Redirect::Moved(slot, to) => self.router.note_moved(slot, &self.endpoint(from, to)?),
            Redirect::Ask(to) => return Some(self.router.wanted_node(&self.endpoint(from, to)?)),
            Redirect::TryAgain => {}
        }
        None
    }
}

fn requests(batch: &Batch) -> impl Iterator<Item = Request> {
    let (mut input, mut scanner) = (BytesMut::from(&batch.bytes[..]), RequestScanner::default());
    std::iter::from_fn(move || scanner.next(&mut input, Limits::AfterAuth).ok()?)
}

fn has_script(batch: &Batch) -> bool {
    let mut names = requests(batch).map(|request| request.arg(0).to_ascii_lowercase());
    names.any(|name| name.starts_with(b"eval") || name.starts_with(b"fcall"))
}

/// Sends the batch with an `ASKING` before each command or transaction, and leaves out the replies to those.
async fn call_asking(link: &Link, batch: &Batch) -> Result<Vec<u8>, Failure> {
    let (mut asking, mut is_wanted, mut in_transaction) = (Batch::default(), Vec::new(), false);
    for request in requests(batch) {
        if !in_transaction {
            asking = asking.and(&[b"ASKING"]);
            is_wanted.push(false);
        }
        in_transaction = request.arg_is(0, "multi") || in_transaction && !request.arg_is(0, "exec");
        asking = asking.then(&request);
        is_wanted.push(true);
    }
    let frames = link.call(&asking).await?;
    Ok(Frames(&frames)
        .zip(is_wanted)
        .filter_map(|(frame, is_wanted)| is_wanted.then_some(frame))
        .collect::<Vec<_>>()
        .concat())
}
