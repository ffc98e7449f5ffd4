//! A fast path for what most traffic is: a `GET` that hits, and a `SET` that nothing waits for.
//!
//! While such a command is in flight only its bytes are kept. If its reply is anything but the
//! usual one, it is parsed again and takes the same path as any other.

use std::{ops::Range, rc::Rc, time::Instant};

use bytes::{Bytes, BytesMut};

use super::{Client, dispatch::LARGEST_SHARED, replies::Pending};
use crate::{
    cache::{Plan, RuleState, TxState},
    command::Command,
    protect::lease::Origin,
    resp::{Request, plain_get, reply},
};

pub struct FastCommand {
    request: Bytes,
    kind: Kind,
    batch: u64,
    offset: u64,
    sent: Instant,
}

enum Kind {
    Get { key: Range<u32> },
    Set { jittered_under: Option<Rc<RuleState>> },
}

impl FastCommand {
    #[inline(always)]
    pub fn of_set(command: Command, plan: Plan, origin: Origin, sent: Instant) -> Self {
        let kind = Kind::Set { jittered_under: plan.jittered_under };
        Self { request: command.request.into_bytes(), kind, batch: origin.batch, offset: origin.offset, sent }
    }

    #[inline]
    pub fn is_get(&self) -> bool {
        matches!(self.kind, Kind::Get { .. })
    }

    pub fn in_full(self, connection: u64, seq: u64) -> Option<Box<Pending>> {
        let Self { request, kind, batch, offset, sent } = self;
        let (command, mut plan) = (Command::new(Request::short(request)?), Plan::default());
        if let Kind::Set { jittered_under } = kind {
            plan.jittered_under = jittered_under;
        }
        let origin = Origin { connection, batch, offset, seq };
        Some(Box::new(Pending { command, plan, origin, tx_state: TxState::Alone, sent }))
    }
}

impl Client {
    /// Sends the `GET`s at the front of `input`, and says whether there were any.
    #[inline(always)]
    pub(super) fn send_gets(self: &Rc<Self>, input: &mut BytesMut, batch: u64, now: Instant) -> bool {
        let next_get = |input: &[u8]| plain_get(input).filter(|key| key.end < LARGEST_SHARED);
        let Some(mut key) = next_get(input).filter(|_| self.gets_need_no_thought()) else { return false };
        let Some(link) = self.choose_link(None, false, now) else { return false };
        let (mut replies, mut order) = (self.replies.borrow_mut(), self.order.borrow_mut());
        loop {
            let offset = self.caller.received.get() - input.len() as u64;
            let request = input.split_to(key.end + 2).freeze();
            link.send(Some(self.clone()), replies.next_seq(), now, |out| {
                out.extend_from_slice(&request);
                1
            });
            let fast = FastCommand {
                request,
                kind: Kind::Get { key: key.start as u32..key.end as u32 },
                batch,
                offset,
                sent: now,
            };
            replies.open_fast(fast, self.take_muting(), &self.service.spares);
            order.unanswered_reads += 1;
            self.upstream().counters.commands.add_one();
            match next_get(input).filter(|_| replies.has_room()) {
                Some(next) => key = next,
                None => return true,
            }
        }
    }

    /// A transaction, a watch and a subscription all come with a dedicated connection.
    #[inline(always)]
    fn gets_need_no_thought(&self) -> bool {
        self.is_admitted.get()
            && !self.session().is_dedicated()
            && !self.order.borrow().has_tentative()
            && !self.upstream().is_cluster()
            && !self.cache().has_local_tier()
            && !self.cache().has_any_outdated()
    }

    /// False if the reply has to take the long way.
    #[inline(always)]
    pub(super) fn answer_fast(&self, seq: u64, frame: &[u8], now: Instant) -> bool {
        let cache = self.cache();
        let answer = |fast: &FastCommand, out: &mut Vec<u8>| match &fast.kind {
            Kind::Get { key } => {
                let (key, context) = (
                    &fast.request[key.start as usize..key.end as usize],
                    self.caller.context(TxState::Alone, now),
                );
                let is_answered = !reply::is_error(frame) && cache.open_one(key, frame, &context, out);
                self.order.borrow_mut().unanswered_reads -= usize::from(is_answered);
                is_answered
            }
            Kind::Set { jittered_under } if frame == reply::OK && !cache.follows_writes() => {
                jittered_under.as_ref().inspect(|rule| rule.counters.ttls_jittered.add_one());
                out.extend_from_slice(reply::OK);
                true
            }
            Kind::Set { .. } => false,
        };
        let is_answered =
            !cache.is_sampling() && self.replies.borrow_mut().answer_first(seq, frame.len(), answer);
        if is_answered {
            self.note_accepted_credentials(now);
        }
        is_answered
    }
}
