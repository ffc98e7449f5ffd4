//! Reads and writes the lease records in Redis, and looks at the values that they guard.

use std::{
    cell::Cell,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use tokio::time::sleep;

use crate::{
    cache::{
        rules::ActiveRule,
        scripts::{self, Call},
    },
    protect::{
        coordinator::{Presence, Record, Seen, VOID},
        envelope::{self, Lifetime, Stored},
        own_keys,
        recent::KeyId,
    },
    resp::{
        Sink,
        reply::{self, Frames},
    },
    upstream::{Batch, Failure, Identity, Lane, Link, Recipient, Upstream},
};

/// Twice this, with Redis answering other things in between, and the lease is not coming.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(40);
/// The first miss opens the connection for leases, which over TLS takes several round trips.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);

pub type Observation = (Seen, Presence);

#[derive(Clone, Copy)]
pub enum Target<F> {
    String,
    Hash,
    /// Of a hash that exists.
    Field(F),
}

/// What a field's shape is taken from.
pub fn field_name(key: &[u8], field: &[u8]) -> Vec<u8> {
    [key, b" ", field].concat()
}

/// What a flight is about.
pub struct Subject {
    pub id: KeyId,
    pub key: Box<[u8]>,
    pub target: Target<Box<[u8]>>,
    pub rule: Rc<ActiveRule>,
    /// A reader's. Only the record and the key's presence are read with it.
    pub identity: Rc<Identity>,
}

pub struct Records {
    upstream: Rc<Upstream>,
    seems_paused: Cell<bool>,
}

impl Records {
    pub fn new(upstream: Rc<Upstream>) -> Self {
        Self { upstream, seems_paused: Cell::new(false) }
    }

    fn name(&self, subject: &Subject) -> Vec<u8> {
        let in_cluster = self.upstream.is_cluster();
        match &subject.target {
            Target::Field(field) => own_keys::field_lease_name(&subject.key, field, in_cluster),
            Target::String | Target::Hash => own_keys::lease_name(&subject.key, in_cluster),
        }
    }

    fn lifespan_ms(&self, subject: &Subject, record: Record) -> u64 {
        let age_ms = self.upstream.time_at(&subject.key, Instant::now()).since(record.started);
        record.length_ms.saturating_sub(age_ms).max(1)
    }

    /// Writes `record` if Redis has what it is `replacing`, or has none and that `may_be_absent`.
    pub async fn write(
        &self,
        subject: &Subject,
        replacing: Seen,
        record: Record,
        may_be_absent: bool,
    ) -> Observation {
        let (name, new) = (self.name(subject), record.encode());
        let lifespan = self.lifespan_ms(subject, record).to_string().into_bytes();
        let old = match replacing {
            Seen::Taken(old) => old.encode(),
            Seen::Void => VOID.to_vec(),
            Seen::Absent | Seen::Unknown => {
                let take = Batch::of(&[b"SET", &name, &new, b"NX", b"PX", &lifespan]);
                return self.write_unchecked(subject, take, record).await;
            }
        };
        if may_run_scripts(&subject.identity) {
            let arguments = [&old[..], &new, &lifespan, b"1"];
            let swap =
                scripts::SWAP.batch(Call::Whole, &[&name], &arguments[..3 + usize::from(may_be_absent)]);
            let (written, value) = self.ask_promptly(subject, swap).await;
            if !reply::is_error(&written) {
                return (seen_in(&written), value);
            }
        }
        match self.look(subject).await {
            (seen, _) if seen == replacing || seen == Seen::Absent && may_be_absent => {
                self.write_unchecked(subject, Batch::of(&[b"SET", &name, &new, b"PX", &lifespan]), record)
                    .await
            }
            observation => observation,
        }
    }

    async fn write_unchecked(&self, subject: &Subject, set: Batch, record: Record) -> Observation {
        match self.ask_promptly(subject, set).await {
            (written, value) if written == reply::OK => (Seen::Taken(record), value),
            (written, _) if reply::is_nil(&written) => self.look(subject).await,
            (_, value) => (Seen::Unknown, value),
        }
    }

    /// The reply to a write of the record, which is empty if it does not come in time, and what the key has.
    async fn ask_promptly(&self, subject: &Subject, write: Batch) -> (Vec<u8>, Presence) {
        let (upstream, key) = (&self.upstream, Some(&subject.key[..]));
        let is_stalled = |node| subject.identity.link(&node, Lane::Leases).is_stalled(Instant::now());
        if upstream.is_out(key) || self.seems_paused.get() && upstream.node_for(key).is_some_and(is_stalled) {
            return (Vec::new(), Presence::Absent);
        }
        let batch = Batch { decisive: Some(0), ..probe(write, subject) };
        let give_up = async {
            let link = upstream.node_for(key).map(|node| subject.identity.link(&node, Lane::Leases));
            let start = Instant::now();
            while link.as_ref().is_some_and(|link| link.is_connecting()) && start.elapsed() < CONNECT_TIMEOUT
            {
                sleep(CLAIM_TIMEOUT / 4).await;
            }
            sleep(CLAIM_TIMEOUT).await;
            let value = self.presence(subject).await;
            sleep(CLAIM_TIMEOUT).await;
            value
        };
        tokio::select! {
            biased;
            frames = upstream.exchange(&subject.identity, Lane::Leases, key, &batch) => {
                self.seems_paused.set(false);
                let frames = frames.unwrap_or_default();
                let mut frames = Frames(&frames);
                (frames.take_frames(1).to_vec(), self.presence_in(subject, frames.0))
            }
            value = Box::pin(give_up) => {
                self.seems_paused.set(true);
                (Vec::new(), value)
            }
        }
    }

    /// Deletes exactly this record without waiting, or says that it takes [`Self::release_in_steps`].
    pub fn try_release(&self, subject: &Subject, record: Record) -> bool {
        let may_run_scripts = may_run_scripts(&subject.identity);
        if let Some(link) = self.link(subject).filter(|_| may_run_scripts) {
            let (name, record, now) = (self.name(subject), record.encode(), Instant::now());
            let release = Rc::new(Release { link: Rc::downgrade(&link), name, record });
            match subject.identity.account.permissions.at(now).write {
                Some(known) if known.evalsha => release.send(Call::ByHash, now),
                _ => release.send(Call::Whole, now),
            }
        }
        may_run_scripts
    }

    pub async fn release_in_steps(&self, subject: &Subject, record: Record) {
        let (name, key) = (self.name(subject), Some(&subject.key[..]));
        let seen =
            self.upstream.exchange(&subject.identity, Lane::Leases, key, &Batch::of(&[b"GET", &name])).await;
        if seen.is_ok_and(|frame| seen_in(&frame) == Seen::Taken(record))
            && let Some(link) = self.link(subject)
        {
            link.post(&Batch::of(&[b"DEL", &name]));
        }
    }

    fn link(&self, subject: &Subject) -> Option<Rc<Link>> {
        let node = self.upstream.node_for(Some(&subject.key)).filter(|node| !node.is_down())?;
        Some(subject.identity.link(&node, Lane::Leases))
    }

    async fn read(&self, subject: &Subject, batch: &Batch) -> Vec<u8> {
        let replies = self.upstream.exchange(&subject.identity, Lane::Reads, Some(&subject.key), batch);
        replies.await.unwrap_or_default()
    }

    pub async fn presence(&self, subject: &Subject) -> Presence {
        self.presence_in(subject, &self.read(subject, &probe(Batch::default(), subject)).await)
    }

    pub async fn look(&self, subject: &Subject) -> Observation {
        // In this order, a record that a fill has removed is seen together with the fill.
        let batch = probe(Batch::of(&[b"GET", &self.name(subject)]), subject);
        let replies = self.read(subject, &Batch { decisive: Some(1), ..batch }).await;
        let mut frames = Frames(&replies);
        (seen_in(frames.take_frames(1)), self.presence_in(subject, frames.0))
    }

    /// The same for subjects of one reader, in one command. `None` if they have to be looked at singly.
    pub async fn look_together(&self, subjects: &[Rc<Subject>]) -> Option<Vec<Observation>> {
        let first = subjects.first().filter(|_| subjects.len() > 1 && !self.upstream.is_cluster())?;
        let is_string = |subject: &Subject| matches!(subject.target, Target::String);
        let names: Vec<_> = subjects.iter().map(|subject| self.name(subject)).collect();
        let keys = subjects.iter().filter(|subject| is_string(subject)).map(|subject| &subject.key[..]);
        let mget: Vec<_> =
            [&b"MGET"[..]].into_iter().chain(names.iter().map(Vec::as_slice)).chain(keys).collect();
        let hashes = subjects.iter().filter(|subject| !is_string(subject));
        let replies =
            self.read(first, &hashes.fold(Batch::of(&mget), |batch, subject| probe(batch, subject))).await;
        let mut probes = Frames(&replies);
        let mut records = reply::elements(probes.take_frames(1))?;
        let mut values = Frames(records.0);
        values.take_frames(subjects.len() as u32);
        let observe = |subject: &Rc<Subject>| {
            let value = match subject.target {
                Target::String => values.take_frames(1),
                Target::Hash => probes.take_frames(1),
                Target::Field(_) => probes.take_frames(2),
            };
            (seen_in(records.take_frames(1)), self.presence_in(subject, value))
        };
        Some(subjects.iter().map(observe).collect())
    }

    fn presence_in(&self, subject: &Subject, frame: &[u8]) -> Presence {
        let is_outdated = |it: Lifetime| subject.rule.is_outdated(subject.identity.db, &subject.key, &it);
        let is_due =
            |header: envelope::Header| header.is_due(self.upstream.time_at(&subject.key, Instant::now()));
        match reply::bulk(frame).map(envelope::open) {
            None if frame.starts_with(b":1\r\n") => Presence::Present,
            // The field's whole hash has gone, so the fill under way may carry an old row.
            None if frame == b":0\r\n:0\r\n" => Presence::OtherType,
            Some(Stored::Wrapped(header, _))
                if is_due(header) || header.lifetime.is_some_and(is_outdated) =>
            {
                Presence::Absent
            }
            Some(_) => Presence::Present,
            None if reply::has_code(frame, "WRONGTYPE") => Presence::OtherType,
            None => Presence::Absent,
        }
    }
}

/// Every fill has one, so it goes by hash, and again whole if Redis lacks the script.
struct Release {
    link: Weak<Link>,
    name: Vec<u8>,
    record: Vec<u8>,
}

impl Release {
    fn send(self: Rc<Self>, call: Call, now: Instant) {
        let Some(link) = self.link.upgrade().filter(|link| link.is_open()) else { return };
        link.send((call == Call::ByHash).then(|| self.clone() as _), 0, now, |out| {
            scripts::SWAP.write(out.buffer(), call, [&self.name[..]].into_iter(), &[&self.record]);
            1
        });
    }
}

impl Recipient for Release {
    fn receive(self: Rc<Self>, _: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        if frames.is_ok_and(reply::is_error) {
            self.send(Call::Whole, now);
        }
    }
}

fn probe(batch: Batch, subject: &Subject) -> Batch {
    match &subject.target {
        Target::String => batch.and(&[b"GET", &subject.key]),
        Target::Hash => batch.and(&[b"EXISTS", &subject.key]),
        Target::Field(field) => batch.and(&[b"HEXISTS", &subject.key, field]).and(&[b"EXISTS", &subject.key]),
    }
}

fn seen_in(frame: &[u8]) -> Seen {
    match reply::bulk(frame) {
        Some(bytes) => Seen::decode(bytes),
        None if reply::is_nil(frame) => Seen::Absent,
        None => Seen::Unknown,
    }
}

fn may_run_scripts(identity: &Identity) -> bool {
    identity.account.permissions.at(Instant::now()).write.is_none_or(|known| known.scripts)
}
