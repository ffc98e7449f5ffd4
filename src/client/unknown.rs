//! Asks Redis about commands that the table lacks, so that new ones are right too.

use super::Client;
use crate::{
    command::{Class, Command, Keys, Learned, Spec, key_positions_from},
    resp::reply,
    upstream::{Batch, Failure},
};

impl Client {
    pub(super) async fn learn(&self, command: &mut Command) -> Result<(), Failure> {
        let (request, name) = (command.request.clone(), command.request.arg(0).to_ascii_lowercase());
        let known = self.service.learned.borrow().get(&name).copied();
        let learned = match known {
            Some(learned) => Some(learned),
            None => self.describe(name).await?,
        };
        let mut is_guess = learned.is_none();
        *command =
            Command::with_spec(request.clone(), learned.map_or(self.worst_case(), |learned| learned.spec));
        if learned.is_some_and(|learned| learned.movable_keys) {
            let question: Vec<_> =
                [&b"COMMAND"[..], b"GETKEYS"].into_iter().chain(request.args_from(0)).collect();
            let keys = self.ask(&Batch::of(&question)).await?;
            is_guess = reply::has_code(&keys, "NOPERM");
            command.positions = if is_guess {
                self.worst_case().keys.positions(&request)
            } else {
                key_positions_from(&keys, &request)
            };
        }
        if is_guess && self.tx_state() == crate::cache::TxState::Alone {
            // It might block, or change the connection.
            self.pin();
        }
        Ok(())
    }

    /// `None` if the user may not ask. Only commands that exist are remembered, which bounds the table.
    async fn describe(&self, name: Vec<u8>) -> Result<Option<Learned>, Failure> {
        if name.contains(&b'|') || name.len() > 256 {
            return Ok(Some(Learned::ABSENT));
        }
        let info = self.ask(&Batch::of(&[b"COMMAND", b"INFO", &name])).await?;
        let Some(entry) = reply::elements(&info).and_then(|mut entries| entries.next()) else {
            return Ok(None);
        };
        if reply::is_nil(entry) {
            return Ok(Some(Learned::ABSENT));
        }
        Ok(Learned::from_info(entry).inspect(|learned| {
            self.service.learned.borrow_mut().insert(name, *learned);
        }))
    }

    /// Any argument may be a key. In a Cluster they would have to share a slot, so only the first is.
    pub(super) fn worst_case(&self) -> Spec {
        let keys = if self.upstream().is_cluster() {
            Keys::At(1)
        } else {
            Keys::Range { first: 1, last: -1, step: 1 }
        };
        Spec { class: Class::Whole, keys, writes: true }
    }
}
