//! What a rule asks for, and which rule a key falls under.

use std::{collections::BTreeSet, ops::RangeInclusive, rc::Rc, time::Duration};

use super::{
    glob::{Glob, Pairs},
    prefixes::PrefixTree,
    words::Words,
};

/// The window of `stale = "auto"` under a loader, and after a soft expiry.
pub const AUTO_WINDOW: Span = Span::TtlUpTo(Duration::from_secs(60));
/// This limit keeps a huge share of a huge TTL within what Redis and an envelope's header can hold.
const LONGEST_SPAN_MS: u64 = 1 << 42;

#[derive(Clone, Debug)]
pub struct Rule {
    /// The rule's position in its [`RuleSet`].
    pub index: usize,
    /// The name is unique in the rule's set.
    pub name: String,
    pub patterns: Vec<Glob>,
    pub except: Vec<Glob>,
    pub db: Option<u32>,
    /// Whether the rule only counts. Its copy from [`Rule::observing`] is then put in force in its place.
    pub observe: bool,
    pub jitter: Jitter,
    pub stale: Stale,
    /// The longest that a read is held. `None` follows the client's timeout.
    pub wait: Option<Duration>,
    /// The default read timeout of a preset's library.
    pub client_timeout: Option<Duration>,
    /// The longest that a held read keeps another reply on its connection waiting.
    pub max_stall: Duration,
    /// A write that may hold an outdated row deletes its key.
    pub fence: bool,
    /// A reader who comes late in a fill loads the row again, in case it has changed.
    pub reload: bool,
    /// A value that was written before one of these keys last changed is a miss.
    pub invalidated_by: Vec<String>,
    /// How long a lease lasts. `None` follows the shape's fill times.
    pub lease: Option<Duration>,
    pub max_held: Option<usize>,
    pub fill_nx: bool,
    pub local: Option<Duration>,
    pub caps: Caps,
    pub overflow: Overflow,
    pub fallback: Option<Vec<u8>>,
    pub priority: Priority,
    pub on_outage: OnOutage,
    /// The longest that a sidecar keeps a fill which Redis is not there to take.
    pub outage_ttl: Duration,
    /// The URL from which values are loaded, with `{key}` in it.
    pub loader: Option<String>,
    pub absence: Option<Absence>,
}

impl Rule {
    /// Whether the rule stores its values in envelopes.
    #[inline]
    pub fn wraps(&self) -> bool {
        matches!(self.stale, Stale::Window(_)) || !self.invalidated_by.is_empty()
    }

    /// The rule that `--protect PATTERN` makes.
    pub fn with_defaults(pattern: &str) -> Self {
        Self {
            index: 0,
            name: pattern.to_owned(),
            patterns: vec![Glob::new(pattern.as_bytes())],
            except: Vec::new(),
            db: None,
            observe: false,
            jitter: Jitter { span: Span::Share(0.15), early: true, chosen: false },
            stale: Stale::Auto,
            wait: None,
            client_timeout: None,
            max_stall: Duration::from_millis(250),
            fence: false,
            reload: true,
            invalidated_by: Vec::new(),
            lease: None,
            max_held: None,
            fill_nx: false,
            local: None,
            caps: Caps::default(),
            overflow: Overflow::Miss,
            fallback: None,
            priority: Priority::Normal,
            on_outage: OnOutage::Error,
            outage_ttl: Duration::from_secs(5),
            loader: None,
            absence: None,
        }
    }

    /// A copy that selects the same keys and changes nothing about them.
    pub fn observing(&self) -> Self {
        Self {
            index: self.index,
            name: self.name.clone(),
            patterns: self.patterns.clone(),
            except: self.except.clone(),
            db: self.db,
            observe: true,
            jitter: Jitter { span: Span::Share(0.0), early: true, chosen: true },
            stale: Stale::Off,
            wait: Some(Duration::ZERO),
            lease: self.lease,
            fill_nx: self.fill_nx,
            // A Bloom filter must go on learning new ids, or it would refuse them once the rule is on again.
            absence: self.absence.clone().map(|absence| Absence { shadow: true, ..absence }),
            ..Self::with_defaults("*")
        }
    }

    /// Sets `stale`. A span lets values outlive their TTL, so the default jitter then lengthens the TTL too.
    pub fn with_stale(self, stale: Stale) -> Self {
        let early = if self.jitter.chosen { self.jitter.early } else { !matches!(stale, Stale::Window(_)) };
        Self { stale, jitter: Jitter { early, ..self.jitter }, ..self }
    }

    /// The text that the last `*` matched, in the first pattern that fits the key.
    pub fn id_of<'k>(&self, key: &'k [u8]) -> Option<&'k [u8]> {
        self.patterns.iter().find_map(|pattern| pattern.last_star(key))
    }

    /// Returns a sensitive word that the key has, and that none of the patterns which it fits spells out.
    fn unlisted_word(&self, key: &[u8]) -> Option<&'static str> {
        let found = Words::found_in(key);
        if found.is_empty() {
            return None;
        }
        let fitting = self.patterns.iter().filter(|pattern| pattern.matches(key));
        fitting.map(|pattern| Words::found_in(pattern.as_bytes())).fold(found, Words::without).first()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Span {
    /// A share of the TTL, where 0.15 is 15%.
    Share(f64),
    Fixed(Duration),
    /// The whole TTL, but no more than this.
    TtlUpTo(Duration),
}

impl Span {
    /// The span's length for a TTL, both in milliseconds.
    #[inline]
    pub fn millis(self, ttl_ms: u64) -> u64 {
        let whole_millis = |length: Duration| {
            length.as_secs().saturating_mul(1000).saturating_add(length.subsec_millis().into())
        };
        let millis = match self {
            Self::Share(share) => (ttl_ms as f64 * share) as u64,
            Self::Fixed(length) => whole_millis(length),
            Self::TtlUpTo(limit) => whole_millis(limit).min(ttl_ms),
        };
        millis.min(LONGEST_SPAN_MS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Jitter {
    pub span: Span,
    /// Whether the jitter is negative, and so moves the expiry earlier.
    pub early: bool,
    /// Whether the user or a preset set the jitter. The default one follows `stale` for its sign, and leaves
    /// deadlines such as `EXAT` alone.
    pub chosen: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stale {
    /// The default. A hot key is refreshed just before its deadline, and no value is served after its TTL.
    Auto,
    /// A key simply expires, with no early refresh and no envelope.
    Off,
    /// Every value gets an envelope, and may be served for this long after it is due.
    Window(Span),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Caps {
    /// Fills in flight on one sidecar, and on all of them together.
    pub max_fills: Option<usize>,
    pub fleet_max_fills: Option<usize>,
    /// Nils per second.
    pub max_miss_rate: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Miss,
    Error,
    Fallback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    Optional,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOutage {
    Error,
    Miss,
}

/// How the application says "no such row", and when snowshed may say it too.
#[derive(Clone, Debug)]
pub struct Absence {
    pub marker: Vec<u8>,
    pub ttl: Duration,
    pub valid: Option<regex::bytes::Regex>,
    pub range: Option<RangeInclusive<i64>>,
    pub bloom: Option<String>,
    /// Whether refusals are only counted, and not made.
    pub shadow: bool,
}

/// Why a key has the rule it has, or none.
#[derive(Debug)]
pub enum Coverage<'a> {
    Protected(&'a Rc<Rule>),
    NoMatch,
    Excepted(&'a Rc<Rule>),
    SensitiveWord(&'a Rc<Rule>, &'static str),
}

#[derive(Debug, Default)]
pub struct RuleSet {
    rules: Vec<Rc<Rule>>,
    /// Each pattern's rule, filed under the pattern's literal prefix. The pattern itself is there too, unless
    /// every key with that prefix matches it.
    patterns: PrefixTree<(Option<Glob>, Rc<Rule>)>,
}

impl RuleSet {
    pub fn new(rules: Vec<Rule>) -> Self {
        let rules: Vec<_> =
            rules.into_iter().enumerate().map(|(index, rule)| Rc::new(Rule { index, ..rule })).collect();
        let entries = rules.iter().flat_map(|rule| {
            rule.patterns.iter().map(|pattern| {
                let rest = (!pattern.is_just_a_prefix()).then(|| pattern.clone());
                (pattern.literal_prefix(), (rest, Rc::clone(rule)))
            })
        });
        Self { patterns: PrefixTree::new(entries.collect()), rules }
    }

    /// The rule that protects the key, if any.
    #[inline]
    pub fn find(&self, db: u32, key: &[u8]) -> Option<&Rc<Rule>> {
        match self.coverage(db, key) {
            Coverage::Protected(rule) => Some(rule),
            _ => None,
        }
    }

    pub fn coverage(&self, db: u32, key: &[u8]) -> Coverage<'_> {
        let Some(rule) = self.first_match(db, key) else {
            return Coverage::NoMatch;
        };
        if rule.except.iter().any(|pattern| pattern.matches(key)) {
            return Coverage::Excepted(rule);
        }
        match rule.unlisted_word(key) {
            Some(word) => Coverage::SensitiveWord(rule, word),
            None => Coverage::Protected(rule),
        }
    }

    fn first_match(&self, db: u32, key: &[u8]) -> Option<&Rc<Rule>> {
        let (mut first, mut pairs): (Option<&Rc<Rule>>, _) = (None, None);
        for candidates in self.patterns.along(key) {
            let to_beat = first.map_or(usize::MAX, |rule| rule.index);
            let pairs = (candidates.len() > 2).then(|| *pairs.get_or_insert_with(|| Pairs::of(key)));
            let fits =
                |pattern: &Glob| pairs.is_none_or(|pairs| pattern.might_match(pairs)) && pattern.matches(key);
            first = candidates
                .iter()
                .find(|(pattern, rule)| {
                    pattern.as_ref().is_none_or(fits) && rule.db.is_none_or(|only| only == db)
                })
                .filter(|(_, rule)| rule.index < to_beat)
                .map_or(first, |(_, rule)| Some(rule));
        }
        first
    }

    pub fn named(&self, name: &str) -> Option<&Rc<Rule>> {
        self.rules.iter().find(|rule| rule.name == name)
    }

    /// Each Bloom filter that a rule names, once.
    pub fn filter_names(&self) -> Vec<&str> {
        let names = self.rules.iter().filter_map(|rule| rule.absence.as_ref()?.bloom.as_deref());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Rc<Rule>> {
        self.rules.iter()
    }

    pub fn len(&self) -> usize {
        self.rules.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }
}

#[cfg(test)]
mod tests;
