//! Makes rules that select a sample's cached shapes, and none of its other shapes.

use std::{cmp::Reverse, collections::BTreeSet, time::Instant};

use super::{
    names::{Namer, is_cut_short, is_named, pattern_of, specimen},
    outlook::{Gain, Outlook},
    replay::{Effects, replay},
    safety::Safety,
    sample::{Sample, Shape},
};
use crate::{
    config::presets::{Choice, PRESETS},
    protect::{
        coordinator::Reason,
        glob::Glob,
        rules::{Jitter, Rule},
        words::sensitive_word,
    },
};

/// This leaves room, under the limit on rules, for those that the file already has.
const MAX_RULES: usize = 200;

pub struct Suggestion<'a> {
    /// Only a preset has more than one rule.
    pub rules: Vec<Rule>,
    pub kind: Kind,
    pub shapes: Vec<&'a Shape>,
    pub effects: Effects,
}

pub enum Kind {
    Shape,
    Preset(Choice),
    /// A rule that adds jitter to one shape of the named preset, which shortens no TTL itself.
    Jitter(&'static str),
}

#[derive(Default)]
pub struct Advice<'a> {
    pub suggestions: Vec<Suggestion<'a>>,
    /// The shapes that get no rule, each with the reason.
    pub left_out: Vec<(&'a Shape, String)>,
    /// The shapes that are unsafe to protect, and that a rule in force covers all the same.
    pub exposed: Vec<&'a Shape>,
    /// The outlook for all the shapes that a rule could protect, or does.
    pub outlook: Outlook<'a>,
}

struct Judged<'a> {
    shape: &'a Shape,
    safety: Safety,
    specimen: Vec<u8>,
}

impl Judged<'_> {
    fn is_unsafe(&self) -> bool {
        matches!(self.safety, Safety::Unsafe(_))
    }

    fn glob(&self) -> Glob {
        Glob::new(pattern_of(&self.shape.name).as_bytes())
    }

    /// Whether the rule would protect this shape. Rules skip keys with a sensitive word, so those need no
    /// `except`.
    fn falls_under(&self, rule: &Rule) -> bool {
        let fits = |globs: &[Glob]| globs.iter().any(|glob| glob.matches(&self.specimen));
        let is_selected = fits(&rule.patterns) || self.shape.may_be_from(&rule.name);
        is_selected
            && !fits(&rule.except)
            && (self.shape.word.is_none() || self.shape.has_a_harmless_word())
            && rule.db.is_none_or(|db| db == self.shape.db)
    }
}

pub fn advise<'a>(sample: &'a Sample, now: Instant) -> Advice<'a> {
    let judge = |shape| Judged { shape, safety: Safety::of(shape), specimen: specimen(&shape.name) };
    let all: Vec<_> = sample.shapes.iter().map(judge).collect();
    let presets: Vec<_> = guesses(sample).into_iter().filter_map(|guess| recognise(guess, &all)).collect();
    // A library that keeps its own expiry does so in the keys that the application names, too.
    let has_deadlines =
        presets.iter().any(|it| matches!(&it.kind, Kind::Preset(it) if it.preset.writes_deadlines()));
    let (mut advice, mut whole) = (Advice::default(), Outlook::default());
    let mut weigh = |rule: &Rule, shapes: &[&'a Shape]| {
        let outlook = Outlook::of(rule, shapes, sample, replay(rule, shapes, sample, now));
        whole = whole.plus(outlook);
        outlook
    };
    for judged @ Judged { shape, safety, .. } in &all {
        let is_in_preset = presets.iter().flat_map(|it| &it.shapes).any(|it| std::ptr::eq(*it, *shape));
        let outcome = match safety {
            Safety::Unsafe(why) => {
                advice.exposed.extend(shape.rule.as_ref().map(|_| shape));
                Err(why.clone())
            }
            Safety::Cached if !is_in_preset && shape.rule.is_some() => {
                weigh(&Rule::with_defaults("*"), &[shape]);
                continue;
            }
            _ if is_in_preset || shape.rule.is_some() => continue,
            Safety::Unproven(why) => Err(why.to_string()),
            Safety::Cached if advice.suggestions.len() >= MAX_RULES => {
                Err(format!("is not among the {MAX_RULES} busiest"))
            }
            Safety::Cached => {
                rule_for(judged, &all, has_deadlines).and_then(|rule| match weigh(&rule, &[shape]) {
                    Outlook { gain: Gain::None, today, .. } => Err(why_little_is_saved(shape, today)),
                    Outlook { today, .. } => Ok((rule, today)),
                })
            }
        };
        match outcome {
            Ok((rule, effects)) => advice.suggestions.push(Suggestion {
                rules: vec![rule],
                kind: Kind::Shape,
                shapes: vec![shape],
                effects,
            }),
            Err(why) => advice.left_out.push((shape, why)),
        }
    }
    let mut new_presets = Vec::new();
    for preset in presets {
        let is_new = preset.shapes.iter().any(|shape| shape.rule.is_none());
        let Outlook { gain, today: effects, .. } = weigh(&preset.rules[0], &preset.shapes);
        if is_new && gain == Gain::None {
            let reasons = preset.shapes.iter().map(|shape| (*shape, why_little_is_saved(shape, effects)));
            advice.left_out.extend(reasons);
            continue;
        }
        let room = MAX_RULES.saturating_sub(advice.suggestions.len());
        advice.suggestions.extend(jitter_rules(&preset, &all).into_iter().take(room));
        new_presets.extend(is_new.then_some(Suggestion { effects, ..preset }));
    }
    // The first rule that matches decides, even by its `except`. The rule for `user:*` excepts `user:*:*`, so
    // rules for longer names have to come before it.
    advice.suggestions.sort_by_key(|it| Reverse(it.shapes[0].name.split(|&byte| byte == b':').count()));
    advice.suggestions.extend(new_presets);
    make_names_unique(&mut advice.suggestions, sample);
    Advice { outlook: whole, ..advice }
}

/// A preset that takes anything keeps TTLs exact. These rules go before it, and spread its recomputed shapes.
fn jitter_rules<'a>(preset: &Suggestion<'a>, all: &[Judged<'a>]) -> Vec<Suggestion<'a>> {
    let Kind::Preset(choice) = &preset.kind else { return Vec::new() };
    let narrower = |judged: &Judged<'a>| {
        let shape = judged.shape;
        let is_wanted = choice.preset.takes_anything()
            && preset.shapes.iter().any(|it| std::ptr::eq(*it, shape))
            && shape.rule.as_ref().is_none_or(|rule| rule.starts_with(choice.preset.name))
            && judged.safety == Safety::Cached
            && shape.ttl_ms.is_some()
            && shape.is_recomputed()
            && is_named(after_prefix(&shape.name, choice));
        let mut rule = is_wanted.then(|| rule_for(judged, all, true))?.ok()?;
        if rule.patterns[0].has_star() {
            rule.except.extend(choice.rules().into_iter().flat_map(|wider| wider.except));
        }
        let (kind, effects) = (Kind::Jitter(choice.preset.name), Effects::default());
        Some(Suggestion { rules: vec![rule], kind, shapes: vec![shape], effects })
    };
    all.iter().filter_map(narrower).collect()
}

/// Returns the part of a shape's name that the application chose. Frameworks' prefixes end in "cache" or
/// "keyv".
fn after_prefix<'n>(name: &'n [u8], choice: &Choice) -> &'n [u8] {
    let given = Namer::default().name(choice.prefix.as_deref().unwrap_or_default().as_bytes());
    let ends = [&given[..], b"zc:k:", b"cache", b"keyv"].into_iter().filter(|part| !part.is_empty());
    let ends = ends.filter_map(|part| Some(memchr::memmem::rfind(name, part)? + part.len()));
    &name[ends.max().unwrap_or(0)..]
}

fn why_little_is_saved(shape: &Shape, effects: Effects) -> String {
    if let Effects { saved: saved @ 1.., queries, .. } = effects {
        return format!("its rule would have saved only {saved} of {queries} queries, and no key is hot");
    }
    let why = match effects.obstacle {
        _ if shape.counts.duplicate_fills == 0 => {
            "no two callers filled a key at once; sample at a busier time"
        }
        _ if shape.counts.unprotected_misses > 0 => "it is read in a way that is not protected",
        Some(Reason::SharedConnection) => "its fills outlast `max_stall` on a shared connection",
        Some(Reason::ClientTimeout) => "its fills outlast what its client is known to wait for; see `wait`",
        Some(Reason::NoFill) => "its fills come too late, or not at all",
        _ => "its callers could not have waited for each other",
    };
    format!("a rule would have saved no query: {why}")
}

fn guesses(sample: &Sample) -> Vec<Choice> {
    let texts: BTreeSet<_> = sample.shapes.iter().filter_map(|shape| shape.preset.as_deref()).collect();
    let mut guesses: Vec<Choice> = texts.into_iter().filter_map(|text| text.parse().ok()).collect();
    guesses.sort_by_key(|guess| PRESETS.iter().position(|preset| preset.name == guess.preset.name));
    guesses
}

/// Returns the preset's rules, if the sample shows well enough that the application uses that framework.
fn recognise<'a>(guess: Choice, all: &[Judged<'a>]) -> Option<Suggestion<'a>> {
    let (mut rules, text) = (guess.rules(), Some(guess.to_string()));
    let own: Vec<_> = all.iter().filter(|it| it.shape.preset == text && !it.is_unsafe()).collect();
    let cached = || own.iter().filter(|it| it.safety == Safety::Cached);
    let prefix_parts = guess.prefix.as_ref().map_or(1, |prefix| prefix.split(':').count());
    let groups: BTreeSet<_> =
        own.iter().filter_map(|it| it.shape.name.split(|&byte| byte == b':').nth(prefix_parts)).collect();
    let is_seen = |group: &str| groups.contains(group.as_bytes());
    let is_convincing = match guess.preset.name {
        // Any application might have a `blog:posts:1`, a `site:page:1`, or a prefix of ten characters.
        "wordpress" => is_seen("posts") && ["post_meta", "post-queries", "terms"].into_iter().any(is_seen),
        "drupal" => {
            ["bootstrap", "discovery", "dynamic_page_cache"].into_iter().any(is_seen) && groups.len() > 1
        }
        "symfony" => {
            let is_a_word = guess
                .prefix
                .iter()
                .all(|prefix| !prefix.contains(|it: char| it.is_ascii_uppercase() || it.is_ascii_digit()));
            !is_a_word && cached().any(|it| it.shape.counts.mget_reads == it.shape.counts.reads)
        }
        "magento" => cached().any(|it| it.shape.name.starts_with(b"zc:k:") || it.shape.counts.mget_reads > 0),
        "flask" => own.iter().any(|it| it.shape.counts.reads > 0),
        _ => cached().count() > 0,
    };
    // An application may keep anything under its framework's prefix.
    let is_suspect =
        |it: &Judged| it.is_unsafe() || it.shape.counts.unasked_writes > 0 && it.safety != Safety::Cached;
    for rule in &mut rules {
        for suspect in all.iter().filter(|it| is_suspect(it)) {
            if suspect.falls_under(rule) {
                rule.except.push(suspect.glob());
            }
        }
    }
    let is_kept = |it: &&&Judged| rules.iter().any(|rule| it.falls_under(rule));
    let shapes: Vec<_> = own.iter().filter(is_kept).map(|it| it.shape).collect();
    (is_convincing && !shapes.is_empty()).then_some(Suggestion {
        rules,
        kind: Kind::Preset(guess),
        shapes,
        effects: Effects::default(),
    })
}

/// Makes a rule for one cached shape, with an `except` for each other shape that its pattern would take in.
fn rule_for(cached: &Judged, all: &[Judged], sets_jitter: bool) -> Result<Rule, String> {
    let (shape, pattern) = (cached.shape, pattern_of(&cached.shape.name));
    if let Some(word) = sensitive_word(pattern.as_bytes()) {
        return Err(format!("would need a pattern with the word '{word}'"));
    }
    let base = Rule::with_defaults(&pattern);
    let (jitter, fill_nx) = (Jitter { chosen: sets_jitter, ..base.jitter }, shape.counts.nx_fills > 0);
    let mut rule = Rule { db: Some(shape.db), jitter, fill_nx, ..base };
    if pattern.ends_with('*') && !pattern.ends_with("\\*") && !is_cut_short(&shape.name) {
        // `user:1:invitation` is not a `user:{n}`, and may be too rare to be in the sample.
        rule.except.push(Glob::new(format!("{pattern}:*").as_bytes()));
    }
    for other in all.iter().filter(|other| other.safety != Safety::Cached) {
        if !other.falls_under(&rule) {
            continue;
        } else if !other.glob().matches(&cached.specimen) {
            rule.except.push(other.glob());
        } else if other.is_unsafe() || other.shape.counts.unasked_writes > 0 {
            return Err(format!("no pattern tells it from {}", other.shape.name.escape_ascii()));
        }
    }
    Ok(rule)
}

/// Renames the rules whose names are taken, by a rule in force or by the same pattern in another database.
fn make_names_unique(suggestions: &mut [Suggestion], sample: &Sample) {
    let mut taken: foldhash::HashSet<_> = sample.rules.iter().map(|rule| rule.name.clone()).collect();
    let mut number = 0;
    for rule in suggestions.iter_mut().flat_map(|suggestion| &mut suggestion.rules) {
        while !taken.insert(rule.name.clone()) {
            number += 1;
            rule.name = format!("advised-{number}");
        }
    }
}
