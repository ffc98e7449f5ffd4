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
    /// The command's place among its connection's replies. A transaction's parts share that of the `EXEC`.
    pub seq: u64,
    /// Redis's latest reply to the command.
    pub reply: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Group {
    pub parts: SmallVec<[Part; 1]>,
    pub is_transaction: bool,
}

/// A protected key or field that has no fresh value.
#[derive(Clone, Copy)]
pub struct MissedSubject<'a> {
    pub id: KeyId,
    pub key: &'a [u8],
    pub target: Target<&'a [u8]>,
    pub rule: &'a Rc<ActiveRule>,
    pub found: Found<'a>,
}

pub type MissedSubjects<'a> = SmallVec<[MissedSubject<'a>; 1]>;

/// Whether each hash exists, where its reply has left that open.
pub type HashExistence = KeyMap<bool>;

/// Whether the reply to a lookup of a hash, or to an `EXISTS`, needs a `Read`. A hash's hit is counted here.
#[inline]
pub fn needs_read(cache: &Cache, command: &Command, reply: &[u8], context: &Context) -> bool {
    match command.class {
        Class::Hash(HashOp::Lookup) => {
            !reply::is_error(reply) && !hashes::is_answered(cache, command, reply, context)
        }
        _ => {
            context.tx_state == TxState::Alone
                && rule_of_missed_exists(&cache.rules(), command, reply, context.db).is_some()
        }
    }
}

/// The rule under which an `EXISTS` that has found nothing is leased. Under a loader it takes no lease, which
/// would keep the loader from its work.
#[inline]
fn rule_of_missed_exists<'r>(
    rules: &'r ActiveRules,
    command: &Command,
    reply: &[u8],
    db: u32,
) -> Option<&'r Rc<ActiveRule>> {
    let key = (reply == b":0\r\n" && command.is_single_exists()).then(|| command.key())?;
    rules.find(db, key).filter(|rule| !rule.observe && rule.loader.is_none())
}

impl Part {
    /// Appends the subjects that the reply has no fresh value for.
    pub fn add_missed<'a>(
        &'a self,
        missed: &mut MissedSubjects<'a>,
        cache: &Cache,
        rules: &'a ActiveRules,
        hashes: &HashExistence,
        context: &Context,
    ) {
        let (Self { command, reply, .. }, db) = (self, context.db);
        let whole =
            |key, target, rule, found| MissedSubject { id: cache.key_id(db, key), key, target, rule, found };
        if command.is_read() {
            let items = cache.lookup().look(rules, command, reply, context).unwrap_or_default();
            missed.reserve(items.len());
            return missed.extend(
                items
                    .iter()
                    .filter_map(|it| Some(whole(it.key, Target::String, it.missed_under()?, it.found))),
            );
        }
        let (key, is_lookup) = (command.key(), command.class == Class::Hash(HashOp::Lookup));
        let Some(rule) = rules.find(db, key).filter(|_| is_lookup) else { return };
        let fields = match hashes::absent(command, reply) {
            Absent::Nothing if hashes::is_due(cache, command, reply, context) => {
                return missed.push(whole(key, Target::Hash, rule, Found::Due(reply)));
            }
            Absent::Nothing => return,
            Absent::Fields(fields) => fields,
            Absent::AllFields(fields) if hashes.get(&cache.key_id(db, key)) == Some(&true) => fields,
            Absent::AllFields(_) | Absent::Hash => {
                return missed.push(whole(key, Target::Hash, rule, Found::Nothing));
            }
        };
        missed.extend(fields.into_iter().map(|field| {
            let id = cache.history.field_id(db, key, field);
            MissedSubject { id, key, target: Target::Field(field), rule, found: Found::Nothing }
        }));
    }

    /// Whether the reply does not tell an absent hash from absent fields.
    fn is_ambiguous_about_hash(&self) -> bool {
        self.command.class == Class::Hash(HashOp::Lookup)
            && matches!(hashes::absent(&self.command, &self.reply), Absent::AllFields(_))
    }

    /// Whether all of the fields have been waited for in vain. Their hash then most likely exists.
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
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().flat_map(|part| part.command.keys())
    }

    pub fn has_missed(&self, cache: &Cache, context: &Context) -> bool {
        !self.missed(cache, &cache.rules(), &HashExistence::default(), context).is_empty()
    }

    pub fn missed<'a>(
        &'a self,
        cache: &Cache,
        rules: &'a ActiveRules,
        hashes: &HashExistence,
        context: &Context,
    ) -> MissedSubjects<'a> {
        let mut missed = MissedSubjects::new();
        self.parts.iter().for_each(|part| part.add_missed(&mut missed, cache, rules, hashes, context));
        missed
    }

    /// The key of an `EXISTS` that has found nothing, if the group began with one.
    pub fn missed_by_exists<'a>(
        &'a self,
        cache: &Cache,
        rules: &'a ActiveRules,
        context: &Context,
    ) -> Option<MissedSubject<'a>> {
        let Part { command, reply, .. } = self.parts.first().filter(|_| !self.is_transaction)?;
        let (key, rule) = (command.key(), rule_of_missed_exists(rules, command, reply, context.db)?);
        let id = cache.key_id(context.db, key);
        Some(MissedSubject { id, key, target: Target::String, rule, found: Found::Nothing })
    }

    pub fn leaves_a_hash_open(&self) -> bool {
        self.parts.iter().any(Part::is_ambiguous_about_hash)
    }

    /// Asks Redis whether the hashes exist that the replies leave open.
    pub async fn find_hashes(&self, caller: &Caller) -> HashExistence {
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
                part.is_ambiguous_about_hash()
                    && cache.rules().find(identity.db, part.command.key()).is_some()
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

    /// Sends the transaction in one piece on a shared connection, since the client's own connection may be in
    /// another transaction by now.
    async fn run_transaction(&self, caller: &Caller) -> Option<Vec<Vec<u8>>> {
        let (context, mut queue) = (caller.context(TxState::Queued, Instant::now()), Queue::default());
        for Part { command, .. } in &self.parts {
            let plan = caller.commands().plan_after_asking(command, context).await.ok()?;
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
