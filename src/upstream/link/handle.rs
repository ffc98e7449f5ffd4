//! The handle through which the rest of the sidecar sends commands on one connection.

use std::{
    cell::Cell,
    future::poll_fn,
    rc::Rc,
    task::{Poll, Waker},
    time::Instant,
};

use super::{
    batch::Batch,
    failure::Failure,
    node::Node,
    pipe::{Awaited, Opening, Pipe, Recipient},
    pump,
};
use crate::resp::Output;

/// Once dropped, a shared link finishes what is in flight, and a dedicated one abandons it.
pub struct Link {
    pub(in crate::upstream) pipe: Rc<Pipe>,
    node: Rc<Node>,
}

impl Link {
    pub(in crate::upstream) fn open(node: &Rc<Node>, mut opening: Opening) -> Rc<Self> {
        let pipe = Rc::new(Pipe::new(node.address.clone(), node.generation.get(), &mut opening));
        node.enrol(&pipe);
        tokio::task::spawn_local(pump::run(node.clone(), pipe.clone(), opening));
        Rc::new(Self { pipe, node: node.clone() })
    }

    pub fn node(&self) -> &Rc<Node> {
        &self.node
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.pipe.failure.get().is_none()
    }

    pub(in crate::upstream) fn is_current(&self) -> bool {
        self.node.is_current(&self.pipe)
    }

    pub fn is_connecting(&self) -> bool {
        self.is_open() && !self.pipe.is_connected.get()
    }

    pub fn failure(&self) -> Option<Failure> {
        self.pipe.failure.get().cloned()
    }

    /// Whether Redis owes this link a reply and has been silent, perhaps because it is paused.
    #[inline]
    pub fn is_stalled(&self, now: Instant) -> bool {
        self.pipe.is_stalled(now)
    }

    #[inline]
    pub(in crate::upstream) fn is_clogged(&self) -> bool {
        self.pipe.clogged_since.get().is_some()
    }

    /// Keeps the connection from going back to the pool, because a client has changed its state.
    pub fn mark_dirty(&self) {
        self.pipe.is_reusable.set(false);
    }

    /// Ends the link at once. Every command that has no reply yet fails.
    pub fn close(&self, reason: &str) {
        self.pipe.close(reason);
    }

    /// Goes on reading, now that the listener has room again.
    pub fn resume(&self) {
        self.pipe.wake();
    }

    /// Queues the commands that `write` appends, and whose number it returns. The link must be open.
    #[inline(always)]
    pub fn send(
        &self,
        recipient: Option<Rc<dyn Recipient>>,
        tag: u64,
        now: Instant,
        write: impl FnOnce(&mut Output) -> u32,
    ) {
        let pipe = &self.pipe;
        let frames = write(&mut pipe.out.borrow_mut());
        if frames > 0 {
            pipe.awaited.borrow_mut().push_back(Awaited { recipient, tag, frames });
            pipe.silent_since.set(pipe.silent_since.get().or(Some(now)));
        }
        pipe.wake();
    }

    /// Sends a batch whose replies, if it has any, nobody needs.
    pub fn post(&self, batch: &Batch) {
        self.send_batch(None, batch);
    }

    pub(in crate::upstream) fn send_batch(&self, recipient: Option<Rc<dyn Recipient>>, batch: &Batch) {
        if self.is_open() {
            self.send(recipient, 0, Instant::now(), |out| {
                out.extend_from_slice(&batch.bytes);
                batch.frames
            });
        }
    }

    /// Sends the batch at once, however late the result is awaited.
    pub fn call(&self, batch: &Batch) -> impl Future<Output = Result<Vec<u8>, Failure>> + use<> {
        let oneshot = Rc::new(Oneshot::default());
        if !self.is_open() {
            oneshot.reply.set(Some(Err(Failure::not_sent("the connection has closed"))));
        }
        self.send_batch(Some(oneshot.clone()), batch);
        poll_fn(move |cx| {
            oneshot.waker.set(Some(cx.waker().clone()));
            oneshot.reply.take().map_or(Poll::Pending, Poll::Ready)
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.pipe.release();
    }
}

#[derive(Default)]
struct Oneshot {
    reply: Cell<Option<Result<Vec<u8>, Failure>>>,
    waker: Cell<Option<Waker>>,
}

impl Recipient for Oneshot {
    fn receive(self: Rc<Self>, _: u64, frames: Result<&[u8], &Failure>, _: Instant) {
        self.reply.set(Some(frames.map(<[u8]>::to_vec).map_err(Failure::clone)));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
