//! What a rule asks for, and which rule a key falls under.

use std::{ops::RangeInclusive, rc::Rc, time::Duration};

use super::glob::Glob;

#[derive(Debug)]
pub struct Rule {
    /// Position in its [`RuleSet`].
    pub index: usize,
    /// Unique in its set.
    pub name: String,
    pub patterns: Vec<Glob>,
    pub except: Vec<Glob>,
    pub db: Option<u32>,
    pub jitter: Jitter,
    pub stale: Stale,
    pub wait: Duration,
    /// `None` follows the shape's fill times.
    pub lease: Option<Duration>,
    pub max_held: Option<usize>,
    pub fill_nx: bool,
    pub local: Option<Duration>,
    pub caps: Caps,
    pub overflow: Overflow,
    pub fallback: Option<Vec<u8>>,
    pub priority: Priority,
    pub on_outage: OnOutage,
    /// A URL with `{key}` in it.
    pub loader: Option<String>,
    pub absence: Option<Absence>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Span {
    /// Of the TTL: 0.15 is 15%.
    Share(f64),
    Fixed(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Jitter {
    pub span: Span,
    /// Negative jitter: expiry moves earlier.
    pub early: bool,
    /// The user set it, so nothing learned may override it.
    pub chosen: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stale {
    /// Only fills get a window, and it serves one lease.
    Auto,
    /// No envelope is written.
    Off,
    /// Every value gets this window.
    Vouched(Span),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Caps {
    pub max_fills: Option<usize>,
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
#[derive(Debug)]
pub struct Absence {
    pub marker: Vec<u8>,
    pub ttl: Duration,
    pub valid: Option<regex::bytes::Regex>,
    pub range: Option<RangeInclusive<i64>>,
    pub bloom: Option<String>,
    /// Count refusals without making them.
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
}
