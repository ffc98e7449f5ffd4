//! What `snowshed advise` prints: a TOML file whose comments are the findings.
//!
//! The text is all printable ASCII, so that no key's name can act on a terminal or end a comment.

use std::time::{Duration, Instant};

use super::{
    habits,
    outlook::{Gain, Outlook},
    replay::Effects,
    sample::{Sample, Shape},
    suggest::{Advice, Kind, Suggestion, advise},
};
use crate::protect::{
    coordinator::{Library, first_patience},
    glob::Glob,
    rules::{Rule, Span},
};

const MAX_LISTED: usize = 40;
const MANY_KEYS: u64 = 10;

pub fn report(sample: &Sample, now: Instant) -> String {
    let length = duration((sample.length_ms + 50) / 100 * 100);
    if sample.shapes.is_empty() {
        return format!(
            "# No command on a key passed through the sidecar in {length}.\n\
             # Point the application at it, give it traffic, and run this again.\n"
        );
    }
    let (advice, shapes) = (advise(sample, now), &sample.shapes);
    let commands = shapes.iter().map(|shape| shape.counts.commands).sum::<u64>() + sample.unlisted;
    let sections = [
        verdict(sample, &advice.outlook),
        vec![format!("Sampled {commands} uses of keys in {length}. {{n}} is a number, {{h}} a hash, {{*}} any text.")],
        table(shapes),
        limits_reached(sample),
        section("TTLs that line up, which a rule's jitter spreads:", shapes.iter().filter_map(lined_up)),
        section("What limits a rule here:", habits(sample)),
        section("Already protected:", shapes.iter().filter_map(|shape| protected(shape, &advice))),
        section("Left out, with the sign that was seen:", advice.left_out.iter().map(|(shape, why)| format!("{}: {why}", label(shape)))),
        section("WARNING: these are left out above, but a rule covers them. Add them to its `except`:", advice.exposed.iter().filter_map(|shape| under_its_rule(shape))),
        vec![match advice.suggestions.len() {
            0 => "There is no rule to add.".into(),
            _ => "Check that these hold only what can be recomputed, then paste them at the end of the config file.".into(),
        }],
    ];
    let comment = |lines: &Vec<String>| lines.iter().map(|line| format!("# {line}\n")).collect::<String>();
    let comments: Vec<_> = sections.iter().filter(|lines| !lines.is_empty()).map(comment).collect();
    comments.join("#\n") + &advice.suggestions.iter().map(toml).collect::<String>()
}

fn verdict(sample: &Sample, outlook: &Outlook) -> Vec<String> {
    let Outlook { gain, today, flush_queries, flush_saved, hot_key } = *outlook;
    if flush_queries == 0.0 && today.queries == 0 {
        return vec![
            "Verdict: nothing that was seen would gain. No key was missed, filled and read back as a cached copy is.".into(),
            "  If some should have been, sample for longer than their TTL.".into(),
        ];
    }
    let heading = match gain {
        Gain::Today => "this application will gain from protection today.",
        Gain::OnBadDays => {
            "this application gains little today, but will after a flush or a hot key's expiry."
        }
        Gain::None => "this application will not gain from protection at this traffic.",
    };
    let mut lines = vec![
        format!("Verdict: {heading}"),
        format!(
            "  Today: it would have saved {} of {} queries. Added waiting: {}.",
            today.saved,
            today.queries,
            waiting(&today)
        ),
        format!(
            "  After a flush: an estimated {:.0} queries in place of up to {flush_queries:.0}, at the sampled read rates.",
            flush_queries - flush_saved
        ),
    ];
    lines.extend(hot_key.map(|(shape, crowd)| match crowd.round() {
        0.0 => "  When a key expires: none is read often enough to draw a second query.".into(),
        crowd => format!(
            "  When a hot key expires: an estimated 1 query in place of up to {}, for a key of {} with {:.0} reads a second.",
            crowd + 1.0,
            label(shape),
            sample.per_second(shape.hottest_key_hits)
        ),
    }));
    if sample.rules.iter().any(|rule| matches!(rule.protection.as_str(), "on" | "switched_on")) {
        lines.push("  Today's figure leaves out what the rules in force have saved already.".into());
    }
    lines
}

fn waiting(&Effects { delayed, delay, worst_delay, .. }: &Effects) -> String {
    match delayed {
        0 => "none".into(),
        1 => format!("{} ms for one read", delay.as_millis()),
        _ => {
            format!("{} ms over {delayed} reads, {} ms at worst", delay.as_millis(), worst_delay.as_millis())
        }
    }
}

fn habits(sample: &Sample) -> impl Iterator<Item = String> {
    let filled = sample.shapes.iter().filter(|shape| shape.counts.duplicate_fills > 0);
    let of_shapes =
        filled.filter_map(|shape| Some(format!("{}: {}", label(shape), habits::of_shape(shape)?)));
    habits::of_application(sample).chain(of_shapes)
}

fn section(heading: &str, lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.map(|line| format!("  {line}")).collect();
    if lines.len() > MAX_LISTED {
        let more = format!("  and {} more", lines.len() - MAX_LISTED);
        lines.splice(MAX_LISTED.., [more]);
    }
    if !lines.is_empty() {
        lines.insert(0, heading.into());
    }
    lines
}

fn table(shapes: &[Shape]) -> Vec<String> {
    let line = |[reads, hits, fills, time, duplicates, unfilled, ttl, name]: [&str; 8]| {
        format!(
            "{reads:>8}  {hits:>8}  {fills:>6}  {time:>15}  {duplicates:>15}  {unfilled:>8}  {ttl:>9}  {name}"
        )
    };
    let row = |shape: &Shape| {
        let counts = &shape.counts;
        let mean_fill_ms = counts.fill_us.checked_div(counts.fills * 1000);
        let cells = [
            Some(counts.reads.to_string()),
            (counts.hits * 100).checked_div(counts.reads).map(|rate| format!("{rate}%")),
            Some(counts.fills.to_string()),
            mean_fill_ms.map(|mean| format!("{mean}/{} ms", shape.slowest_fill_ms)),
            Some(counts.duplicate_fills.to_string()),
            Some(counts.unfilled.to_string()),
            ttl(shape),
            Some(label(shape)),
        ];
        line(cells.each_ref().map(|cell| cell.as_deref().unwrap_or("-")))
    };
    let titles =
        ["reads", "hit rate", "fills", "fill mean/worst", "duplicate fills", "unfilled", "TTL", "shape"];
    section(&format!("  {}", line(titles)), shapes.iter().map(row))
}

fn limits_reached(sample: &Sample) -> Vec<String> {
    let unfollowed = sample.shapes.iter().map(|shape| shape.counts.unfollowed).sum();
    let unlisted_misses = sample.shapes.iter().map(|shape| shape.counts.unlisted_misses).sum();
    let limits = [
        (unlisted_misses, "were misses that there was no room to replay, so savings are undercounted"),
        (unfollowed, "were on more keys than can be followed, so fills are undercounted"),
        (sample.unlisted, "were on more shapes than can be listed; the rules take no account of those"),
    ];
    limits.iter().filter(|(uses, _)| *uses > 0).map(|(uses, what)| format!("{uses} uses {what}.")).collect()
}

fn lined_up(shape: &Shape) -> Option<String> {
    let (together, ttl) = (shape.expiring_together, ttl(shape)?);
    (together >= MANY_KEYS && shape.rule.is_none() && shape.counts.reads > 0 && shape.word.is_none())
        .then(|| format!("{}: {together} keys expire in the same second (TTL {ttl})", label(shape)))
}

fn protected(shape: &Shape, advice: &Advice) -> Option<String> {
    under_its_rule(shape).filter(|_| !advice.exposed.iter().any(|exposed| std::ptr::eq(*exposed, shape)))
}

fn under_its_rule(shape: &Shape) -> Option<String> {
    Some(format!("{}: rule {}", label(shape), quoted(shape.rule.as_ref()?)))
}

fn label(shape: &Shape) -> String {
    let name = shape.name.escape_ascii();
    if shape.db == 0 { name.to_string() } else { format!("{name} (db {})", shape.db) }
}

fn ttl(shape: &Shape) -> Option<String> {
    let rounded = |ms: u64| duration(if ms < 1000 { ms } else { ms / 1000 * 1000 });
    let (shortest, longest) =
        shape.ttl_ms.map(|(shortest, longest)| (rounded(shortest), rounded(longest)))?;
    Some(if shortest == longest { shortest } else { format!("{shortest}-{longest}") })
}

fn duration(ms: u64) -> String {
    humantime::format_duration(Duration::from_millis(ms)).to_string().replace(' ', "")
}

fn toml(Suggestion { rules, kind, shapes, effects }: &Suggestion) -> String {
    let (Effects { queries, saved, .. }, waiting) = (*effects, waiting(effects));
    let library =
        shapes.iter().map(|shape| Library::named(shape.library.as_bytes())).min_by_key(|it| it.timeout());
    let slowest_ms = shapes.iter().map(|shape| shape.slowest_fill_ms).max().unwrap_or(0);
    let account = format!(
        "# Queries that it would have saved: {saved} of {queries}. Waiting that it would have added: {waiting}."
    );
    let heading = match kind {
        Kind::Shape => account,
        Kind::Preset(choice) => format!(
            "# This looks like {}. Use `--preset {}` or what follows, not both.\n{account}",
            choice.preset.name,
            choice.to_string().escape_default()
        ),
        Kind::Jitter(preset) => format!(
            "# These values were seen to be recomputed. The {preset} preset shortens no TTL, so this rule spreads\n\
             # their expiries. Keep it above any pasted rules of that preset."
        ),
    };
    let rules: Vec<_> =
        rules.iter().map(|rule| rule_toml(rule, slowest_ms, library.unwrap_or_default())).collect();
    format!("\n{heading}\n{}", rules.join("\n"))
}

fn rule_toml(rule: &Rule, slowest_ms: u64, library: Library) -> String {
    let globs =
        |globs: &[Glob]| match &globs.iter().map(|glob| quoted(&glob.to_string())).collect::<Vec<_>>()[..] {
            [only] => only.clone(),
            several => format!("[{}]", several.join(", ")),
        };
    let lines = [
        Some("[[rule]]".into()),
        (rule.name != rule.patterns[0].to_string()).then(|| format!("name = {}", quoted(&rule.name))),
        Some(format!("match = {}", globs(&rule.patterns))),
        (!rule.except.is_empty()).then(|| format!("except = {}", globs(&rule.except))),
        rule.db.map(|db| format!("db = {db}")),
        rule.jitter.chosen.then(|| match rule.jitter.span {
            Span::Share(0.0) => "jitter = \"-0%\"  # these keys may be state, so their TTLs stay exact".into(),
            _ => "jitter = \"-15%\"".into(),
        }),
        rule.fill_nx.then(|| "fill_nx = true  # the library fills with SET NX".into()),
        (u128::from(slowest_ms) >= first_patience(rule, library).as_millis()).then(|| {
            let seconds = (slowest_ms * 3 / 2).div_ceil(1000);
            format!("#wait = \"{seconds}s\"  # a fill took {slowest_ms} ms; set this if the client's read timeout is longer")
        }),
    ];
    lines.into_iter().flatten().map(|line| line + "\n").collect()
}

/// Quotes text as a TOML string. The toml crate would not escape characters that reorder or hide text.
fn quoted(text: &str) -> String {
    let escape = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        ' '..='~' => letter.into(),
        '\0'..='\u{ffff}' => format!("\\u{:04X}", u32::from(letter)),
        _ => format!("\\U{:08X}", u32::from(letter)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
