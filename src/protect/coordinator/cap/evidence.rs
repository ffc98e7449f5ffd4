//! What sidecars tell the automatic cap of their nils. Times are milliseconds on Redis's clock.

/// What became of a nil that was given at `began`.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub began: f64,
    pub at: f64,
    pub kind: Kind,
    pub admitted_by: AdmittedBy,
}

/// How a read came by its nil.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdmittedBy {
    /// The read's sidecar knew of no limit.
    NoLimit,
    /// There was room for it under the limit, so its fill shows how the database does at that limit.
    Permit,
    /// The read had run out of patience, and was let through without room.
    Overflow,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// The fill has not come in its usual time, which is this surprising for its shape.
    Overdue {
        surprise: f64,
    },
    Filled {
        usual: UsualTime,
        has_lapsed: bool,
    },
    /// The permit has run out with no fill.
    Lapsed,
}

/// How long a shape's fills take in a database that is not crowded, as far as one sidecar knows.
#[derive(Clone, Copy, Debug)]
pub struct UsualTime {
    pub millis: Option<f64>,
    pub is_settled: bool,
}

/// The fleet's permits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_use: usize,
    pub queued: usize,
}
