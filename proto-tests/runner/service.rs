//! Tells how much of a `.wire` file makes sense on the service that `$PROFILE` names.

use std::collections::HashMap;

use crate::support::{Conversation, Profile, words};

pub struct Service {
    profile: Profile,
    /// By the client's name.
    conversations: HashMap<String, Conversation>,
}

impl Service {
    pub fn chosen() -> Option<Self> {
        Profile::chosen().map(|profile| Self { profile, conversations: HashMap::new() })
    }

    /// The service itself would refuse this step, or snowshed switches off what it is about.
    pub fn rules_out(&mut self, line: &str) -> bool {
        let steps = line.split(" => ").next().unwrap_or_default();
        let Some((head, commands)) = steps.split_once("> ") else {
            return self.profile.switches_off().iter().any(|name| line.contains(&format!(" {name}=")));
        };
        let client = head.rsplit(' ').next().unwrap_or_default().to_owned();
        let conversation =
            self.conversations.entry(client).or_insert_with(|| Conversation::new(self.profile));
        words(commands, b"").split(|word| word.bare() == Some(";")).any(|command| {
            let command: Vec<_> = command.iter().map(|word| word.bytes.clone()).collect();
            conversation.rewrite(command.clone()) != command
        })
    }
}
