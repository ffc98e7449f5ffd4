//! Turns the replies to a plan into the one that plain Redis would have given.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{Cache, Context, Plan, Treatment, plan::Expiry};
use crate::{
    command::{Class, Command, Inspect},
    protect::envelope::{self, Header, Stored, UnixMillis},
    resp::{
        self, encode,
        reply::{self, Frames},
    },
    stats::Upset,
    upstream::Peek,
};

pub enum Folded<'a> {
    Reply(Cow<'a, [u8]>),
    /// Nothing happened, and an envelope may be why.
    Retry(Treatment),
}

pub(super) const UNREADABLE: &str =
    "ERR snowshed: this value was written by a later snowshed; upgrade this one";

pub(super) fn cannot_unwrap(why: &[u8]) -> Vec<u8> {
    let why = String::from_utf8_lossy(reply::error(why).unwrap_or(why));
    encode::error_reply(format_args!(
        "ERR snowshed: this command needs the value out of its envelope, which takes a primary and a user who may run scripts: {why}"
    ))
}

/// The envelope that a peek saw, and as much of its value as was read.
pub(super) fn envelope_in(peek: &[u8]) -> Option<Stored<'_>> {
    reply::bulk(peek).map(envelope::open).filter(|stored| !matches!(stored, Stored::Plain(_)))
}

struct Replies<'a> {
    before: Frames<'a>,
    own: &'a [u8],
    after: Frames<'a>,
}

impl<'a> Replies<'a> {
    fn split(frames: &'a [u8], before: u32) -> Self {
        let mut rest = Frames(frames);
        Self { before: Frames(rest.take_frames(before)), own: rest.take_frames(1), after: rest }
    }
}

impl Cache {
    /// `GET` and `MGET` come back as they are, still to be opened.
    #[inline(always)]
    pub fn fold<'a>(
        &self,
        plan: &Plan,
        command: &Command,
        frames: &'a [u8],
        context: &Context,
    ) -> Folded<'a> {
        if command.is_read() {
            return Folded::Reply(frames.into());
        } else if plan.around == (0, 0) && frames == reply::OK {
            count_jitter(plan);
            return Folded::Reply(frames.into());
        }
        self.fold_parts(plan, command, frames, context)
    }

    fn fold_parts<'a>(
        &self,
        plan: &Plan,
        command: &Command,
        frames: &'a [u8],
        context: &Context,
    ) -> Folded<'a> {
        let mut replies = Replies::split(frames, plan.position());
        if plan.is_atomic && replies.before.next() == Some(reply::OK) {
            let Some(results) = replies.after.last().and_then(reply::elements) else {
                return Folded::Retry(plan.treatment.unwrap_or(Treatment::Unwrap));
            };
            replies = Replies::split(results.0, plan.position() - 1);
        }
        let own = replies.own;
        if reply::has_code(own, "OOM") {
            self.telemetry.upsets.note(Upset::Full);
        }
        if let Some(refusal) = plan
            .treatment
            .and(replies.before.last())
            .filter(|frame| reply::is_error(frame) && !command.writes)
        {
            return Folded::Reply(cannot_unwrap(refusal).into());
        }
        let seen = if plan.peek.is_some() { envelopes_seen(command, &replies) } else { SmallVec::new() };
        let time = self.upstream.time_at(command.key(), context.now);
        if let Some(treatment) = plan.fallback.filter(|_| is_in_doubt(plan, command, own, &seen, time)) {
            return Folded::Retry(treatment);
        }
        let answer = match (command.class, seen.first().copied().flatten()) {
            // The guard will not replace the stand-in's 0, which would pass for an answer.
            _ if plan.only_asks_permission && self.guard.addressed_by(command).is_none() => {
                Some(encode::error_reply("ERR snowshed: a reload removed this filter before the command ran"))
            }
            _ if reply::is_error(own) => None,
            (Class::Delete | Class::Inspect(Inspect::Count), _) => count_live(command, own, &seen, time),
            (Class::Inspect(_) | Class::GetRange, Some(Stored::Unreadable)) => {
                Some(encode::error_reply(UNREADABLE))
            }
            (Class::Inspect(what), Some(Stored::Wrapped(header, _))) => {
                inspect(what, header, own, time, context.resp3)
            }
            (Class::GetRange, Some(Stored::Wrapped(header, value))) => {
                Some(encode::bulk_reply(if header.has_expired(time) { b"" } else { slice(value, command) }))
            }
            (Class::Set(_) | Class::Take, _) => open_old_value(own, time, context.resp3),
            (Class::Expire(_), _) if matches!(plan.expiry, Expiry::Stamped(_)) => {
                match replies.after.clone().next() {
                    // The user has lost the right to run scripts since it was last checked.
                    Some(stamp) if reply::is_error(stamp) && !plan.is_queued => {
                        return Folded::Retry(Treatment::Unwrap);
                    }
                    stamp => stamp.filter(|stamp| reply::integer(stamp).is_some()).map(<[u8]>::to_vec),
                }
            }
            _ => None,
        };
        if own == reply::OK
            || matches!(plan.expiry, Expiry::Stamped(_)) && replies.after.next() == Some(b":1\r\n")
        {
            count_jitter(plan);
        }
        let answer = answer.map_or(own.into(), Cow::from);
        self.note_reported_ttl(plan, command, &answer, context);
        Folded::Reply(answer)
    }

    fn note_reported_ttl(&self, plan: &Plan, command: &Command, answer: &[u8], context: &Context) {
        let unit = match command.class {
            Class::Inspect(Inspect::Ttl) => 1000,
            Class::Inspect(Inspect::Pttl) => 1,
            _ => return,
        };
        if let Some(ttl) = plan.peek.and(reply::integer(answer)).and_then(|ttl| u64::try_from(ttl).ok()) {
            let id = self.key_id(context.db, command.key());
            self.history.borrow_mut().reported_ttl_ms.note(id, ttl.saturating_mul(unit), context.now);
        }
    }
}

#[inline]
fn count_jitter(plan: &Plan) {
    if let Some(rule) = &plan.jittered_under {
        rule.counters.ttls_jittered.add_one();
    }
}

type Seen<'a> = SmallVec<[Option<Stored<'a>>; 1]>;

/// For each key, an envelope that it held just before or just after the command.
fn envelopes_seen<'a>(command: &Command, replies: &Replies<'a>) -> Seen<'a> {
    let mut after = if command.writes { Frames(&[]) } else { replies.after };
    replies
        .before
        .take(command.keys().len())
        .map(|before| envelope_in(before).or(after.next().and_then(envelope_in)))
        .collect()
}

fn has_expired(seen: Option<Stored>, time: UnixMillis) -> bool {
    matches!(seen, Some(Stored::Wrapped(header, _)) if header.has_expired(time))
}

fn is_in_doubt(plan: &Plan, command: &Command, own: &[u8], seen: &Seen, time: UnixMillis) -> bool {
    match command.class {
        Class::Typed | Class::Blocking => reply::has_code(own, "WRONGTYPE"),
        Class::Numeric => reply::has_code(own, "WRONGTYPE") || reply::mentions(own, "value is not"),
        Class::Set(_) | Class::MSetNx => {
            let is_in_the_way = |seen: &Stored| plan.fallback.is_some_and(|it| it.would_change(*seen, time));
            (reply::is_nil(own) || own == b":0\r\n") && seen.iter().flatten().any(is_in_the_way)
        }
        Class::GetRange if plan.peek != Some(Peek::Header) => false,
        _ => seen.iter().any(Option::is_some) && !reply::has_code(own, "NOPERM"),
    }
}

fn count_live(command: &Command, own: &[u8], seen: &Seen, time: UnixMillis) -> Option<Vec<u8>> {
    let mut expired: Vec<_> =
        command.keys().zip(seen).filter(|(_, seen)| has_expired(**seen, time)).map(|(key, _)| key).collect();
    if command.class == Class::Delete {
        expired.sort_unstable();
        expired.dedup();
    }
    let count = reply::integer(own).filter(|_| !expired.is_empty())?;
    Some(encode::integer_reply((count - expired.len() as i64).max(0)))
}

fn inspect(what: Inspect, header: Header, own: &[u8], time: UnixMillis, resp3: bool) -> Option<Vec<u8>> {
    if header.has_expired(time) {
        return Some(match what {
            Inspect::Type => b"+none\r\n".into(),
            Inspect::Storage => encode::nil(resp3).into(),
            Inspect::Strlen | Inspect::Count => encode::integer_reply(0),
            _ => encode::integer_reply(-2),
        });
    }
    // Once the refresh is due, Redis's own TTL is the one that counts.
    let expire_at = header.lifetime.map(|lifetime| lifetime.expire_at).filter(|_| !header.is_due(time));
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
