//! The sidecar's figures, and the diagnoses that are drawn from them. Other modules add to them, and `admin`
//! shows them. Nothing here does I/O.

mod comparison;
mod counters;
mod diagnosis;
mod histogram;
mod name;
mod popular;
mod slow_fills;
mod tally;
mod throttle;
mod timeline;
mod trouble;

pub use comparison::{Comparison, Period, Periods};
pub use counters::{Counter, Figure, RuleCounters, SidecarCounters};
pub use diagnosis::{Baseline, Trend};
pub use histogram::Histogram;
pub use name::Name;
pub use popular::{Entry, Popular, Sampler, Subject};
pub use slow_fills::SlowFills;
pub use tally::Tally;
pub use throttle::Throttle;
pub use timeline::{DAY, Point, Series, Timeline};
pub use trouble::{RedisEvent, RedisEvents, Trouble};
