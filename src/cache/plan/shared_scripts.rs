//! Keeps a transaction small: each script is sent whole only once, and consecutive commands share a call.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{
    steps::{Form, Plan, Step},
    treatment::Treatment,
};
use crate::{
    cache::scripts::{Call, Script},
    command::{Class, Command},
    resp::Request,
};

/// The scripts that a transaction has sent whole, which Redis still has when it comes to the later commands.
#[derive(Default)]
pub struct SentScripts {
    sent: SmallVec<[&'static Script; 4]>,
    of_the_client: usize,
}

impl SentScripts {
    /// Redis 7.4 forgets the oldest of 500 scripts that came by `EVAL`.
    const SURELY_KEPT: usize = 256;

    /// Takes each command of the transaction in turn, and has the first use of a script carry its source.
    pub fn supply(&mut self, command: &Command, plan: &mut Plan) {
        self.of_the_client += usize::from(command.class == Class::Script);
        if command.is("script") || self.of_the_client > Self::SURELY_KEPT {
            *self = Self::default();
        }
        for (script, call) in plan.scripts() {
            if !self.sent.iter().any(|sent| std::ptr::eq(*sent, script)) {
                self.sent.push(script);
                *call = Call::Whole;
            }
        }
    }
}

/// A plan that consists of one script. Its command only lists the keys, and is not sent.
type Shared = (Command, Plan);

/// Consecutive commands that need the same of each key, with the scripts that go before and after them all.
pub struct Run {
    pub length: usize,
    pub before: Vec<Shared>,
    pub after: Vec<Shared>,
}

impl Run {
    /// Takes the scripts out of as many plans as it can, and at least the first.
    pub fn gather<'a>(commands: impl Iterator<Item = (&'a Command, &'a mut Plan)>) -> Self {
        // `None` for a key that is used as it is stored.
        let mut needs = foldhash::HashMap::<&[u8], Option<Treatment>>::default();
        let mut scripts = BTreeMap::<Treatment, (Vec<Step>, Vec<&[u8]>)>::new();
        let mut length = 0;
        for (command, plan) in commands {
            let treatment = plan.treatment();
            // A purge suits every later command, and a delete does not mind what was done before it.
            let need = treatment.filter(|it| !it.only_purges());
            let mut minds = command.class != Class::Delete || plan.peeks();
            if matches!((command.class, plan.form()), (Class::Expire(_), Form::Stamped(..)))
                && matches!(needs.get(command.key()), Some(Some(_)))
            {
                // The key has no envelope by now.
                plan.replace_form(Form::AsItCame);
                minds = false;
            }
            // After a `SELECT` the same names are other keys, and a `RESTORE` can bring an envelope.
            let is_alone =
                command.positions.is_empty() || command.is("restore") || command.is("restore-asking");
            let differs = |key| needs.get(key).is_some_and(|known| *known != need);
            if is_alone && length > 0 || minds && command.keys().any(differs) {
                break;
            }
            length += 1;
            if let Some(treatment) = treatment {
                let (steps, keys) = scripts.entry(treatment).or_default();
                *steps = plan.take_treatment();
                keys.extend(plan.keys.iter().map(|&at| command.request.arg(at as usize)));
            }
            if minds {
                needs.extend(command.keys().map(|key| (key, need)));
            }
            if is_alone {
                break;
            }
        }
        let mut run = Self { length, before: Vec::new(), after: Vec::new() };
        for (steps, mut keys) in scripts.into_values() {
            keys.sort_unstable();
            keys.dedup();
            let list = Command::new(Request::new(b"EXISTS", &keys));
            for step in steps {
                let side = if matches!(step, Step::Rewrap { .. }) { &mut run.after } else { &mut run.before };
                side.push((
                    list.clone(),
                    Plan { steps: [step].into(), keys: list.positions.clone(), ..Plan::default() },
                ));
            }
        }
        run
    }
}
