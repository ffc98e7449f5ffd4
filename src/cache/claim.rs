//! A flight's dealings with Redis: taking the lease, and watching for what other sidecars do.

use std::{
    cell::Cell,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{Cache, Flight};
use crate::{
    protect::{
        envelope::{self, Stored},
        lease::{LeaseRecord, Origin, Phase},
        own_keys,
    },
    resp::reply::{self, Frames},
    upstream::{Batch, Lane},
};

/// Twice this, with Redis answering other things in between, and the lease is not coming.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(40);
const POLL: Duration = Duration::from_millis(10);
const POLL_PER_FLIGHT: Duration = Duration::from_micros(100);
const CLOCK_SLACK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct LeaseHealth {
    seem_paused: Cell<bool>,
    watched: Cell<u32>,
    /// When Redis was last asked whether it has evicted keys, and its answer.
    evicts: Cell<Option<(Instant, bool)>>,
}

enum Presence {
    Absent,
    Present,
    /// A hash, say, which `MGET` reports as nil and no fill will replace.
    OtherType,
}

impl Cache {
    fn lease_name(&self, flight: &Flight) -> Vec<u8> {
        own_keys::lease_name(&flight.key, self.upstream.is_cluster())
    }

    fn note_for(&self, flight: &Flight) -> (Vec<u8>, u64) {
        let (lease, now) = (flight.lease.borrow(), Instant::now());
        let length_ms = (lease.lapses - lease.started).as_millis().max(1) as u64;
        let started = self.upstream.time_at(&flight.key, now).minus((now - lease.started).as_millis() as u64);
        (LeaseRecord::Taken { started, length_ms, is_taken_over: lease.is_taken_over }.encode(), length_ms)
    }

    /// Takes the lease for `origin` if nobody in the fleet has it, and reads the key again.
    pub(super) async fn claim(&self, flight: &Rc<Flight>, origin: Origin) {
        let (note, length_ms) = self.note_for(flight);
        let take: &[&[u8]] = &[
            b"SET",
            &self.lease_name(flight),
            &note,
            b"NX",
            b"GET",
            b"PX",
            &length_ms.to_string().into_bytes(),
        ];
        let (taken, value) = self.ask_promptly(flight, Batch::of(take)).await;
        if flight.phase() != Phase::Claiming {
            return;
        }
        let now = Instant::now();
        flight.last_checked.set(now);
        match (self.presence(flight, &value, now), reply::bulk(&taken).map(LeaseRecord::decode)) {
            (Presence::Present, other) => {
                flight.has_lease_key.set(flight.has_lease_key.get() && other.is_none());
                self.end(flight);
            }
            (Presence::OtherType, _) | (_, Some(LeaseRecord::Void)) => flight.enter(Phase::Void),
            (_, Some(note)) if self.adopt(flight, note, now) => flight.enter(Phase::Elsewhere),
            _ => {
                if reply::is_nil(&taken) {
                    flight.recorded_until.set(Some(flight.lease.borrow().lapses));
                } else {
                    self.upstream.counters.leases_kept_local.add_one();
                }
                flight.enter(Phase::Won(origin));
            }
        }
    }

    /// Follows another sidecar's lease, unless that is past its time.
    fn adopt(&self, flight: &Flight, note: LeaseRecord, now: Instant) -> bool {
        let LeaseRecord::Taken { started, length_ms, is_taken_over } = note else { return false };
        let age_ms = self.upstream.time_at(&flight.key, now).since(started);
        let Some(left) =
            length_ms.checked_sub(age_ms).map(|left| Duration::from_millis(left.min(3_600_000) + 1))
        else {
            return false;
        };
        let mut lease = flight.lease.borrow_mut();
        lease.started = now.checked_sub(Duration::from_millis(age_ms)).unwrap_or(now);
        (lease.lapses, lease.is_taken_over) = (now + left, is_taken_over);
        flight.recorded_until.set(Some(lease.lapses));
        true
    }

    /// The replies to a write of the lease key and to a read of the key; empty where there is none in time.
    async fn ask_promptly(&self, flight: &Flight, write: Batch) -> (Vec<u8>, Vec<u8>) {
        let (upstream, key) = (&self.upstream, Some(&flight.key[..]));
        let is_stalled = |node| flight.identity.link(&node, Lane::Leases).is_stalled(Instant::now());
        if upstream.is_out(key)
            || self.leases.seem_paused.get() && upstream.node_for(key).is_some_and(is_stalled)
        {
            return Default::default();
        }
        flight.has_lease_key.set(true);
        let batch = Batch { decisive: Some(0), ..write.and(&[b"GET", &flight.key]) };
        let give_up = async {
            sleep(CLAIM_TIMEOUT).await;
            let value = upstream
                .exchange(&flight.identity, Lane::Reads, key, &Batch::of(&[b"GET", &flight.key]))
                .await;
            sleep(CLAIM_TIMEOUT).await;
            value.unwrap_or_default()
        };
        tokio::select! {
            biased;
            frames = upstream.exchange(&flight.identity, Lane::Leases, key, &batch) => {
                self.leases.seem_paused.set(false);
                let mut written = frames.unwrap_or_default();
                let size = Frames(&written).take_frames(1).len();
                let value = written.split_off(size);
                (written, value)
            }
            value = Box::pin(give_up) => {
                self.leases.seem_paused.set(true);
                (Vec::new(), value)
            }
        }
    }

    fn presence(&self, flight: &Flight, frame: &[u8], now: Instant) -> Presence {
        let time = self.upstream.time_at(&flight.key, now);
        match reply::bulk(frame).map(envelope::open) {
            Some(Stored::Wrapped(header, _)) if header.is_due(time) => Presence::Absent,
            Some(_) => Presence::Present,
            None if reply::has_code(frame, "WRONGTYPE") => Presence::OtherType,
            None => Presence::Absent,
        }
    }

    /// Whether this sidecar is the one that replaces a filler who may be dead.
    pub(super) async fn take_over(&self, flight: &Flight) -> bool {
        flight.lease.borrow_mut().is_taken_over = true;
        if flight.recorded_until.get().is_none() {
            return true;
        }
        let write = Batch::of(&[
            b"SET",
            &self.lease_name(flight),
            &self.note_for(flight).0,
            b"XX",
            b"GET",
            b"KEEPTTL",
        ]);
        let (before, value) = self.ask_promptly(flight, write).await;
        if !matches!(self.presence(flight, &value, Instant::now()), Presence::Absent) {
            self.note_present(flight.id, Instant::now());
        }
        flight.phase() != Phase::Ended
            && !matches!(
                reply::bulk(&before).map(LeaseRecord::decode),
                Some(LeaseRecord::Taken { is_taken_over: true, .. })
            )
    }

    /// Wakes the waiters to read again, and frees the lease for the next miss.
    pub(super) fn end(&self, flight: &Rc<Flight>) {
        flight.enter(Phase::Ended);
        self.flights.forget_if_settled(flight);
        if flight.has_lease_key.take() {
            self.post(flight, &Batch::of(&[b"DEL", &self.lease_name(flight)]));
        }
    }

    fn post(&self, flight: &Flight, batch: &Batch) {
        if let Some(node) = self.upstream.node_for(Some(&flight.key)).filter(|node| !node.is_down()) {
            flight.identity.link(&node, Lane::Leases).post(batch);
        }
    }

    /// For as long as anybody waits, looks for a fill or a delete that came another way.
    pub(super) fn watch(self: &Rc<Self>, flight: &Rc<Flight>) {
        if flight.is_watched.replace(true) {
            return;
        }
        let (cache, flight) = (self.clone(), flight.clone());
        tokio::task::spawn_local(async move {
            let watched = &cache.leases.watched;
            watched.update(|count| count + 1);
            loop {
                sleep(POLL + POLL_PER_FLIGHT * watched.get()).await;
                if flight.waiters() == 0 {
                    break;
                }
                cache.check(&flight).await;
            }
            watched.update(|count| count - 1);
            flight.is_watched.set(false);
        });
    }

    pub(super) async fn check(&self, flight: &Rc<Flight>) {
        // In this order, a lease that a fill has removed is seen together with the fill.
        let batch = Batch::of(&[b"GET", &self.lease_name(flight)]).and(&[b"GET", &flight.key]);
        let batch = Batch { decisive: Some(1), ..batch };
        let replies = self
            .upstream
            .exchange(&flight.identity, Lane::Reads, Some(&flight.key), &batch)
            .await
            .unwrap_or_default();
        let (mut frames, now) = (Frames(&replies), Instant::now());
        let Some((lease_key, value)) =
            frames.next().zip(frames.next()).filter(|_| flight.phase() != Phase::Ended)
        else {
            return;
        };
        flight.last_checked.set(now);
        let has_vanished = reply::is_nil(lease_key)
            && flight.recorded_until.take().is_some_and(|until| now + CLOCK_SLACK < until);
        match (self.presence(flight, value, now), reply::bulk(lease_key).map(LeaseRecord::decode)) {
            (Presence::Present | Presence::OtherType, _) => self.end_with_fill_elsewhere(flight, now),
            (_, Some(LeaseRecord::Void)) => flight.enter(Phase::Void),
            (_, Some(LeaseRecord::Taken { is_taken_over, .. })) => {
                flight.lease.borrow_mut().is_taken_over |= is_taken_over
            }
            // A flush leaves no other trace.
            (_, None) if has_vanished && !self.evicts(flight).await && flight.phase() != Phase::Ended => {
                flight.enter(Phase::Void)
            }
            (_, None) => {}
        }
    }

    async fn evicts(&self, flight: &Flight) -> bool {
        if let Some((_, evicts)) =
            self.leases.evicts.get().filter(|(asked, _)| asked.elapsed() < Duration::from_secs(1))
        {
            return evicts;
        }
        let question = Batch::of(&[b"INFO", b"stats"]);
        let info = self
            .upstream
            .exchange(&self.upstream.own_identity(0), Lane::Reads, Some(&flight.key), &question)
            .await;
        let evicts =
            reply::info_field(&info.unwrap_or_default(), "evicted_keys").is_some_and(|count| count != "0");
        self.leases.evicts.set(Some((Instant::now(), evicts)));
        evicts
    }
}
