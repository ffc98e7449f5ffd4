//! Turns keys into the names of their shapes, and those names into patterns.

use super::secrets::{masked, suspicious_word};
use crate::protect::shape::{LONGEST_SHAPE, shape_of};

const NUMBER: &[u8] = b"{n}";
const HASH: &[u8] = b"{h}";
/// This stands for a part that takes too many forms to be anything but an id, such as a slug.
const TEXT: &[u8] = b"{*}";
const SEPARATORS: &[u8] = b":/._-|=";
/// A part that has taken more forms than this is taken for an id.
const MAX_SLUGS: usize = 12;
/// The limit is higher for a part that opens a name, or has an id after it, as that is probably a kind of
/// key.
const MAX_KINDS: usize = 128;
const MAX_PREFIXES: usize = 8192;

/// Returns the length of the `:1:` that Django puts before every key, or 0.
pub fn django_prefix_len(key: &[u8]) -> usize {
    match key {
        [b':', b'0'..=b'9', b':', ..] => 3,
        _ => 0,
    }
}

/// The start of a name, up to a separator.
#[derive(Default)]
struct Prefix {
    /// How many different parts have been seen to follow it.
    continuations: usize,
    /// Whether there were too many, so that the next part is an id.
    is_crowded: bool,
}

/// Names shapes as [`shape_of`] does, and also collapses ids that have no digits to give them away.
#[derive(Default)]
pub struct Namer {
    prefixes: foldhash::HashMap<Vec<u8>, Prefix>,
    shape: Vec<u8>,
}

impl Namer {
    pub fn name(&mut self, key: &[u8]) -> Vec<u8> {
        let (prefix, rest) = key.split_at(django_prefix_len(key));
        let mut shape = std::mem::take(&mut self.shape);
        shape_of(&masked(rest), &mut shape);
        shape.splice(..0, prefix.iter().copied());
        let name = collapse(&shape, |name, parent_len, rest| self.admits(name, parent_len, rest));
        self.shape = shape;
        name
    }

    /// Returns the name that a shape would have had, if its siblings had been seen first.
    pub fn with_hindsight(&self, name: &[u8]) -> Vec<u8> {
        collapse(name, |name, parent_len, _| {
            let parent = &name[..parent_len];
            !is_named(parent) || !self.prefixes.get(parent).is_some_and(|prefix| prefix.is_crowded)
        })
    }

    /// Whether the part that ends `name` may keep its own text, since its parent has had few such parts.
    fn admits(&mut self, name: &[u8], parent_len: usize, rest: &[u8]) -> bool {
        if self.prefixes.contains_key(name) {
            return true;
        } else if self.prefixes.len() >= MAX_PREFIXES {
            return false;
        }
        let parent = &name[..parent_len];
        let has_id = pieces(rest).any(|piece| piece == NUMBER || piece == HASH);
        let most = if has_id || !is_named(parent) { MAX_KINDS } else { MAX_SLUGS };
        let parent = self.prefixes.entry(parent.into()).or_default();
        if parent.continuations >= most {
            parent.is_crowded = true;
            return false;
        }
        parent.continuations += 1;
        self.prefixes.insert(name.into(), Prefix::default());
        true
    }
}

/// Copies a shape part by part. A part that `keeps` refuses becomes [`TEXT`], up to the next colon.
fn collapse(mut rest: &[u8], mut keeps: impl FnMut(&[u8], usize, &[u8]) -> bool) -> Vec<u8> {
    let mut name = Vec::with_capacity(rest.len());
    while let Some(part) = rest.split_inclusive(|byte| SEPARATORS.contains(byte)).next() {
        let parent_len = name.len();
        name.extend_from_slice(part);
        if keeps(&name, parent_len, &rest[part.len()..]) {
            rest = &rest[part.len()..];
            continue;
        }
        let (id, after) = rest.split_at(memchr::memchr(b':', rest).unwrap_or(rest.len()));
        name.truncate(parent_len);
        // A word such as `login` is kept, so that such keys are not taken for one more slug.
        name.extend_from_slice(if id.is_empty() || suspicious_word(id).is_some() { id } else { TEXT });
        name.extend(after.first());
        rest = after.get(1..).unwrap_or_default();
    }
    name
}

/// Splits a name into its placeholders and the stretches of text between them.
fn pieces(mut name: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let next = name.windows(3).position(is_placeholder).unwrap_or(name.len());
        name.split_off(..if next == 0 { 3 } else { next })
    })
}

fn is_placeholder(piece: &[u8]) -> bool {
    [NUMBER, HASH, TEXT].contains(&piece)
}

/// Whether the name has something besides ids and punctuation that a pattern could select it by.
pub fn is_named(name: &[u8]) -> bool {
    let mut text = pieces(name).filter(|piece| !is_placeholder(piece)).flatten();
    text.any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii())
}

/// Whether the shape's keys go on past the end of its name.
pub fn is_cut_short(name: &[u8]) -> bool {
    name.len() >= LONGEST_SHAPE
}

/// Returns a glob for the shape's keys, in which their own text has no special meaning.
pub fn pattern_of(name: &[u8]) -> String {
    const UNPRINTABLE: &str = "[^ -~]";
    // The cut may have gone through a placeholder.
    let whole = if is_cut_short(name) { name.strip_suffix(b"{") } else { None };
    let whole =
        whole.or(name.strip_suffix(b"{n")).or(name.strip_suffix(b"{h")).filter(|_| is_cut_short(name));
    let mut pattern = String::new();
    for piece in pieces(whole.unwrap_or(name)) {
        match piece {
            NUMBER => pattern += "[0-9]*",
            HASH | TEXT => pattern += "*",
            text => {
                for chunk in text.utf8_chunks() {
                    chunk.valid().chars().for_each(|letter| match letter {
                        '*' | '?' | '[' | ']' | '\\' => pattern.extend(['\\', letter]),
                        _ if letter.is_ascii_control() => pattern += UNPRINTABLE,
                        _ => pattern.push(letter),
                    });
                    pattern += &UNPRINTABLE.repeat(chunk.invalid().len());
                }
            }
        }
    }
    if is_cut_short(name) { pattern + "*" } else { pattern }
}

/// Returns a key that the shape could have. Its ids all start with a digit, as any id may.
pub fn specimen(name: &[u8]) -> Vec<u8> {
    pieces(name).flat_map(|piece| if is_placeholder(piece) { b"0" } else { piece }).copied().collect()
}
