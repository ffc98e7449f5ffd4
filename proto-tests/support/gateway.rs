//! Makes a real server answer as a hosted service is documented to. No service was contacted.

use std::{
    env,
    io::{BufReader, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    thread,
};

use redis_protocol::redis_keyslot;

use super::{Command, Redis, Reply, acceptor::Acceptor};

type Words = Vec<Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// Redis Cloud and Enterprise, and Azure Managed Redis.
    Enterprise,
    /// Azure Cache for Redis.
    Azure,
    /// ElastiCache Serverless.
    Serverless,
    Upstash,
    Dragonfly,
}

impl Profile {
    pub const ALL: [Self; 5] =
        [Self::Enterprise, Self::Azure, Self::Serverless, Self::Upstash, Self::Dragonfly];

    /// The one that `$PROFILE` names.
    pub fn chosen() -> Option<Self> {
        let name = env::var("PROFILE").ok().filter(|name| !name.is_empty())?;
        let is_named = |profile: &Self| format!("{profile:?}").eq_ignore_ascii_case(&name);
        Some(
            Self::ALL
                .into_iter()
                .find(is_named)
                .unwrap_or_else(|| panic!("PROFILE is one of {:?}", Self::ALL)),
        )
    }

    /// The rules' settings that have no effect on it.
    pub fn switches_off(self) -> &'static [&'static str] {
        match self {
            Self::Serverless => &["local"],
            Self::Dragonfly => &["local", "bloom"],
            _ => &[],
        }
    }

    fn lacks(self, words: &Words) -> bool {
        let starts = |prefix: &str| starts_with(words, prefix);
        let has =
            |option: &str| words.iter().skip(2).any(|word| word.eq_ignore_ascii_case(option.as_bytes()));
        let other_database = starts("select") && !starts("select 0") || starts("move") || starts("swapdb");
        match self {
            Self::Enterprise => starts("reset") || starts("asking") || other_database,
            Self::Azure => starts("reset") || starts("set") && has("nx") && has("get"),
            Self::Serverless => {
                ["slowlog", "keys", "client tracking"].into_iter().any(starts)
                    || is_script(words) && words.get(2).is_some_and(|count| count == b"0")
            }
            Self::Upstash => starts("slowlog") || other_database,
            Self::Dragonfly => starts("client tracking") && has("bcast"),
        }
    }

    fn rewrite_reply(self, frame: Vec<u8>) -> Vec<u8> {
        let text = String::from_utf8_lossy(&frame);
        if let Some(error) = text.split("<<").nth(1).filter(|_| text.starts_with("-ERR unknown command")) {
            return format!("-{}\r\n", error.split(">>").next().unwrap_or_default()).into();
        }
        match self {
            Self::Azure => ["7", "8"].iter().fold(frame, |frame, major| {
                replace(frame, &format!("redis_version:{major}"), "redis_version:6")
            }),
            Self::Dragonfly => replace(frame, "\nrun_id:", "\nno_run:"),
            _ => frame,
        }
    }
}

/// One connection to the service.
pub struct Conversation {
    profile: Profile,
    /// Inside a transaction, the slots that it has named.
    slots: Option<Vec<u16>>,
}

impl Conversation {
    pub fn new(profile: Profile) -> Self {
        Self { profile, slots: None }
    }

    /// What the real server is sent in place of a command.
    pub fn rewrite(&mut self, mut words: Words) -> Words {
        // An unknown command fails in its place in the pipeline, and dooms a transaction.
        let refusal = |error: &str| vec![format!("<<{error}>>").into_bytes()];
        if self.profile.lacks(&words) {
            return refusal("ERR unknown command");
        } else if self.profile == Profile::Enterprise && self.leaves_its_slot(&words) {
            return refusal("CROSSSLOT Keys in request don't hash to the same slot");
        } else if self.profile == Profile::Dragonfly && words.len() == 1 && starts_with(&words, "hello") {
            words.push("2".into());
        } else if matches!(self.profile, Profile::Azure | Profile::Dragonfly) && !starts_with(&words, "set") {
            return words.into_iter().map(|word| replace(word, "acl_check_cmd", "is_not_in_here")).collect();
        }
        words
    }

    fn leaves_its_slot(&mut self, words: &Words) -> bool {
        let is_any = |names: &str| names.split(' ').any(|name| starts_with(words, name));
        if is_any("multi exec discard") {
            self.slots = is_any("multi").then(Vec::new);
        }
        let mut own = Vec::new();
        let slots = match &mut self.slots {
            Some(slots) => slots,
            None if is_script(words) || is_any("rename") => &mut own,
            None => return false,
        };
        let arguments = words.iter().skip(1);
        let keys: Vec<_> = if is_script(words) {
            let count = words.get(2).and_then(|count| str::from_utf8(count).ok()?.parse().ok());
            arguments.skip(2).take(count.unwrap_or(0)).collect()
        } else if is_any("del unlink exists mget rename") {
            arguments.collect()
        } else {
            arguments.take(usize::from(!is_any("ping echo info client script select publish"))).collect()
        };
        slots.extend(keys.into_iter().map(|key| redis_keyslot(key)));
        slots.iter().any(|slot| *slot != slots[0])
    }
}

fn starts_with(words: &Words, prefix: &str) -> bool {
    let is_at = |(at, wanted): (usize, &str)| {
        words.get(at).is_some_and(|it| it.eq_ignore_ascii_case(wanted.as_bytes()))
    };
    prefix.split(' ').enumerate().all(is_at)
}

fn is_script(words: &Words) -> bool {
    ["eval", "evalsha", "eval_ro", "evalsha_ro"].iter().any(|name| starts_with(words, name))
}

fn replace(bytes: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    match str::from_utf8(&bytes) {
        Ok(text) if text.contains(old) => text.replace(old, new).into(),
        _ => bytes,
    }
}

pub struct Gateway(Acceptor);

impl Gateway {
    pub fn new(redis: &Redis, profile: Profile) -> Self {
        let port = redis.port.number;
        Self(Acceptor::start(move |near| {
            let Ok(far) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { return };
            let mut conversation = Conversation::new(profile);
            thread::scope(|scope| {
                scope.spawn(|| pass(&far, &near, |_, frame| profile.rewrite_reply(frame)));
                pass(&near, &far, |command, _| {
                    conversation
                        .rewrite(command.items().iter().map(|word| word.bytes().into()).collect())
                        .encode()
                });
            });
        }))
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.0.address)
    }
}

fn pass(from: &TcpStream, mut to: &TcpStream, mut rewrite: impl FnMut(Reply, Vec<u8>) -> Vec<u8>) {
    drop(to.set_nodelay(true));
    let (mut input, mut frame) = (BufReader::new(from), Vec::new());
    while let Ok(parsed) = Reply::read(&mut input, &mut frame) {
        if to.write_all(&rewrite(parsed, std::mem::take(&mut frame))).is_err() {
            break;
        }
    }
    drop(to.shutdown(Shutdown::Both));
}
