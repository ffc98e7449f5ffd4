//! What is sent to Redis for one command: the command, perhaps rewritten, among a few of our own.

use std::rc::Rc;

use smallvec::SmallVec;

use crate::{
    cache::{
        expiry::{
            rewrite::{self, Rewrite, RewriteMany},
            stamp::Stamp,
        },
        fence::{Checks, Mark},
        guard::marker::Cap,
        rules::RuleState,
        scripts::{self, Call, Script},
    },
    command::{Class, Command, HashOp, KeyPositions},
    protect::{
        coordinator::VOID,
        envelope::{self, Stored, UnixMillis},
        own_keys,
    },
    resp::{Sink, encode, reply::Frames},
    upstream::{Batch, Peek},
};

/// What must happen to an envelope before a command may run on its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Treatment {
    /// Delete it if it is due for a refresh, to make way for a fill by `SET NX`.
    Vacate,
    /// Delete it if it has expired.
    Purge,
    /// Also turn it into the plain value, with the TTL that it has left.
    Unwrap,
    /// Also bare a value that starts with the magic, and wrap it again afterwards.
    Lift,
}

impl Treatment {
    pub fn would_change(self, envelope: Stored, time: UnixMillis) -> bool {
        match (self, envelope) {
            (Self::Vacate, Stored::Wrapped(header, _)) => header.is_due(time),
            (Self::Purge, Stored::Wrapped(header, _)) => header.has_expired(time),
            (Self::Unwrap, Stored::Wrapped(header, _)) => header.lifetime.is_some(),
            _ => self > Self::Purge,
        }
    }

    /// For `treat.lua`, which runs apart from the command and so cannot lift.
    pub fn name(self) -> &'static [u8] {
        match self {
            Self::Vacate => b"vacate",
            Self::Purge => b"purge",
            Self::Unwrap | Self::Lift => b"unwrap",
        }
    }
}

/// The shape in which the client's own command is sent.
#[derive(Clone)]
pub enum Form {
    AsItCame,
    /// Even if its value starts with the magic, since a [`Step::Rewrap`] follows.
    Bare,
    Set(Rewrite),
    SetMany(RewriteMany),
    /// An `EXPIRE` or `PEXPIRE` with this number in place of its own.
    Expire(u64),
    /// A script runs it.
    Stamped(Stamp, Call),
    /// The guard answers this `BF.*` command. Redis only says whether the caller may read or write that name.
    AsksPermission,
}

impl Form {
    #[inline]
    fn write(&self, out: &mut impl Sink, command: &Command) {
        match self {
            Self::AsItCame => rewrite::write_storable(out, command),
            Self::Bare => out.extend_from_slice(command.request.bytes()),
            Self::Set(rewrite) => rewrite.write(out, command),
            Self::SetMany(rewrite) => rewrite.write(out, command),
            Self::Expire(number) => encode::command(
                out.buffer(),
                &[command.request.arg(0), command.key(), number.to_string().as_bytes()],
            ),
            Self::Stamped(stamp, call) => stamp.write(out.buffer(), *call, command),
            Self::AsksPermission => {
                // No set has this member, and a full Redis allows either command.
                let name: &[u8] = if command.writes { b"SREM" } else { b"SISMEMBER" };
                encode::command(out.buffer(), &[name, command.key(), own_keys::MARK.as_bytes()]);
            }
        }
    }
}

#[derive(Clone)]
pub enum Step {
    /// Before the plan is sent, its keys are checked for envelopes on another connection.
    Check(Treatment),
    /// Tells the fleet that any fill under way may carry an old row. It comes ahead of the delete,
    /// or it could void the lease of the first reader after that.
    Void {
        in_cluster: bool,
    },
    /// The same for the fields that an `HDEL` names.
    VoidFields {
        count: u32,
        in_cluster: bool,
    },
    /// The same from outside a transaction, where no ACL or slot of a lease's key can abort it.
    VoidBeforeExec,
    /// Deletes the key at this position if it has at most so long to live. Its reader was told nil early.
    Vacate {
        at: u32,
        within_ms: u64,
        call: Call,
    },
    Multi,
    /// Reads each key's header.
    Peek(Peek),
    Treat(Treatment, Call),
    /// Tells the fleet that fenced keys are about to change.
    Mark(Rc<[Mark]>),
    /// The same from outside a transaction.
    MarkBeforeExec(Rc<[Mark]>),
    /// The command is run by a script that then deletes the keys that are in doubt.
    Fence(Checks, Call),
    Command(Form),
    /// Ends a [`Treatment::Lift`], and voids the lease of each key that is left absent.
    Rewrap {
        in_cluster: bool,
        call: Call,
    },
    /// The command may have left a "not found" marker with too long a TTL.
    Cap(Cap, Call),
    Exec,
    /// If an envelope may have failed the command, it is tried again with this.
    Retry(Treatment),
}

impl Step {
    /// How many replies it gets, in a plan with so many keys.
    #[inline]
    pub fn frames(&self, keys: usize) -> u32 {
        match self {
            Self::Check(_)
            | Self::VoidBeforeExec
            | Self::MarkBeforeExec(_)
            | Self::Fence(..)
            | Self::Retry(_) => 0,
            Self::Mark(marks) => marks.len() as u32,
            Self::Void { .. } | Self::Peek(_) => keys as u32,
            Self::VoidFields { count, .. } => *count,
            _ => 1,
        }
    }

    fn script(&mut self) -> Option<(&'static Script, &mut Call)> {
        Some(match self {
            Self::Treat(Treatment::Vacate | Treatment::Purge, call) => (&scripts::TREAT, call),
            Self::Treat(_, call) => (&scripts::UNWRAP, call),
            Self::Command(Form::Stamped(_, call)) => (&scripts::STAMP, call),
            Self::Vacate { call, .. } => (&scripts::VACATE, call),
            Self::Rewrap { call, .. } => (&scripts::REWRAP, call),
            Self::Cap(_, call) => (&scripts::CAP, call),
            Self::Fence(_, call) => (&scripts::FENCE, call),
            _ => return None,
        })
    }

    #[inline]
    fn write<'k>(&self, out: &mut Vec<u8>, keys: impl ExactSizeIterator<Item = &'k [u8]> + Clone) {
        match self {
            Self::Check(_)
            | Self::VoidBeforeExec
            | Self::Retry(_)
            | Self::Command(_)
            | Self::VoidFields { .. }
            | Self::Vacate { .. }
            | Self::MarkBeforeExec(_)
            | Self::Fence(..) => {}
            Self::Mark(marks) => marks.iter().for_each(|mark| mark.write(out)),
            Self::Void { in_cluster } => keys.for_each(|key| write_void(out, key, *in_cluster)),
            Self::Multi => encode::command(out, &[b"MULTI"]),
            Self::Exec => encode::command(out, &[b"EXEC"]),
            Self::Peek(peek) => write_peeks(out, keys, *peek),
            Self::Treat(Treatment::Lift, call) => scripts::UNWRAP.write(out, *call, keys, &[b""]),
            Self::Treat(Treatment::Unwrap, call) => scripts::UNWRAP.write(out, *call, keys, &[]),
            Self::Treat(treatment, call) => scripts::TREAT.write(out, *call, keys, &[treatment.name()]),
            Self::Rewrap { in_cluster, call } => {
                let leases: Vec<_> = keys.clone().map(|key| own_keys::lease_name(key, *in_cluster)).collect();
                scripts::REWRAP.write(
                    out,
                    *call,
                    keys,
                    &leases.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                );
            }
            Self::Cap(cap, call) => cap.write(out, *call),
        }
    }
}

/// With no steps, the command is sent as it came.
#[derive(Clone, Default)]
pub struct Plan {
    /// Exactly one is a [`Step::Command`].
    pub steps: SmallVec<[Step; 1]>,
    /// The keys that the steps act on: those of the command that a rule covers, or once covered.
    pub keys: KeyPositions,
    /// Where the jitter is counted, if the command takes effect.
    pub rule: Option<Rc<RuleState>>,
}

impl Plan {
    pub fn keys<'a>(&'a self, command: &'a Command) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        self.keys.iter().map(|&at| command.request.arg(at as usize))
    }

    #[inline]
    pub fn form(&self) -> &Form {
        let form =
            self.steps.iter().find_map(|step| if let Step::Command(form) = step { Some(form) } else { None });
        form.unwrap_or(&Form::AsItCame)
    }

    /// What has to be done about envelopes before it is sent.
    #[inline]
    pub fn check(&self) -> Option<Treatment> {
        self.steps
            .iter()
            .find_map(|step| if let Step::Check(treatment) = step { Some(*treatment) } else { None })
    }

    pub fn is_fenced(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Fence(..)))
    }

    pub fn voids_before_exec(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::VoidBeforeExec))
    }

    pub fn marks_before_exec(&self) -> &[Mark] {
        let marks = self
            .steps
            .iter()
            .find_map(|step| if let Step::MarkBeforeExec(it) = step { Some(it) } else { None });
        marks.map_or(&[], |marks| marks)
    }

    pub fn treatment(&self) -> Option<Treatment> {
        self.steps.iter().find_map(|step| if let Step::Treat(it, _) = step { Some(*it) } else { None })
    }

    pub fn peeks(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Peek(_) | Step::Check(_)))
    }

    /// A delete is so short that its peek and its lease cost more than twice as much.
    pub fn could_share_a_script(&self, command: &Command) -> bool {
        self.treatment().is_some()
            || matches!(command.class, Class::Delete | Class::Hash(HashOp::Delete)) && self.peeks()
    }

    pub fn take_treatment(&mut self) -> Vec<Step> {
        let is_treatment = |step: &Step| matches!(step, Step::Treat(..) | Step::Rewrap { .. });
        let taken = self.steps.iter().filter(|step| is_treatment(step)).cloned().collect();
        self.steps.retain(|step| !is_treatment(step));
        taken
    }

    pub fn replace_form(&mut self, form: Form) {
        let at = self.own_step();
        self.steps[at] = Step::Command(form);
    }

    fn own_step(&self) -> usize {
        self.steps.iter().position(|step| matches!(step, Step::Command(_))).unwrap_or(0)
    }

    /// Until it is answered, it may turn out that it has to be sent again.
    #[inline]
    pub fn is_tentative(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Multi | Step::Retry(_)))
    }

    /// The position of the command's own frame.
    fn position(&self) -> u32 {
        self.steps[..self.own_step()].iter().map(|step| step.frames(self.keys.len())).sum()
    }

    #[inline]
    pub fn frames(&self) -> u32 {
        self.steps.iter().map(|step| step.frames(self.keys.len())).sum::<u32>().max(1)
    }

    pub fn own_frame<'a>(&self, frames: &'a [u8]) -> &'a [u8] {
        Frames(frames).nth(self.position() as usize).unwrap_or_default()
    }

    /// Which frame, if redirected, shows that the plan must be repeated elsewhere.
    pub fn decisive(&self, command: &Command) -> Option<u32> {
        let is_atomic = self.steps.iter().any(|step| matches!(step, Step::Multi));
        let can_repeat = is_atomic || !command.writes || matches!(command.class, Class::Expire(_));
        (!can_repeat).then(|| self.position())
    }

    pub fn batch(&self, command: &Command) -> Batch {
        let mut bytes = Vec::new();
        let frames = self.write(command, &mut bytes);
        Batch { bytes, frames, decisive: self.decisive(command) }
    }

    /// Says how many frames it appended.
    #[inline]
    pub fn write(&self, command: &Command, out: &mut impl Sink) -> u32 {
        if self.steps.is_empty() {
            rewrite::write_storable(out, command);
        }
        let mut fence = None;
        for step in &self.steps {
            match step {
                Step::Fence(checks, call) => fence = Some((checks, *call)),
                Step::Command(form) if let Some((checks, call)) = fence => {
                    let mut written = Vec::new();
                    form.write(&mut written, command);
                    checks.write(out.buffer(), call, command, &written);
                }
                // These carry the client's values, which may be too large to copy.
                Step::Command(form) => form.write(out, command),
                Step::VoidFields { in_cluster, .. } => command.fields().for_each(|field| {
                    void(out.buffer(), &own_keys::field_lease_name(command.key(), field, *in_cluster))
                }),
                Step::Vacate { at, within_ms, call } => scripts::VACATE.write(
                    out.buffer(),
                    *call,
                    [command.request.arg(*at as usize)].into_iter(),
                    &[within_ms.to_string().as_bytes()],
                ),
                _ => step.write(out.buffer(), self.keys(command)),
            }
        }
        self.frames()
    }

    /// Puts the script of a treatment in front of the command and, if `is_atomic`, both in a transaction.
    pub fn treat(&mut self, treatment: Treatment, is_atomic: bool, in_cluster: bool, call: Call) {
        let mut at = self.own_step();
        if treatment == Treatment::Lift {
            self.replace_form(Form::Bare);
            self.steps.insert(at + 1, Step::Rewrap { in_cluster, call });
        }
        if is_atomic {
            // In a Cluster, a redirect of a mark outside the transaction would be taken for the transaction's.
            let first_mark = self.steps.iter().position(|step| matches!(step, Step::Mark(_)));
            self.steps.insert(first_mark.unwrap_or(at), Step::Multi);
            self.steps.push(Step::Exec);
            at += 1;
        }
        self.steps.insert(at, Step::Treat(treatment, call));
        if is_atomic && in_cluster {
            // Its redirect would be taken for the transaction's. The rewrap voids the lease as well.
            self.steps.retain(|step| !matches!(step, Step::Void { .. } | Step::VoidFields { .. }));
        }
    }

    /// Has the reply withheld if an envelope has come since the keys were checked, and could show in it.
    pub fn witness(&mut self, command: &Command, treatment: Treatment, peek: Peek, is_atomic: bool) {
        let at = self.own_step();
        if !command.writes && !is_atomic {
            self.steps.insert(at + 1, Step::Peek(peek));
        }
        self.steps.insert(at, Step::Peek(peek));
        self.steps.push(Step::Retry(treatment));
    }

    /// The plan without anything that it does about envelopes.
    pub fn bare(&self) -> Self {
        let keep = |step: &Step| match step {
            Step::Command(Form::Bare | Form::Stamped(..)) => Some(Step::Command(Form::AsItCame)),
            Step::Command(_)
            | Step::Void { .. }
            | Step::VoidFields { .. }
            | Step::Mark(_)
            | Step::Fence(..)
            | Step::Vacate { .. }
            | Step::Cap(..) => Some(step.clone()),
            _ => None,
        };
        Self { steps: self.steps.iter().filter_map(keep).collect(), ..self.clone() }
    }
}

/// The scripts that a transaction has sent whole, which Redis still has when it comes to the rest.
#[derive(Default)]
pub struct SentScripts {
    sent: SmallVec<[&'static Script; 4]>,
    of_the_client: usize,
}

impl SentScripts {
    /// Redis 7.4 forgets the oldest of 500 scripts that came by `EVAL`.
    const SURELY_KEPT: usize = 256;

    /// Takes each command of the transaction in turn, and has the first use of a script carry it.
    pub fn supply(&mut self, command: &Command, plan: &mut Plan) {
        self.of_the_client += usize::from(command.class == Class::Script);
        if command.is("script") || self.of_the_client > Self::SURELY_KEPT {
            *self = Self::default();
        }
        for (script, call) in plan.steps.iter_mut().filter_map(Step::script) {
            if !self.sent.iter().any(|sent| std::ptr::eq(*sent, script)) {
                self.sent.push(script);
                *call = Call::Whole;
            }
        }
    }
}

/// `rewrap.lua` writes the same mark.
pub fn write_void(out: &mut Vec<u8>, key: &[u8], in_cluster: bool) {
    void(out, &own_keys::lease_name(key, in_cluster));
}

pub fn void(out: &mut Vec<u8>, lease: &[u8]) {
    encode::command(out, &[b"SET", lease, VOID, b"XX", b"KEEPTTL"]);
}

pub fn write_peeks<'k>(out: &mut Vec<u8>, keys: impl Iterator<Item = &'k [u8]>, peek: Peek) {
    const LAST_OF_HEADER: &[u8] = b"37";
    const { assert!(envelope::HEADER_LEN == 38) };
    for key in keys {
        match peek {
            Peek::Header => encode::command(out, &[b"GETRANGE", key, b"0", LAST_OF_HEADER]),
            Peek::Range => encode::command(out, &[b"GETRANGE", key, b"0", b"-1"]),
            Peek::Get => encode::command(out, &[b"GET", key]),
        }
    }
}
