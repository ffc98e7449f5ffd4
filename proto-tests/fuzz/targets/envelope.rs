//! Any stored bytes open without a panic, and any value comes back out of its envelope.

#![no_main]

use libfuzzer_sys::fuzz_target;
use snowshed_fuzz::envelope::{Freshness, HEADER_LEN, Header, Stored, UnixMillis, looks_wrapped, open};

fuzz_target!(|stored: &[u8]| {
    let lifetime = match open(stored) {
        Stored::Plain(value) => {
            assert_eq!(value, stored);
            None
        }
        Stored::Unreadable => {
            assert!(looks_wrapped(stored));
            None
        }
        Stored::Wrapped(header, value) => {
            assert!(looks_wrapped(stored) && value == &stored[HEADER_LEN..]);
            assert_eq!(open(&stored[..HEADER_LEN]), Stored::Wrapped(header, &[]));
            if let Some(lifetime) = header.lifetime {
                assert_eq!(header.encode(), stored[..HEADER_LEN]);
                for now in [lifetime.written_at, lifetime.expire_at, UnixMillis(u64::MAX)] {
                    assert_eq!(header.has_expired(now), lifetime.freshness(now) != Freshness::Fresh);
                }
            }
            header.lifetime
        }
    };
    let header = Header::for_value(stored, lifetime);
    assert_eq!(open(&[&header.encode(), stored].concat()), Stored::Wrapped(header, stored));
});
