//! Words that mark a key as a login, a lock or a limit rather than a cached copy.
//!
//! Every protected key is searched on every command, and nearly none has a word. So one pass of the shift-or
//! algorithm looks for the first four letters of all the words at once, and only its few finds are spelled out.

/// An underscore stands for any one character that is not a letter, or for none.
pub const SENSITIVE_WORDS: [&str; 40] = [
    "session",
    "sess",
    "login",
    "password",
    "token",
    "jwt",
    "otp",
    "totp",
    "2fa",
    "mfa",
    "two_factor",
    "nonce",
    "csrf",
    "captcha",
    "verify",
    "verification",
    "reset",
    "revoke",
    "revoked",
    "revocation",
    "blacklist",
    "blacklisted",
    "blocklist",
    "denylist",
    "replay",
    "lock",
    "lockout",
    "mutex",
    "heartbeat",
    "throttle",
    "throttled",
    "rate_limit",
    "rate_limited",
    "limiter",
    "rl",
    "quota",
    "cooldown",
    "attempt",
    "idempotency",
    // Celery's results are polled for, and nobody who misses one will fill it.
    "celery",
];

/// A subset of [`SENSITIVE_WORDS`], one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words(u64);

/// The pass compares this many of a word's first letters.
const PLACES: usize = 4;
/// The pass has 64 bits of state, one for each place of each group, so words have to share groups.
const GROUPS: usize = 16;

/// The words of each group. A group lets through any mixture of its words' first letters, so the short
/// words, which allow any byte in their last places, are kept apart from the rest.
static MEMBERS: [u64; GROUPS] = {
    let (mut members, mut index) = ([0; GROUPS], 0);
    while index < SENSITIVE_WORDS.len() {
        let word = SENSITIVE_WORDS[index].as_bytes();
        let group = match word.len() {
            2 => 0,
            3 => 1,
            _ => 2 + (word[0] as usize + word[1] as usize) % (GROUPS - 2),
        };
        members[group] |= 1 << index;
        index += 1;
    }
    members
};

/// For each byte, one bit for each of the first few places of each group of words, clear if a word
/// of the group allows the byte there. A shift and a look-up per byte thus rule out nearly every key.
static FORBIDDEN: [u64; 256] = {
    let (mut table, mut cell) = ([u64::MAX; 256], 0);
    while cell < PLACES * SENSITIVE_WORDS.len() {
        let (place, index, mut group, mut byte) = (cell % PLACES, cell / PLACES, 0, 0);
        while MEMBERS[group] & 1 << index == 0 {
            group += 1;
        }
        let word = SENSITIVE_WORDS[index].as_bytes();
        while byte < 256 {
            let lower = (byte as u8).to_ascii_lowercase();
            let is_allowed = match place < word.len() {
                true if word[place] == b'_' => !lower.is_ascii_alphabetic() || lower == word[place + 1],
                true => lower == word[place],
                false => true,
            };
            table[byte] &= !((is_allowed as u64) << (place * GROUPS + group));
            byte += 1;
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

/// These bytes follow the text, so that the shortest word can fill all its places at the very end.
const PADDING: [u8; 2] = [0; 2];

/// Returns false for nearly every text that has none of the words, and never for one that has.
#[inline]
fn may_have_a_word(text: &[u8]) -> bool {
    let step = |(state, all): (u64, u64), byte: &u8| (advance(state, *byte), all & advance(state, *byte));
    let (_, all) = PADDING.iter().fold(text.iter().fold((u64::MAX, u64::MAX), step), step);
    candidates(all) != 0
}

/// The index and the end of each word in the text, from left to right.
fn occurrences(text: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let mut state = u64::MAX;
    text.iter().chain(&PADDING).enumerate().flat_map(move |(at, byte)| {
        state = advance(state, *byte);
        let words = set_bits(candidates(state)).flat_map(|group| set_bits(MEMBERS[group]));
        words.filter_map(move |index| Some((index, end_of(SENSITIVE_WORDS[index], text, at + 1 - PLACES)?)))
    })
}

fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then_some(bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

impl Words {
    #[inline]
    pub fn found_in(text: &[u8]) -> Self {
        if may_have_a_word(text) { Self::search(text) } else { Self(0) }
    }

    fn search(text: &[u8]) -> Self {
        Self(occurrences(text).fold(0, |found, (index, _)| found | 1 << index))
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

/// Where the leftmost of the [`SENSITIVE_WORDS`] in the key ends.
pub fn end_of_first_word(key: &[u8]) -> Option<usize> {
    occurrences(key).next().map(|(_, end)| end)
}

/// Where the word ends, if it stands in the text at `start`.
#[cold]
fn end_of(word: &str, text: &[u8], start: usize) -> Option<usize> {
    let mut end = start;
    for letter in word.bytes() {
        let byte = text.get(end)?;
        match letter {
            b'_' => end += usize::from(!byte.is_ascii_alphabetic()),
            _ if byte.eq_ignore_ascii_case(&letter) => end += 1,
            _ => return None,
        }
    }
    // "2fa" also turns up inside hashes, and in a URL after an encoded slash.
    let is_code = |byte: &u8| byte.is_ascii_hexdigit() || *byte == b'%';
    if word == "2fa" && text[..start].last().into_iter().chain(text.get(end)).any(is_code) {
        return None;
    }
    let is_plural = matches!(text.get(end), Some(b's' | b'S')) && breaks_at(text, end + 1);
    (breaks_at(text, start) && (is_plural || breaks_at(text, end))).then_some(end + usize::from(is_plural))
}

/// Whether one word may end and another start just before `at`.
fn breaks_at(text: &[u8], at: usize) -> bool {
    let letter = |at: usize| text.get(at).filter(|byte| byte.is_ascii_alphabetic());
    let (Some(before), Some(after)) = (at.checked_sub(1).and_then(letter), letter(at)) else {
        return true;
    };
    // A capital starts a word in `accessToken`, and in `CSRFToken`.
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
            ("apiRateLimit:7", "rate_limit"),
            ("rate-limits:7", "rate_limit"),
            ("ratelimit", "rate_limit"),
            ("TwoFactor:7", "two_factor"),
            ("pending2FA", "2fa"),
            ("user:7:2fa", "2fa"),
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

    #[test]
    fn ordinary_keys_have_no_word() {
        for key in [
            "posts:limit:10",
            "feed?limit=20&offset=40",
            "exchange_rate:EUR",
            "page:92fa37d1",
            "order:0f8fad5b-02fa-469f",
            "page:docs%2Fa",
        ] {
            assert_eq!(sensitive_word(key.as_bytes()), None, "{key}");
        }
    }

    #[test]
    fn common_keys_are_ruled_out_without_a_search() {
        for key in ["cache:product:1234", "user:42:profile", "wp:post_meta:17", "views/posts/index"] {
            assert!(!may_have_a_word(key.as_bytes()), "{key}");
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
            prop_assume!(!key.contains("2fa"));
            let whole = key.replace("rate_limit", "ratelimit").replace("two_factor", "twofactor");
            let runs: Vec<_> = whole.split(|c: char| !c.is_ascii_alphabetic()).collect();
            let has = |word: &&str| {
                let word = word.replace('_', "");
                runs.iter().any(|run| *run == word || run.strip_suffix('s') == Some(&word))
            };
            prop_assert_eq!(sensitive_word(key.as_bytes()), SENSITIVE_WORDS.into_iter().find(has));
        }
    }
}
