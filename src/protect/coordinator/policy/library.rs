//! The client libraries that name themselves, and how long each waits for a reply by default.

use std::time::Duration;

/// A row of the table. The default is a client that has not said, or is not listed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Library(u8);

const FOR_EVER: u32 = u32::MAX;

/// How its `LIB-NAME` starts, and its timeout in milliseconds: the shortest of any version.
const TABLE: &[(&str, Option<u32>)] = &[
    ("unknown", None),
    ("redis-py", Some(5000)),
    ("valkey-py", Some(5000)),
    ("node-redis", Some(FOR_EVER)),
    ("ioredis", Some(FOR_EVER)),
    ("go-redis", Some(3000)),
    ("rueidis", Some(10_000)),
    ("jedis", Some(2000)),
    ("lettuce", Some(60_000)),
    ("se.redis", Some(5000)),
    ("predis", Some(60_000)),
    ("redis-client", Some(1000)),
    ("redis-rb", Some(1000)),
    ("redis-rs", Some(500)),
    ("glide", Some(250)),
];

impl Library {
    /// The middle timeout of the table. A crowded database is worth the risk that an unknown one is shorter.
    pub const USUAL_TIMEOUT: Duration = Duration::from_secs(5);

    pub fn named(name: &[u8]) -> Self {
        let starts = |(known, _): &(&str, _)| {
            name.get(..known.len()).is_some_and(|start| start.eq_ignore_ascii_case(known.as_bytes()))
        };
        Self(TABLE.iter().position(starts).unwrap_or(0) as u8)
    }

    pub fn name(self) -> &'static str {
        TABLE[usize::from(self.0)].0
    }

    pub fn timeout(self) -> Option<Duration> {
        TABLE[usize::from(self.0)].1.map(|millis| Duration::from_millis(millis.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrappers_suffix_and_letter_case_do_not_matter() {
        let names = ["redis-py(django-redis_v6)", "GlidePy", "SE.Redis-DC", "my-own", ""];
        let found = names.map(|name| Library::named(name.as_bytes()).name());
        assert_eq!(found, ["redis-py", "glide", "se.redis", "unknown", "unknown"]);
    }
}
