//! Puts the steps around a command: those that keep envelopes out of its way, void its keys' leases, and
//! carry out the fence and the guard. Each is added only if the user may run it.
//!
//! The planner says which precaution a command needs, by calling one method that ends in [`Builder::send`].

use super::{
    steps::{Form, Plan, Step},
    treatment::Treatment,
};
use crate::{
    cache::{
        context::{Context, Planned, Question, TxState},
        fence::Fencer,
        guard::marker,
        miss::voids,
        rules::ActiveRules,
        scripts::{Call, Invocation},
    },
    command::Command,
    protect::{own_keys, rules::Stale},
    upstream::{Access, Batch, Peek, Permissions, Upstream},
};

pub struct Builder<'a> {
    pub command: &'a Command,
    pub context: &'a Context,
    pub rules: &'a ActiveRules,
    pub upstream: &'a Upstream,
    pub permissions: &'a Permissions,
    pub fencer: Fencer<'a>,
    /// Whether some rule has a "not found" marker.
    pub has_markers: bool,
    /// Whether any of the keys may be in an envelope. If none is, the command needs no precaution.
    pub may_meet_envelope: bool,
    pub plan: &'a mut Plan,
}

impl Builder<'_> {
    #[inline]
    pub fn is_queued(&self) -> bool {
        self.context.tx_state == TxState::Queued
    }

    /// Redis checks keys as a transaction is queued, and one refusal would abort it. Elsewhere a refusal is harmless.
    fn has(&self, access: Access) -> Planned<bool> {
        let mut has_all = true;
        for &at in self.plan.keys.iter().filter(|_| self.is_queued()) {
            let is_allowed =
                self.permissions.allows(access, self.command.request.arg(at as usize), self.context.now);
            has_all &= is_allowed.ok_or(Question::Access(access, at))?;
        }
        Ok(has_all)
    }

    /// How the user may call a script on the keys, if at all. Only in a transaction is a script sure to be
    /// there when its hash comes; see [`super::shared_scripts::SentScripts`].
    pub fn script_call(&self) -> Planned<Option<Call>> {
        let capabilities = self.context.write_capabilities()?;
        let call = if self.is_queued() && capabilities.evalsha { Call::ByHash } else { Call::Whole };
        Ok((capabilities.scripts && self.has(Access::Script)?).then_some(call))
    }

    /// How the user may read the keys' headers, if at all.
    fn allowed_peek(&self, wanted: Peek) -> Planned<Option<Peek>> {
        Ok(match self.context.capabilities.peek.ok_or(Question::Peek)? {
            Some(allowed) if self.has(Access::Read)? => {
                Some(if allowed == Peek::Get { allowed } else { wanted })
            }
            _ => None,
        })
    }

    /// Whether Redis may still have a value that has expired, which takes a rule with a `stale` span.
    pub fn may_have_expired(&self) -> bool {
        let rule_of = |key| self.rules.find(self.context.db, key);
        self.plan
            .keys(self.command)
            .any(|key| rule_of(key).is_none_or(|rule| matches!(rule.stale, Stale::Window(_))))
    }

    pub fn add_script(&mut self, script: Invocation) -> Planned {
        let call = self.script_call()?;
        self.plan.steps.extend(call.map(|call| Step::Script(script, call)));
        Ok(())
    }

    pub fn void_leases(&mut self) {
        let (command, in_cluster) = (self.command, self.upstream.is_cluster());
        if self.is_queued() {
            self.plan.voids_before_exec = true;
        } else if self.plan.keys.len() >= voids::WORTH_A_SEARCH && !self.rules.has_fence() {
            self.plan.steps.push(Step::FindLeases { in_cluster });
        } else {
            let of_fields =
                command.fields().map(|field| own_keys::field_lease_name(command.key(), field, in_cluster));
            let of_keys = voids::void_all(self.plan.keys(command), in_cluster);
            let voids = of_fields.fold(of_keys, |batch, lease| voids::and_void(batch, &lease));
            self.plan.steps.push(Step::Void(voids));
        }
    }

    fn fence(&mut self) -> Planned {
        let mut fencing = self.fencer.plan(self.command, self.rules, self.context);
        if fencing.is_overwrite(self.command) {
            // The fill under way will be deleted, so nobody should wait for it.
            self.void_leases();
        }
        if fencing.needs_scripts() {
            fencing.use_scripts(self.script_call()?);
        }
        if !fencing.marks.is_empty() && !self.is_queued() {
            let marks = fencing.marks.drain(..).fold(Batch::default(), |batch, it| it.add_to(batch));
            self.plan.steps.push(Step::Mark(marks));
        }
        self.plan.fencing = (!fencing.marks.is_empty() || fencing.checks.is_some()).then(|| fencing.into());
        Ok(())
    }

    /// Adds the command itself. A user who may not run scripts leaves any marker to the guard's follow-up.
    #[inline]
    pub fn send(&mut self, form: Form) -> Planned {
        if self.rules.has_fence() {
            self.fence()?;
        }
        self.plan.steps.push(Step::Command(form));
        if self.has_markers {
            for limit in marker::limits(self.rules, self.context.db, self.command) {
                self.add_script(limit.script())?;
            }
        }
        Ok(())
    }

    /// Puts the treatment's script in front, if that saves later commands a wait. Returns whether it did.
    fn treat_to_avoid_a_retry(&mut self, treatment: Treatment) -> Planned<bool> {
        let call = if self.context.avoids_retries { self.script_call()? } else { None };
        self.plan.steps.extend(call.map(|call| Step::Treat(treatment, call)));
        Ok(call.is_some())
    }

    /// For a command that fails on an envelope without effect, and can then be sent again.
    pub fn try_first(&mut self, treatment: Treatment) -> Planned {
        if self.may_meet_envelope
            && !(self.command.writes && self.treat_to_avoid_a_retry(Treatment::Unwrap)?)
        {
            self.plan.retry = Some(treatment);
        }
        self.send(Form::AsItCame)
    }

    /// For a command to which an expired envelope must not make the key seem to exist.
    pub fn unless_expired(&mut self, form: Form, treatment: Treatment) -> Planned {
        if !self.may_meet_envelope || self.treat_to_avoid_a_retry(treatment)? {
            self.send(form)
        } else if self.is_queued() {
            self.plan.check = Some(treatment);
            self.send(form)
        } else {
            self.peek_or_retry(form, treatment)
        }
    }

    /// For a command whose reply can be corrected from the headers. Those are read before the command and,
    /// if that only reads, after it too.
    pub fn peek(&mut self, form: Form, wanted: Peek) -> Planned {
        if !self.may_meet_envelope {
            return self.send(form);
        }
        let Some(peek) = self.allowed_peek(wanted)? else {
            // What is known of the ACL may be too strict, and then the check finds the envelope.
            if self.is_queued() && !self.command.writes {
                self.plan.check = Some(Treatment::Unwrap);
            }
            return self.send(form);
        };
        self.plan.steps.push(Step::Peek(peek));
        self.send(form)?;
        if !self.command.writes && !self.is_queued() {
            self.plan.steps.push(Step::Peek(peek));
        }
        Ok(())
    }

    /// For a command that is sent again, after the treatment, if the headers show that it needed that.
    pub fn peek_or_retry(&mut self, form: Form, treatment: Treatment) -> Planned {
        if self.may_meet_envelope {
            self.plan.retry = Some(treatment);
        }
        self.peek(form, Peek::Header)
    }

    /// For a command that must never run on an envelope.
    pub fn treat(&mut self, form: Form, treatment: Treatment) -> Planned {
        let is_queued = self.is_queued();
        if !self.may_meet_envelope {
            return self.send(form);
        } else if !self.command.writes && !is_queued {
            // Most often there is no envelope, and then this works on a replica and during a pause.
            return self.peek_or_retry(form, treatment);
        }
        self.send(form)?;
        if let Some(call) = self.script_call()?.filter(|_| self.context.tx_state != TxState::Watching) {
            self.plan.treat(treatment, !is_queued, self.upstream.is_cluster(), call);
            return Ok(());
        }
        self.plan.check = Some(treatment);
        if is_queued
            && self.command.looks_into_strings()
            && let Some(peek) = self.allowed_peek(Peek::Header)?
        {
            self.plan.add_peeks(self.command, treatment, peek, true);
        }
        Ok(())
    }

    /// In a large transaction, replaces a delete's peeks with a script that its neighbours can share.
    pub fn prefer_a_shared_script(&mut self) -> Planned {
        if self.context.shares_scripts
            && self.plan.could_share_a_script(self.command)
            && self.plan.treatment().is_none()
            && let Some(call) = self.script_call()?
        {
            self.plan.check = None;
            self.plan.steps.retain(|step| !matches!(step, Step::Peek(_)));
            self.plan.treat(Treatment::Purge, false, false, call);
        }
        Ok(())
    }
}
