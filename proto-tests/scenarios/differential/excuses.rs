//! How a read may differ from plain Redis once another read of its key has been told nil.

use std::{collections::HashSet, slice};

use super::round::Args;
use crate::support::Reply;

#[derive(Default)]
pub struct Excuses {
    db: u8,
    /// Keys of that database, each with the value that expired. It may be served until it is deleted.
    expired: Vec<(Vec<u8>, Vec<u8>)>,
    told_nil: HashSet<Vec<u8>>,
}

impl Excuses {
    pub fn new(db: u8, expired: Vec<(Vec<u8>, Vec<u8>)>) -> Self {
        Self { db, expired, told_nil: HashSet::new() }
    }

    /// Whether the replies differ only by a stale value, or by a fill that was sent right behind the read.
    pub fn observe(&mut self, db: u8, args: &Args, later: &[Args], expected: &Reply, got: &Reply) -> bool {
        let keys = &args[1..];
        let (expected, got) = match (&args[0][..], expected, got) {
            _ if db != self.db => return false,
            (b"DEL" | b"UNLINK", Reply::Int(_), _) => {
                self.expired.retain(|(key, _)| !keys.contains(key));
                return false;
            }
            (b"GET" | b"GETEX", ..) => (slice::from_ref(expected), slice::from_ref(got)),
            (b"MGET", Reply::Array(a), Reply::Array(b)) if a.len() == b.len() => (&a[..], &b[..]),
            _ => return false,
        };
        let mut excused = expected != got;
        for ((key, expected), got) in keys.iter().zip(expected).zip(got) {
            let may_stand_in = |value: &Vec<u8>| {
                self.expired.contains(&(key.clone(), value.clone()))
                    || later
                        .iter()
                        .any(|write| is_overwrite(write) && write.contains(key) && write.contains(value))
            };
            excused &= expected == got
                || expected.is_nil()
                    && self.told_nil.contains(key)
                    && matches!(got, Reply::Bulk(value) if may_stand_in(value));
            if got.is_nil() {
                self.told_nil.insert(key.clone());
            }
        }
        excused
    }
}

fn is_overwrite(args: &Args) -> bool {
    matches!(&args[0][..], b"SET" | b"SETEX" | b"PSETEX" | b"MSET" | b"MSETEX")
}
