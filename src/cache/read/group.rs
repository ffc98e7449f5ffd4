//! A lookup that missed, with the commands whose replies must agree with it: its key's `TTL` or `EXPIRE`,
//! another read of its hash, or the rest of a transaction that only reads. They are run again together.

use std::{rc::Rc, time::Instant};

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::{
    hashes::{self, Absent},
    lookup::Found,
};
use crate::{
    cache::{
        Cache,
        context::{Context, TxState},
        execute::{
            caller::Caller,
            queue::{Queue, Queued},
        },
        miss::subject::{Target, field_name},
        rules::{ActiveRule, ActiveRules},
    },
    command::{Class, Command, HashOp},
    protect::{
        recent::{KeyId, KeyMap},
        shape::shape_of,
    },
    resp::reply::{self, Frames},
    upstream::{Batch, Lane},
};

#[derive(Clone)]
pub struct Part {
    pub command: Command,
    /// Its place in the connection's replies. A transaction's parts share that of the `EXEC`.
    pub seq: u64,
    /// Redis's latest.
    pub reply: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Group {
    pub parts: SmallVec<[Part; 1]>,
    pub is_transaction: bool,
}

/// A protected subject that has no fresh value.
pub struct Lack<'a> {
    pub id: KeyId,
    pub key: &'a [u8],
    pub target: Target<&'a [u8]>,
    pub rule: &'a Rc<ActiveRule>,
    pub found: Found<'a>,
}

/// Whether each hash exists, where its reply has left that open.
pub type Hashes = KeyMap<bool>;

impl Part {
    pub fn lacks<'a>(
        &'a self,
        cache: &Cache,
        rules: &'a ActiveRules,
        hashes: &Hashes,
        context: &Context,
    ) -> SmallVec<[Lack<'a>; 1]> {
        let (Self { command, reply, .. }, db) = (self, context.db);
        let whole = |key, target, rule, found| Lack { id: cache.key_id(db, key), key, target, rule, found };
        if command.is_read() {
            let items = cache.lookup().look(rules, command, reply, context).unwrap_or_default().into_iter();
            return items
                .filter_map(|it| Some(whole(it.key, Target::String, it.missed_under()?, it.found)))
                .collect();
        }
        let (key, is_lookup) = (command.key(), command.class == Class::Hash(HashOp::Lookup));
        let Some(rule) = rules.find(db, key).filter(|_| is_lookup) else { return SmallVec::new() };
        let fields = match hashes::absent(command, reply) {
            Absent::Nothing if hashes::is_due(cache, command, reply, context) => {
                return [whole(key, Target::Hash, rule, Found::Due(reply))].into();
            }
            Absent::Nothing => SmallVec::new(),
            Absent::Fields(fields) => fields,
            Absent::AllFields(fields) if hashes.get(&cache.key_id(db, key)) == Some(&true) => fields,
            Absent::AllFields(_) | Absent::Hash => {
                return [whole(key, Target::Hash, rule, Found::Nothing)].into();
            }
        };
        let lack = |field| {
            let id = cache.history.field_id(db, key, field);
            Lack { id, key, target: Target::Field(field), rule, found: Found::Nothing }
        };
        fields.into_iter().map(lack).collect()
    }

    fn leaves_hash_open(&self) -> bool {
        self.command.class == Class::Hash(HashOp::Lookup)
            && matches!(hashes::absent(&self.command, &self.reply), Absent::AllFields(_))
    }

    /// Such fields have been waited for in vain and never filled, so their hash most likely exists.
    fn names_only_optional_fields(&self, cache: &Cache, db: u32) -> bool {
        let (rules, coordinator, key) = (cache.rules(), cache.misses.coordinator(), self.command.key());
        let Some(rule) = rules.find(db, key) else { return false };
        let (shapes, mut name) = (coordinator.rule(rule.state.id.get()), Vec::new());
        self.command.fields().all(|field| {
            shape_of(&field_name(key, field), &mut name);
            shapes.named(&name).is_some_and(|shape| shape.is_paused(Instant::now()))
        })
    }
}

impl Group {
    pub fn has_missed(&self, cache: &Cache, context: &Context) -> bool {
        self.parts
            .iter()
            .any(|part| !part.lacks(cache, &cache.rules(), &Hashes::default(), context).is_empty())
    }

    /// The key of an `EXISTS` that has found nothing, if the group began with one. Under a loader it
    /// takes no lease, which would keep the loader from its work.
    pub fn unanswered_exists<'a>(
        &'a self,
        cache: &Cache,
        rules: &'a ActiveRules,
        context: &Context,
    ) -> Option<Lack<'a>> {
        let Part { command, .. } =
            self.parts.first().filter(|it| it.command.is_single_exists() && it.reply == b":0\r\n")?;
        let (key, db) = (command.key(), context.db);
        let rule = rules.find(db, key).filter(|rule| !self.is_transaction && rule.loader.is_none())?;
        Some(Lack { id: cache.key_id(db, key), key, target: Target::String, rule, found: Found::Nothing })
    }

    pub fn leaves_a_hash_open(&self) -> bool {
        self.parts.iter().any(Part::leaves_hash_open)
    }

    pub async fn find_hashes(&self, caller: &Caller) -> Hashes {
        let (cache, identity) = (&caller.cache, caller.session.identity());
        let exists = async |key: &[u8]| {
            let answer = cache
                .upstream
                .exchange(&identity, Lane::Reads, Some(key), &Batch::of(&[b"EXISTS", key]))
                .await;
            (cache.key_id(identity.db, key), answer.is_ok_and(|answer| answer == b":1\r\n"))
        };
        let (optional, open): (Vec<_>, Vec<_>) = (self.parts.iter())
            .filter(|part| {
                part.leaves_hash_open() && cache.rules().find(identity.db, part.command.key()).is_some()
            })
            .partition(|part| part.names_only_optional_fields(cache, identity.db));
        let found = join_all(open.iter().map(|part| exists(part.command.key()))).await;
        optional
            .iter()
            .map(|part| (cache.key_id(identity.db, part.command.key()), true))
            .chain(found)
            .collect()
    }

    /// The group with newer replies, unless Redis has none to give or they cease to be wanted.
    pub async fn reread(mut self, caller: &Caller, is_wanted: impl Fn() -> bool) -> Option<Self> {
        let replies = if self.is_transaction {
            self.run_transaction(caller).await?
        } else if self.parts.iter().any(|part| part.command.writes) {
            // Renewing a TTL can take two steps, and what follows must see both.
            let mut replies = Vec::new();
            for part in &self.parts {
                // An `EXPIRE` must not land behind a write that its client has sent meanwhile.
                if !is_wanted() {
                    return None;
                }
                replies.push(caller.execute(&part.command, TxState::Alone).await.ok()?);
            }
            replies
        } else {
            let replies =
                join_all(self.parts.iter().map(|part| caller.execute(&part.command, TxState::Alone)));
            replies.await.into_iter().collect::<Result<_, _>>().ok()?
        };
        for (part, reply) in self.parts.iter_mut().zip(replies) {
            // A user who has lost the key meanwhile must not be shown it, but gains nothing from other errors.
            if reply::is_error(&reply) && !reply::has_code(&reply, "NOPERM") && !reply::is_error(&part.reply)
            {
                return None;
            }
            part.reply = reply;
        }
        Some(self)
    }

    /// In one piece, so that a shared connection can carry it: the client's own may be in another transaction.
    async fn run_transaction(&self, caller: &Caller) -> Option<Vec<Vec<u8>>> {
        let (context, mut queue) = (caller.context(TxState::Queued, Instant::now()), Queue::default());
        for Part { command, .. } in &self.parts {
            let plan = caller.commands().plan_after_probes(command, context).await.ok()?;
            queue.keep(Queued { command: command.clone(), plan, db: context.db });
        }
        let batch = queue.write_kept(Batch::of(&[b"MULTI"])).and(&[b"EXEC"]);
        let (upstream, identity) = (&caller.cache.upstream, caller.session.identity());
        let frames = upstream.exchange(&identity, Lane::Reads, queue.keys().next(), &batch).await.ok()?;
        let results = reply::elements(Frames(&frames).last()?)?;
        let folded = queue.fold(caller, results, Context { now: Instant::now(), ..context });
        folded.iter().map(|it| it.reply().map(<[u8]>::to_vec)).collect()
    }
}
