//! Chooses each command's plan.

use std::rc::Rc;

use super::{
    steps::{Form, Plan, Step},
    treatment::Treatment,
};
use crate::{
    cache::{
        context::{Context, Planned, Question, TxState},
        expiry::{policy::ExpiryPolicy, refresh::Kind, set::SetPolicy},
        fence::Fencer,
        guard::marker,
        miss::voids,
        rules::{ActiveRule, ActiveRules},
        scripts::{self, Call, Invocation},
    },
    command::{self, Class, Command, Condition, Expiry, HashOp, Inspect, KeyEffect, Set, SetForm},
    protect::{envelope, own_keys, rules::Stale},
    upstream::{Access, Batch, Peek, Permissions, Upstream},
};

/// The script that makes way for a fill allows this much for the error in a value's deadline.
const DEADLINE_MARGIN_MS: u64 = 5;

pub struct Planner<'a> {
    pub command: &'a Command,
    pub context: &'a Context,
    pub rules: &'a ActiveRules,
    pub upstream: &'a Upstream,
    pub permissions: &'a Permissions,
    pub expiry: ExpiryPolicy<'a>,
    pub fencer: Fencer<'a>,
    /// Some rule has a "not found" marker.
    pub has_markers: bool,
    /// Whether any of the keys may be in an envelope. False to begin with.
    pub is_careful: bool,
    /// Blank to begin with.
    pub plan: &'a mut Plan,
}

impl Planner<'_> {
    #[inline(always)]
    pub fn choose(mut self) -> Planned {
        let Self { command, context, rules, .. } = self;
        if let Class::Set(form) = command.class
            && let Some(rule) = rules.find(context.db, command.key())
        {
            self.plan.keys.push(1);
            self.take_care_under(rule);
            return self.set(Set::parse(form, &command.request), Some(rule));
        }
        for (&at, key) in command.positions.iter().zip(command.keys()) {
            match rules.find(context.db, key) {
                Some(rule) => self.take_care_under(rule),
                None if rules.was_covered(context.db, key) => self.is_careful = true,
                None => continue,
            }
            self.plan.keys.push(at);
        }
        if self.plan.keys.is_empty() {
            return Ok(());
        }
        self.choose_by_class()?;
        let is_costly = context.shares_scripts && self.plan.could_share_a_script(command);
        if is_costly && self.plan.treatment().is_none() && self.may_script()? {
            self.plan.check = None;
            self.plan.steps.retain(|step| !matches!(step, Step::Peek(_)));
            self.plan.treat(Treatment::Purge, false, false, self.call()?);
        }
        Ok(())
    }

    /// A command that works on a string's bytes could show or damage the first envelope that this sidecar
    /// meets, so it always looks.
    #[inline(always)]
    fn take_care_under(&mut self, rule: &ActiveRule) {
        self.is_careful |= rule.may_have_envelopes()
            || match self.command.class {
                Class::Bytes | Class::GetRange | Class::Inspect(Inspect::Strlen) => !self.is_queued(),
                _ => false,
            };
    }

    /// A value that looks like an envelope is stored inside one, even under a rule that writes no others.
    #[inline(always)]
    fn note_lookalike(&self, key: &[u8], value: &[u8]) {
        if envelope::looks_wrapped(value) {
            self.rules.find(self.context.db, key).inspect(|rule| rule.note_envelope(self.context.now));
        }
    }

    /// A fill that would not simply overwrite the old value must find the key absent, as its reader did.
    fn make_way_for_fill(&mut self) -> Planned {
        let Self { command, context, expiry, .. } = *self;
        for at in self.plan.keys.clone() {
            let key = command.request.arg(at as usize);
            if let Some(left) = expiry.refresh.withheld_for(expiry.id(key), context.now)
                && self.may_script()?
            {
                let within_ms = left.as_millis() as u64 + DEADLINE_MARGIN_MS;
                let arguments = vec![within_ms.to_string().into()];
                let vacate = Invocation { script: &scripts::VACATE, key: key.into(), arguments };
                self.add(Step::Script(vacate, self.call()?));
            }
        }
        Ok(())
    }

    fn choose_by_class(&mut self) -> Planned {
        let Self { command, context, rules, .. } = *self;
        let (is_queued, effect) =
            (self.is_queued(), command.effect(|| self.upstream.time_at(command.key(), context.now).0));
        if effect == Some(KeyEffect::Delete) {
            command.keys().for_each(|key| self.expiry.history.forget_written(context.db, key, context.now));
            self.void_leases();
        }
        command.stored_values().for_each(|(key, value)| self.note_lookalike(key, value));
        match command.class {
            Class::Hash(HashOp::Store | HashOp::Add) | Class::Script if command.writes => {
                self.make_way_for_fill()?
            }
            _ if ["hincrby", "hincrbyfloat", "incrbyfloat"].iter().any(|name| command.is(name)) => {
                self.expiry.note_kind(command.key(), Kind::State)
            }
            _ => {}
        }
        match command.class {
            Class::Set(form) => self.set(Set::parse(form, &command.request), None),
            Class::MSet => {
                for (key, value) in command.stored_values() {
                    self.expiry.note_string(rules.find(context.db, key).map(Rc::as_ref), key, value);
                }
                self.send(Form::AsItCame)
            }
            Class::MSetNx => self.unless_expired(Form::AsItCame, Treatment::Purge),
            Class::MSetEx => self.set_many(),
            Class::Delete | Class::Inspect(Inspect::Count | Inspect::Type) => self.count(),
            Class::ExpireAt(_) if effect.is_some() && command.request.arity() == 3 => self.count(),
            Class::GetEx if command.request.arity() == 2 => self.send(Form::AsItCame),
            Class::Expire(_) | Class::GetEx => self.expire(),
            // A peek would reset the very idle time that is being asked for.
            Class::Inspect(Inspect::Storage) if command.is("object") => Ok(()),
            Class::Inspect(_) => self.peek(Form::AsItCame, Peek::Header),
            Class::GetRange if is_queued => self.peek(Form::AsItCame, Peek::Range),
            Class::GetRange => self.peek_or_retry(Form::AsItCame, Treatment::UnwrapAll),
            Class::ExpireAt(_) | Class::Whole => self.treat(Form::AsItCame, Treatment::Unwrap),
            Class::Bytes | Class::Script | Class::DeleteIf => {
                self.treat(Form::AsItCame, Treatment::UnwrapAll)
            }
            // Digits are never wrapped, so only an envelope that has expired could change its reply.
            Class::Numeric if is_queued && command.family() == Some(command::Family::Integer) => {
                self.check_if(self.may_have_expired(), Form::AsItCame)
            }
            Class::Numeric if is_queued => self.treat(Form::AsItCame, Treatment::Unwrap),
            Class::Numeric => self.try_first(Treatment::Unwrap),
            Class::Typed | Class::Hash(_) | Class::Blocking => {
                if command.class == Class::Hash(HashOp::Store) {
                    self.expiry
                        .note_hash(rules.find(context.db, command.key()).map(Rc::as_ref), command.key());
                }
                if is_queued { self.check_if(true, Form::AsItCame) } else { self.try_first(Treatment::Purge) }
            }
            // `GETDEL` replies with the envelope, which is opened on the way back.
            _ => self.send(Form::AsItCame),
        }
    }

    #[inline]
    fn is_queued(&self) -> bool {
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

    fn may_script(&self) -> Planned<bool> {
        Ok(self.context.write_capabilities()?.scripts && self.has(Access::Script)?)
    }

    fn may_peek(&self, wanted: Peek) -> Planned<Option<Peek>> {
        Ok(match self.context.capabilities.peek.ok_or(Question::Peek)? {
            Some(allowed) if self.has(Access::Read)? => {
                Some(if allowed == Peek::Get { allowed } else { wanted })
            }
            _ => None,
        })
    }

    /// Only in a transaction is a script sure to be there when its hash comes; see [`super::shared_scripts::SentScripts`].
    fn call(&self) -> Planned<Call> {
        Ok(if self.is_queued() && self.context.write_capabilities()?.evalsha {
            Call::ByHash
        } else {
            Call::Whole
        })
    }

    /// Under other rules Redis itself drops a value when it expires.
    fn may_have_expired(&self) -> bool {
        let rule_of = |key| self.rules.find(self.context.db, key);
        self.plan
            .keys(self.command)
            .any(|key| rule_of(key).is_none_or(|rule| matches!(rule.stale, Stale::Window(_))))
    }

    #[inline]
    fn add(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    fn void_leases(&mut self) {
        let (command, in_cluster) = (self.command, self.upstream.is_cluster());
        if self.is_queued() {
            self.plan.voids_before_exec = true;
        } else if self.plan.keys.len() >= voids::WORTH_A_SEARCH && !self.rules.has_fence() {
            self.add(Step::FindLeases { in_cluster });
        } else {
            let of_fields =
                command.fields().map(|field| own_keys::field_lease_name(command.key(), field, in_cluster));
            let of_keys = voids::void_all(self.plan.keys(command), in_cluster);
            self.add(Step::Void(of_fields.fold(of_keys, |batch, lease| voids::and_void(batch, &lease))));
        }
    }

    fn fence(&mut self) -> Planned {
        let mut fencing = self.fencer.plan(self.command, self.rules, self.context);
        if fencing.is_overwrite(self.command) {
            // The fill under way will be deleted, so nobody should wait for it.
            self.void_leases();
        }
        if fencing.needs_scripts() {
            fencing.use_scripts(if self.may_script()? { Some(self.call()?) } else { None });
        }
        if !fencing.marks.is_empty() && !self.is_queued() {
            self.add(Step::Mark(
                fencing.marks.drain(..).fold(Batch::default(), |batch, it| it.add_to(batch)),
            ));
        }
        self.plan.fencing = (!fencing.marks.is_empty() || fencing.checks.is_some()).then(|| fencing.into());
        Ok(())
    }

    /// Adds the command itself. A user who may not run scripts leaves any marker to the guard's follow-up.
    #[inline]
    fn send(&mut self, form: Form) -> Planned {
        if self.rules.has_fence() {
            self.fence()?;
        }
        self.add(Step::Command(form));
        if self.has_markers {
            let caps = marker::caps(self.rules, self.context.db, self.command);
            if !caps.is_empty() && self.may_script()? {
                let call = self.call()?;
                self.plan.steps.extend(caps.into_iter().map(|cap| Step::Script(cap.script(), call)));
            }
        }
        Ok(())
    }

    fn check_if(&mut self, may_have_expired: bool, form: Form) -> Planned {
        match may_have_expired && self.is_careful {
            true if self.context.avoids_retries && self.may_script()? => {
                self.add(Step::Treat(Treatment::Purge, self.call()?))
            }
            true => self.plan.check = Some(Treatment::Purge),
            false => {}
        }
        self.send(form)
    }

    /// For commands that fail on an envelope without effect.
    fn try_first(&mut self, treatment: Treatment) -> Planned {
        if !self.is_careful {
            return self.send(Form::AsItCame);
        } else if self.context.avoids_retries && self.command.writes && self.may_script()? {
            self.add(Step::Treat(Treatment::Unwrap, Call::Whole));
        } else {
            self.plan.retry = Some(treatment);
        }
        self.send(Form::AsItCame)
    }

    /// For commands that only tell whether their keys exist.
    fn count(&mut self) -> Planned {
        if self.is_queued() && !self.may_have_expired() {
            self.send(Form::AsItCame)
        } else {
            self.peek(Form::AsItCame, Peek::Header)
        }
    }

    /// Reads the headers before the command and, if that only reads, after it too.
    fn peek(&mut self, form: Form, wanted: Peek) -> Planned {
        if !self.is_careful {
            return self.send(form);
        }
        let Some(peek) = self.may_peek(wanted)? else {
            // What is known of the ACL may be too strict, and then the check finds the envelope.
            if self.is_queued() && !self.command.writes {
                self.plan.check = Some(Treatment::Unwrap);
            }
            return self.send(form);
        };
        self.add(Step::Peek(peek));
        self.send(form)?;
        if !self.command.writes && !self.is_queued() {
            self.add(Step::Peek(peek));
        }
        Ok(())
    }

    fn peek_or_retry(&mut self, form: Form, treatment: Treatment) -> Planned {
        if self.is_careful {
            self.plan.retry = Some(treatment);
        }
        self.peek(form, Peek::Header)
    }

    /// An expired envelope must not make the key seem to exist.
    fn unless_expired(&mut self, form: Form, treatment: Treatment) -> Planned {
        if self.is_queued() {
            self.check_if(true, form)
        } else if self.is_careful && self.context.avoids_retries && self.may_script()? {
            self.add(Step::Treat(treatment, Call::Whole));
            self.send(form)
        } else {
            self.peek_or_retry(form, treatment)
        }
    }

    fn treat(&mut self, form: Form, treatment: Treatment) -> Planned {
        let is_queued = self.is_queued();
        if !self.is_careful {
            return self.send(form);
        } else if !self.command.writes && !is_queued {
            // Most often there is no envelope, and then this works on a replica and during a pause.
            return self.peek_or_retry(form, treatment);
        }
        self.send(form)?;
        if self.may_script()? && self.context.tx_state != TxState::Watching {
            let call = self.call()?;
            self.plan.treat(treatment, !is_queued, self.upstream.is_cluster(), call);
            return Ok(());
        }
        self.plan.check = Some(treatment);
        if is_queued
            && self.command.looks_into_strings()
            && let Some(peek) = self.may_peek(Peek::Header)?
        {
            self.plan.witness(self.command, treatment, peek, true);
        }
        Ok(())
    }

    #[inline(always)]
    fn set(&mut self, set: Option<Set>, rule: Option<&Rc<ActiveRule>>) -> Planned {
        let Some(set) = set else {
            // Only `SET` has options that we may not know. Anything else has the wrong number of arguments.
            let may_run = self.command.class == Class::Set(SetForm::Set) && self.command.request.arity() > 3;
            return if may_run { self.treat(Form::AsItCame, Treatment::UnwrapAll) } else { Ok(()) };
        };
        self.note_lookalike(set.key, set.value);
        let is_nx_fill = set.condition == Condition::IfAbsent
            && rule.is_some_and(|rule| rule.fill_nx)
            && !self.is_queued()
            && self.expiry.is_fill(self.expiry.id(set.key));
        let is_lock = set.condition == Condition::IfAbsent && !is_nx_fill;
        let rewrite = match rule {
            Some(rule) if rule.is_marker(set.value) => self.set_policy().shorten_marker(&set, rule)?,
            Some(rule) if !is_lock && !set.depends_on_old_value() => {
                let rewrite = self.set_policy().protect(&set, rule)?;
                if rewrite.is_some() {
                    self.plan.rule = Some(rule.state.clone());
                }
                if rule.can_outdate(set.key) { self.set_policy().date(&set, rule, rewrite)? } else { rewrite }
            }
            _ => {
                self.expiry.note_kind(set.key, Kind::State);
                None
            }
        };
        self.plan.is_plain_store = set.is_plain_overwrite();
        if set.is_plain_overwrite() && set.expiry == Expiry::Never {
            self.expiry.note_string(rule.map(Rc::as_ref), set.key, set.value);
        } else {
            self.expiry.history.forget_written(self.context.db, set.key, self.context.now);
        }
        let form = rewrite.map_or(Form::AsItCame, Form::Set);
        match set.condition {
            _ if set.depends_on_old_value() => self.treat(form, Treatment::Unwrap),
            Condition::IfAbsent if is_nx_fill => {
                self.make_way_for_fill()?;
                self.unless_expired(form, Treatment::PurgeDue)
            }
            Condition::IfAbsent => self.unless_expired(form, Treatment::Purge),
            _ => self.send(form),
        }
    }

    fn set_many(&mut self) -> Planned {
        let Self { command, context, rules, expiry, .. } = *self;
        let Some(set) = Set::parse_msetex(&command.request).filter(Set::is_plain_overwrite) else {
            return self.treat(Form::AsItCame, Treatment::Unwrap);
        };
        command.keys().for_each(|key| expiry.history.forget_written(context.db, key, context.now));
        let Expiry::AfterMs(asked_ms) = set.expiry else { return self.send(Form::AsItCame) };
        let protected = self.set_policy().protect_many(rules, asked_ms)?;
        let Some((rule, rewrite)) = protected else { return self.send(Form::AsItCame) };
        self.plan.rule = Some(rule.state.clone());
        self.send(Form::SetMany(rewrite))
    }

    #[inline(always)]
    fn set_policy(&self) -> SetPolicy<'_> {
        SetPolicy {
            command: self.command,
            context: self.context,
            upstream: self.upstream,
            expiry: self.expiry,
        }
    }

    fn expire(&mut self) -> Planned {
        let Self { command, context, rules, .. } = *self;
        let rule = rules.find(context.db, command.key());
        let jittered = rule.and_then(|rule| self.expiry.jittered(rule, command));
        self.plan.rule = jittered.and(rule).map(|rule| rule.state.clone());
        let with_number = |number: u64| {
            Form::Replaced(Batch::of(&[command.request.arg(0), command.key(), number.to_string().as_bytes()]))
        };
        let plain = jittered.map_or(Form::AsItCame, with_number);
        if !self.is_careful {
            return self.send(plain);
        }
        let (is_queued, capabilities) = (self.is_queued(), self.context.write_capabilities()?);
        // Inside a script a denied command would fail alone, where it should abort its transaction.
        let may_be_denied = command.class == Class::GetEx || !capabilities.expire;
        let asked = command.sliding_ttl_ms().zip(rule);
        let (asked_ms, rule) = match asked {
            Some(asked) if !(is_queued && may_be_denied) && self.may_script()? => asked,
            _ => return self.treat(plain, Treatment::Unwrap),
        };
        let stamp = self.expiry.stamp(rule, command, asked_ms);
        self.plan.rule = Some(rule.state.clone());
        let stamped = Form::Stamped(stamp, if capabilities.evalsha { Call::ByHash } else { Call::Whole });
        if is_queued || context.is_slow_path {
            return self.send(stamped);
        } else if context.avoids_retries {
            return self.send(Form::Stamped(stamp, Call::Whole));
        }
        self.plan.retry = Some(Treatment::Unwrap);
        self.send(stamped)
    }
}
