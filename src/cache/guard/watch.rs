//! Keeps a sidecar's copy of a filter in step with Redis, and stops believing it at the first doubt.

use std::{
    rc::{Rc, Weak},
    time::Duration,
};

use tokio::time::timeout;

use super::{Filter, store};
use crate::{
    protect::bloom::{self, Inactive, MANIFEST, MAX_ADDED, Manifest, Survey, TRUSTED},
    resp::reply::{self, Frames},
    upstream::{Batch, Link},
};

const INTERVAL: Duration = Duration::from_millis(250);
/// Each failure lengthens the interval, and this many make it 2 s.
const MAX_FAILURES: u32 = 56;
const TIMEOUT: Duration = Duration::from_secs(2);
/// How much of the stored snapshot each look compares with the copy in memory.
const SAMPLE: usize = 8 << 10;
/// This revokes one generation by its name, so that a load which has just finished is left alone.
const REVOKE: &[u8] =
    b"if redis.call('hget', KEYS[1], 'trusted') == ARGV[1] then redis.call('hdel', KEYS[1], 'trusted') end";

#[derive(Default)]
struct Watch {
    /// The last generation that was doubted for good, in case Redis shows it again as if nothing had happened.
    condemned: Option<(Vec<u8>, Inactive)>,
    sample_at: usize,
    logged: Option<Result<String, Inactive>>,
}

struct Sighting {
    verdict: Result<Manifest, Inactive>,
    trusted: Option<Vec<u8>>,
    fields: usize,
}

/// Looks at the filter in Redis again and again, until it is no longer configured.
pub(super) async fn watch(filter: Weak<Filter>) {
    let (mut watch, mut failures) = (Watch::default(), 0);
    while let Some(filter) = filter.upgrade() {
        let trouble = watch.refresh(&filter).await.err();
        if trouble.is_some() {
            filter.inactive.set(Some(Inactive::Unreachable));
            filter.link.take();
        }
        failures = if trouble.is_some() { (failures + 1).min(MAX_FAILURES) } else { 0 };
        watch.log_any_change(&filter, trouble);
        // Each try opens a connection, and a missing permission may never be granted.
        drop(timeout(INTERVAL * (1 + failures / 8), filter.wanted.notified()).await);
    }
}

impl Watch {
    async fn refresh(&mut self, filter: &Filter) -> Result<(), String> {
        drop(timeout(TIMEOUT, filter.tell_of_losses()).await);
        let (link, Sighting { verdict, trusted, fields }) = self.look(filter).await?;
        let condemned =
            self.condemned.as_ref().filter(|(generation, _)| Some(generation) == trusted.as_ref());
        let verdict = condemned.map_or(verdict, |(_, reason)| Err(*reason));
        let held = filter.manifest();
        filter.link.replace(Some(link));
        match verdict {
            Ok(manifest) if held.as_ref() == Some(&manifest) => filter.inactive.set(None),
            Ok(manifest) => self.fetch(filter, manifest).await?,
            Err(Inactive::Checking) => filter.inactive.set(Some(Inactive::Checking)),
            Err(reason) => self.condemn(filter, reason, trusted).await,
        }
        if fields > MAX_ADDED {
            tracing::warn!(
                "dropping filter {:?}: over {MAX_ADDED} ids were added since its last load",
                filter.name()
            );
            drop(timeout(TIMEOUT, filter.write(&Batch::of(&[b"UNLINK", &filter.names.ledger]))).await);
        }
        Ok(())
    }

    async fn fetch(&mut self, filter: &Filter, manifest: Manifest) -> Result<(), String> {
        filter.inactive.set(Some(Inactive::Checking));
        filter.loaded.take();
        let control = filter.upstream.control.acting_as(filter.keeper.borrow().account.credentials.clone());
        match store::download(&control, &filter.names, &manifest).await.map_err(|error| error.to_string())? {
            Ok(snapshot) => {
                filter.loaded.replace(Some((manifest, snapshot)));
                filter.inactive.set(None);
            }
            Err(Inactive::Checking) => {}
            Err(reason) => self.condemn(filter, reason, Some(manifest.generation.into())).await,
        }
        Ok(())
    }

    async fn condemn(&mut self, filter: &Filter, reason: Inactive, trusted: Option<Vec<u8>>) {
        let held = filter.loaded.take().map(|(manifest, _)| manifest.generation.into_bytes());
        // A filter that was revoked looks merely invalidated in Redis. The first reason tells the operator more.
        let earlier = filter
            .inactive
            .get()
            .filter(|earlier| *earlier == Inactive::Corrupt && reason == Inactive::Invalidated);
        filter.inactive.set(earlier.or(Some(reason)));
        if let Some(generation) = trusted.clone().or(held) {
            self.condemned = Some((generation, reason));
        }
        if let Some(generation) = trusted.filter(|_| reason != Inactive::LaterFormat) {
            let revoke = Batch::of(&[b"EVAL", REVOKE, b"1", &filter.names.ledger, &generation]);
            drop(timeout(TIMEOUT, filter.write(&revoke)).await);
        }
    }

    async fn look(&mut self, filter: &Filter) -> Result<(Rc<Link>, Sighting), String> {
        let upstream = &filter.upstream;
        if let Some(link) = filter.current_link()
            && let Ok(sighting) = self.look_on(filter, &link).await
        {
            return Ok((link, sighting));
        } else if !upstream.routes().is_complete {
            drop(upstream.discovery.discover().await);
        }
        let node = upstream
            .discovery
            .reachable_node(Some(&filter.names.ledger))
            .await
            .map_err(|why| why.to_string())?;
        let mut trouble = String::new();
        for identity in filter.identities() {
            let link = identity.private_link(&node);
            match self.look_on(filter, &link).await {
                Ok(sighting) => {
                    filter.keeper.replace(identity);
                    return Ok((link, sighting));
                }
                Err(why) => trouble = why,
            }
        }
        if trouble.starts_with("MOVED") {
            upstream.router.recheck_soon();
        }
        Err(trouble)
    }

    async fn look_on(&mut self, filter: &Filter, link: &Link) -> Result<Sighting, String> {
        let (ledger, snapshot) = (&filter.names.ledger, &filter.names.snapshot);
        let size = filter.manifest().map_or(0, |manifest| manifest.bytes);
        self.sample_at = Some(self.sample_at + SAMPLE).filter(|at| *at < size).unwrap_or(0);
        let [first, last] = [self.sample_at, self.sample_at + SAMPLE - 1].map(|at| at.to_string());
        let question = Batch::of(&[b"HMGET", ledger, TRUSTED, MANIFEST])
            .and(&[b"INFO"])
            .and(&[b"STRLEN", snapshot])
            .and(&[b"GETRANGE", snapshot, first.as_bytes(), last.as_bytes()])
            .and(&[b"HLEN", ledger])
            .and(&[b"HMGET", ledger, TRUSTED, MANIFEST]);
        let answer = timeout(TIMEOUT, link.call(&question)).await.map_err(|_| "Redis does not answer")?;
        self.interpret(filter, &answer.map_err(|failure| failure.to_string())?)
    }

    fn interpret(&self, filter: &Filter, answer: &[u8]) -> Result<Sighting, String> {
        let mut frames = Frames(answer);
        let [state, info, length, sample, fields, state_after] = [(); 6].map(|()| frames.take_frames(1));
        let mut state_fields = reply::elements(state).into_iter().flatten().map(reply::bulk);
        let number = |frame| reply::integer(frame).and_then(|number| number.try_into().ok()).unwrap_or(0);
        let survey = Survey {
            trusted: state_fields.next().flatten(),
            manifest: state_fields.next().flatten(),
            snapshot_bytes: number(length),
            server: reply::text(info).and_then(bloom::primary_in),
        };
        let differs = |manifest: &Manifest| {
            filter.loaded.borrow().as_ref().is_some_and(|(held, snapshot)| {
                held == manifest
                    && reply::bulk(sample) != snapshot.bytes().chunks(SAMPLE).nth(self.sample_at / SAMPLE)
            })
        };
        let verdict = match Frames(answer).find_map(reply::error) {
            Some(error) if error.starts_with(b"WRONGTYPE") => Err(Inactive::Corrupt),
            Some(error) => return Err(String::from_utf8_lossy(error).into()),
            // A new filter was loaded between the two reads of its state, so the replies may not agree.
            None if state != state_after => Err(Inactive::Checking),
            None => survey
                .judge()
                .and_then(|manifest| if differs(&manifest) { Err(Inactive::Corrupt) } else { Ok(manifest) }),
        };
        Ok(Sighting { verdict, trusted: survey.trusted.map(Into::into), fields: number(fields) })
    }

    fn log_any_change(&mut self, filter: &Filter, trouble: Option<String>) {
        let (name, manifest) = (filter.name(), filter.manifest());
        let (state, ids) = match (filter.inactive(), manifest) {
            (None, Some(manifest)) => (Ok(manifest.generation), manifest.ids),
            (None | Some(Inactive::Checking), _) => return,
            (Some(reason), _) => (Err(reason), 0),
        };
        if self.logged.replace(state.clone()).as_ref() == Some(&state) {
            return;
        }
        match state {
            Ok(_) => tracing::info!("filter {name:?} is active, with {ids} ids"),
            Err(reason) if reason.is_lasting() => tracing::warn!(
                "filter {name:?} {}; it refuses nothing until the next `snowshed bloom load`",
                reason.explanation()
            ),
            Err(reason) => tracing::warn!(
                "filter {name:?} {}, and refuses nothing meanwhile: {}",
                reason.explanation(),
                trouble.unwrap_or_default()
            ),
        }
    }
}
