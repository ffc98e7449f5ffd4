//! Reads and writes the lease records in Redis.
//!
//! The subjects that are given to one call share an identity and, in a Cluster, a slot.

use std::{
    cell::Cell,
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::{
    subject::{Subject, Target},
    write_queue::{Claim, Write},
};
use crate::{
    cache::scripts::{self, Call},
    protect::coordinator::{Presence, Seen, VOID},
    resp::{
        Request, Sink,
        reply::{self, Frames},
    },
    upstream::{Batch, Failure, Identity, Lane, Link, Recipient, Upstream},
};

/// If Redis answers other commands for twice this long, but not a claim, its writes are taken to be paused.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(40);
/// The first miss opens the connection for leases, which over TLS takes several round trips.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);
/// From this many subjects on, one command for all of them is cheaper than one for each.
const MANY: usize = 4;
/// Lua can pass on about 8,000 arguments, and a long script holds up Redis's other clients.
const KEYS_IN_A_SCRIPT: usize = 1000;

/// What Redis has of a subject's record, and of the subject itself.
pub type Observation = (Seen, Presence);

/// The first reply to a claim. A part that is `None` takes another look at Redis.
pub type Attempt = (Option<Seen>, Option<Presence>);

pub struct Records {
    upstream: Rc<Upstream>,
    seems_paused: Cell<bool>,
}

impl Records {
    pub fn new(upstream: Rc<Upstream>) -> Self {
        Self { upstream, seems_paused: Cell::new(false) }
    }

    fn lifespan_ms(&self, Write { subject, record, .. }: &Write, now: Instant) -> u64 {
        let age_ms = self.upstream.time_at(subject.key(), now).since(record.started);
        record.length_ms.saturating_sub(age_ms).max(1)
    }

    /// Writes each record where Redis has none.
    pub async fn claim_new(&self, writes: &[Write]) -> Vec<Attempt> {
        self.set(writes, true).await
    }

    async fn set(&self, writes: &[Write], only_if_absent: bool) -> Vec<Attempt> {
        let (mut sets, mut digits, now) = (Batch::default(), itoa::Buffer::new(), Instant::now());
        for write in writes {
            let lifespan = digits.format(self.lifespan_ms(write, now)).as_bytes();
            let set = [b"SET", &write.subject.lease[..], &write.record.encode(), b"PX", lifespan, b"NX"];
            sets = sets.and(&set[..set.len() - usize::from(!only_if_absent)]);
        }
        let (replies, values) = self.ask_promptly(writes, sets).await;
        let mut replies = Frames(&replies);
        let seen = |write: &Write| match replies.next().unwrap_or_default() {
            reply::OK => Some(Seen::Taken(write.record)),
            lost if reply::is_nil(lost) => None,
            _ => Some(Seen::Unknown),
        };
        writes.iter().map(seen).zip(values).collect()
    }

    /// Writes a record in place of another. A user without scripts compares and writes in two steps.
    pub async fn replace(&self, write: &Write, claim: Claim) -> Attempt {
        let (subject, alone) = (&write.subject, std::slice::from_ref(write));
        if may_run_scripts(&subject.identity, Instant::now()) {
            let old = if let Seen::Taken(old) = claim.replacing { old.encode() } else { VOID.to_vec() };
            let lifespan = self.lifespan_ms(write, Instant::now()).to_string();
            let arguments = [&old[..], &write.record.encode(), lifespan.as_bytes(), b"1"];
            let arguments = &arguments[..3 + usize::from(claim.may_be_absent)];
            let swap = scripts::SWAP.batch(Call::Whole, &[&subject.lease], arguments);
            let (written, values) = self.ask_promptly(alone, swap).await;
            if !reply::is_error(&written) {
                return (Some(seen_in(&written)), values[0]);
            }
        }
        match self.look(subject).await {
            (seen, _) if seen == claim.replacing || seen == Seen::Absent && claim.may_be_absent => {
                self.set(alone, false).await[0]
            }
            (seen, value) => (Some(seen), Some(value)),
        }
    }

    /// Asks Redis for whatever the attempt has left open.
    pub async fn complete(&self, subject: &Subject, attempt: Attempt) -> Observation {
        match attempt {
            (Some(seen), Some(value)) => (seen, value),
            (Some(seen), None) => (seen, self.presence(subject).await),
            (None, _) => self.look(subject).await,
        }
    }

    /// Sends the commands, and then looks at the subjects. Returns the replies to the commands, of which
    /// there are none if they do not come in time, and each subject's presence.
    async fn ask_promptly(&self, writes: &[Write], commands: Batch) -> (Vec<u8>, Vec<Option<Presence>>) {
        let (upstream, first, count) = (&self.upstream, &writes[0].subject, commands.frames);
        let (key, checks) = (Some(first.key()), PresenceChecks::of(writes));
        let link = || upstream.node_for(key).map(|node| first.identity.link(&node, Lane::Leases));
        let is_stalled = |link: Rc<Link>| link.is_stalled(Instant::now());
        if upstream.is_breaker_open(key) || self.seems_paused.get() && link().is_some_and(is_stalled) {
            return (Vec::new(), vec![Some(Presence::Absent); writes.len()]);
        }
        let batch = Batch { decisive: Some(0), ..checks.add_to(commands) };
        let give_up = async {
            let (link, start) = (link(), Instant::now());
            while link.as_ref().is_some_and(|link| link.is_connecting()) && start.elapsed() < CONNECT_TIMEOUT
            {
                sleep(CLAIM_TIMEOUT / 4).await;
            }
            sleep(CLAIM_TIMEOUT).await;
            let answers = self.read(first, &checks.add_to(Batch::default())).await;
            sleep(CLAIM_TIMEOUT).await;
            answers
        };
        tokio::select! {
            biased;
            replies = upstream.exchange(&first.identity, Lane::Leases, key, &batch) => {
                self.seems_paused.set(false);
                let mut replies = replies.unwrap_or_default();
                let end = Frames(&replies).take_frames(count).len();
                let values = checks.presences(&replies[end..], upstream);
                replies.truncate(end);
                (replies, values)
            }
            answers = Box::pin(give_up) => {
                self.seems_paused.set(true);
                (Vec::new(), checks.presences(&answers, upstream))
            }
        }
    }

    /// Deletes exactly these records by a script, and does not wait for that.
    pub fn release(&self, mut writes: Vec<Write>, now: Instant) {
        while writes.len() > KEYS_IN_A_SCRIPT {
            self.release(writes.split_off(writes.len() - KEYS_IN_A_SCRIPT), now);
        }
        let Some(link) = self.link(&writes[0].subject) else { return };
        let known = writes[0].subject.identity.account.permissions.at(now).write;
        let call = if known.is_some_and(|it| it.evalsha) { Call::ByHash } else { Call::Whole };
        let release = Rc::new(Release { link: Rc::downgrade(&link), writes });
        match release.writes.len() {
            MANY.. => release.send_together(now),
            _ => release.send_each(call, now),
        }
    }

    /// Deletes one record in two steps, for a user who may not run scripts.
    pub async fn release_in_steps(&self, Write { subject, record, .. }: &Write) {
        let get = Batch::of(&[b"GET", &subject.lease]);
        let seen = self.upstream.exchange(&subject.identity, Lane::Leases, Some(subject.key()), &get).await;
        if seen.is_ok_and(|frame| seen_in(&frame) == Seen::Taken(*record))
            && let Some(link) = self.link(subject)
        {
            link.post(&Batch::of(&[b"DEL", &subject.lease]));
        }
    }

    fn link(&self, subject: &Subject) -> Option<Rc<Link>> {
        let node = self.upstream.node_for(Some(subject.key())).filter(|node| !node.is_down())?;
        Some(subject.identity.link(&node, Lane::Leases))
    }

    async fn read(&self, subject: &Subject, batch: &Batch) -> Vec<u8> {
        let replies = self.upstream.exchange(&subject.identity, Lane::Reads, Some(subject.key()), batch);
        replies.await.unwrap_or_default()
    }

    pub async fn presence(&self, subject: &Subject) -> Presence {
        let answer = self.read(subject, &subject.and_check_presence(Batch::default())).await;
        subject.presence_in(&mut Frames(&answer), &self.upstream)
    }

    async fn look(&self, subject: &Subject) -> Observation {
        // In this order, a record that a fill has removed is seen together with the fill.
        let batch = subject.and_check_presence(Batch::of(&[b"GET", &subject.lease]));
        let replies = self.read(subject, &Batch { decisive: Some(1), ..batch }).await;
        let mut frames = Frames(&replies);
        (seen_in(frames.take_frames(1)), subject.presence_in(&mut frames, &self.upstream))
    }

    /// Looks at each subject's record, and then at the subject. These subjects need not share a slot.
    pub async fn poll(&self, subjects: &[Rc<Subject>]) -> Vec<Observation> {
        match self.look_together(subjects).await {
            Some(observations) => observations,
            None => join_all(subjects.iter().map(|subject| self.look(subject))).await,
        }
    }

    /// Reads all records and strings with one `MGET`, where that is possible.
    async fn look_together(&self, subjects: &[Rc<Subject>]) -> Option<Vec<Observation>> {
        let first = subjects.first().filter(|_| subjects.len() > 1 && !self.upstream.is_cluster())?;
        let strings = subjects.iter().filter(|subject| subject.is_string()).map(|subject| subject.key());
        let names: Vec<_> = subjects.iter().map(|subject| &subject.lease[..]).chain(strings).collect();
        let hashes = subjects.iter().filter(|subject| !subject.is_string());
        let batch =
            hashes.fold(Batch::from(&Request::new(b"MGET", names)), |batch, it| it.and_check_presence(batch));
        let replies = self.read(first, &batch).await;
        let mut checks = Frames(&replies);
        let mut values = reply::elements(checks.take_frames(1))?;
        let records = Frames(values.take_frames(subjects.len() as u32));
        let observe = |(subject, record): (&Rc<Subject>, &[u8])| {
            let answers = if subject.is_string() { &mut values } else { &mut checks };
            (seen_in(record), subject.presence_in(answers, &self.upstream))
        };
        Some(subjects.iter().zip(records).map(observe).collect())
    }
}

/// The commands that follow claims, to see whether a fill has come since their reads missed.
struct PresenceChecks<'a> {
    writes: &'a [Write],
    /// The keys are most likely all absent, which one `EXISTS` can confirm.
    is_shared: bool,
}

impl<'a> PresenceChecks<'a> {
    fn of(writes: &'a [Write]) -> Self {
        let is_likely_absent =
            |it: &Write| !matches!(it.subject.target, Target::Field(_)) && !it.subject.rule.wraps();
        Self { writes, is_shared: writes.len() >= MANY && writes.iter().all(is_likely_absent) }
    }

    fn add_to(&self, batch: Batch) -> Batch {
        let subjects = self.writes.iter().map(|write| &write.subject);
        if !self.is_shared {
            return subjects.fold(batch, |batch, subject| subject.and_check_presence(batch));
        }
        batch.and(&[&b"EXISTS"[..]].into_iter().chain(subjects.map(|it| it.key())).collect::<Vec<_>>())
    }

    fn presences(&self, answers: &[u8], upstream: &Upstream) -> Vec<Option<Presence>> {
        if self.is_shared {
            return vec![(answers == b":0\r\n").then_some(Presence::Absent); self.writes.len()];
        }
        let mut answers = Frames(answers);
        self.writes.iter().map(|write| Some(write.subject.presence_in(&mut answers, upstream))).collect()
    }
}

/// Releases that are on their way. If Redis refuses one, it is sent once more in the plainest form.
struct Release {
    link: Weak<Link>,
    writes: Vec<Write>,
}

impl Release {
    /// The tag of the command that releases all records. Any other tag is the index of one record.
    const TOGETHER: u64 = u64::MAX;

    fn send_together(self: &Rc<Self>, now: Instant) {
        let Some(link) = self.link.upgrade().filter(|link| link.is_open()) else { return };
        let records: Vec<_> = self.writes.iter().map(|write| write.record.encode()).collect();
        link.send(Some(self.clone()), Self::TOGETHER, now, |out| {
            let leases = self.writes.iter().map(|write| &write.subject.lease[..]);
            scripts::RELEASE.write(out.buffer(), Call::Whole, leases, &[&records.join(&b' ')]);
            1
        });
    }

    fn send_each(self: &Rc<Self>, call: Call, now: Instant) {
        (0..self.writes.len()).for_each(|index| self.send_one(index, call, now));
    }

    fn send_one(self: &Rc<Self>, index: usize, call: Call, now: Instant) {
        let Some(link) = self.link.upgrade().filter(|link| link.is_open()) else { return };
        let Write { subject, record, .. } = &self.writes[index];
        link.send((call == Call::ByHash).then(|| self.clone() as _), index as u64, now, |out| {
            scripts::SWAP.write(out.buffer(), call, [&subject.lease[..]].into_iter(), &[&record.encode()]);
            1
        });
    }
}

impl Recipient for Release {
    fn receive(self: Rc<Self>, tag: u64, frames: Result<&[u8], &Failure>, now: Instant) {
        match tag {
            _ if !frames.is_ok_and(reply::is_error) => {}
            Self::TOGETHER => self.send_each(Call::Whole, now),
            index => self.send_one(index as usize, Call::Whole, now),
        }
    }
}

fn seen_in(frame: &[u8]) -> Seen {
    match reply::bulk(frame) {
        Some(bytes) => Seen::decode(bytes),
        None if reply::is_nil(frame) => Seen::Absent,
        None => Seen::Unknown,
    }
}

pub fn may_run_scripts(identity: &Identity, now: Instant) -> bool {
    identity.account.permissions.at(now).write.is_none_or(|known| known.scripts)
}
