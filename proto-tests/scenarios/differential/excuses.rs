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
    /// Since `MULTI`.
    queued: Vec<Args>,
}

impl Excuses {
    pub fn new(db: u8, expired: Vec<(Vec<u8>, Vec<u8>)>) -> Self {
        Self { db, expired, ..Self::default() }
    }

    /// Whether the replies differ only by a stale value, or by a fill that was sent right behind the read.
    pub fn observe(&mut self, db: u8, args: &Args, later: &[Args], expected: &Reply, got: &Reply) -> bool {
        let keys = &args[1..];
        let (expected, got) = match (&args[0][..], expected, got) {
            _ if db != self.db => return false,
            (b"MULTI", ..) => {
                self.queued.clear();
                return false;
            }
            _ if *expected == "QUEUED" => {
                self.queued.push(args.clone());
                return false;
            }
            (b"EXEC", Reply::Array(expected), Reply::Array(got)) if expected.len() == got.len() => {
                let (queued, mut excused) = (std::mem::take(&mut self.queued), true);
                for ((args, expected), got) in queued.iter().zip(expected).zip(got) {
                    excused &= self.observe(db, args, &queued, expected, got) || expected == got;
                }
                return excused;
            }
            // A value that stands in is described too, as one that is about to go.
            (b"TTL" | b"PTTL" | b"EXISTS", ..) if keys.first().is_some_and(|key| self.may_be_served(key)) => {
                return matches!((expected, got), (Reply::Int(-2 | 0), Reply::Int(1)));
            }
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
                    && (self.told_nil.contains(key)
                        || later.iter().any(|it| may_store(it) && it.contains(key)))
                    && matches!(got, Reply::Bulk(value) if may_stand_in(value));
            if got.is_nil() {
                self.told_nil.insert(key.clone());
            }
        }
        excused
    }

    fn may_be_served(&self, key: &[u8]) -> bool {
        self.told_nil.contains(key) && self.expired.iter().any(|(expired, _)| expired == key)
    }
}

/// A read that such a command follows is answered with what it knows, and takes no lease.
fn may_store(args: &Args) -> bool {
    is_overwrite(args) || args[0].starts_with(b"RENAME")
}

fn is_overwrite(args: &Args) -> bool {
    matches!(&args[0][..], b"SET" | b"SETEX" | b"PSETEX" | b"MSET" | b"MSETEX")
}
