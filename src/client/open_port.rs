//! A Redis that is down refuses connections, but the sidecar's port stays open, for operators and probes.
//! Two libraries take an accepted connection for a working one, and this keeps that from harming them.

use std::{
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use memchr::memmem;
use tokio::time::{Sleep, sleep};

use super::{connection::Client, features};
use crate::command::Command;

const LINGER: Duration = Duration::from_millis(1);
const LONGEST_SILENCE: Duration = Duration::from_millis(200);
/// A handshake waits this long for Redis, which covers a restart and most failovers.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);
const HANDSHAKE_BYTES: usize = 4096;
const LOOK_AGAIN: Duration = Duration::from_millis(25);

fn would_be_refused(client: &Client) -> bool {
    !features::are_outages_hidden(client.upstream())
        && client.upstream().node_for(None).is_some_and(|it| it.is_down())
}

/// Runs a client's task. If phpredis finds its connection closed between sending a command and reading, it
/// reconnects and waits for the reply there until it times out. So a hang-up comes a moment late, when
/// phpredis is already reading, and a connection that opens in an outage and says nothing is closed.
pub fn serve(
    client: Rc<Client>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<()>,
) -> impl Future<Output = ()> {
    if would_be_refused(&client) {
        let client = Rc::downgrade(&client);
        tokio::task::spawn_local(async move {
            sleep(LONGEST_SILENCE).await;
            client.upgrade().filter(|it| it.caller.received.get() == 0).inspect(|it| it.close());
        });
    }
    let mut linger: Option<Pin<Box<Sleep>>> = None;
    poll_fn(move |cx| {
        if linger.is_none() {
            ready!(poll(cx));
            if !client.replies.borrow().is_cut_off(u64::MAX) {
                return Poll::Ready(());
            }
        }
        linger.get_or_insert_with(|| Box::pin(sleep(LINGER))).as_mut().poll(cx)
    })
}

/// node-redis queues commands while it is disconnected. Once a connection opens, it sends them all behind
/// its handshake, and fails them if that connection closes. So its handshake waits for Redis instead.
#[cold]
pub fn must_wait_for_redis(client: &Client, first: &Command, rest: &[u8]) -> bool {
    let names_it =
        |bytes: &[u8]| memmem::find(&bytes[..bytes.len().min(HANDSHAKE_BYTES)], b"\r\nnode-redis").is_some();
    would_be_refused(client) && (names_it(first.request.bytes()) || names_it(rest))
}

pub async fn wait_for_redis(client: &Client) {
    let deadline = Instant::now() + LONGEST_HANDSHAKE;
    while would_be_refused(client) && !client.caller.has_left.get() && Instant::now() < deadline {
        sleep(LOOK_AGAIN).await;
    }
}
