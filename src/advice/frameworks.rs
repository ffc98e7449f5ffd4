//! Guesses which preset a key belongs to, and with which prefix. `suggest` decides whether to believe it.

use regex::bytes::Regex;

use crate::{
    command::Command,
    config::presets::{Choice, PRESETS, Preset},
    protect::rules::RuleSet,
};

const MAX_GUESSES: usize = 256;

pub struct Frameworks {
    /// Each preset, with a pattern that recognises its keys and captures their prefix, if it has one.
    telltales: Vec<(&'static Preset, Option<Regex>)>,
    /// Finds where a prefix would end, for a library whose keys have no form of their own.
    first_part: Regex,
    rules: foldhash::HashMap<Choice, RuleSet>,
}

impl Frameworks {
    pub fn new() -> Self {
        let start = |pattern| Regex::new(&format!("(?-u)^{pattern}")).expect("a valid pattern");
        Self {
            telltales: PRESETS.iter().map(|preset| (preset, preset.prefix.telltale.map(start))).collect(),
            first_part: start(r"([\w.-]+:|[[:alnum:].]+[_-])"),
            rules: PRESETS.iter().map(Choice::of).map(|it| (it.clone(), RuleSet::new(it.rules()))).collect(),
        }
    }

    /// Guesses the preset from the key's name, and returns it as `--preset` takes it.
    pub fn by_name(&mut self, db: u32, key: &[u8]) -> Option<String> {
        let guesses = self.telltales.iter().flat_map(|(preset, telltale)| {
            let told = telltale.as_ref().and_then(|telltale| with_prefix(preset, telltale, db, key));
            // Laravel's default prefix is a glob, so the narrower one that was seen is tried first.
            let default = Some(Choice::of(preset));
            if preset.db.is_some() { [told, default] } else { [default, told] }
        });
        let guesses: Vec<_> = guesses.flatten().collect();
        guesses.into_iter().find(|guess| self.selects(guess, db, key)).map(|guess| guess.to_string())
    }

    /// Keyv shows itself by the form of its values, and ASP.NET by the fields that it reads.
    pub fn by_command(&mut self, db: u32, key: &[u8], command: &Command, value: &[u8]) -> Option<String> {
        let name = if value.starts_with(br#"{"value":"#) && memchr::memmem::find(key, b"::").is_some() {
            "keyv"
        } else if command.is("hmget") && command.request.arg_is(2, "absexp") {
            "aspnet"
        } else {
            return None;
        };
        let preset = PRESETS.iter().find(|preset| preset.name == name)?;
        let guess = with_prefix(preset, &self.first_part, db, key)?;
        self.selects(&guess, db, key).then(|| guess.to_string())
    }

    fn selects(&mut self, guess: &Choice, db: u32, key: &[u8]) -> bool {
        if self.rules.len() < MAX_GUESSES && !self.rules.contains_key(guess) {
            self.rules.insert(guess.clone(), RuleSet::new(guess.rules()));
        }
        self.rules.get(guess).is_some_and(|rules| rules.find(db, key).is_some())
    }
}

fn with_prefix(preset: &'static Preset, telltale: &Regex, db: u32, key: &[u8]) -> Option<Choice> {
    let prefix = str::from_utf8(telltale.captures(key)?.get(1)?.as_bytes()).ok()?;
    Some(Choice {
        preset,
        prefix: Some(prefix.into()),
        db: preset.db.filter(|usual| *usual != db).map(|_| db),
    })
}
