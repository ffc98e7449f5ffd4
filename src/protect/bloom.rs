//! A filter of ids as Redis stores it, and whether it may be believed.
//!
//! A filter is two keys. The *snapshot* is the Bloom filter that a load built, and never changes. The
//! *ledger* is a hash of the ids added since, with the snapshot's manifest and a `trusted` field that names
//! it. One read of the ledger thus shows both that an id was not added and that no addition was lost.

use std::hash::{Hash, Hasher};

use bloomfilter::Bloom;
use redis::InfoDict;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::own_keys;

const FORMAT: u32 = 1;
const FALSE_POSITIVE_RATE: f64 = 0.01;
/// The rate of a filter of a few bytes would be a matter of luck.
const LEAST_CAPACITY: usize = 1000;
/// Only this many bytes of an id are compared.
const LONGEST_ID: usize = 256;
/// A ledger with more ids than this is deleted, which makes its filter inactive until the next load.
pub const MAX_ADDED: usize = 3_000_000;

/// The ledger's fields other than ids. The scripts name them too.
pub const MANIFEST: &[u8] = b"manifest";
pub const TRUSTED: &[u8] = b"trusted";
pub const LOADING: &[u8] = b"loading";

/// The ledger's field for an id. Its `+` keeps it apart from the fields above.
pub fn field_of(id: &[u8]) -> Vec<u8> {
    [b"+", significant(id)].concat()
}

pub fn id_in(field: &[u8]) -> Option<&[u8]> {
    field.strip_prefix(b"+")
}

fn significant(id: &[u8]) -> &[u8] {
    id.get(..LONGEST_ID).unwrap_or(id)
}

/// A filter's keys, which share a Cluster slot.
pub struct Names {
    pub filter: String,
    pub ledger: Vec<u8>,
    pub snapshot: Vec<u8>,
}

impl Names {
    pub fn of(filter: &str) -> Self {
        Self { filter: filter.into(), ledger: key(filter, "ledger"), snapshot: key(filter, "snapshot") }
    }

    /// Where a load puts its snapshot until the swap.
    pub fn draft(&self, generation: &str) -> Vec<u8> {
        key(&self.filter, generation)
    }
}

fn key(filter: &str, part: &str) -> Vec<u8> {
    own_keys::fleet_name(&format!("{{bloom:{filter}}}:{part}")).into()
}

/// An id that is hashed by its bytes alone. Rust's own hash of a slice adds the length in a way that may differ
/// between builds, and a stored filter must give the same answers in all of them.
struct Id(SmallVec<[u8; 64]>);

impl Id {
    fn new(id: &[u8]) -> Self {
        Self(SmallVec::from_slice(significant(id)))
    }
}

impl Hash for Id {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0);
    }
}

pub struct Snapshot(Bloom<Id>);

impl Snapshot {
    pub fn with_room_for(ids: usize, seed: &[u8; 32]) -> Result<Self, &'static str> {
        Bloom::new_for_fp_rate_with_seed(ids.max(LEAST_CAPACITY), FALSE_POSITIVE_RATE, seed).map(Self)
    }

    /// The caller must have verified the checksum, since damaged bits would not be noticed here.
    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        let is_usable = |bloom: &Bloom<Id>| !bloom.is_empty() && bloom.number_of_hash_functions() <= 32;
        Bloom::from_bytes(bytes).ok().filter(is_usable).map(Self)
    }

    pub fn add(&mut self, id: &[u8]) {
        self.0.set(&Id::new(id));
    }

    pub fn may_contain(&self, id: &[u8]) -> bool {
        self.0.check(&Id::new(id))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.as_slice()
    }

    /// Estimates the rate from the share of bits that are set.
    pub fn false_positive_rate(&self) -> f64 {
        let bits = self.bytes().iter().rev().take(self.0.len() as usize / 8);
        let ones: u64 = bits.map(|byte| u64::from(byte.count_ones())).sum();
        (ones as f64 / self.0.len() as f64).powf(self.0.number_of_hash_functions().into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// A name that is unique to one load.
    pub generation: String,
    /// The `run_id` of the server that took the load. Any other may lack the last additions.
    pub server: String,
    /// When the filter was loaded, in Unix seconds.
    pub loaded_at: u64,
    pub ids: usize,
    pub bytes: usize,
    pub checksum: u32,
}

impl Manifest {
    pub fn new(snapshot: &Snapshot, ids: usize, generation: String, server: String, loaded_at: u64) -> Self {
        let (bytes, checksum) = (snapshot.bytes().len(), crc32fast::hash(snapshot.bytes()));
        Self { format: FORMAT, generation, server, loaded_at, ids, bytes, checksum }
    }

    pub fn parse(text: &[u8]) -> Result<Self, Inactive> {
        let fields: serde_json::Value = serde_json::from_slice(text).map_err(|_| Inactive::Corrupt)?;
        if fields["format"].as_u64().is_some_and(|format| format > FORMAT.into()) {
            return Err(Inactive::LaterFormat);
        }
        serde_json::from_value(fields).map_err(|_| Inactive::Corrupt)
    }
}

/// Why a filter is inactive, and so refuses nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inactive {
    Checking,
    Unreachable,
    Missing,
    Corrupt,
    RolledBack,
    Invalidated,
    LaterFormat,
}

impl Inactive {
    pub fn name(self) -> &'static str {
        match self {
            Self::Checking => "checking",
            Self::Unreachable => "unreachable",
            Self::Missing => "missing",
            Self::Corrupt => "corrupt",
            Self::RolledBack => "rolled_back",
            Self::Invalidated => "invalidated",
            Self::LaterFormat => "later_format",
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::Checking => "is being read from Redis",
            Self::Unreachable => "cannot be read from Redis",
            Self::Missing => "is missing: it was never loaded, or was evicted or flushed",
            Self::Corrupt => "is corrupt",
            Self::RolledBack => "may have been rolled back by a restart or failover",
            Self::Invalidated => "was invalidated, as it may lack an id",
            Self::LaterFormat => "was loaded by a later snowshed",
        }
    }

    /// Whether only a new load can make the filter active again.
    pub fn is_lasting(self) -> bool {
        !matches!(self, Self::Checking | Self::Unreachable)
    }
}

/// What a server says about a filter.
pub struct Survey<'a> {
    pub manifest: Option<&'a [u8]>,
    pub trusted: Option<&'a [u8]>,
    pub snapshot_bytes: usize,
    /// The server's `run_id`, if it is a primary.
    pub server: Option<String>,
}

impl Survey<'_> {
    /// Returns the manifest if the filter may be believed, or else why it may not.
    pub fn judge(&self) -> Result<Manifest, Inactive> {
        let manifest = Manifest::parse(self.manifest.ok_or(Inactive::Missing)?)?;
        match self.snapshot_bytes {
            0 => Err(Inactive::Missing),
            _ if self.server.as_ref() != Some(&manifest.server) => Err(Inactive::RolledBack),
            bytes if bytes != manifest.bytes => Err(Inactive::Corrupt),
            _ if self.trusted != Some(manifest.generation.as_bytes()) => Err(Inactive::Invalidated),
            _ => Ok(manifest),
        }
    }
}

/// The `run_id` in the text of `INFO server replication`, unless the server is a replica.
pub fn primary_in(info: &[u8]) -> Option<String> {
    let info = InfoDict::new(str::from_utf8(info).ok()?);
    info.get("run_id").filter(|_| info.get::<String>("role").is_some_and(|role| role == "master"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot_of(ids: usize) -> Snapshot {
        let mut snapshot = Snapshot::with_room_for(ids, &std::array::from_fn(|at| at as u8)).unwrap();
        (0..ids).for_each(|id| snapshot.add(id.to_string().as_bytes()));
        snapshot
    }

    #[test]
    fn a_stored_snapshot_knows_every_id_and_its_own_error_rate() {
        let snapshot = Snapshot::from_bytes(snapshot_of(20_000).bytes().into()).unwrap();
        let passed = |ids: std::ops::Range<u32>| {
            ids.filter(|id| snapshot.may_contain(id.to_string().as_bytes())).count()
        };
        assert_eq!(passed(0..20_000), 20_000);
        assert!((850..1150).contains(&passed(20_000..120_000)));
        assert!((0.009..0.011).contains(&snapshot.false_positive_rate()));
    }

    /// Other bits for the same ids would make a stored filter refuse real rows.
    #[test]
    fn the_bits_of_this_format_never_change() {
        assert_eq!((FORMAT, crc32fast::hash(snapshot_of(1000).bytes())), (1, 1_101_081_956));
    }

    #[test]
    fn ten_million_ids_fit_in_12_mib() {
        let snapshot = Snapshot::with_room_for(10_000_000, &[0; 32]).unwrap();
        assert!(snapshot.bytes().len() < 12 << 20);
    }

    #[test]
    fn a_manifest_that_is_not_understood_makes_the_filter_inactive() {
        assert_eq!(Manifest::parse(br#"{"format":2}"#), Err(Inactive::LaterFormat));
        for text in ["", "7", "[]", r#"{"format":1}"#] {
            assert_eq!(Manifest::parse(text.as_bytes()), Err(Inactive::Corrupt));
        }
    }

    #[test]
    fn a_filters_keys_share_a_slot_and_are_hidden() {
        for names in ["ids", "}", "{a}b"].map(Names::of) {
            let keys = [&names.ledger, &names.snapshot, &names.draft("1")];
            assert!(keys.iter().all(|key| own_keys::is_own(key)));
            let slots = keys.map(|key| redis_protocol::redis_keyslot(key));
            assert_eq!(slots, [slots[0]; 3]);
        }
    }
}
