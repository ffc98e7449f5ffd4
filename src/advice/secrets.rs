//! Keys that may belong to a login, and the parts of keys that must not be printed.

use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use crate::protect::words::end_of_first_word;

/// These words are too common in cached data for every rule to skip, but are reason enough not to suggest a
/// rule.
const SUSPICIOUS_WORDS: &str = "auth oauth sid secret credential apikey signin logout remember invite \
    invitation code pin sms magic confirm confirmation ban banned axes counter semaphore lease leader locked \
    redlock queue sidekiq cart";
/// These stems count inside a longer word too, as in `usersession`.
const SUSPICIOUS_STEMS: [&str; 7] = ["session", "sessid", "passw", "login", "token", "throttl", "ratelimit"];
const SHORTEST_TOKEN: usize = 16;

pub fn suspicious_word(name: &[u8]) -> Option<&'static str> {
    words(name).find_map(suspicious_part).map(|(word, _)| word)
}

/// Returns the key with `{h}` for each random token, and `{*}` for each e-mail address and for all that
/// follows a word such as `session`.
pub fn masked(key: &[u8]) -> Vec<u8> {
    static IDS: LazyLock<Regex> = LazyLock::new(|| {
        let (address, token) = (r"[[:alnum:].+]+@[\w-]+\.[\w.-]+", r"((?:[a-z]{3,}[-_/])*)([\w+/-]+)");
        Regex::new(&format!("(?-u){address}|{token}")).expect("a valid pattern")
    });
    let mask = |found: &Captures| match found.get(2) {
        None => b"{*}".to_vec(),
        Some(token) if is_random(token.as_bytes()) => [&found[1], b"{h}"].concat(),
        Some(_) => found[0].to_vec(),
    };
    let mut end = end_of_first_suspicious_word(key).unwrap_or(key.len());
    // The word may be inside an id, of which no part must be left.
    let around = IDS.captures_iter(key).find(|found| found.get_match().end() >= end);
    if let Some(found) = around.filter(|found| found.get_match().start() < end) {
        let kept = found.get(1).map_or(found.get_match().start(), |start| start.end());
        if end > kept && mask(&found) != found[0] {
            end = found.get_match().end();
        }
    }
    end += usize::from(key.get(end).is_some_and(|byte| b":/._-|=".contains(byte)));
    let rest: &[u8] = if end < key.len() { b"{*}" } else { b"" };
    [&IDS.replace_all(&key[..end], mask), rest].concat()
}

/// Whether the text looks like Base64. A capital, or a change between letters and digits, starts a new run at
/// about every other character there, and only at every fourth or later in camel case.
fn is_random(text: &[u8]) -> bool {
    let goes_on = |a: &u8, b: &u8| !b.is_ascii_uppercase() && a.is_ascii_digit() == b.is_ascii_digit();
    text.len() >= SHORTEST_TOKEN
        && text.windows(2).any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
        && text.chunk_by(goes_on).count() * 7 > text.len() * 2
}

fn end_of_first_suspicious_word(key: &[u8]) -> Option<usize> {
    let mut start = 0;
    let suspicious = words(key).find_map(|word| {
        start += word.len();
        suspicious_part(word).map(|(_, end)| start - word.len() + end)
    });
    suspicious.into_iter().chain(end_of_first_word(key)).min()
}

/// Splits a name into words, and also yields each byte between them.
fn words(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    name.chunk_by(|a, b| {
        a.is_ascii_alphabetic()
            && b.is_ascii_alphabetic()
            && (a.is_ascii_uppercase() || b.is_ascii_lowercase())
    })
}

/// Returns the listed word or stem that makes this word suspicious, and where in the word it ends.
fn suspicious_part(word: &[u8]) -> Option<(&'static str, usize)> {
    let word = str::from_utf8(word).ok().filter(|word| word.len() > 2)?.to_ascii_lowercase();
    let is_it = |known: &&str| matches!(word.strip_prefix(known), Some("" | "s"));
    let whole = SUSPICIOUS_WORDS.split(' ').find(is_it).map(|known| (known, word.len()));
    whole
        .or_else(|| SUSPICIOUS_STEMS.into_iter().find_map(|stem| Some((stem, word.find(stem)? + stem.len()))))
}
