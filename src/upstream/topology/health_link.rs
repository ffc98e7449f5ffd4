//! A connection on which a server is asked about itself.

use std::rc::Rc;

use crate::{
    config::Credentials,
    protect::own_keys,
    resp::reply::{self, Frames},
    upstream::{
        control::ControlClient,
        link::{Batch, Failure, Link, Node, Opening, Purpose, naming},
    },
};

pub struct HealthLink {
    link: Rc<Link>,
    /// The credentials that the link last tried. They need not be right: even `NOAUTH` shows that Redis is
    /// there.
    login: Option<Option<Credentials>>,
    control: ControlClient,
}

impl HealthLink {
    pub fn open(node: &Rc<Node>, control: &ControlClient) -> Self {
        Self {
            link: Link::open(node, Opening::bare(Purpose::HealthCheck)),
            login: None,
            control: control.clone(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.link.is_open()
    }

    /// A `HELLO`, which any user may run. It also logs in if the credentials have changed.
    fn greeting(&mut self) -> Batch {
        let (credentials, mut words) = (self.control.credentials(), naming(false).to_vec());
        let is_new = self.login.replace(credentials.clone()).as_ref() != Some(&credentials);
        if let Some(Credentials { user, password }) = credentials.as_ref().filter(|_| is_new) {
            words.extend([b"AUTH", user.as_deref().unwrap_or(b"default"), &password.0]);
        }
        Batch::of(&words)
    }

    /// Whether the server says that it is a replica.
    pub async fn greet(&mut self) -> Result<bool, Failure> {
        let greeting = self.greeting();
        let answer = self.link.call(&greeting).await?;
        Ok(reply::field(&answer, "role").and_then(reply::text).is_some_and(|role| role != b"master"))
    }

    pub async fn ping(&mut self) -> Result<Vec<u8>, Failure> {
        let start = if self.login.is_none() { self.greeting() } else { Batch::default() };
        let frames = self.link.call(&start.and(&[b"PING"])).await?;
        Ok(Frames(&frames).last().unwrap_or_default().into())
    }

    /// Sends writes that change nothing, but that wait while writes are paused. Returns false if Redis
    /// refused them before they could wait.
    pub async fn write(&self) -> Result<bool, Failure> {
        let key = own_keys::fleet_name("probe");
        let writes = Batch::of(&[b"DEL", key.as_bytes()]).and(&[b"EVAL", b"return 0", b"0"]);
        Ok(Frames(&self.link.call(&writes).await?).any(|frame| !reply::is_error(frame)))
    }
}
