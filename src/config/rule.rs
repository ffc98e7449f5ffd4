//! Parses and checks one `[[rule]]`.

use std::{ops::RangeInclusive, time::Duration};

use regex::bytes::Regex;

use super::{
    error::Result,
    names::Section,
    table::{Entry, Table, Value},
    values::{self, HOUR, MILLISECOND, MINUTE, SECOND, auto_or, choice, duration, integer},
};
use crate::protect::{
    glob::Glob,
    rules::{AUTO_WINDOW, Absence, Caps, OnOutage, Overflow, Priority, Rule, Stale},
};

pub(super) const OVERFLOWS: &[(&str, Overflow)] =
    &[("miss", Overflow::Miss), ("error", Overflow::Error), ("fallback", Overflow::Fallback)];
pub(super) const PRIORITIES: &[(&str, Priority)] =
    &[("normal", Priority::Normal), ("optional", Priority::Optional)];
pub(super) const OUTAGES: &[(&str, OnOutage)] = &[("error", OnOutage::Error), ("miss", OnOutage::Miss)];
/// The values of `guard`, each with whether the guard then only counts.
pub(super) const GUARDS: &[(&str, bool)] = &[("enforce", false), ("shadow", true)];

/// Each key of `invalidated_by` adds a command to every read under the rule.
const MAX_INVALIDATORS: usize = 8;

pub(super) fn parse(table: &Table) -> Result<Rule> {
    table.refuse_unknown(Section::Rule)?;
    let matching = table.require("match", "\"cache:*\"")?;
    let patterns = matching.texts(values::pattern)?;
    let first = patterns.first().ok_or_else(|| matching.error("expected at least one pattern"))?;
    let base = with_flagged(table, Rule::with_defaults(&first.to_string()))?;
    let mut rule = Rule {
        name: table.text("name", values::name)?.unwrap_or(base.name),
        except: table.get("except").map_or(Ok(Vec::new()), |entry| entry.texts(values::pattern))?,
        db: table.scalar("db", integer(0..=i32::MAX as u32))?,
        observe: table.scalar("observe", values::boolean)?.unwrap_or(base.observe),
        lease: table.scalar("lease", auto_or(duration(MILLISECOND..=HOUR)))?.flatten(),
        max_stall: table
            .scalar("max_stall", duration(Duration::ZERO..=5 * MINUTE))?
            .unwrap_or(base.max_stall),
        invalidated_by: invalidated_by(table)?,
        fill_nx: table.scalar("fill_nx", values::boolean)?.unwrap_or(base.fill_nx),
        local: table.scalar("local", duration(Duration::ZERO..=5 * SECOND))?.filter(|age| !age.is_zero()),
        caps: Caps {
            max_fills: table.scalar("max_fills", values::max_fills)?.flatten(),
            fleet_max_fills: table.scalar("fleet_max_fills", values::max_fills)?.flatten(),
            max_miss_rate: table.scalar("max_miss_rate", values::rate)?,
        },
        overflow: table.scalar("overflow", choice(OVERFLOWS))?.unwrap_or(base.overflow),
        fallback: bytes(table, "fallback", "fallback_hex")?,
        priority: table.scalar("priority", choice(PRIORITIES))?.unwrap_or(base.priority),
        on_outage: table.scalar("on_outage", choice(OUTAGES))?.unwrap_or(base.on_outage),
        outage_ttl: table.scalar("outage_ttl", duration(MILLISECOND..=24 * HOUR))?.unwrap_or(base.outage_ttl),
        loader: table.scalar("loader", loader)?,
        absence: absence(table, &patterns)?,
        patterns,
        ..base
    };
    if rule.on_outage != OnOutage::Miss {
        table.forbid(
            &["outage_ttl"],
            "needs `on_outage = \"miss\"`, without which no fill is kept in an outage",
        )?;
    }
    if rule.overflow == Overflow::Fallback && rule.fallback.is_none() {
        table.forbid(
            &["overflow"],
            "\"fallback\" needs `fallback` or `fallback_hex`: the bytes to answer with",
        )?;
    }
    match rule.stale {
        Stale::Off => {
            table.forbid(&["loader"], "needs an old value to serve meanwhile, so `stale` cannot be zero")?;
            table.forbid(
                &["invalidated_by"],
                "needs envelopes to date the values, so `stale` cannot be zero",
            )?
        }
        Stale::Auto if rule.loader.is_some() => rule = rule.with_stale(Stale::Window(AUTO_WINDOW)),
        _ => {}
    }
    Ok(rule)
}

/// Applies the settings that are also flags.
pub(super) fn with_flagged(table: &Table, rule: Rule) -> Result<Rule> {
    let jitter = table.scalar("jitter", values::jitter)?.unwrap_or(rule.jitter);
    let stale = table.scalar("stale", values::stale)?.unwrap_or(rule.stale);
    let rule = Rule { jitter, ..rule }.with_stale(stale);
    Ok(Rule {
        wait: table.scalar("wait", auto_or(duration(Duration::ZERO..=5 * MINUTE)))?.unwrap_or(rule.wait),
        max_held: table.scalar("max_held", integer(0..=1_000_000))?,
        fence: table.scalar("fence", values::boolean)?.unwrap_or(rule.fence),
        reload: table.scalar("reload", values::boolean)?.unwrap_or(rule.reload),
        ..rule
    })
}

fn invalidated_by(table: &Table) -> Result<Vec<String>> {
    let Some(entry) = table.get("invalidated_by") else { return Ok(Vec::new()) };
    let keys = entry.texts(|key| match key.is_empty() || key.contains('*') {
        true => Err("expected the whole name of a key, such as \"wp:posts:last_changed\"".into()),
        false => Ok(key.to_owned()),
    })?;
    if keys.len() > MAX_INVALIDATORS {
        return Err(entry.error(format!("expected at most {MAX_INVALIDATORS} keys")));
    }
    Ok(keys)
}

fn bytes(table: &Table, as_text: &str, as_hex: &str) -> Result<Option<Vec<u8>>> {
    let parse = |entry: &Entry| {
        if entry.name == as_hex { entry.text(values::hex_bytes) } else { entry.text(|text| Ok(text.into())) }
    };
    table.either(as_text, as_hex)?.map(parse).transpose()
}

fn loader(text: &str) -> Result<String, String> {
    let expected = "expected an http:// URL in ASCII with {key} in its path or query, \
        such as \"http://127.0.0.1:8080/cache?key={key}\"";
    let rest = text.split_once("://").map(|(_, rest)| rest).ok_or(expected)?;
    let (authority, target) = rest.split_at(rest.find(['/', '?']).ok_or(expected)?);
    let plain = text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    // A key in the authority would let a client choose the host that is called.
    if !plain || authority.is_empty() || authority.contains(['{', '}']) || !target.contains("{key}") {
        return Err(expected.into());
    }
    values::http_url(text)?;
    Ok(format!("http://{rest}"))
}

fn absence(table: &Table, patterns: &[Glob]) -> Result<Option<Absence>> {
    let Some(marker) = bytes(table, "absent", "absent_hex")? else {
        let reason = "needs `absent` or `absent_hex`: a nil would send the application to the database, \
            so a key can only be refused with the application's own \"not found\" marker";
        return table.forbid(&["valid", "range", "bloom", "guard", "absent_ttl"], reason).map(|()| None);
    };
    if !patterns.iter().all(Glob::has_star) {
        table.forbid(
            &["range", "bloom"],
            "needs a * in each `match` pattern: the id is what the last * matches",
        )?;
    }
    if let Some(pattern) = patterns.iter().find(|pattern| pattern.clips_last_star()) {
        let reason = format!(
            "would refuse real rows: the id is only what the last * of {:?} matches, so remove the ? or [...] \
             beside that *, and describe the id with `valid`",
            pattern.to_string()
        );
        table.forbid(&["range", "bloom"], &reason)?;
    }
    Ok(Some(Absence {
        marker,
        ttl: table.scalar("absent_ttl", duration(MILLISECOND..=5 * MINUTE))?.unwrap_or(MINUTE),
        valid: table.text("valid", regex)?,
        range: table.get("range").map(range).transpose()?,
        bloom: table.text("bloom", values::name)?,
        shadow: table.scalar("guard", choice(GUARDS))?.unwrap_or(false),
    }))
}

fn regex(text: &str) -> Result<Regex, String> {
    Regex::new(text).map_err(|error| {
        // The last line has the cause; those before it quote the text.
        let report = error.to_string();
        let cause = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("expected a regular expression such as '^post:\\d+$' ({cause})")
    })
}

fn range(entry: &Entry) -> Result<RangeInclusive<i64>> {
    if let Value::List(ends) = &entry.value
        && let [Value::Bare(low), Value::Bare(high)] = &ends[..]
        && let (Ok(low), Ok(high)) = (low.parse(), high.parse())
        && low <= high
    {
        return Ok(low..=high);
    }
    Err(entry.error("expected two whole numbers, the lower first, such as [1, 1000000]"))
}
