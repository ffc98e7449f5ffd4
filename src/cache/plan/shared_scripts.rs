//! Consecutive commands of a transaction that need the same of each key, and so can share their scripts.

use std::collections::BTreeMap;

use super::steps::{Form, Plan, Step, Treatment};
use crate::{
    command::{Class, Command},
    resp::Request,
};

/// The plan is one script. Its command only lists the keys, and is not sent.
type Shared = (Command, Plan);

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
            let need = treatment.filter(|&it| it > Treatment::Purge);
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
                    Plan { steps: [step].into(), keys: list.positions.clone(), rule: None },
                ));
            }
        }
        run
    }
}
