//! A transaction's commands with their plans: what must be done before its `EXEC`, and what its results mean.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::caller::Caller;
use crate::{
    cache::{
        context::Context,
        invalidated_by,
        miss::voids,
        plan::{
            fold::{Folded, cannot_unwrap},
            shared_scripts::{Run, SentScripts},
            steps::Plan,
            treatment::Treatment,
        },
    },
    command::{Class, Command},
    resp::reply::{self, Frames},
    upstream::{Batch, Failure, Lane, Link},
};

/// This many commands of a transaction may bring scripts of their own, at some 200 bytes each.
const UNSHARED: usize = 64;

pub struct Queued {
    pub command: Command,
    pub plan: Plan,
    pub db: u32,
}

#[derive(Default)]
pub struct Queue {
    entries: Vec<Queued>,
    /// How many of the first entries were sent one by one, with no shared script.
    sent: usize,
    /// The runs into which the other entries were gathered when they were written.
    runs: Vec<Run>,
    scripts: SentScripts,
    could_have_shared: usize,
}

impl Queue {
    pub fn with_capacity(commands: usize) -> Self {
        Self { entries: Vec::with_capacity(commands), ..Self::default() }
    }

    pub fn entries(&self) -> &[Queued] {
        &self.entries
    }

    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.entries.iter().map(|it| &it.command)
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.commands().flat_map(Command::keys)
    }

    /// Whether the transaction can be run again with no effect.
    pub fn only_reads(&self) -> bool {
        self.commands().all(Command::is_plain_read)
    }

    /// Whether the transaction can miss, and then wait for a fill.
    pub fn may_be_held(&self) -> bool {
        self.only_reads() && self.commands().any(Command::is_lookup)
    }

    /// Whether the transaction's later commands are to be kept until `EXEC`, so that they can share scripts.
    pub fn is_large(&self) -> bool {
        self.could_have_shared >= UNSHARED
    }

    /// Takes a command that is sent at once, and gives the plan to send it with.
    pub fn send(&mut self, mut queued: Queued) -> Plan {
        self.scripts.supply(&queued.command, &mut queued.plan);
        let plan = queued.plan.clone();
        self.keep(queued);
        self.sent += 1;
        plan
    }

    /// Takes a command that waits for [`Self::write_kept`].
    pub fn keep(&mut self, queued: Queued) {
        self.could_have_shared += usize::from(queued.plan.could_share_a_script(&queued.command));
        self.entries.push(queued);
    }

    pub fn write_kept(&mut self, mut batch: Batch) -> Batch {
        batch.bytes.reserve(self.commands().skip(self.sent).map(|it| it.request.bytes().len() + 32).sum());
        if self.could_have_shared == 0 {
            for Queued { command, plan, .. } in &mut self.entries[self.sent..] {
                self.scripts.supply(command, plan);
                batch.frames += plan.write(command, &mut batch.bytes);
            }
            self.sent = self.entries.len();
        }
        let mut rest = &mut self.entries[self.sent..];
        while !rest.is_empty() {
            let mut run = Run::gather(rest.iter_mut().map(|it| (&it.command, &mut it.plan)));
            let members;
            (members, rest) = rest.split_at_mut(run.length);
            let members = members.iter_mut().map(|it| (&it.command, &mut it.plan));
            let [before, after] =
                [&mut run.before, &mut run.after].map(|it| it.iter_mut().map(|(keys, plan)| (&*keys, plan)));
            for (command, plan) in before.chain(members).chain(after) {
                self.scripts.supply(command, plan);
                batch.frames += plan.write(command, &mut batch.bytes);
            }
            self.runs.push(run);
        }
        batch
    }

    /// Shows `visit` each command with the frames of its plan, and the error of a shared script before it.
    fn visit<'a>(&self, mut frames: Frames<'a>, mut visit: impl FnMut(&Queued, &'a [u8], Option<&[u8]>)) {
        let runs = self.runs.iter().map(|run| (run.before.len(), run.length, run.after.len()));
        let mut entries = self.entries.iter();
        for (before, length, after) in [(0, self.sent, 0)].into_iter().chain(runs) {
            let failure = Frames(frames.take_frames(before as u32)).find(|frame| reply::is_error(frame));
            for queued in entries.by_ref().take(length) {
                visit(queued, frames.take_frames(queued.plan.frames()), failure);
            }
            frames.take_frames(after as u32);
        }
    }

    /// Shows `visit` what Redis said as it queued each of the client's commands, and not snowshed's additions.
    pub fn visit_own_frames(&self, frames: Frames, mut visit: impl FnMut(&[u8])) {
        self.visit(frames, |queued, frames, _| visit(queued.plan.own_frame(frames)));
    }

    /// One outcome for each command, from the elements of `EXEC`'s reply.
    pub fn fold<'a>(&self, caller: &Caller, results: Frames<'a>, context: Context) -> Vec<Folded<'a>> {
        let mut folded = Vec::with_capacity(self.entries.len());
        self.visit(results, |Queued { command, plan, db }, frames, failure| {
            let may_show_an_envelope =
                !command.writes && command.looks_into_strings() && !plan.keys.is_empty();
            folded.push(match failure.filter(|_| may_show_an_envelope) {
                Some(why) => Folded::Reply(cannot_unwrap(why).into()),
                None => {
                    match caller.commands().fold(plan, command, frames, &Context { db: *db, ..context }) {
                        Folded::Retry(_) if reply::is_error(plan.own_frame(frames)) => {
                            Folded::Reply(plan.own_frame(frames).into())
                        }
                        other => other,
                    }
                }
            });
        });
        folded
    }

    /// Readies the keys. The inner error is the reply to give instead of running the transaction.
    pub async fn prepare(&self, caller: &Caller) -> Result<Result<(), Vec<u8>>, Failure> {
        let (cache, identity) = (&caller.cache, caller.session.identity());
        for Queued { command, db, .. } in &self.entries {
            cache.outage.delete_outdated(*db, command).await?;
        }
        let rules = cache.rules().clone();
        let reads = self.commands().filter(|command| rules.has_invalidators() && command.is_read());
        join_all(reads.map(|read| invalidated_by::learn_changes(&cache.upstream, &identity, &rules, read)))
            .await;
        let mut checks = BTreeMap::<_, Vec<_>>::new();
        for Queued { command, plan, db } in &self.entries {
            if let Some(treatment) = plan.check() {
                checks.entry((*db, treatment)).or_default().extend(plan.keys(command));
            }
            if let Some((db, key)) = rules.protected_destination(command) {
                checks.entry((db, Treatment::Purge)).or_default().push(key);
            }
        }
        for ((db, treatment), mut keys) in checks {
            keys.sort_unstable();
            keys.dedup();
            match caller.envelopes().clear(db, &keys, treatment).await {
                // A database that cannot be selected has no envelopes.
                Err(Failure::Refused(_)) | Ok(Ok(())) => {}
                outcome => return outcome,
            }
        }
        self.mark_changes(caller).await;
        Ok(Ok(()))
    }

    /// The commands that mark the fenced keys which the transaction changes, by database.
    fn marks(&self) -> BTreeMap<u32, Batch> {
        let mut batches = BTreeMap::<_, Batch>::new();
        // A fill may begin by deleting its key, and must not be put in doubt by that.
        let mut filled = foldhash::HashSet::default();
        for Queued { command, plan, db } in self.entries.iter().rev().filter(|it| it.plan.fencing.is_some()) {
            let is_delete = command.class == Class::Delete;
            let marks = plan.fencing.iter().flat_map(|fencing| &fencing.marks);
            for mark in marks
                .filter(|it| !(is_delete && filled.contains(&(*db, command.request.arg(it.at as usize)))))
            {
                let batch = batches.entry(*db).or_default();
                *batch = mark.add_to(std::mem::take(batch));
            }
            let is_checked = plan.fencing.as_ref().is_some_and(|fencing| fencing.checks.is_some());
            filled.extend(command.keys().filter(|_| is_checked).map(|key| (*db, key)));
        }
        batches
    }

    /// Leaves the marks from another connection. The transaction must not run before they are there.
    async fn mark_changes(&self, caller: &Caller) {
        let (upstream, account) = (&caller.cache.upstream, &caller.session.identity().account);
        for (db, batch) in self.marks() {
            drop(
                upstream
                    .exchange(&upstream.identity(account, db, false), Lane::Main, self.keys().next(), &batch)
                    .await,
            );
        }
    }

    /// Voids the leases and leaves the marks on the link that is about to carry the whole transaction. They
    /// stay outside it, where no refusal of theirs can abort it.
    pub fn post_voids_and_marks(&self, link: &Link, in_cluster: bool) {
        let deletes = self.entries.iter().filter(|it| it.plan.voids_before_exec);
        deletes.for_each(|it| link.post(&voids::void_all(it.plan.keys(&it.command), in_cluster)));
        self.marks().values().for_each(|marks| link.post(marks));
    }

    /// Voids the leases of the deleted keys from another connection, while this one is in the transaction.
    pub async fn void_leases(&self, caller: &Caller) {
        let mut deleted = BTreeMap::<_, Vec<_>>::new();
        for Queued { command, plan, db } in self.entries.iter().filter(|it| it.plan.voids_before_exec) {
            deleted.entry(*db).or_default().extend(plan.keys(command));
        }
        join_all(deleted.iter().map(|(db, keys)| caller.envelopes().void_leases(*db, keys))).await;
    }
}
