//! Asks Redis about commands that the table lacks, so that new ones are right too.

use std::cell::RefCell;

use crate::{
    command::{Class, Command, Keys, Learned, Spec, key_positions_from},
    resp::reply,
    upstream::{Batch, Failure, Lane, Session},
};

pub enum Knowledge {
    Described,
    /// The user may not run `COMMAND`, so the worst is assumed.
    Guessed,
}

#[derive(Default)]
pub struct UnknownCommands {
    learned: RefCell<foldhash::HashMap<Vec<u8>, Learned>>,
}

impl UnknownCommands {
    /// Classifies the command without a round trip, if it is unknown to the table and Redis has described it.
    #[inline]
    pub fn recall(&self, command: Command) -> Command {
        if command.class != Class::Unknown {
            return command;
        }
        match self.learned.borrow().get(&command.request.arg(0).to_ascii_lowercase()) {
            Some(learned) if !learned.movable_keys => Command::with_spec(command.request, learned.spec),
            _ => command,
        }
    }

    pub async fn classify(&self, session: &Session, command: &mut Command) -> Result<Knowledge, Failure> {
        let (request, name) = (command.request.clone(), command.request.arg(0).to_ascii_lowercase());
        let known = self.learned.borrow().get(&name).copied();
        let learned = match known {
            Some(learned) => Some(learned),
            None => self.describe(session, name).await?,
        };
        let mut is_guess = learned.is_none();
        *command =
            Command::with_spec(request.clone(), learned.map_or(worst_case(session), |learned| learned.spec));
        if learned.is_some_and(|learned| learned.movable_keys) {
            let question: Vec<_> =
                [&b"COMMAND"[..], b"GETKEYS"].into_iter().chain(request.args_from(0)).collect();
            let keys = session.ask_on_shared_link(Lane::Reads, None, &Batch::of(&question)).await?;
            is_guess = reply::has_code(&keys, "NOPERM");
            command.positions = if is_guess {
                worst_case(session).keys.positions(&request)
            } else {
                key_positions_from(&keys, &request)
            };
        }
        Ok(if is_guess { Knowledge::Guessed } else { Knowledge::Described })
    }

    /// Asks `COMMAND INFO`, and gives `None` if the user may not. Only commands that exist are remembered,
    /// which bounds the table.
    async fn describe(&self, session: &Session, name: Vec<u8>) -> Result<Option<Learned>, Failure> {
        if name.contains(&b'|') || name.len() > 256 {
            return Ok(Some(Learned::ABSENT));
        }
        let info =
            session.ask_on_shared_link(Lane::Reads, None, &Batch::of(&[b"COMMAND", b"INFO", &name])).await?;
        let Some(entry) = reply::elements(&info).and_then(|mut entries| entries.next()) else {
            return Ok(None);
        };
        if reply::is_nil(entry) {
            return Ok(Some(Learned::ABSENT));
        }
        Ok(Learned::from_info(entry).inspect(|learned| {
            self.learned.borrow_mut().insert(name, *learned);
        }))
    }
}

/// Describes an unknown command as a write of which any argument may be a key. In a Cluster those would have
/// to share a slot, so only the first is taken for one.
pub fn worst_case(session: &Session) -> Spec {
    let keys =
        if session.upstream.is_cluster() { Keys::At(1) } else { Keys::Range { first: 1, last: -1, step: 1 } };
    Spec { class: Class::Whole, keys, writes: true }
}
