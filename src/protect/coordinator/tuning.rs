//! Every number that decides whether a read waits. `make simulate` measures the effect of changing one.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How long a read may wait if its client's timeout, or its shape's fill time, is unknown.
    pub unknown_patience: Duration,
    /// The share of a client's timeout that a read may spend waiting.
    pub timeout_share: f64,
    /// Unless its rule sets `wait`, no read waits longer than this, whatever its client would allow.
    pub longest_wait: Duration,
    /// Times that differ by less than this may differ only because of the network and the scheduler.
    pub noise: Duration,
    /// How many fills an average is taken over. Fewer fills than this at once crowd no database.
    pub samples: u32,
    /// A fill is late after its shape's usual time plus this many deviations.
    pub deviations: u32,
    /// After this many rounds of probes (one nil, then two, then four), nobody waits for the key.
    pub probe_rounds: u32,
    /// Readers who come within this share of a fill are one burst, and need no second query.
    pub burst_share: f64,
    /// The credit with which a shape starts, and starts again after a pause. One unit pays for waiting in
    /// vain until a fill is late.
    pub first_credit: f64,
    /// The most credit that saved queries can earn, at one unit each.
    pub most_credit: f64,
    /// How long holds stop when their credit runs out, and how long a hang-up is believed. It doubles
    /// each time that the trouble returns.
    pub first_pause: Duration,
    /// The longest pause, and how long anything is remembered about one key.
    pub memory: Duration,
    /// A lease lasts twice the time after which its fill is late, but at least this long.
    pub shortest_lease: Duration,
    /// How long a lease lasts while its shape's fill time is unknown.
    pub first_lease: Duration,

    /// The cap takes fills for slow when they take this many times as long as usual.
    pub slow_factor: f64,
    /// While more fills are no slower, each round multiplies the limit by this.
    pub growth: usize,
    /// The most that one overdue fill counts for, and how much evidence a sidecar needs before it tells
    /// the fleet. The unit is the negative logarithm of a probability.
    pub surprise_to_report: f64,
    /// How much evidence, with no quick fill since, engages the cap.
    pub surprise_to_engage: f64,
    /// How long a sidecar relies on what Redis last said of the cap, and how long an unneeded cap stays.
    pub cap_recheck: Duration,
    /// How long a change of pace takes to become the usual one.
    pub settling: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            unknown_patience: Duration::from_millis(800),
            timeout_share: 0.8,
            longest_wait: Duration::from_secs(10),
            noise: Duration::from_millis(5),
            samples: 8,
            deviations: 4,
            probe_rounds: 3,
            burst_share: 0.4,
            first_credit: 1.5,
            most_credit: 16.0,
            first_pause: Duration::from_secs(120),
            memory: Duration::from_secs(600),
            shortest_lease: Duration::from_secs(1),
            first_lease: Duration::from_secs(5),
            slow_factor: 2.0,
            growth: 3,
            surprise_to_report: 4.0,
            surprise_to_engage: 20.0,
            cap_recheck: Duration::from_secs(2),
            settling: Duration::from_secs(30),
        }
    }
}
