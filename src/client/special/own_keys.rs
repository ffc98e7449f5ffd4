//! Keeps snowshed's own keys out of listings, invalidations and keyspace notifications.

use std::borrow::Cow;

use super::cluster;
use crate::{
    client::connection::{Client, Outcome},
    command::Command,
    protect::own_keys::{MARK, is_own},
    resp::{
        Request, encode,
        reply::{self, Frames},
    },
};

const RANDOM_TRIES: usize = 16;

/// The push without what it says of snowshed's own keys, or `None` if it was about nothing else.
pub fn about_users_keys(frame: &[u8]) -> Option<Cow<'_, [u8]>> {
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

fn users_keys(keys: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    Some(reply::elements(keys)?.filter(|key| !reply::bulk(key).is_some_and(is_own)))
}

pub fn without_own_keys(keys: &[u8]) -> Option<Vec<u8>> {
    memchr::memmem::find(keys, MARK.as_bytes())?;
    Some(encode::array_reply(&users_keys(keys)?.collect::<Vec<_>>()))
}

pub fn scan_without_own_keys(page: &[u8]) -> Option<Vec<u8>> {
    let mut parts = reply::elements(page)?;
    Some(encode::array_reply(&[parts.next()?, &without_own_keys(parts.next()?)?]))
}

pub async fn random_key(client: &Client, command: &Command) -> Outcome {
    let ask = async |command: &Command| {
        if client.upstream().is_cluster() {
            cluster::fan_out(client, command).await
        } else {
            client.forward(command).await
        }
    };
    for _ in 0..RANDOM_TRIES {
        let key = ask(command).await?;
        if !reply::bulk(&key).is_some_and(is_own) {
            return Ok(key);
        }
    }
    // The database holds little but leases, so any other key will do.
    let mut cursor = b"0".to_vec();
    loop {
        let scan = Command::new(Request::new(b"SCAN", [&cursor[..], b"COUNT", b"1000"]));
        let page = ask(&scan).await?;
        let mut parts = reply::elements(&page).into_iter().flatten();
        cursor = parts.next().and_then(reply::bulk).unwrap_or(b"0").into();
        match parts.next().and_then(|keys| users_keys(keys)?.next()) {
            Some(key) => return Ok(key.into()),
            None if cursor == b"0" => return Ok(encode::nil(client.identity().resp3).into()),
            None => {}
        }
    }
}
