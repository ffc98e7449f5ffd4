//! Words that mark a key as a login, a lock or a limit rather than a cached copy.

pub const SENSITIVE_WORDS: [&str; 23] = [
    "session",
    "sess",
    "login",
    "password",
    "token",
    "otp",
    "nonce",
    "csrf",
    "captcha",
    "verify",
    "verification",
    "reset",
    "lock",
    "lockout",
    "mutex",
    "throttle",
    "ratelimit",
    "limiter",
    "rl",
    "quota",
    "attempt",
    "idempotency",
    // Its results are polled for, and nobody who misses one will fill it.
    "celery",
];

/// A subset of [`SENSITIVE_WORDS`], one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words(u32);

const PLACES: usize = 4;
const GROUPS: usize = 16;

/// For each byte, one bit for each of the first few places of each group of words, clear if a word
/// of the group allows the byte there. A shift and a look-up per byte thus rule out nearly every key.
static FORBIDDEN: [u64; 256] = {
    let (mut table, mut cell) = ([u64::MAX; 256], 0);
    while cell < 256 * PLACES * SENSITIVE_WORDS.len() {
        let (byte, place, index) = (cell % 256, cell / 256 % PLACES, cell / 256 / PLACES);
        let word = SENSITIVE_WORDS[index].as_bytes();
        if place >= word.len() || word[place] == (byte as u8).to_ascii_lowercase() {
            table[byte] &= !(1 << (place * GROUPS + index % GROUPS));
        }
        cell += 1;
    }
    table
};

#[inline]
fn advance(state: u64, byte: u8) -> u64 {
    state << GROUPS | FORBIDDEN[usize::from(byte)]
}

/// The groups with a word that may have started [`PLACES`] bytes back.
#[inline]
fn candidates(state: u64) -> u64 {
    !state >> ((PLACES - 1) * GROUPS)
}

/// Lets the shortest word, at the very end, fill its places.
const PADDING: [u8; 2] = [0; 2];

impl Words {
    #[inline]
    pub fn found_in(text: &[u8]) -> Self {
        let step = |(state, all): (u64, u64), byte: &u8| (advance(state, *byte), all & advance(state, *byte));
        let (_, all) = PADDING.iter().fold(text.iter().fold((u64::MAX, u64::MAX), step), step);
        if candidates(all) == 0 { Self(0) } else { Self::search(text) }
    }

    fn search(text: &[u8]) -> Self {
        let (mut state, mut found) = (u64::MAX, 0);
        for (at, byte) in text.iter().chain(&PADDING).enumerate() {
            state = advance(state, *byte);
            let mut groups = candidates(state);
            while groups != 0 {
                for index in (groups.trailing_zeros() as usize..SENSITIVE_WORDS.len()).step_by(GROUPS) {
                    found |= u32::from(stands_at(text, at + 1 - PLACES, SENSITIVE_WORDS[index])) << index;
                }
                groups &= groups - 1;
            }
        }
        Self(found)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn first(self) -> Option<&'static str> {
        SENSITIVE_WORDS.get(self.0.trailing_zeros() as usize).copied()
    }
}

/// One of the [`SENSITIVE_WORDS`] that the key has, in any case and with an optional plural s.
pub fn sensitive_word(key: &[u8]) -> Option<&'static str> {
    Words::found_in(key).first()
}

#[cold]
fn stands_at(text: &[u8], start: usize, word: &str) -> bool {
    let end = start + word.len();
    text.get(start..end).is_some_and(|letters| letters.eq_ignore_ascii_case(word.as_bytes()))
        && breaks_at(text, start)
        && (breaks_at(text, end) || matches!(text[end], b's' | b'S') && breaks_at(text, end + 1))
}

/// Whether one word may end and another start just before `at`.
fn breaks_at(text: &[u8], at: usize) -> bool {
    let letter = |at: usize| text.get(at).filter(|byte| byte.is_ascii_alphabetic());
    let (Some(before), Some(after)) = (at.checked_sub(1).and_then(letter), letter(at)) else {
        return true;
    };
    // accessToken, or CSRFToken.
    after.is_ascii_uppercase()
        && (before.is_ascii_lowercase() || letter(at + 1).is_some_and(u8::is_ascii_lowercase))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    #[test]
    fn words_count_in_any_case_and_in_camel_case() {
        for (key, word) in [
            ("cache:sessions:1", "session"),
            ("accessToken", "token"),
            ("PHPREDIS_SESSION:1", "session"),
            ("myCSRFValue", "csrf"),
            ("JWTToken", "token"),
            ("userOTPs", "otp"),
            ("apiRateLimit:7", "ratelimit"),
            ("7lockout7", "lockout"),
            ("allauth:rl", "rl"),
        ] {
            assert_eq!(sensitive_word(key.as_bytes()), Some(word), "{key}");
        }
    }

    #[test]
    fn parts_of_longer_words_do_not_count() {
        for key in
            ["", "l", "block:1", "BLOCK", "url", "shortURL", "URLs", "preset", "tokenizer", "lockss", "loc"]
        {
            assert_eq!(sensitive_word(key.as_bytes()), None, "{key}");
        }
    }

    proptest! {
        #[test]
        fn lower_case_keys_split_at_whatever_is_not_a_letter(
            parts in prop::collection::vec(
                prop_oneof![select(&SENSITIVE_WORDS[..]), select(&["s", "b", ":", "7", "é", "r"][..])],
                0..8,
            ),
        ) {
            let key = parts.concat();
            let runs: Vec<_> = key.split(|c: char| !c.is_ascii_alphabetic()).collect();
            let has = |word: &&str| runs.iter().any(|run| run == word || run.strip_suffix('s') == Some(word));
            prop_assert_eq!(sensitive_word(key.as_bytes()), SENSITIVE_WORDS.into_iter().find(has));
        }
    }
}
