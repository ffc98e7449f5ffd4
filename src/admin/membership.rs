//! This sidecar's standing in the fleet: its name, its rules, and whether its record gets written.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use crate::{
    config::{self, Address, Settings},
    upstream::BorrowedCredentials,
};

/// Each refusal lands in Redis's `ACL LOG`, so a user who was refused is not tried again for this long.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// What this sidecar needs in order to keep its record in the fleet's hash.
pub struct Membership {
    pub name: String,
    /// A hash of the rules in force, which shows whether two sidecars have the same ones.
    pub config: RefCell<String>,
    /// The outcome of the last reload, or `None` before the first.
    pub last_reload: RefCell<Option<Result<(), String>>>,
    pub writer: BorrowedCredentials,
    /// The hash that has this sidecar's record, and whose expiry it has set.
    pub written_to: RefCell<Option<String>>,
    /// When the record last could not be written, in Unix seconds.
    pub last_failure: Cell<u64>,
    /// Why the record could not be written the last time.
    pub problem: RefCell<Option<String>>,
}

impl Membership {
    pub fn new(settings: &Settings) -> Self {
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        Self {
            name: match &settings.listen {
                Address::Tcp { port, .. } => format!("{host}:{port}"),
                Address::Unix(path) => format!("{host}:{}", path.display()),
            },
            config: hash_of_rules(settings).into(),
            last_reload: RefCell::default(),
            writer: BorrowedCredentials::retrying_after(RETRY_AFTER_REFUSAL),
            written_to: RefCell::default(),
            last_failure: Cell::new(0),
            problem: RefCell::default(),
        }
    }

    pub fn has_failed_to_reload(&self) -> bool {
        matches!(*self.last_reload.borrow(), Some(Err(_)))
    }

    pub fn note_reload(&self, in_force: &Settings, outcome: Result<(), String>) {
        self.config.replace(hash_of_rules(in_force));
        self.last_reload.replace(Some(outcome));
    }
}

fn hash_of_rules(settings: &Settings) -> String {
    let text: String = settings.rules.iter().map(|rule| config::describe_rule(rule)).collect();
    hex::encode(&sha1_smol::Sha1::from(text).digest().bytes()[..6])
}
