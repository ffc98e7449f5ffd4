//! The Lua that runs inside Redis.

use std::sync::LazyLock;

use regex::Regex;

use crate::{resp::encode, upstream::Batch};

/// A script's source, and the hash of that.
pub struct Script(LazyLock<(String, String)>);

/// Puts those paragraphs of `envelope.lua` in front that the source uses, directly or through each other.
pub fn with_envelope_functions(source: &str) -> String {
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let paragraphs = include_str!("envelope.lua").rsplit("\n\n").map(compact);
    paragraphs.fold(compact(source), |script, paragraph| {
        let mut words = paragraph.split(|letter| !is_word(letter));
        let name = words.find(|word| !["local", "function"].contains(word)).filter(|name| !name.is_empty());
        let is_used = script.split(|letter| !is_word(letter)).any(|word| Some(word) == name);
        if is_used { format!("{paragraph}\n{script}") } else { script }
    })
}

/// Puts the functions that ask about permissions in front. The script's strings keep their spaces.
pub fn with_acl_functions(source: &str) -> String {
    [include_str!("may.lua"), source].concat()
}

/// Drops the comments and spaces, which Redis would read and hash on every call.
fn compact(source: &str) -> String {
    static SPACED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r" *([=,(){}<>~+*/]|\.\.) *").expect("valid"));
    let lines = source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("--"));
    SPACED.replace_all(&lines.collect::<Vec<_>>().join("\n"), "$1").into()
}

macro_rules! script {
    ($assemble:ident, $file:literal) => {
        Script(LazyLock::new(|| {
            let source = $assemble(include_str!($file));
            let hash = sha1_smol::Sha1::from(&source).digest().to_string();
            (source, hash)
        }))
    };
}

pub static PURGE: Script = script!(with_envelope_functions, "purge.lua");
pub static VACATE: Script = script!(compact, "vacate.lua");
pub static MARKER: Script = script!(with_envelope_functions, "marker.lua");
pub static SWAP: Script = script!(compact, "swap.lua");
pub static RELEASE: Script = script!(compact, "release.lua");
pub static FENCE: Script = script!(compact, "fence.lua");
pub static MARK: Script = script!(compact, "mark.lua");
pub static BUDGET: Script = script!(compact, "budget.lua");
pub static REMOVE: Script = script!(compact, "remove.lua");
pub static LOAD: Script = script!(with_envelope_functions, "load.lua");
pub static UNWRAP: Script = script!(with_envelope_functions, "unwrap.lua");
pub static REWRAP: Script = script!(with_envelope_functions, "rewrap.lua");
pub static STAMP: Script = script!(with_envelope_functions, "stamp.lua");
pub static RESTART: Script = script!(with_envelope_functions, "restart.lua");
pub static CAPABILITIES: Script = script!(with_acl_functions, "capabilities.lua");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// The source is sent, and Redis keeps it. A script that goes with a command needs this, because a
    /// `NOSCRIPT` would not stop that command.
    Whole,
    ByHash,
}

/// A script with its one key and its arguments.
#[derive(Clone)]
pub struct Invocation {
    pub script: &'static Script,
    pub key: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
}

impl Invocation {
    pub fn write(&self, out: &mut Vec<u8>, call: Call) {
        let arguments: Vec<_> = self.arguments.iter().map(Vec::as_slice).collect();
        self.script.write(out, call, [&self.key[..]].into_iter(), &arguments);
    }
}

impl Script {
    pub fn batch(&self, call: Call, keys: &[&[u8]], arguments: &[&[u8]]) -> Batch {
        let mut batch = Batch { frames: 1, ..Batch::default() };
        self.write(&mut batch.bytes, call, keys.iter().copied(), arguments);
        batch
    }

    /// The start of a command for a control connection, to which the arguments are still to be added.
    pub fn command(&self, call: Call, keys: &[impl redis::ToRedisArgs]) -> redis::Cmd {
        let (name, body) = self.opening(call);
        redis::cmd(name).arg(body).arg(keys.len()).arg(keys).take()
    }

    fn opening(&self, call: Call) -> (&'static str, &str) {
        let (source, hash) = &*self.0;
        if call == Call::Whole { ("EVAL", source) } else { ("EVALSHA", hash) }
    }

    /// Appends a call. Its keys are always declared, since some servers insist on that.
    pub fn write<'k>(
        &self,
        out: &mut Vec<u8>,
        call: Call,
        keys: impl ExactSizeIterator<Item = &'k [u8]>,
        arguments: &[&[u8]],
    ) {
        let (name, body) = self.opening(call);
        encode::array(out, 3 + keys.len() + arguments.len());
        encode::bulk(out, name.as_bytes());
        encode::bulk(out, body.as_bytes());
        encode::number(out, keys.len() as u64);
        keys.for_each(|key| encode::bulk(out, key));
        arguments.iter().for_each(|argument| encode::bulk(out, argument));
    }
}
