//! A [`Plan`] is what is sent to Redis for one command: the command, perhaps rewritten, among a few of
//! snowshed's own.

use std::rc::Rc;

use smallvec::SmallVec;

use super::treatment::Treatment;
use crate::{
    cache::{
        expiry::{
            rewrite::{self, Rewrite, RewriteMany},
            stamp::Stamp,
        },
        fence::Fencing,
        miss::voids,
        rules::RuleState,
        scripts::{self, Call, Invocation, Script},
    },
    command::{Class, Command, HashOp, KeyPositions},
    protect::{envelope, own_keys},
    resp::{Sink, encode, reply::Frames},
    upstream::{Batch, Peek},
};

/// The form in which the client's own command is sent.
#[derive(Clone)]
pub enum Form {
    /// The bytes that came, except that a value which starts with the magic is wrapped.
    AsItCame,
    /// The very bytes that came, because a [`Step::Rewrap`] follows.
    Bare,
    Set(Rewrite),
    SetMany(RewriteMany),
    /// This short command is sent in its place.
    Replaced(Batch),
    /// `stamp.lua` runs the command.
    Stamped(Stamp, Call),
}

impl Form {
    /// The command carries the client's values, which a [`Sink`] need not copy.
    #[inline]
    fn write(&self, command: &Command, out: &mut impl Sink) {
        match self {
            Self::AsItCame => rewrite::write_storable(out, command),
            Self::Bare => out.extend_from_slice(command.request.bytes()),
            Self::Set(rewrite) => rewrite.write(out, command),
            Self::SetMany(rewrite) => rewrite.write(out, command),
            Self::Replaced(other) => out.buffer().extend_from_slice(&other.bytes),
            Self::Stamped(stamp, call) => stamp.write(out.buffer(), *call, command),
        }
    }
}

#[derive(Clone)]
pub enum Step {
    /// Voids the leases of what the command deletes. Behind the delete, this could void the lease of the
    /// first reader after it.
    Void(Batch),
    /// Finds the leases of many keys that the command deletes. Those are voided before the client's reply.
    FindLeases {
        in_cluster: bool,
    },
    /// Tells the fleet that fenced keys are about to change.
    Mark(Batch),
    /// Reads each key's header.
    Peek(Peek),
    Treat(Treatment, Call),
    Command(Form),
    /// Ends a [`Treatment::UnwrapAll`], and voids the lease of each key that is left absent.
    Rewrap {
        in_cluster: bool,
        call: Call,
    },
    /// Runs a script on one key. Its reply does not matter.
    Script(Invocation, Call),
    Multi,
    Exec,
}

impl Step {
    /// How many replies the step gets, in a plan with this many keys.
    #[inline]
    pub fn frames(&self, keys: usize) -> u32 {
        match self {
            Self::Void(batch) | Self::Mark(batch) => batch.frames,
            Self::Peek(_) => keys as u32,
            _ => 1,
        }
    }

    fn script(&mut self) -> Option<(&'static Script, &mut Call)> {
        Some(match self {
            Self::Treat(treatment, call) => (treatment.script().0, call),
            Self::Command(Form::Stamped(_, call)) => (&scripts::STAMP, call),
            Self::Rewrap { call, .. } => (&scripts::REWRAP, call),
            Self::Script(invocation, call) => (invocation.script, call),
            _ => return None,
        })
    }
}

/// With no steps, the command is sent as it came.
#[derive(Clone, Default)]
pub struct Plan {
    /// Exactly one of these is a [`Step::Command`].
    pub(in crate::cache) steps: SmallVec<[Step; 1]>,
    /// The keys that the steps act on: those of the command that a rule covers, or once covered.
    pub(in crate::cache) keys: KeyPositions,
    /// The rule that counts the jitter, if the command takes effect.
    pub(in crate::cache) rule: Option<Rc<RuleState>>,
    /// Before the plan is sent, its keys get this treatment on another connection, if they need it.
    pub(in crate::cache) check: Option<Treatment>,
    /// If an envelope may have failed the command, it is tried again with this treatment.
    pub(in crate::cache) retry: Option<Treatment>,
    /// The command is in a transaction, which the ACL or the slot of a lease's key could abort. So its keys'
    /// leases are voided from another connection.
    pub(in crate::cache) voids_before_exec: bool,
    /// The command stores one string, whatever its key holds.
    pub(in crate::cache) is_plain_store: bool,
    /// The script that runs a fenced write, and any marks that a transaction leaves before its `EXEC`.
    pub(in crate::cache) fencing: Option<Box<Fencing>>,
}

impl Plan {
    pub fn keys<'a>(&'a self, command: &'a Command) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        self.keys.iter().map(|&at| command.request.arg(at as usize))
    }

    /// What has to be done about envelopes before the plan is sent.
    #[inline]
    pub fn check(&self) -> Option<Treatment> {
        self.check
    }

    /// Whether the reply may show that the command has to be sent again.
    #[inline]
    pub fn is_tentative(&self) -> bool {
        self.retry.is_some() || self.is_atomic()
    }

    #[inline]
    fn is_atomic(&self) -> bool {
        matches!(self.steps.last(), Some(Step::Exec))
    }

    #[inline]
    fn own_step(&self) -> usize {
        self.steps.iter().position(|step| matches!(step, Step::Command(_))).unwrap_or(0)
    }

    #[inline]
    pub fn form(&self) -> &Form {
        if let Some(Step::Command(form)) = self.steps.get(self.own_step()) { form } else { &Form::AsItCame }
    }

    pub fn replace_form(&mut self, form: Form) {
        let at = self.own_step();
        self.steps[at] = Step::Command(form);
    }

    pub fn treatment(&self) -> Option<Treatment> {
        self.steps.iter().find_map(|step| if let Step::Treat(it, _) = step { Some(*it) } else { None })
    }

    pub fn peeks(&self) -> bool {
        self.check.is_some() || self.steps.iter().any(|step| matches!(step, Step::Peek(_)))
    }

    /// Whether a large transaction would gain from giving this command a script together with its neighbours.
    /// A delete would, because it is so short that its peek and its lease cost more than twice as much.
    pub fn could_share_a_script(&self, command: &Command) -> bool {
        self.treatment().is_some()
            || matches!(command.class, Class::Delete | Class::Hash(HashOp::Delete)) && self.peeks()
    }

    /// Every script that the plan calls, with the way in which it is called.
    pub fn scripts(&mut self) -> impl Iterator<Item = (&'static Script, &mut Call)> {
        let checks = self.fencing.as_mut().and_then(|fencing| fencing.checks.as_mut());
        let fence = checks.map(|checks| (&scripts::FENCE, &mut checks.call));
        self.steps.iter_mut().filter_map(Step::script).chain(fence)
    }

    /// The position of the command's own reply among those to the plan.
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

    /// The reply that, if it is a redirect, shows that the plan must be repeated elsewhere. `None` stands for
    /// any reply.
    pub fn decisive(&self, command: &Command) -> Option<u32> {
        let can_repeat = self.is_atomic() || !command.writes || matches!(command.class, Class::Expire(_));
        (!can_repeat).then(|| self.position())
    }

    pub fn batch(&self, command: &Command) -> Batch {
        let mut bytes = Vec::new();
        let frames = self.write(command, &mut bytes);
        Batch { bytes, frames, decisive: self.decisive(command) }
    }

    /// Appends the plan's commands, and returns their number.
    #[inline]
    pub fn write(&self, command: &Command, out: &mut impl Sink) -> u32 {
        if self.steps.is_empty() {
            rewrite::write_storable(out, command);
        }
        let checks = self.fencing.as_ref().and_then(|fencing| fencing.checks.as_ref());
        for step in &self.steps {
            match (step, checks) {
                (Step::Command(form), None) => form.write(command, out),
                (Step::Command(form), Some(checks)) => {
                    let mut unfenced = Vec::new();
                    form.write(command, &mut unfenced);
                    checks.write(out.buffer(), command, &unfenced);
                }
                _ => self.write_addition(step, command, out.buffer()),
            }
        }
        self.frames()
    }

    fn write_addition(&self, step: &Step, command: &Command, out: &mut Vec<u8>) {
        let keys = self.keys(command);
        match step {
            Step::Command(_) => {}
            Step::Void(batch) | Step::Mark(batch) => out.extend_from_slice(&batch.bytes),
            Step::FindLeases { in_cluster } => voids::write_search(out, keys, *in_cluster),
            Step::Peek(peek) => write_peeks(out, keys, *peek),
            Step::Treat(treatment, call) => {
                let (script, arguments) = treatment.script();
                script.write(out, *call, keys, arguments);
            }
            Step::Rewrap { in_cluster, call } => {
                let leases: Vec<_> = keys.clone().map(|key| own_keys::lease_name(key, *in_cluster)).collect();
                let leases: Vec<_> = leases.iter().map(Vec::as_slice).collect();
                scripts::REWRAP.write(out, *call, keys, &leases);
            }
            Step::Script(invocation, call) => invocation.write(out, *call),
            Step::Multi => encode::command(out, &[b"MULTI"]),
            Step::Exec => encode::command(out, &[b"EXEC"]),
        }
    }

    /// Puts the script of a treatment in front of the command and, if `is_atomic`, both in a transaction.
    pub fn treat(&mut self, treatment: Treatment, is_atomic: bool, in_cluster: bool, call: Call) {
        let at = self.own_step();
        if treatment == Treatment::UnwrapAll {
            self.replace_form(Form::Bare);
            self.steps.insert(at + 1, Step::Rewrap { in_cluster, call });
        }
        self.steps.insert(at, Step::Treat(treatment, call));
        if is_atomic {
            // In a Cluster, the redirect of a step outside the transaction would be taken for the
            // transaction's. So marks go inside it, and the leases are left to the rewrap.
            let mark = self.steps.iter().position(|step| matches!(step, Step::Mark(_)));
            self.steps.insert(mark.unwrap_or(at), Step::Multi);
            self.steps.push(Step::Exec);
            self.steps
                .retain(|step| !(in_cluster && matches!(step, Step::Void(_) | Step::FindLeases { .. })));
        }
    }

    /// Takes the scripts of a treatment out of the plan.
    pub fn take_treatment(&mut self) -> Vec<Step> {
        let is_treatment = |step: &Step| matches!(step, Step::Treat(..) | Step::Rewrap { .. });
        let taken = self.steps.iter().filter(|step| is_treatment(step)).cloned().collect();
        self.steps.retain(|step| !is_treatment(step));
        taken
    }

    /// Reads each key's header beside the command. If that shows an envelope which has appeared since the keys
    /// were checked, the command's reply is not passed on.
    pub fn add_peeks(&mut self, command: &Command, treatment: Treatment, peek: Peek, is_atomic: bool) {
        let at = self.own_step();
        if !command.writes && !is_atomic {
            self.steps.insert(at + 1, Step::Peek(peek));
        }
        self.steps.insert(at, Step::Peek(peek));
        self.retry = Some(treatment);
    }

    /// The plan without anything that it does about envelopes.
    pub fn without_precautions(&self) -> Self {
        let keep = |step: &Step| match step {
            Step::Command(Form::Bare | Form::Stamped(..)) => Some(Step::Command(Form::AsItCame)),
            Step::Peek(_) | Step::Treat(..) | Step::Rewrap { .. } | Step::Multi | Step::Exec => None,
            _ => Some(step.clone()),
        };
        Self { steps: self.steps.iter().filter_map(keep).collect(), check: None, retry: None, ..self.clone() }
    }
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
