//! The stored form of a protected value: a fixed header, then the value.
//!
//! `cache/scripts/envelope.lua` reads and writes the same layout inside Redis.

/// These bytes are not valid UTF-8, and no common serialiser or compressor begins with them.
pub const MAGIC: &[u8; 8] = b"\xf5\x00shed\xc1\x9e";
const VERSION: u8 = 1;
pub const HEADER_LEN: usize = 38;
const LARGEST_FIELD: u64 = (1 << 48) - 1;
/// The `ttl_ms` of a value that was written with no TTL, and wrapped by a soft expiry.
pub const NO_TTL_MS: u64 = (1 << 48) - 1;

/// The `ttl_ms` of a value that has no TTL, and is wrapped only to say when it was written.
pub const FOR_EVER_MS: u64 = 1 << 47;

/// A moment on Redis's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnixMillis(pub u64);

impl UnixMillis {
    pub fn plus(self, millis: u64) -> Self {
        Self(self.0.saturating_add(millis))
    }

    /// Returns the milliseconds since `earlier`, or zero if that is not earlier.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// This is `None` for a value that is wrapped only because it starts with the magic itself.
    pub lifetime: Option<Lifetime>,
    pub value_len: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lifetime {
    pub expire_at: UnixMillis,
    pub written_at: UnixMillis,
    /// The TTL that the application asked for.
    pub ttl_ms: u64,
    /// How long after `expire_at` the value may stand in while it is refilled.
    pub stale_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    Stale,
    Expired,
}

impl Lifetime {
    /// Moves the times on, if need be, so that the value counts as written no sooner than `earliest`.
    pub fn not_before(self, earliest: UnixMillis) -> Self {
        let shift = earliest.since(self.written_at);
        Self { written_at: self.written_at.plus(shift), expire_at: self.expire_at.plus(shift), ..self }
    }

    #[inline]
    pub fn freshness(&self, now: UnixMillis) -> Freshness {
        if now <= self.expire_at {
            Freshness::Fresh
        } else if self.ends_at_ttl() || now <= self.expire_at.plus(self.stale_ms) {
            Freshness::Stale
        } else {
            Freshness::Expired
        }
    }

    /// Whether Redis has the very TTL that was asked for. The value is then valid for as long as Redis has
    /// it, and `expire_at` only says when to refresh it.
    #[inline]
    pub fn ends_at_ttl(&self) -> bool {
        self.expire_at.plus(self.stale_ms) == self.written_at.plus(self.ttl_ms)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored<'a> {
    Plain(&'a [u8]),
    Wrapped(Header, &'a [u8]),
    /// An envelope in a format that only a later release knows.
    Unreadable,
}

/// Opens a stored string, or just its first [`HEADER_LEN`] bytes.
#[inline]
pub fn open(stored: &[u8]) -> Stored<'_> {
    match stored.split_first_chunk::<HEADER_LEN>() {
        Some((header, value)) if header.starts_with(MAGIC) => {
            Header::decode(header).map_or(Stored::Unreadable, |header| Stored::Wrapped(header, value))
        }
        _ => Stored::Plain(stored),
    }
}

/// Whether [`open`] would take this value for an envelope, if it were stored as it is.
#[inline]
pub fn looks_wrapped(value: &[u8]) -> bool {
    value.len() >= HEADER_LEN && value.starts_with(MAGIC)
}

impl Header {
    pub fn for_value(value: &[u8], lifetime: Option<Lifetime>) -> Self {
        Self { lifetime, value_len: value.len() as u32 }
    }

    /// Whether it is time to refresh the value.
    #[inline]
    pub fn is_due(&self, now: UnixMillis) -> bool {
        self.lifetime.is_some_and(|lifetime| now > lifetime.expire_at)
    }

    /// Whether the key counts as absent, except to a read that may be given the old value.
    #[inline]
    pub fn has_expired(&self, now: UnixMillis) -> bool {
        self.lifetime.is_some_and(|lifetime| now > lifetime.expire_at && !lifetime.ends_at_ttl())
    }

    #[inline]
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let Lifetime { expire_at, written_at, ttl_ms, stale_ms } = self.lifetime.unwrap_or_default();
        let mut bytes = [0; HEADER_LEN];
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8] = VERSION;
        bytes[9] = self.lifetime.is_some().into();
        for (at, millis) in [(10, expire_at.0), (16, written_at.0), (22, ttl_ms), (28, stale_ms)] {
            // A field has six bytes. The two that are written past it are overwritten by the next field.
            bytes[at..at + 8].copy_from_slice(&(millis.min(LARGEST_FIELD) << 16).to_be_bytes());
        }
        bytes[34..].copy_from_slice(&self.value_len.to_be_bytes());
        bytes
    }

    #[inline]
    fn decode(bytes: &[u8; HEADER_LEN]) -> Option<Self> {
        let eight_ending_at = |end: usize| u64::from_be_bytes(std::array::from_fn(|at| bytes[end - 8 + at]));
        let field = |at: usize| eight_ending_at(at + 6) & LARGEST_FIELD;
        let lifetime = match (bytes[8], bytes[9]) {
            (VERSION, 0) => None,
            (VERSION, 1) => Some(Lifetime {
                expire_at: UnixMillis(field(10)),
                written_at: UnixMillis(field(16)),
                ttl_ms: field(22),
                stale_ms: field(28),
            }),
            _ => return None,
        };
        Some(Self { lifetime, value_len: eight_ending_at(HEADER_LEN) as u32 })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn lifetime([expire_at, written_at, ttl_ms, stale_ms]: [u64; 4]) -> Lifetime {
        Lifetime { expire_at: UnixMillis(expire_at), written_at: UnixMillis(written_at), ttl_ms, stale_ms }
    }

    proptest! {
        #[test]
        fn any_value_round_trips(value in vec(any::<u8>(), 0..60), times in option::of([0..1_u64 << 48, 0..1 << 48, 0..1 << 48, 0..1 << 48])) {
            let header = Header::for_value(&value, times.map(lifetime));
            let stored = [&header.encode()[..], &value].concat();
            prop_assert_eq!(open(&stored), Stored::Wrapped(header, &value));
        }

        #[test]
        fn only_a_whole_header_is_opened(tail in vec(0..3_u8, 0..60)) {
            let stored = [&MAGIC[..], &tail].concat();
            prop_assert_eq!(open(&stored) == Stored::Plain(&stored), stored.len() < HEADER_LEN);
        }
    }

    #[test]
    fn version_1_bytes_stay_readable() {
        let stored = b"\xf5\x00shed\xc1\x9e\x01\x01\0\0\0\0\x01\x02\0\0\0\0\0\x03\0\0\0\0\0\x04\0\0\0\0\0\x05\0\0\0\x03row";
        let header = Header { lifetime: Some(lifetime([258, 3, 4, 5])), value_len: 3 };
        assert_eq!(open(stored), Stored::Wrapped(header, b"row"));
    }

    #[test]
    fn a_later_version_is_not_guessed_at() {
        let mut stored = Header::for_value(b"", None).encode();
        stored[8] = 2;
        assert_eq!(open(&stored), Stored::Unreadable);
    }

    #[test]
    fn a_value_is_fresh_then_stale_then_gone() {
        let at = |now| lifetime([100, 0, 90, 50]).freshness(UnixMillis(now));
        assert_eq!(
            [at(100), at(101), at(150), at(151)],
            [Freshness::Fresh, Freshness::Stale, Freshness::Stale, Freshness::Expired]
        );
    }
}
