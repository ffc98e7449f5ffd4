//! What `snowshed doctor` makes of the facts that it has gathered.

use std::{fmt, time::Duration};

use bytesize::ByteSize;
use redis::InfoDict;

use super::{RuleNote, Sample};
use crate::protect::{
    coordinator::{Library, Reason},
    rules::{Rule, Span},
};

const NEARLY_FULL: f64 = 0.9;
/// Fragmentation below this many bytes says nothing, whatever its ratio.
const NOTABLE_WASTE: u64 = 100 << 20;
/// A new rule holds some reads in vain while it learns its keys and clients.
const LEARNING_MISSES: u64 = 100;
const NOTABLE_WAIT_MS: u64 = 1000;
const NOTABLE_MISSES: u64 = 10;
const SMALL_JITTER: f64 = 0.05;
const LARGE_JITTER: f64 = 0.5;
/// This much jitter spreads a burst of expiries well enough, however long the TTL is.
const AMPLE_JITTER_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// The check could not be made.
    Skipped,
    Warning,
    /// Protection or the cache itself does not work.
    Fault,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub level: Level,
    pub text: String,
}

impl Level {
    pub fn of(self, text: impl Into<String>) -> Finding {
        Finding { level: self, text: text.into() }
    }
}

impl fmt::Display for Finding {
    /// Parts of the text come from Redis, and must not act on the terminal.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Skipped => "skipped",
            Level::Warning => "warning",
            Level::Fault => "FAULT",
        };
        write!(f, "{level:<8} {}", self.text.replace(char::is_control, " "))
    }
}

/// A field of a server's `INFO`, or an empty text if it has none.
fn text(info: &InfoDict, name: &str) -> String {
    info.get(name).unwrap_or_default()
}

fn number(info: &InfoDict, name: &str) -> u64 {
    info.get(name).unwrap_or(0)
}

/// Which of two commands a server has. They show what it can do, whatever version it claims: Kvrocks says 4.0.
#[derive(Clone, Copy)]
pub struct Commands {
    /// `HELLO` came with Redis 6.0.
    pub has_hello: bool,
    /// `GETEX` came with Redis 6.2.
    pub has_getex: bool,
}

pub fn version(info: &InfoDict, commands: Commands) -> Finding {
    let claim = |name: &str| {
        let version = text(info, &format!("{}_version", name.to_ascii_lowercase()));
        (!version.is_empty()).then(|| format!("{name} {version}"))
    };
    let name = ["Valkey", "Kvrocks", "Dragonfly", "Redis"].into_iter().find_map(claim);
    let name = name.as_deref().unwrap_or("an unknown server");
    match commands {
        Commands { has_getex: true, .. } => Level::Ok.of(format!("reachable, and runs {name}")),
        Commands { has_hello: true, .. } => Level::Warning.of(format!(
            "{name} lacks commands that snowshed uses, such as GETEX: upgrade to Redis 6.2 or later"
        )),
        _ => Level::Fault
            .of(format!("{name} is too old, as it lacks HELLO and GETEX: upgrade to Redis 6.2 or later")),
    }
}

pub fn role(info: &InfoDict, expects_cluster: bool, expects_replicas: bool) -> Option<Finding> {
    Some(if text(info, "redis_mode") == "sentinel" || text(info, "server_mode") == "sentinel" {
        Level::Fault.of("this is a Sentinel: use a redis+sentinel://host:port/name URL")
    } else if number(info, "cluster_enabled") == 1 && !expects_cluster {
        Level::Fault.of("this is a Cluster node: use a redis+cluster:// URL")
    } else if text(info, "role") == "slave" {
        Level::Fault.of("this is a replica, which takes no fills or leases: point `upstream` at its primary")
    } else if expects_replicas && number(info, "connected_slaves") == 0 {
        Level::Warning.of("no replica is connected, so there is none to fail over to: add one")
    } else {
        return None;
    })
}

pub fn eviction_policy(info: &InfoDict) -> Finding {
    const ONLY_WITH_TTL: &str = "only keys with a TTL are evicted, so writes fail if the others fill it";
    let policy = text(info, "maxmemory_policy");
    let (level, advice) = match policy.as_str() {
        "allkeys-lfu" => (Level::Ok, "it keeps the most used keys, which suits a cache".into()),
        "allkeys-lru" => {
            (Level::Ok, "it suits a cache; allkeys-lfu also keeps hot keys through a crawl".into())
        }
        "volatile-lru" | "volatile-lfu" => {
            (Level::Ok, format!("it suits a cache beside lasting data; {ONLY_WITH_TTL}"))
        }
        "allkeys-random" => {
            (Level::Warning, "hot keys are evicted as often as cold ones: use allkeys-lfu".into())
        }
        "volatile-random" => {
            (Level::Warning, "hot keys are evicted as often as cold ones: use volatile-lfu".into())
        }
        "volatile-ttl" => (
            Level::Warning,
            "leases and stale values are evicted first, so sidecars stop sharing fills: use volatile-lfu"
                .into(),
        ),
        "noeviction" => (
            Level::Warning,
            "once Redis is full, fills fail and every miss reaches the database: use allkeys-lfu, \
             or volatile-lfu if it also holds queues or other keys with no TTL"
                .into(),
        ),
        _ => (Level::Skipped, "snowshed has no advice on it; allkeys-lfu suits a cache".to_owned()),
    };
    level.of(format!("maxmemory-policy is {policy}: {advice}"))
}

pub fn memory(info: &InfoDict) -> Vec<Finding> {
    let (used, limit, evicted) =
        (number(info, "used_memory"), number(info, "maxmemory"), number(info, "evicted_keys"));
    let share = used as f64 / limit as f64;
    let usage = format!("memory: {} of {} used ({:.0}%)", ByteSize(used), ByteSize(limit), share * 100.0);
    let mut findings = vec![match text(info, "maxmemory_policy").as_str() {
        _ if limit == 0 => Level::Warning.of(format!(
            "maxmemory is not set, so Redis grows from its {} until the host kills it: set it to about 75% of the RAM",
            ByteSize(used)
        )),
        _ if share < NEARLY_FULL => Level::Ok.of(usage),
        "noeviction" => Level::Fault.of(format!("{usage}, and writes fail at 100%: raise maxmemory or let Redis evict")),
        _ => Level::Warning.of(format!("{usage}; an evicted key has no stale value to serve: raise maxmemory")),
    }];
    if evicted > 0 {
        findings.push(Level::Warning.of(format!(
            "{evicted} keys have been evicted since Redis started: raise maxmemory, or shorten TTLs"
        )));
    }
    let waste = number(info, "used_memory_rss").saturating_sub(used);
    if waste > NOTABLE_WASTE.max(used / 2) {
        findings.push(
            Level::Warning.of(format!("{} is lost to fragmentation: set activedefrag yes", ByteSize(waste))),
        );
    }
    findings
}

/// Each entry is a command's name and how long it ran. Arguments are left out, since they could be secrets.
pub fn slow_log(entries: &[(String, Duration)]) -> Finding {
    let Some((command, took)) = entries.iter().max_by_key(|(_, took)| *took) else {
        return Level::Ok.of("the slow log has nothing from the last day");
    };
    let remedy = match command.as_str() {
        "KEYS" => "use SCAN",
        "DEL" => "use UNLINK",
        "FLUSHALL" | "FLUSHDB" => "use SNOWSHED EXPIRE",
        _ => "see SLOWLOG GET",
    };
    Level::Warning.of(format!(
        "the slow log has {} commands from the last day; the worst, {command}, stopped every read for {} ms: {remedy}",
        entries.len(),
        took.as_millis()
    ))
}

/// What a scan of Redis found under one rule.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    pub keys: u64,
    /// Keys that the rule's patterns match, but that an earlier rule, `except` or a sensitive word takes
    /// away.
    pub taken_away: u64,
    pub longest_ttl_ms: Option<u64>,
}

/// Reports whether the rule protects any of the `scanned` keys, which are all of Redis's if `is_complete`.
pub fn coverage(
    rule: &Rule,
    running: Option<&RuleNote>,
    matches: &Matches,
    scanned: u64,
    is_complete: bool,
) -> Finding {
    let among = format!("{} {scanned} keys", if is_complete { "Redis's" } else { "the first" });
    match *matches {
        Matches { keys: keys @ 1.., .. } => Level::Ok.of(format!("protects {keys} of {among}")),
        _ if running.is_some_and(|running| running.reads > 0) => {
            Level::Ok.of(format!("has keys that are read, though none is among {among} just now"))
        }
        Matches { taken_away: lost @ 1.., .. } => Level::Warning.of(format!(
            "protects nothing: an earlier rule, `except` or a word such as 'session' takes all {lost} keys \
             that it matches; SNOWSHED INSPECT <key> tells which"
        )),
        _ => Level::Warning.of(format!(
            "matches nothing among {among}: check `match`{} against the names that `snowshed advise` shows",
            if rule.db.is_some() { " and `db`" } else { "" }
        )),
    }
}

pub fn jitter(rule: &Rule, longest_ttl_ms: Option<u64>) -> Finding {
    let span = rule.jitter.span;
    let share = match (span, longest_ttl_ms) {
        (Span::Share(0.0) | Span::Fixed(Duration::ZERO), _) => {
            return Level::Ok
                .of("no jitter, so TTLs are exact; `snowshed advise` finds keys that are safe to spread");
        }
        (Span::Share(share), _) => share,
        (_, Some(ttl)) => span.millis(ttl) as f64 / ttl as f64,
        (_, None) => return Level::Skipped.of("jitter: no key has a TTL to compare it with"),
    };
    let (sign, harm) = match rule.jitter.early {
        true => ("-", "values are recomputed long before their TTL"),
        false => ("", "values live far beyond their TTL"),
    };
    let size = match span {
        Span::Fixed(length) => {
            format!(
                "jitter of {sign}{} ({:.1}% of the longest TTL left)",
                humantime::format_duration(length),
                share * 100.0
            )
        }
        _ => format!("jitter of {sign}{:.1}%", share * 100.0).replace(".0%", "%"),
    };
    if share < SMALL_JITTER && longest_ttl_ms.is_none_or(|ttl| span.millis(ttl) < AMPLE_JITTER_MS) {
        Level::Warning.of(format!(
            "{size} is too small: keys written together still expire together; set jitter = \"{sign}15%\""
        ))
    } else if share > LARGE_JITTER {
        Level::Warning.of(format!("{size} is too large: {harm}; set jitter = \"{sign}15%\""))
    } else {
        Level::Ok.of(size)
    }
}

/// Reports whether the rule's keys are read in a way that it can protect.
pub fn reads(running: &RuleNote, sample: &Sample, matches: &Matches) -> Finding {
    let protected = running.reads;
    let shapes = sample.shapes.iter().filter(|shape| shape.rule.as_ref() == Some(&running.name));
    let kinds = shapes.flat_map(|shape| {
        let counts = &shape.counts;
        [
            (counts.script_calls, "scripts"),
            (
                counts.structure_commands + counts.queue_commands,
                "commands that neither read nor store a cached value",
            ),
            (counts.unprotected_misses, "misses in transactions that write or watch"),
            (counts.takes, "GETDEL and GETSET"),
        ]
    });
    match kinds.max().filter(|(count, _)| *count > protected) {
        Some((count, kind)) => Level::Warning.of(format!(
            "its keys are read in ways that are not protected: {count} {kind} in {} s, against {protected} \
             protected reads since the sidecar started; the rule saves those callers no query",
            sample.length_ms / 1000,
        )),
        None if protected > 0 => Level::Ok.of(format!("the sidecar has protected {protected} reads")),
        None if matches.keys > 0 => Level::Warning.of(
            "the sidecar has protected no read of its keys yet: if the application is running, it bypasses the \
             sidecar or reads them in ways that are not protected",
        ),
        None => Level::Skipped.of("reads: the sidecar has seen none yet"),
    }
}

/// Reports what the rule has saved and cost since the sidecar started, and what keeps it from saving more.
pub fn account(running: &RuleNote) -> Vec<Finding> {
    let RuleNote { saved, misses, held_in_vain_ms, .. } = *running;
    if saved + misses == 0 {
        return Vec::new();
    }
    let balance =
        format!("reads merged on this sidecar: {saved}; held for nothing: {held_in_vain_ms} ms in all");
    let spared_ms = saved.saturating_mul(running.slowest_fill_ms.unwrap_or(0));
    let balance = if misses >= LEARNING_MISSES && held_in_vain_ms > spared_ms.max(NOTABLE_WAIT_MS) {
        Level::Warning.of(format!(
            "{balance}, more time than the rule has saved: narrow the rule to the shapes that gain in \
             SNOWSHED SHAPES, or set wait = \"0s\""
        ))
    } else {
        Level::Ok.of(balance)
    };
    let unmerged = Reason::ALL.into_iter().filter_map(|why| {
        let count = *running.unmerged.get(why.name())?;
        let level = if count > saved.max(NOTABLE_MISSES) { Level::Warning } else { Level::Ok };
        Some(level.of(format!("misses not merged: {count}, as {}", obstacle(why))))
    });
    [balance].into_iter().chain(unmerged).collect()
}

fn obstacle(why: Reason) -> &'static str {
    match why {
        Reason::NoFill => "no fill came: list flags under `except`, and set `absent` for missing rows",
        Reason::PoolFull => "held reads had filled the client's pool, or `max_held`: enlarge it",
        Reason::SharedConnection => {
            "other replies were waiting on their connection: raise `max_stall`, or use a pool"
        }
        Reason::ClientTimeout => {
            "the fill outlasted the client's timeout, or `wait`: raise it, or set `stale`"
        }
        Reason::OwnFill => "their callers had a fill of their own to make",
        Reason::UnprotectedRead => "they were a kind of read that is not protected",
        Reason::Other => "they were cancelled, or `wait` is zero",
    }
}

/// Reports whether each library's reads can be held for as long as the rule's fills take.
pub fn fill_time(rule: &Rule, running: &RuleNote) -> Vec<Finding> {
    let Some(took) = running.slowest_fill_ms else {
        return vec![Level::Skipped.of("fill times: the sidecar has seen no fill yet")];
    };
    let enough = took.saturating_mul(3).div_ceil(200) * 100;
    let judge = |(library, most): &(String, u64)| {
        let is_unknown = Library::named(library.as_bytes()).timeout().or(rule.client_timeout).is_none();
        let (limit, cure) = match rule.wait {
            Some(_) => (format!("the `wait` of {most} ms"), None),
            None if is_unknown => (
                format!("the {most} ms for which a client with an unknown read timeout is held"),
                Some("for longer fills, set `wait` to 80% of that timeout"),
            ),
            None => (format!("the {most} ms for which {} is held", library.escape_default()), None),
        };
        match cure {
            _ if *most == 0 => Level::Ok.of(format!("fills take up to {took} ms, and no read is held")),
            Some(cure) if took < *most => {
                Level::Ok.of(format!("fills take up to {took} ms, within {limit}; {cure}"))
            }
            None if took < *most => Level::Ok.of(format!("fills take up to {took} ms, within {limit}")),
            _ => Level::Warning.of(format!(
                "fills take up to {took} ms, slower than {limit}, so its misses reach the database: \
                 set wait = \"{enough}ms\", and the client's read timeout above that"
            )),
        }
    };
    let mut findings: Vec<_> = running.patience_ms.iter().map(judge).collect();
    // A fixed `wait` is the same for every library, so one finding is enough.
    findings.truncate(if rule.wait.is_some() { 1 } else { usize::MAX });
    findings
}
