//! Keeps a stored marker from outliving `absent_ttl`, where the command itself cannot be given that TTL.

use std::rc::Rc;

use crate::{
    cache::{
        rules::{ActiveRule, ActiveRules},
        scripts::{self, Call, Invocation},
    },
    command::{Class, Command},
    protect::guard,
    resp::reply,
    upstream::{Batch, Failure, Identity, Lane, Upstream},
};

/// A key that may hold its rule's marker with too long a TTL.
#[derive(Clone)]
pub struct MarkerLimit {
    key: Vec<u8>,
    rule: Rc<ActiveRule>,
}

/// The keys on which the command may leave a marker with too long a TTL.
pub fn limits(rules: &ActiveRules, db: u32, command: &Command) -> Vec<MarkerLimit> {
    match command.class {
        _ if !command.writes || guard::can_carry_ttl(command) => Vec::new(),
        Class::Set(_) | Class::MSet | Class::MSetNx | Class::MSetEx => command
            .stored_values()
            .filter(|(key, value)| rules.find(db, key).is_some_and(|rule| rule.is_marker(value)))
            .filter_map(|(key, _)| MarkerLimit::of(rules, db, key))
            .collect(),
        Class::Expire(_)
        | Class::ExpireAt(_)
        | Class::GetEx
        | Class::Whole
        | Class::Bytes
        | Class::Script => command.keys().filter_map(|key| MarkerLimit::of(rules, db, key)).collect(),
        _ => Vec::new(),
    }
}

impl MarkerLimit {
    pub(super) fn of(rules: &ActiveRules, db: u32, key: &[u8]) -> Option<Self> {
        let rule = rules.find(db, key).filter(|rule| rule.absence.is_some() && !rule.observe)?;
        Some(Self { key: key.into(), rule: rule.clone() })
    }

    fn longest_ms(&self) -> u128 {
        self.rule.absence.as_ref().map_or(0, |absence| absence.ttl.as_millis())
    }

    pub fn script(&self) -> Invocation {
        let arguments = vec![self.rule.marker().into(), self.longest_ms().to_string().into()];
        Invocation { script: &scripts::MARKER, key: self.key.clone(), arguments }
    }

    /// Shortens the TTL in a round trip of its own, where the script cannot go with the command.
    pub(super) async fn apply(self, upstream: Rc<Upstream>, writer: Rc<Identity>) -> Result<(), Failure> {
        let ask = async |identity: &Identity, batch: Batch| {
            upstream.exchange(identity, Lane::Main, Some(&self.key), &batch).await
        };
        let mut script = Batch { frames: 1, ..Batch::default() };
        self.script().write(&mut script.bytes, Call::Whole);
        if ask(&upstream.own_identity(writer.db), script).await.is_ok_and(|answer| !reply::is_error(&answer))
        {
            return Ok(());
        }
        // A value written between these two steps expires early, which is better than a marker that never does.
        let found = ask(&writer, Batch::of(&[b"GET", &self.key]).and(&[b"PTTL", &self.key])).await?;
        let mut found = reply::Frames(&found);
        let is_marker = found.next().and_then(reply::bulk) == Some(self.rule.marker());
        let ttl_ms = found.next().and_then(reply::integer).and_then(|ttl| u128::try_from(ttl).ok());
        if is_marker && ttl_ms.is_none_or(|ttl| ttl > self.longest_ms()) {
            ask(&writer, Batch::of(&[b"PEXPIRE", &self.key, self.longest_ms().to_string().as_bytes()]))
                .await?;
        }
        Ok(())
    }
}
