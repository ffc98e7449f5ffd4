//! What a `.wire` file may say about a reply.

use std::{collections::HashMap, ops::RangeInclusive};

use crate::support::{Reply, Word, words};

/// Replies saved by `$name`.
pub type Variables = HashMap<String, Reply>;

pub enum Pattern {
    Any,
    Exactly(Reply),
    Between(RangeInclusive<i64>),
    ErrorStarting(String),
    Containing(Vec<u8>),
    /// An envelope around these bytes.
    Wrapped(Vec<u8>),
    Frame(Vec<u8>),
    Variable(String),
    List(Vec<Pattern>),
    Push(Vec<Pattern>),
    Not(Box<Pattern>),
}

impl Pattern {
    pub fn parse_all(text: &str) -> Vec<Self> {
        let mut words = words(text, b"[]").into_iter();
        let patterns = Self::list(&mut words);
        assert!(words.next().is_none() && !patterns.is_empty(), "cannot read the pattern {text:?}");
        patterns
    }

    fn list(words: &mut impl Iterator<Item = Word>) -> Vec<Self> {
        std::iter::from_fn(|| Self::parse(words)).collect()
    }

    /// `None` at the end of a list.
    fn parse(words: &mut impl Iterator<Item = Word>) -> Option<Self> {
        let word = words.next()?;
        let Some(bare) = word.bare() else { return Some(Self::Exactly(Reply::Bulk(word.bytes))) };
        let mut operand = || words.next().expect("an operand").bytes;
        Some(match bare {
            "]" => return None,
            "[" => Self::List(Self::list(words)),
            "push" => {
                assert_eq!(operand(), b"[", "a list follows push");
                Self::Push(Self::list(words))
            }
            "any" => Self::Any,
            "nil" => Self::Exactly(Reply::Nil),
            "error" => Self::ErrorStarting(String::new()),
            "has" => Self::Containing(operand()),
            "wrapped" => Self::Wrapped(operand()),
            "frame" => Self::Frame(operand()),
            "not" => Self::Not(Box::new(Self::parse(words).expect("a pattern after not"))),
            _ => Self::number(bare).unwrap_or_else(|| match bare.split_at(1) {
                ("+", status) => Self::Exactly(Reply::Status(status.to_owned())),
                ("-", code) => Self::ErrorStarting(code.to_owned()),
                ("$", _) => Self::Variable(bare.to_owned()),
                _ => panic!("{bare:?} is not a pattern"),
            }),
        })
    }

    fn number(text: &str) -> Option<Self> {
        let (low, high) = text.split_once("..").unwrap_or((text, text));
        let high = if high.is_empty() { i64::MAX } else { high.parse().ok()? };
        Some(Self::Between(low.parse().ok()?..=high))
    }

    pub fn matches(&self, reply: &Reply, frame: &[u8], variables: &mut Variables) -> bool {
        match (self, reply) {
            (Self::Any, _) => true,
            (Self::Exactly(expected), _) => expected == reply,
            (Self::Between(range), Reply::Int(number)) => range.contains(number),
            (Self::ErrorStarting(code), _) => reply.fails_with(code),
            (Self::Containing(text), _) => memchr::memmem::find(frame, text).is_some(),
            (Self::Wrapped(value), Reply::Bulk(stored)) => {
                stored.len() > value.len() && stored.ends_with(value)
            }
            (Self::Frame(expected), _) => expected == frame,
            (Self::Variable(name), _) => {
                variables.entry(name.clone()).or_insert_with(|| reply.clone()) == reply
            }
            (Self::List(patterns), Reply::Array(items)) | (Self::Push(patterns), Reply::Push(items)) => {
                patterns.len() == items.len()
                    && patterns
                        .iter()
                        .zip(items)
                        .all(|(pattern, item)| pattern.matches(item, frame, variables))
            }
            (Self::Not(pattern), _) => !pattern.matches(reply, frame, variables),
            _ => false,
        }
    }
}
