//! Keeps snowshed's own keys out of invalidations and keyspace notifications.

use std::borrow::Cow;

use super::finish::without_own_keys;
use crate::{
    protect::own_keys::is_own,
    resp::reply::{self, Frames},
};

/// `None` if the frame was about nothing else.
pub(super) fn about_users_keys(frame: &[u8]) -> Option<Cow<'_, [u8]>> {
    let parts = reply::elements(frame).unwrap_or(Frames(&[]));
    let (subject, payload) = parts.fold((&b""[..], &b""[..]), |(_, last), part| (last, part));
    let names_own_key = |part| reply::bulk(part).is_some_and(is_own);
    match reply::bulk(subject).unwrap_or_default() {
        b"invalidate" | b"__redis__:invalidate" if payload.starts_with(b"*") => {
            match without_own_keys(payload) {
                Some(keys) if keys == b"*0\r\n" => None,
                Some(keys) => Some([&frame[..frame.len() - payload.len()], &keys].concat().into()),
                None => Some(frame.into()),
            }
        }
        // A confirmation has a channel in the same place, and then a count.
        _ if reply::bulk(payload).is_none() => Some(frame.into()),
        channel if channel.starts_with(b"__keyspace@") && names_own_key(subject) => None,
        channel if channel.starts_with(b"__keyevent@") && names_own_key(payload) => None,
        _ => Some(frame.into()),
    }
}
