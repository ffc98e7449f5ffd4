//! Key patterns, with the meaning that Redis's `KEYS` gives them.

use std::{ffi::c_char, fmt, mem};

use memchr::memmem;

/// A pattern, cut at its stars into pieces of fixed length so that matching never backtracks.
#[derive(Clone)]
pub struct Glob {
    source: Box<[u8]>,
    literal_prefix: Box<[u8]>,
    /// Every matching key has at least these pairs of bytes.
    pairs: Pairs,
    /// The piece before the first star.
    head: Piece,
    /// The pieces between stars.
    middle: Box<[Piece]>,
    /// The piece after the last star, or `None` if there is no star.
    tail: Option<Piece>,
}

/// A small Bloom filter of a text's pairs of neighbouring bytes. One pass over a key then rules out many
/// patterns, which matters for presets whose patterns all start with `*`.
#[derive(Clone, Copy)]
pub struct Pairs(u64);

impl Pairs {
    #[inline]
    pub fn of(text: &[u8]) -> Self {
        Self(
            text.windows(2)
                .fold(0, |bits, pair| bits | 1 << ((u32::from(pair[0]) * 9 + u32::from(pair[1])) % 64)),
        )
    }
}

impl Glob {
    /// As in Redis, any bytes are a pattern: an open `[` or a final `\` is not an error.
    pub fn new(pattern: &[u8]) -> Self {
        let (mut starred, mut current) = (Vec::new(), Vec::new());
        let mut rest = pattern;
        while let Some((&byte, after)) = rest.split_first() {
            rest = after;
            match (byte, after) {
                (b'*', _) => starred.push(mem::take(&mut current)),
                (b'?', _) => current.push(ByteSet::default().inverted()),
                (b'[', _) => current.push(take_class(&mut rest)),
                (b'\\', [escaped, after @ ..]) => {
                    current.push(ByteSet::of(*escaped));
                    rest = after;
                }
                _ => current.push(ByteSet::of(byte)),
            }
        }
        let literal_pairs = starred.iter().chain([&current]).flat_map(|sets| sets.windows(2));
        let literal_pairs =
            literal_pairs.filter_map(|pair| Some([pair[0].only_member()?, pair[1].only_member()?]));
        let pairs = Pairs(literal_pairs.fold(0, |bits, pair| bits | Pairs::of(&pair).0));
        let tail = (!starred.is_empty()).then(|| Piece::new(mem::take(&mut current)));
        let mut starred = starred.into_iter();
        let head = starred.next().unwrap_or(current);
        Self {
            source: pattern.into(),
            literal_prefix: head.iter().map_while(ByteSet::only_member).collect(),
            pairs,
            head: Piece::new(head),
            middle: starred.filter(|sets| !sets.is_empty()).map(Piece::new).collect(),
            tail,
        }
    }

    #[inline]
    pub fn matches(&self, key: &[u8]) -> bool {
        match self.tail {
            Some(_) => self.last_star(key).is_some(),
            None => self.head.fits(key),
        }
    }

    /// Returns false if a key with these pairs surely does not match.
    #[inline]
    pub fn might_match(&self, key: Pairs) -> bool {
        self.pairs.0 & !key.0 == 0
    }

    /// The text that the last `*` matched, with each earlier star taking as little as it can.
    #[inline]
    pub fn last_star<'k>(&self, key: &'k [u8]) -> Option<&'k [u8]> {
        let tail = self.tail.as_ref()?;
        // Redis lists the empty key for `*`, but not for `**`.
        if key.is_empty() && *self.source != *b"*" {
            return None;
        }
        let (start, rest) = key.split_at_checked(self.head.len())?;
        let (between, end) = rest.split_at(rest.len().checked_sub(tail.len())?);
        if !self.head.fits(start) || !tail.fits(end) {
            return None;
        }
        self.middle.iter().try_fold(between, |text, piece| Some(&text[piece.find(text)? + piece.len()..]))
    }

    /// Whether the pattern matches every key that starts with its literal prefix, and no other.
    pub fn is_just_a_prefix(&self) -> bool {
        self.source.strip_suffix(b"*") == Some(&self.literal_prefix) && self.has_star()
    }

    pub fn has_star(&self) -> bool {
        self.tail.is_some()
    }

    /// Whether a `?` or a class beside the last `*` can take a letter or a digit that belongs with the star's
    /// text.
    pub fn clips_last_star(&self) -> bool {
        let before = self.middle.last().unwrap_or(&self.head).sets().last();
        let after = self.tail.as_ref().and_then(|tail| tail.sets().first());
        before.into_iter().chain(after).any(|set| {
            set.only_member().is_none()
                && (b'0'..=b'z').any(|byte| byte.is_ascii_alphanumeric() && set.contains(byte))
        })
    }

    /// What every matching key starts with.
    pub fn literal_prefix(&self) -> &[u8] {
        &self.literal_prefix
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.source
    }
}

/// Returns a pattern that matches only this text.
pub fn escape(text: &str) -> String {
    let escaped =
        |letter: char| if "*?[]\\".contains(letter) { format!("\\{letter}") } else { letter.to_string() };
    text.chars().map(escaped).collect()
}

impl PartialEq for Glob {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for Glob {}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.source).fmt(f)
    }
}

impl fmt::Debug for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Glob(\"{}\")", self.source.escape_ascii())
    }
}

/// A stretch of pattern without stars.
#[derive(Clone)]
enum Piece {
    Literal(Box<[u8]>),
    Sets(Box<[ByteSet]>),
}

impl Piece {
    fn new(sets: Vec<ByteSet>) -> Self {
        match sets.iter().map(ByteSet::only_member).collect() {
            Some(bytes) => Self::Literal(bytes),
            None => Self::Sets(sets.into()),
        }
    }

    /// Returns no sets for plain text.
    fn sets(&self) -> &[ByteSet] {
        match self {
            Self::Literal(_) => &[],
            Self::Sets(sets) => sets,
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Literal(bytes) => bytes.len(),
            Self::Sets(sets) => sets.len(),
        }
    }

    #[inline]
    fn fits(&self, text: &[u8]) -> bool {
        match self {
            // The tail of `prefix*` is empty, and not worth a call to memcmp.
            Self::Literal(bytes) if bytes.is_empty() => text.is_empty(),
            Self::Literal(bytes) => **bytes == *text,
            Self::Sets(sets) => {
                sets.len() == text.len() && sets.iter().zip(text).all(|(s, b)| s.contains(*b))
            }
        }
    }

    fn find(&self, text: &[u8]) -> Option<usize> {
        match self {
            Self::Literal(bytes) => memmem::find(text, bytes),
            Self::Sets(sets) => text.windows(sets.len()).position(|window| self.fits(window)),
        }
    }
}

/// Reads what follows a `[`, up to its `]` or the end of the pattern.
fn take_class(rest: &mut &[u8]) -> ByteSet {
    let negated = rest.first() == Some(&b'^');
    *rest = &rest[usize::from(negated)..];
    let mut set = ByteSet::default();
    loop {
        *rest = match *rest {
            [b'\\', escaped, after @ ..] => {
                set.insert(*escaped);
                after
            }
            [b']', after @ ..] | after @ [] => {
                *rest = after;
                return if negated { set.inverted() } else { set };
            }
            [from, b'-', to, after @ ..] => {
                // Redis orders the ends as C chars, which are signed on x86.
                let (from, to) = (*from as c_char, *to as c_char);
                (from.min(to)..=from.max(to)).for_each(|member| set.insert(member.to_ne_bytes()[0]));
                after
            }
            [member, after @ ..] => {
                set.insert(*member);
                after
            }
        };
    }
}

#[derive(Clone, Copy, Default)]
struct ByteSet([u64; 4]);

impl ByteSet {
    fn of(byte: u8) -> Self {
        let mut set = Self::default();
        set.insert(byte);
        set
    }

    fn insert(&mut self, byte: u8) {
        self.0[usize::from(byte / 64)] |= 1 << (byte % 64);
    }

    fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] & (1 << (byte % 64)) != 0
    }

    fn inverted(self) -> Self {
        Self(self.0.map(|bits| !bits))
    }

    fn only_member(&self) -> Option<u8> {
        let members: u32 = self.0.iter().map(|bits| bits.count_ones()).sum();
        let word = self.0.iter().position(|bits| *bits != 0).filter(|_| members == 1)?;
        Some(word as u8 * 64 + self.0[word].trailing_zeros() as u8)
    }
}

#[cfg(test)]
mod tests;
