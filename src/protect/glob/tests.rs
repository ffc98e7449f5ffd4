use std::{
    collections::BTreeSet,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use proptest::{collection::vec, prelude::*, sample::select};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::Glob;

const ALPHABET: &[u8] = b"ab*?[]^-\\{\0\xe9";

fn last_star<'k>(pattern: &str, key: &'k str) -> Option<&'k str> {
    Glob::new(pattern.as_bytes()).last_star(key.as_bytes()).map(|id| str::from_utf8(id).unwrap())
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn start_redis(folder: &std::path::Path) -> (Server, redis::Connection) {
    let socket = folder.join("redis.sock");
    let mut command = Command::new(std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).stdout(Stdio::null());
    let server = Server(command.current_dir(folder).spawn().expect("redis-server is installed"));
    let client = redis::Client::open(format!("unix://{}", socket.display())).unwrap();
    let connect = |_| client.get_connection().inspect_err(|_| thread::sleep(Duration::from_millis(20))).ok();
    (server, (0..1500).find_map(connect).expect("redis-server starts"))
}

#[test]
fn patterns_select_what_keys_lists() {
    let folder = tempfile::tempdir().unwrap();
    let (_server, mut redis) = start_redis(folder.path());
    let mut dice = StdRng::seed_from_u64(1);
    let mut text = |alphabet: &[u8], longest| -> Vec<u8> {
        (0..dice.random_range(0..=longest)).map(|_| *alphabet.choose(&mut dice).unwrap()).collect()
    };
    let mut keys: BTreeSet<_> = (0..250).flat_map(|_| [text(ALPHABET, 3), text(b"ab", 7)]).collect();
    keys.extend((0..=255).map(|byte| vec![byte]));
    let pairs: Vec<_> = keys.iter().map(|key| (key, 1)).collect();
    redis::cmd("MSET").arg(&pairs).exec(&mut redis).unwrap();

    let mut selective = 0;
    for _ in 0..1000 {
        for pattern in [text(ALPHABET, 6), text(b"ab*?", 7), [b"[", &text(ALPHABET, 5)[..]].concat()] {
            let listed: Vec<Vec<u8>> = redis::cmd("KEYS").arg(&pattern).query(&mut redis).unwrap();
            let glob = Glob::new(&pattern);
            let matched: BTreeSet<_> = keys.iter().filter(|key| glob.matches(key)).collect();
            assert_eq!(matched, listed.iter().collect(), "{glob:?}");
            selective += usize::from(!listed.is_empty());
        }
    }
    assert!(selective > 1500, "only {selective} patterns matched any key");
}

#[test]
fn last_star_is_the_id() {
    assert_eq!(last_star("post:*", "post:17"), Some("17"));
    assert_eq!(last_star("post:*", "post:"), Some(""));
    assert_eq!(last_star("*:post:*:html", "shop:post:17:html"), Some("17"));
    assert_eq!(last_star("post:**", "post:17"), Some("17"));
    assert_eq!(last_star("*:*", "a:b:c"), Some("b:c"));
    assert_eq!(last_star("post:*", "page:17"), None);
    assert_eq!(last_star("post:\\*", "post:*"), None);
}

#[test]
fn literal_prefix_ends_at_the_first_choice() {
    for (pattern, prefix) in
        [("post:*", "post:"), ("a\\*b?c", "a*b"), ("a[b][cd]", "ab"), ("*a", ""), ("ab", "ab")]
    {
        assert_eq!(Glob::new(pattern.as_bytes()).literal_prefix(), prefix.as_bytes(), "{pattern}");
    }
}

#[test]
fn many_stars_neither_backtrack_nor_recurse() {
    let key = vec![b'a'; 200_000];
    let stars = "*a".repeat(100_000);
    assert!(Glob::new(stars.as_bytes()).matches(&key));
    assert!(!Glob::new(format!("{stars}*b*").as_bytes()).matches(&key));
}

proptest! {
    #[test]
    fn matching_keys_start_with_the_literal_prefix(
        pattern in vec(select(&b"aab*?[]\\"[..]), 0..5),
        keys in vec(vec(select(&b"aab*"[..]), 0..4), 30),
    ) {
        let glob = Glob::new(&pattern);
        for key in keys.iter().filter(|key| glob.matches(key)) {
            prop_assert!(key.starts_with(glob.literal_prefix()));
        }
    }
}
