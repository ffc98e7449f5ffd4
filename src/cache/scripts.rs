//! The Lua that runs inside Redis. Always sent whole: a `NOSCRIPT` would not stop a transaction.

use std::sync::LazyLock;

use crate::resp::encode;

pub struct Script(LazyLock<String>);

/// Puts the envelope's functions in front, and drops what Redis need not read on every call.
pub fn with_envelope_functions(source: &str) -> String {
    compact(&[include_str!("scripts/envelope.lua"), source].concat())
}

fn compact(source: &str) -> String {
    let lines = source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("--"));
    lines.collect::<Vec<_>>().join("\n")
}

macro_rules! script {
    ($assemble:ident, $file:literal) => {
        Script(LazyLock::new(|| $assemble(include_str!(concat!("scripts/", $file)))))
    };
}

pub static TREAT: Script = script!(with_envelope_functions, "treat.lua");
pub static REWRAP: Script = script!(with_envelope_functions, "rewrap.lua");
pub static STAMP: Script = script!(with_envelope_functions, "stamp.lua");
pub static CAP: Script = script!(with_envelope_functions, "cap.lua");
pub static SWAP: Script = script!(compact, "swap.lua");
pub static LOAD: Script = script!(with_envelope_functions, "load.lua");
pub static CAPABILITIES: Script = script!(compact, "capabilities.lua");

/// Redis checks declared keys when a transaction is queued, and one refusal would abort the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeysAre {
    Declared,
    LastArguments,
}

impl Script {
    pub fn source(&self) -> &str {
        &self.0
    }

    pub fn write<'k>(
        &self,
        out: &mut Vec<u8>,
        keys: impl ExactSizeIterator<Item = &'k [u8]>,
        keys_are: KeysAre,
        arguments: &[&[u8]],
    ) {
        encode::array(out, 3 + keys.len() + arguments.len());
        encode::bulk(out, b"EVAL");
        encode::bulk(out, self.source().as_bytes());
        let write_arguments =
            |out: &mut Vec<u8>| arguments.iter().for_each(|argument| encode::bulk(out, argument));
        if keys_are == KeysAre::Declared {
            encode::number(out, keys.len() as u64);
            keys.for_each(|key| encode::bulk(out, key));
            write_arguments(out);
        } else {
            encode::number(out, 0);
            write_arguments(out);
            keys.for_each(|key| encode::bulk(out, key));
        }
    }
}
