//! Turns the replies to a plan into the one that plain Redis would have given.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{
    steps::{Form, Plan, Step},
    treatment::Treatment,
};
use crate::{
    cache::expiry::stamp::STAMPED,
    command::{Class, Command, Inspect},
    protect::envelope::{self, FOR_EVER_MS, Header, Stored, UnixMillis},
    resp::{
        self, encode,
        reply::{self, Frames},
    },
    upstream::Peek,
};

pub enum Folded<'a> {
    Reply(Cow<'a, [u8]>),
    /// An envelope may have failed the command, or may show in its reply.
    Retry(Treatment),
}

impl Folded<'_> {
    pub fn reply(&self) -> Option<&[u8]> {
        if let Self::Reply(reply) = self { Some(reply) } else { None }
    }
}

pub const UNREADABLE: &str = "ERR snowshed: this value was written by a later snowshed; upgrade this one";

pub fn cannot_unwrap(why: &[u8]) -> Vec<u8> {
    let why = String::from_utf8_lossy(reply::error(why).unwrap_or(why));
    encode::error_reply(format_args!(
        "ERR snowshed: this command needs the value out of its envelope, which takes a primary and a user who may run scripts: {why}"
    ))
}

/// The envelope that a peek saw, and as much of its value as was read.
pub fn envelope_in(peek: &[u8]) -> Option<Stored<'_>> {
    reply::bulk(peek).map(envelope::open).filter(|stored| !matches!(stored, Stored::Plain(_)))
}

/// The error that is given in place of a reply which could show an envelope.
pub fn withheld() -> Vec<u8> {
    cannot_unwrap(b"the value was in one when the command ran")
}

/// What the steps of a plan were answered.
#[derive(Default)]
struct Replies<'a> {
    own: &'a [u8],
    treatment: &'a [u8],
    peek: Option<Peek>,
    /// For each of the plan's keys, an envelope that it held just before or just after the command.
    seen: SmallVec<[Option<Stored<'a>>; 1]>,
}

impl<'a> Replies<'a> {
    /// Matches each step with its replies. Returns `None` if Redis discarded the plan's transaction.
    fn sort(plan: &Plan, frames: &'a [u8]) -> Option<Self> {
        let (mut replies, mut frames) = (Self { own: frames, ..Self::default() }, Frames(frames));
        for step in plan.steps.iter().filter(|_| plan.steps.len() > 1) {
            let part = frames.take_frames(step.frames(plan.keys.len()));
            match step {
                // For a user who may not open a transaction, the steps have run one by one.
                Step::Multi if part == reply::OK => frames = frames.last().and_then(reply::elements)?,
                Step::Peek(peek) => {
                    replies.peek = Some(*peek);
                    replies.seen.resize(plan.keys.len(), None);
                    for (seen, frame) in replies.seen.iter_mut().zip(Frames(part)) {
                        *seen = seen.or(envelope_in(frame));
                    }
                }
                Step::Treat(..) => replies.treatment = part,
                Step::Command(_) => replies.own = part,
                _ => {}
            }
        }
        Some(replies)
    }

    /// Whether the reply may be due to an envelope that the treatment would have removed.
    fn needs_retry(&self, command: &Command, treatment: Treatment, time: UnixMillis) -> bool {
        let Self { own, seen, .. } = self;
        match command.class {
            Class::Typed | Class::Hash(_) | Class::Blocking => reply::has_code(own, "WRONGTYPE"),
            Class::Numeric => reply::has_code(own, "WRONGTYPE") || reply::mentions(own, "value is not"),
            Class::Set(_) | Class::MSetNx => {
                (reply::is_nil(own) || own == b":0\r\n")
                    && seen.iter().flatten().any(|seen| treatment.would_change(*seen, time))
            }
            Class::GetRange if self.peek != Some(Peek::Header) => false,
            _ => {
                seen.iter().flatten().any(|seen| treatment.would_change(*seen, time))
                    && !reply::has_code(own, "NOPERM")
            }
        }
    }
}

/// Folds the replies to a plan. The values of a lookup come back as they are, still to be opened.
pub fn fold<'a>(
    plan: &Plan,
    command: &Command,
    frames: &'a [u8],
    time: UnixMillis,
    resp3: bool,
) -> Folded<'a> {
    let Some(replies) = Replies::sort(plan, frames) else {
        return Folded::Retry(plan.treatment().unwrap_or(Treatment::Unwrap).max(Treatment::Unwrap));
    };
    let (own, first) = (replies.own, replies.seen.first().copied().flatten());
    if reply::is_error(replies.treatment) && !command.writes {
        return Folded::Reply(cannot_unwrap(replies.treatment).into());
    }
    match (plan.form(), plan.retry) {
        (Form::Stamped(..), _) => return fold_stamped(plan, own),
        (_, Some(treatment)) if replies.needs_retry(command, treatment, time) => {
            return Folded::Retry(treatment);
        }
        (Form::Set(_) | Form::SetMany(_) | Form::Replaced(_), _) if matches!(own, reply::OK | b":1\r\n") => {
            count_jitter(plan)
        }
        _ => {}
    }
    let answer = match (command.class, first) {
        _ if reply::is_error(own) => None,
        (Class::Delete | Class::ExpireAt(_) | Class::Inspect(Inspect::Count), _) => {
            count_live(plan, command, &replies, time)
        }
        (Class::Inspect(_) | Class::GetRange, Some(Stored::Unreadable)) => {
            Some(encode::error_reply(UNREADABLE))
        }
        (Class::Inspect(what), Some(Stored::Wrapped(header, _))) => inspect(what, header, own, time, resp3),
        (Class::GetRange, Some(Stored::Wrapped(header, value))) => {
            Some(encode::bulk_reply(if header.has_expired(time) { b"" } else { slice(value, command) }))
        }
        (Class::Set(_) | Class::GetDel, _) => open_old_value(own, time, resp3),
        _ => None,
    };
    Folded::Reply(answer.map_or(own.into(), Cow::from))
}

fn fold_stamped<'a>(plan: &Plan, own: &'a [u8]) -> Folded<'a> {
    // Redis lacks the script or refuses it, or has an error for the command that it should give in its own words.
    if reply::is_error(own) {
        return Folded::Retry(Treatment::Unwrap);
    }
    if own != STAMPED {
        return Folded::Reply(own.into());
    } else if matches!(plan.form(), Form::Stamped(stamp, _) if stamp.wraps || stamp.timing.real_ms() != stamp.timing.asked_ms)
    {
        count_jitter(plan);
    }
    Folded::Reply(b":1\r\n".into())
}

#[inline]
pub fn count_jitter(plan: &Plan) {
    if let Some(rule) = &plan.rule {
        rule.counters.ttls_jittered.add_one();
    }
}

/// Takes the expired keys out of the count that Redis has given, if there are any.
fn count_live(plan: &Plan, command: &Command, replies: &Replies, time: UnixMillis) -> Option<Vec<u8>> {
    let has_expired =
        |seen: &Option<Stored>| matches!(seen, Some(Stored::Wrapped(header, _)) if header.has_expired(time));
    let mut expired: Vec<_> = plan
        .keys(command)
        .zip(&replies.seen)
        .filter(|(_, seen)| has_expired(seen))
        .map(|(key, _)| key)
        .collect();
    if command.class == Class::Delete {
        expired.sort_unstable();
        expired.dedup();
    }
    let count = reply::integer(replies.own).filter(|_| !expired.is_empty())?;
    Some(encode::integer_reply((count - expired.len() as i64).max(0)))
}

/// What Redis says of a key that it does not have.
pub fn as_if_absent(what: Inspect, resp3: bool) -> Vec<u8> {
    match what {
        Inspect::Type => b"+none\r\n".into(),
        Inspect::Storage => encode::nil(resp3).into(),
        Inspect::Strlen | Inspect::Count => encode::integer_reply(0),
        _ => encode::integer_reply(-2),
    }
}

/// What Redis would say of the value inside the envelope, if that differs from its reply.
fn inspect(what: Inspect, header: Header, own: &[u8], time: UnixMillis, resp3: bool) -> Option<Vec<u8>> {
    if header.has_expired(time) {
        return Some(as_if_absent(what, resp3));
    }
    // Once the refresh is due, Redis's own TTL is the one that counts.
    let expire_at = header.lifetime.map(|lifetime| lifetime.expire_at).filter(|_| !header.is_due(time));
    let expire_at = expire_at.filter(|_| header.lifetime.is_some_and(|it| it.ttl_ms != FOR_EVER_MS));
    let logical = match what {
        Inspect::Strlen => return Some(encode::integer_reply(header.value_len.into())),
        Inspect::Ttl => (expire_at?.since(time) + 500) / 1000,
        Inspect::Pttl => expire_at?.since(time),
        Inspect::ExpireTime => (expire_at?.0 + 500) / 1000,
        Inspect::PExpireTime => expire_at?.0,
        Inspect::Type | Inspect::Storage | Inspect::Count => return None,
    } as i64;
    Some(encode::integer_reply(
        reply::integer(own).filter(|real| *real >= 0).map_or(logical, |real| real.min(logical)),
    ))
}

/// What `GETRANGE` selects.
fn slice<'v>(value: &'v [u8], command: &Command) -> &'v [u8] {
    let [start, end] = [2, 3].map(|at| resp::integer(command.request.arg(at)).unwrap_or(0));
    let length = value.len() as i64;
    let from_start = |index: i64| if index < 0 { (length + index).max(0) } else { index };
    let (first, last) = (from_start(start), from_start(end).min(length - 1));
    if (start < 0 && end < 0 && start > end) || first > last {
        b""
    } else {
        &value[first as usize..=last as usize]
    }
}

fn open_old_value(own: &[u8], time: UnixMillis, resp3: bool) -> Option<Vec<u8>> {
    Some(match envelope_in(own)? {
        Stored::Wrapped(header, _) if header.has_expired(time) => encode::nil(resp3).into(),
        Stored::Wrapped(_, value) => encode::bulk_reply(value),
        _ => encode::error_reply(UNREADABLE),
    })
}
