//! What can be wrong under a rule, and what cures it.

use std::cell::Cell;

use super::Tally;
use crate::protect::rules::{Rule, Stale};

/// How long a flush or a restart is taken for the cause of misses.
const LOSS_SECONDS: u32 = 120;

/// The troubles are ordered from the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    LowHitRate,
    WastedHolds,
    Overwrites,
    Breakdown,
    Penetration,
    Avalanche,
    Restart,
    Flush,
    TurningAway,
    WritesRefused,
    RedisFull,
}

impl Trouble {
    pub const ALL: [Self; 11] = [
        Self::LowHitRate,
        Self::WastedHolds,
        Self::Overwrites,
        Self::Breakdown,
        Self::Penetration,
        Self::Avalanche,
        Self::Restart,
        Self::Flush,
        Self::TurningAway,
        Self::WritesRefused,
        Self::RedisFull,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::LowHitRate => "low_hit_rate",
            Self::WastedHolds => "wasted_holds",
            Self::Overwrites => "overwrites",
            Self::Breakdown => "breakdown",
            Self::Penetration => "penetration",
            Self::Avalanche => "avalanche",
            Self::Restart => "restart",
            Self::Flush => "flush",
            Self::TurningAway => "turning_away",
            Self::WritesRefused => "writes_refused",
            Self::RedisFull => "redis_full",
        }
    }

    pub fn name_or_healthy(trouble: Option<Self>) -> &'static str {
        trouble.map_or("healthy", Self::name)
    }

    pub(super) fn remedy(self, rule: &Rule, redis_events: &RedisEvents, recent: Tally) -> &'static str {
        let refreshes_early = match rule.stale {
            Stale::Off => false,
            Stale::Auto => rule.jitter.early,
            Stale::Window(_) => true,
        };
        match self {
            Self::LowHitRate | Self::Avalanche if redis_events.has(RedisEvent::Evictions) => {
                "Redis is evicting keys: raise its `maxmemory`, or cache less."
            }
            Self::LowHitRate => "Longer TTLs would raise it, unless most keys are read only once.",
            Self::WastedHolds => {
                "`SNOWSHED SHAPES` shows which keys are waited for in vain. List them under `except`, \
                 or set `wait` to zero."
            }
            Self::TurningAway if recent.overflows > 0 => {
                "If the database has room, raise `max_fills` or `max_miss_rate`; or set `overflow` to \"miss\"."
            }
            Self::TurningAway if recent.degraded_reads > 0 => {
                "That lasts until `SNOWSHED DEGRADE rule OFF` or, under `slow_fill`, until fills are quick again."
            }
            Self::TurningAway => "`on_outage` can turn such reads into rationed misses.",
            Self::WritesRefused => {
                "Check that it is the primary, that it can save and reach its replicas, and that the \
                 application's user may write these keys."
            }
            Self::Overwrites => {
                "If the value carries a version or tags, each of them found it outdated and ran the query, \
                 and hits cannot be merged. Delete the key when it changes, or put the version in its name."
            }
            Self::Breakdown if refreshes_early => {
                "The key was new, deleted or long unread, so there was no old value to give them. \
                 Write it ahead of its readers, and overwrite it instead of deleting it."
            }
            Self::Breakdown => {
                "This rule keeps no old value. If the key had expired, a `stale` span would spare them the wait."
            }
            Self::Penetration if rule.absence.is_some() => {
                "Have the application cache its `absent` marker, and refuse ids with `valid`, `range` or `bloom`."
            }
            Self::Penetration => "Cache \"not found\" and set `absent`, with `valid`, `range` or `bloom`.",
            Self::Avalanche => {
                "`max_fills` caps the queries. Keys that expired together need more `jitter`; \
                 for keys that were deleted together, use `SNOWSHED EXPIRE` instead."
            }
            Self::Restart => {
                "`max_fills` caps the queries meanwhile. Persistence or a replica would keep the keys, \
                 and `[warm]` would refill them."
            }
            Self::Flush => {
                "`max_fills` caps the queries meanwhile. Next time, `SNOWSHED EXPIRE pattern OVER seconds` \
                 renews the keys without emptying the cache."
            }
            Self::RedisFull => "Raise its `maxmemory`, or set a `maxmemory-policy` that evicts.",
        }
    }
}

/// Something that has happened to Redis, and explains misses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RedisEvent {
    Evictions,
    /// Redis has refused a fill for some other reason than memory.
    Refusing,
    /// Redis has refused a write for want of memory.
    Full,
    Flush,
    Restart,
}

/// For how many more seconds each [`RedisEvent`] is taken for the cause.
#[derive(Debug, Default)]
pub struct RedisEvents([Cell<u32>; 5]);

impl RedisEvents {
    pub fn note(&self, event: RedisEvent) {
        self.0[event as usize].set(match event {
            RedisEvent::Evictions | RedisEvent::Refusing | RedisEvent::Full => 15,
            RedisEvent::Flush | RedisEvent::Restart => LOSS_SECONDS,
        });
    }

    pub fn has(&self, event: RedisEvent) -> bool {
        self.0[event as usize].get() > 0
    }

    /// The latest flush or restart, with the seconds since it was noticed, while that is recent.
    pub fn latest_loss(&self) -> Option<(Trouble, u32)> {
        let losses =
            [(RedisEvent::Flush, Trouble::Flush), (RedisEvent::Restart, Trouble::Restart)].into_iter();
        let recent = losses.filter(|(event, _)| self.has(*event));
        let aged = recent.map(|(event, trouble)| (trouble, LOSS_SECONDS - self.0[event as usize].get()));
        aged.min_by_key(|(_, age)| *age)
    }

    pub fn end_second(&self) {
        self.0.iter().for_each(|seconds| seconds.set(seconds.get().saturating_sub(1)));
    }
}
