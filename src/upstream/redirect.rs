//! Follows a Cluster's `MOVED`, `ASK` and `TRYAGAIN`.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::BytesMut;

use super::{Batch, Failure, Link, Node, Upstream};
use crate::resp::{
    Limits, RequestScanner,
    reply::{self, Frames},
};

/// A command whose keys are split between two servers has to wait for its slot to finish moving.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(5);

pub fn slot_of(key: &[u8]) -> u16 {
    redis_protocol::redis_keyslot(key)
}

pub enum Redirect<'a> {
    Moved(u16, &'a str),
    Ask(&'a str),
    TryAgain,
}

impl<'a> Redirect<'a> {
    /// Looks at the `decisive` frame, or else at all of them.
    pub fn find(frames: &'a [u8], decisive: Option<u32>) -> Option<Self> {
        match decisive {
            Some(position) => Frames(frames).nth(position as usize).and_then(Self::parse),
            None => Frames(frames).find_map(Self::parse),
        }
    }

    fn parse(frame: &'a [u8]) -> Option<Self> {
        let mut words = str::from_utf8(reply::error(frame)?).ok()?.split(' ');
        match (words.next()?, words.next()?.parse(), words.next()?) {
            ("MOVED", Ok(slot), to) => Some(Self::Moved(slot, to)),
            ("ASK", Ok(_), to) => Some(Self::Ask(to)),
            ("TRYAGAIN", ..) => Some(Self::TryAgain),
            _ => None,
        }
    }
}

impl Upstream {
    /// The batch's replies, and the link that they came on.
    pub(super) async fn follow(
        self: &Rc<Self>,
        key: Option<&[u8]>,
        batch: &Batch,
        link_to: impl Fn(&Rc<Node>) -> Rc<Link>,
    ) -> Result<(Vec<u8>, Rc<Link>), Failure> {
        let (mut asked, mut first_redirect) = (None, None);
        for hop in 0.. {
            let link = link_to(&match &asked {
                Some(node) => Rc::clone(node),
                None => self.reachable_node(key).await?,
            });
            let frames = if asked.take().is_some() {
                call_asking(&link, batch).await?
            } else {
                link.call(batch).await?
            };
            let Some(redirect) = self.is_cluster().then(|| Redirect::find(&frames, batch.decisive)).flatten()
            else {
                return Ok((frames, link));
            };
            if first_redirect.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                break;
            }
            asked = self.heed(redirect, link.node());
            if hop > 1 {
                tokio::time::sleep(PAUSE).await;
            }
        }
        Err(Failure::not_sent("the Cluster keeps redirecting this command"))
    }

    /// Updates the routes, and gives the server to try just once, if any.
    pub fn heed(self: &Rc<Self>, redirect: Redirect<'_>, from: &Node) -> Option<Rc<Node>> {
        match redirect {
            Redirect::Moved(slot, to) => drop(self.note_moved(slot, &from.address.redirected_to(to)?)),
            Redirect::Ask(to) => {
                let node = self.node_at(&from.address.redirected_to(to)?);
                node.last_asked.set(Some(Instant::now()));
                return Some(node);
            }
            Redirect::TryAgain => {}
        }
        None
    }
}

/// `ASKING` covers one command, or one transaction.
async fn call_asking(link: &Link, batch: &Batch) -> Result<Vec<u8>, Failure> {
    let (mut input, mut scanner) = (BytesMut::from(&batch.bytes[..]), RequestScanner::default());
    let (mut asking, mut is_wanted, mut in_transaction) = (Batch::default(), Vec::new(), false);
    while let Ok(Some(request)) = scanner.next(&mut input, Limits::AfterAuth) {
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
