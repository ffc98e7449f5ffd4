use super::*;

const SECOND: Duration = Duration::from_secs(1);
const READ: ReadId = ReadId(7);

/// A lease, and what it has asked for since the last look.
struct Rig {
    lease: Lease,
    now: Instant,
    out: Vec<Action>,
}

impl Rig {
    /// With a lease that this sidecar has won.
    fn won() -> (Self, Record) {
        let now = Instant::now();
        let mut rig = Self { lease: Lease::new(KeyId(1), 0, UnixMillis(1000), now), now, out: Vec::new() };
        let record = rig.claim(10);
        assert_eq!(rig.observe(Seen::Taken(record)).granted, Some(READ));
        (rig, record)
    }

    fn claim(&mut self, token: u64) -> Record {
        self.lease.claim(
            LeaseTerms { by: READ, token, length: SECOND, is_for_exists: false },
            self.now,
            &mut self.out,
        );
        self.asked_for()
    }

    fn asked_for(&self) -> Record {
        match self.out.last() {
            Some(Action::Claim { record, .. } | Action::TakeOver { record, .. }) => *record,
            other => panic!("{other:?}"),
        }
    }

    fn observe(&mut self, seen: Seen) -> LeaseChange {
        self.out.clear();
        self.lease.observe(seen, Presence::Absent, self.now, self.now, &mut self.out)
    }
}

#[test]
fn takeover_that_meets_a_void_mark_grants_nothing() {
    let (mut rig, _) = Rig::won();
    rig.lease.take_over(
        LeaseTerms { by: READ, token: 11, length: SECOND, is_for_exists: false },
        rig.now,
        &mut rig.out,
    );
    let news = rig.observe(Seen::Void);
    assert_eq!((news.granted, news.ended), (None, Some(Ending::Deleted)));
}

#[test]
fn lease_after_a_void_one_overwrites() {
    let (mut rig, void) = Rig::won();
    rig.observe(Seen::Void);
    let next = rig.claim(11);
    assert!(next.overwrites && next.epoch != void.epoch);
}

#[test]
fn release_deletes_only_its_own_record() {
    let (mut rig, ours) = Rig::won();
    rig.lease.end(Ending::Released, rig.now, &mut rig.out);
    assert!(matches!(rig.out[0], Action::Release { record, .. } if record == ours));
    assert_eq!(rig.lease.state(), State::Free(Seen::Absent));
}

#[test]
fn redis_that_evicts_leases_costs_one_more_nil_and_no_more() {
    let (mut rig, _) = Rig::won();
    assert_eq!(rig.observe(Seen::Absent).ended, Some(Ending::Flushed));
    let record = rig.claim(11);
    rig.observe(Seen::Taken(record));
    assert_eq!(rig.observe(Seen::Absent).ended, None);
    assert_eq!(rig.lease.state(), State::Ours { record, shared: false });
}
