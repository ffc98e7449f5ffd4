//! What a client has set with `CLIENT`. Each connection that it gets to itself is told the same when it opens.

use std::rc::Rc;

use crate::{
    resp::Request,
    upstream::{Batch, Link},
};

#[derive(Default)]
pub struct Labels {
    pub name: Vec<u8>,
    /// The attributes and values of `CLIENT SETINFO`.
    pub library: Vec<(Vec<u8>, Vec<u8>)>,
    /// The subcommands of `CLIENT`, such as `NO-TOUCH`, that are turned on.
    pub switches: Vec<Vec<u8>>,
    /// The command that turned tracking on, and the connections that it ran on.
    pub tracking: Option<(Request, Vec<Rc<Link>>)>,
}

impl Labels {
    /// Takes on a `CLIENT SETINFO` that Redis has accepted.
    pub fn set_info(&mut self, request: &Request) {
        let attribute = request.arg(2).to_ascii_lowercase();
        self.library.retain(|(known, _)| *known != attribute);
        self.library.push((attribute, request.arg(3).into()));
    }

    /// Takes on a command such as `CLIENT NO-TOUCH ON` that Redis has accepted.
    pub fn set_switch(&mut self, request: &Request) {
        let name = request.arg(1).to_ascii_uppercase();
        self.switches.retain(|known| *known != name);
        self.switches.extend(request.arg_is(2, "on").then_some(name));
    }

    /// The commands that give a new connection all of these labels.
    pub fn setup(&self) -> Batch {
        let mut setup = Batch::default();
        if !self.name.is_empty() {
            setup = setup.and(&[b"CLIENT", b"SETNAME", &self.name]);
        }
        for (attribute, value) in &self.library {
            setup = setup.and(&[b"CLIENT", b"SETINFO", attribute, value]);
        }
        for switch in &self.switches {
            setup = setup.and(&[b"CLIENT", switch, b"ON"]);
        }
        self.tracking.iter().fold(setup, |setup, (request, _)| setup.then(request))
    }
}
