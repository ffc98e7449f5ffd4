//! One filter as a sidecar uses it: asks whether ids are lacking, and adds them.

use std::{
    cell::{Cell, RefCell},
    collections::hash_map::Entry,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{
    sync::Notify,
    task::{JoinHandle, spawn_local},
    time::timeout,
};

use crate::{
    protect::bloom::{self, Inactive, LOADING, Manifest, Names, Snapshot, TRUSTED},
    resp::{
        encode,
        reply::{self, Frames},
    },
    stats::Throttle,
    upstream::{Batch, Identity, Lane, Link, Upstream},
};

/// How long a miss waits for the ledger before it gets nil.
const CHECK_TIMEOUT: Duration = Duration::from_millis(500);

/// For each id, whether it was new. The error is the reply to give if some sidecar may still refuse an id.
pub(super) type Added = Result<Vec<bool>, Vec<u8>>;

pub struct Filter {
    pub(super) names: Names,
    pub(super) upstream: Rc<Upstream>,
    pub(super) inactive: Cell<Option<Inactive>>,
    pub(super) loaded: RefCell<Option<(Manifest, Snapshot)>>,
    /// The connection on which the server was identified. A restarted server cannot answer on it.
    pub(super) link: RefCell<Option<Rc<Link>>>,
    /// The user who could last read the filter. Without credentials of its own, snowshed keeps changing users.
    pub(super) keeper: RefCell<Rc<Identity>>,
    pub(super) wanted: Notify,
    /// Counts failed additions, and those among them that the other sidecars have been told of.
    losses: Cell<(u64, u64)>,
    /// Ledger fields on their way to Redis, each with its number of writers.
    adding: RefCell<foldhash::HashMap<Vec<u8>, usize>>,
    loss_warning: Throttle,
}

impl Filter {
    pub(super) fn new(name: &str, upstream: &Rc<Upstream>) -> Rc<Self> {
        Rc::new(Self {
            names: Names::of(name),
            upstream: upstream.clone(),
            inactive: Some(Inactive::Checking).into(),
            loaded: RefCell::default(),
            link: RefCell::default(),
            keeper: upstream.own_identity(0).into(),
            wanted: Notify::new(),
            losses: Cell::default(),
            adding: RefCell::default(),
            loss_warning: Throttle::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.names.filter
    }

    /// The reason for which the filter refuses nothing, if there is one.
    pub fn inactive(&self) -> Option<Inactive> {
        self.inactive.get().or(self.has_untold_loss().then_some(Inactive::Invalidated))
    }

    /// The manifest of the snapshot that is in memory.
    pub fn manifest(&self) -> Option<Manifest> {
        self.loaded.borrow().as_ref().map(|(manifest, _)| manifest.clone())
    }

    pub(super) fn current_link(&self) -> Option<Rc<Link>> {
        let node = self.upstream.node_for(Some(&self.names.ledger))?;
        self.link.borrow().clone().filter(|link| link.is_open() && Rc::ptr_eq(link.node(), &node))
    }

    pub(super) fn identities(&self) -> Vec<Rc<Identity>> {
        let mut identities = vec![self.keeper.borrow().clone(), self.upstream.own_identity(0)];
        identities.dedup_by(|a, b| Rc::ptr_eq(a, b));
        identities
    }

    /// For each id, whether it is certainly not in the filter. Asks at once, whenever the result is awaited.
    pub(super) fn lacks(self: &Rc<Self>, ids: &[&[u8]]) -> impl Future<Output = Vec<bool>> + use<> {
        let (filter, mut lacking, question) = (self.clone(), vec![false; ids.len()], self.ask_ledger(ids));
        async move {
            let Some((generation, positions, answer)) = question else { return lacking };
            let answer = timeout(CHECK_TIMEOUT, answer).await.ok().flatten().unwrap_or_default();
            let mut fields = reply::elements(&answer).into_iter().flatten();
            if fields.next().and_then(reply::bulk) == Some(generation.as_bytes()) {
                positions.into_iter().zip(fields).for_each(|(at, field)| lacking[at] = reply::is_nil(field));
            } else if filter.inactive.get().is_none() {
                filter.inactive.set(Some(Inactive::Checking));
                filter.wanted.notify_one();
            }
            lacking
        }
    }

    /// Asks about the ids that the snapshot lacks. Gives its generation, their positions and the answer.
    fn ask_ledger(
        &self,
        ids: &[&[u8]],
    ) -> Option<(String, Vec<usize>, impl Future<Output = Option<Vec<u8>>> + use<>)> {
        let (loaded, adding) = (self.loaded.borrow(), self.adding.borrow());
        let (manifest, snapshot) = loaded.as_ref().filter(|_| self.inactive().is_none())?;
        let unknown = ids.iter().enumerate().filter(|(_, id)| !snapshot.may_contain(id));
        let (positions, fields): (Vec<_>, Vec<_>) = unknown
            .map(|(at, id)| (at, bloom::field_of(id)))
            .filter(|(_, field)| !adding.contains_key(field))
            .unzip();
        let link = self.current_link().filter(|_| !fields.is_empty())?;
        let question =
            [b"HMGET", &self.names.ledger[..], TRUSTED].into_iter().chain(fields.iter().map(Vec::as_slice));
        let answer = link.call(&Batch::of(&question.collect::<Vec<_>>()));
        Some((manifest.generation.clone(), positions, async { answer.await.ok() }))
    }

    /// Adds the ids to the ledger, even if nobody awaits the result. An id that the snapshot has is recorded
    /// too, since the next snapshot may lack it.
    pub(super) fn add(self: &Rc<Self>, ids: &[&[u8]]) -> JoinHandle<Added> {
        let (filter, fields) = (self.clone(), ids.iter().map(|id| bloom::field_of(id)).collect::<Vec<_>>());
        fields.iter().for_each(|field| *self.adding.borrow_mut().entry(field.clone()).or_default() += 1);
        spawn_local(async move {
            let added = filter.record(&fields).await;
            let mut adding = filter.adding.borrow_mut();
            for field in fields {
                match adding.entry(field) {
                    Entry::Occupied(writers) if *writers.get() == 1 => drop(writers.remove()),
                    writers => drop(writers.and_modify(|writers| *writers -= 1)),
                }
            }
            if adding.is_empty() {
                adding.shrink_to(1024);
            }
            added
        })
    }

    async fn record(&self, fields: &[Vec<u8>]) -> Added {
        let add = |batch: Batch, field: &Vec<u8>| batch.and(&[b"HSETNX", &self.names.ledger, field, b""]);
        let refusal = match self.write(&fields.iter().fold(Batch::default(), add)).await {
            Ok(frames) => {
                let loaded = self.loaded.borrow();
                let was_loaded = |field: &[u8]| {
                    loaded
                        .as_ref()
                        .zip(bloom::id_in(field))
                        .is_some_and(|((_, snapshot), id)| snapshot.may_contain(id))
                };
                let is_new =
                    |(frame, field): (_, &Vec<u8>)| reply::integer(frame) == Some(1) && !was_loaded(field);
                return Ok(Frames(&frames).zip(fields).map(is_new).collect());
            }
            Err(refusal) => refusal,
        };
        if self.loss_warning.allows(Instant::now()) {
            let why = reply::error(&refusal).unwrap_or_default().escape_ascii();
            tracing::warn!(
                "filter {:?} is being invalidated, since an id could not be added: {why}",
                self.name()
            );
        }
        self.losses.update(|(lost, told)| (lost + 1, told));
        self.tell_of_losses().await.map(|()| vec![true; fields.len()])
    }

    fn has_untold_loss(&self) -> bool {
        let (lost, told) = self.losses.get();
        lost > told
    }

    /// Invalidates the filter for every sidecar, and any load under way. A full Redis allows this.
    pub(super) async fn tell_of_losses(&self) -> Result<(), Vec<u8>> {
        if !self.has_untold_loss() {
            return Ok(());
        }
        let (lost_before, _) = self.losses.get();
        match self.write(&Batch::of(&[b"HDEL", &self.names.ledger, TRUSTED, LOADING])).await {
            // Nobody trusts a ledger that is not a hash.
            Err(refusal) if !reply::has_code(&refusal, "WRONGTYPE") => return Err(refusal),
            _ => self.losses.update(|(lost, told)| (lost, told.max(lost_before))),
        }
        Ok(())
    }

    /// Tries each way to the ledger in turn, so the batch must be safe to repeat. The error is a reply.
    pub(super) async fn write(&self, batch: &Batch) -> Result<Vec<u8>, Vec<u8>> {
        let first_error =
            |frames: &[u8]| Frames(frames).find(|frame| reply::is_error(frame)).map(<[u8]>::to_vec);
        if let Some(link) = self.current_link()
            && let Ok(frames) = link.call(batch).await
            && first_error(&frames).is_none()
        {
            return Ok(frames);
        }
        let mut refusal = encode::error_reply("ERR snowshed: the filter cannot be reached");
        for identity in self.identities() {
            let outcome =
                self.upstream.exchange(&identity, Lane::Main, Some(&self.names.ledger), batch).await;
            let frames = outcome.unwrap_or_else(|failure| failure.reply());
            match first_error(&frames) {
                Some(error) => refusal = error,
                None => return Ok(frames),
            }
        }
        Err(refusal)
    }
}
