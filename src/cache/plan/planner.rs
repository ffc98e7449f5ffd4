//! Chooses each command's plan: the form in which it is sent, and the precaution that its class needs.

use std::rc::Rc;

use super::{builder::Builder, steps::Form, treatment::Treatment};
use crate::{
    cache::{
        context::Planned,
        expiry::{policy::ExpiryPolicy, refresh::Kind, set::SetPolicy},
        rules::ActiveRule,
        scripts::{self, Call, Invocation},
    },
    command::{Class, Condition, Expiry, Family, HashOp, Inspect, KeyEffect, Set, SetForm},
    protect::envelope,
    upstream::{Batch, Peek},
};

/// The script that makes way for a fill allows this much for the error in a value's deadline.
const DEADLINE_MARGIN_MS: u64 = 5;

pub struct Planner<'a> {
    /// The builder starts with a blank plan, and expects no envelope.
    pub builder: Builder<'a>,
    pub expiry: ExpiryPolicy<'a>,
}

impl Planner<'_> {
    #[inline(always)]
    pub fn choose(mut self) -> Planned {
        let Builder { command, context, rules, .. } = self.builder;
        if let Class::Set(form) = command.class
            && let Some(rule) = rules.find(context.db, command.key())
        {
            self.add_key(1, rule.may_have_envelopes());
            return self.set(Set::parse(form, &command.request), Some(rule));
        }
        // A command that works on a string's bytes could show or damage the first envelope that this sidecar
        // meets, so it always looks.
        let always_looks = !self.builder.is_queued()
            && matches!(command.class, Class::Bytes | Class::GetRange | Class::Inspect(Inspect::Strlen));
        for (&at, key) in command.positions.iter().zip(command.keys()) {
            match rules.find(context.db, key) {
                Some(rule) => self.add_key(at, always_looks || rule.may_have_envelopes()),
                None if rules.was_covered(context.db, key) => self.add_key(at, true),
                None => {}
            }
        }
        if self.builder.plan.keys.is_empty() {
            return Ok(());
        }
        self.note_effects()?;
        self.choose_by_class()?;
        self.builder.prefer_a_shared_script()
    }

    #[inline(always)]
    fn add_key(&mut self, position: u32, may_be_wrapped: bool) {
        self.builder.plan.keys.push(position);
        self.builder.may_meet_envelope |= may_be_wrapped;
    }

    fn rule_of(&self, key: &[u8]) -> Option<&ActiveRule> {
        self.builder.rules.find(self.builder.context.db, key).map(Rc::as_ref)
    }

    /// A value that looks like an envelope is stored inside one, even under a rule that writes no others.
    #[inline(always)]
    fn note_lookalike(&self, key: &[u8], value: &[u8]) {
        if envelope::looks_wrapped(value) {
            self.rule_of(key).inspect(|rule| rule.note_envelope(self.builder.context.now));
        }
    }

    /// A fill that would not simply overwrite the old value must find the key absent, as its reader did.
    fn make_way_for_fill(&mut self) -> Planned {
        let Builder { command, context, .. } = self.builder;
        for at in self.builder.plan.keys.clone() {
            let key = command.request.arg(at as usize);
            if let Some(left) = self.expiry.refresh.withheld_for(self.expiry.id(key), context.now) {
                let arguments = vec![(left.as_millis() as u64 + DEADLINE_MARGIN_MS).to_string().into()];
                self.builder.add_script(Invocation {
                    script: &scripts::VACATE,
                    key: key.into(),
                    arguments,
                })?;
            }
        }
        Ok(())
    }

    /// Remembers what the command says about its values, and adds the steps that a delete or a fill needs.
    fn note_effects(&mut self) -> Planned {
        let Self { builder: Builder { command, context, upstream, .. }, expiry } = *self;
        if command.effect(|| upstream.time_at(command.key(), context.now).0) == Some(KeyEffect::Delete) {
            command.keys().for_each(|key| expiry.history.forget_written(context.db, key, context.now));
            self.builder.void_leases();
        }
        for (key, value) in command.stored_values() {
            self.note_lookalike(key, value);
            if command.class == Class::MSet {
                expiry.note_string(self.rule_of(key), key, value);
            }
        }
        if command.class == Class::Hash(HashOp::Store) {
            expiry.note_hash(self.rule_of(command.key()), command.key());
        }
        match command.class {
            Class::Hash(HashOp::Store | HashOp::Add) | Class::Script if command.writes => {
                self.make_way_for_fill()?
            }
            _ if ["hincrby", "hincrbyfloat", "incrbyfloat"].iter().any(|name| command.is(name)) => {
                expiry.note_kind(command.key(), Kind::State)
            }
            _ => {}
        }
        Ok(())
    }

    fn choose_by_class(&mut self) -> Planned {
        let Builder { command, context, upstream, .. } = self.builder;
        let (is_queued, plain, builder) = (self.builder.is_queued(), Form::AsItCame, &mut self.builder);
        let only_counts_keys = match command.class {
            Class::ExpireAt(_) => {
                let is_past = command.effect(|| upstream.time_at(command.key(), context.now).0).is_some();
                is_past && command.request.arity() == 3
            }
            class => matches!(class, Class::Delete | Class::Inspect(Inspect::Count | Inspect::Type)),
        };
        // Digits are never wrapped, so only an envelope that has expired could change such a command's reply.
        let is_integer = command.class == Class::Numeric && command.family() == Some(Family::Integer);
        match command.class {
            _ if is_queued && (only_counts_keys || is_integer) && !builder.may_have_expired() => {
                builder.send(plain)
            }
            _ if only_counts_keys => builder.peek(plain, Peek::Header),
            Class::Set(form) => self.set(Set::parse(form, &command.request), None),
            Class::MSetEx => self.set_many(),
            Class::MSetNx => builder.unless_expired(plain, Treatment::Purge),
            Class::GetEx if command.request.arity() == 2 => builder.send(plain),
            Class::Expire(_) | Class::GetEx => self.expire(),
            // A peek would reset the very idle time that is being asked for.
            Class::Inspect(Inspect::Storage) if command.is("object") => Ok(()),
            Class::Inspect(_) => builder.peek(plain, Peek::Header),
            Class::GetRange if is_queued => builder.peek(plain, Peek::Range),
            Class::GetRange => builder.peek_or_retry(plain, Treatment::UnwrapAll),
            Class::ExpireAt(_) | Class::Whole => builder.treat(plain, Treatment::Unwrap),
            Class::Bytes | Class::Script | Class::DeleteIf => builder.treat(plain, Treatment::UnwrapAll),
            Class::Numeric if !is_queued => builder.try_first(Treatment::Unwrap),
            Class::Numeric if is_integer => builder.unless_expired(plain, Treatment::Purge),
            Class::Numeric => builder.treat(plain, Treatment::Unwrap),
            Class::Typed | Class::Hash(_) | Class::Blocking if is_queued => {
                builder.unless_expired(plain, Treatment::Purge)
            }
            Class::Typed | Class::Hash(_) | Class::Blocking => builder.try_first(Treatment::Purge),
            // `MSET` overwrites any envelope. `GETDEL` replies with it, and it is opened on the way back.
            _ => builder.send(plain),
        }
    }

    #[inline(always)]
    fn set(&mut self, set: Option<Set>, rule: Option<&Rc<ActiveRule>>) -> Planned {
        let Builder { command, context, .. } = self.builder;
        let Some(set) = set else {
            // Only `SET` has options that we may not know. Anything else has the wrong number of arguments.
            let may_run = command.class == Class::Set(SetForm::Set) && command.request.arity() > 3;
            return if may_run { self.builder.treat(Form::AsItCame, Treatment::UnwrapAll) } else { Ok(()) };
        };
        self.note_lookalike(set.key, set.value);
        let is_nx_fill = set.condition == Condition::IfAbsent
            && rule.is_some_and(|rule| rule.fill_nx)
            && !self.builder.is_queued()
            && self.expiry.is_fill(self.expiry.id(set.key));
        let is_lock = set.condition == Condition::IfAbsent && !is_nx_fill;
        let rewrite = match rule {
            Some(rule) if rule.is_marker(set.value) => self.set_policy().shorten_marker(&set, rule)?,
            Some(rule) if !is_lock && !set.depends_on_old_value() => {
                let rewrite = self.set_policy().protect(&set, rule)?;
                if rewrite.is_some() {
                    self.builder.plan.rule = Some(rule.state.clone());
                }
                if rule.can_outdate(set.key) { self.set_policy().date(&set, rule, rewrite)? } else { rewrite }
            }
            _ => {
                self.expiry.note_kind(set.key, Kind::State);
                None
            }
        };
        self.builder.plan.is_plain_store = set.is_plain_overwrite();
        if set.is_plain_overwrite() && set.expiry == Expiry::Never {
            self.expiry.note_string(rule.map(Rc::as_ref), set.key, set.value);
        } else {
            self.expiry.history.forget_written(context.db, set.key, context.now);
        }
        let form = rewrite.map_or(Form::AsItCame, Form::Set);
        match set.condition {
            _ if set.depends_on_old_value() => self.builder.treat(form, Treatment::Unwrap),
            Condition::IfAbsent if is_nx_fill => {
                self.make_way_for_fill()?;
                self.builder.unless_expired(form, Treatment::PurgeDue)
            }
            Condition::IfAbsent => self.builder.unless_expired(form, Treatment::Purge),
            _ => self.builder.send(form),
        }
    }

    fn set_many(&mut self) -> Planned {
        let Builder { command, context, rules, .. } = self.builder;
        let Some(set) = Set::parse_msetex(&command.request).filter(Set::is_plain_overwrite) else {
            return self.builder.treat(Form::AsItCame, Treatment::Unwrap);
        };
        command.keys().for_each(|key| self.expiry.history.forget_written(context.db, key, context.now));
        let Expiry::AfterMs(asked_ms) = set.expiry else { return self.builder.send(Form::AsItCame) };
        let protected = self.set_policy().protect_many(rules, asked_ms)?;
        let Some((rule, rewrite)) = protected else { return self.builder.send(Form::AsItCame) };
        self.builder.plan.rule = Some(rule.state.clone());
        self.builder.send(Form::SetMany(rewrite))
    }

    #[inline(always)]
    fn set_policy(&self) -> SetPolicy<'_> {
        let Builder { command, context, upstream, .. } = self.builder;
        SetPolicy { command, context, upstream, expiry: self.expiry }
    }

    fn expire(&mut self) -> Planned {
        let Builder { command, context, rules, .. } = self.builder;
        let (builder, rule) = (&mut self.builder, rules.find(context.db, command.key()));
        let jittered = rule.and_then(|rule| self.expiry.jittered(rule, command));
        builder.plan.rule = jittered.and(rule).map(|rule| rule.state.clone());
        let with_number = |number: u64| {
            Form::Replaced(Batch::of(&[command.request.arg(0), command.key(), number.to_string().as_bytes()]))
        };
        let plain = jittered.map_or(Form::AsItCame, with_number);
        if !builder.may_meet_envelope {
            return builder.send(plain);
        }
        let (is_queued, capabilities) = (builder.is_queued(), context.write_capabilities()?);
        // Inside a script a denied command would fail alone, where it should abort its transaction.
        let may_be_denied = command.class == Class::GetEx || !capabilities.expire;
        let (asked_ms, rule) = match command.sliding_ttl_ms().zip(rule) {
            Some(asked) if !(is_queued && may_be_denied) && builder.script_call()?.is_some() => asked,
            _ => return builder.treat(plain, Treatment::Unwrap),
        };
        builder.plan.rule = Some(rule.state.clone());
        // In a pipeline a `NOSCRIPT` takes a second try, for which later commands on the key would have to wait.
        let is_pipelined = !is_queued && !context.is_slow_path;
        let is_whole = !capabilities.evalsha || is_pipelined && context.avoids_retries;
        if is_pipelined && !context.avoids_retries {
            builder.plan.retry = Some(Treatment::Unwrap);
        }
        let stamp = self.expiry.stamp(rule, command, asked_ms);
        builder.send(Form::Stamped(stamp, if is_whole { Call::Whole } else { Call::ByHash }))
    }
}
