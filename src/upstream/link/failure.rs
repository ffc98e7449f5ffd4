//! Why a command got no reply.

use std::{fmt, rc::Rc};

use crate::resp::{encode, reply};

#[derive(Clone, Debug)]
pub enum Failure {
    /// The command never left the sidecar, so it is safe to send again.
    NotSent(Rc<str>),
    MaybeApplied(Rc<str>),
    /// Redis answered the connection's handshake with this error.
    Refused(Rc<[u8]>),
}

impl Failure {
    pub fn not_sent(reason: impl fmt::Display) -> Self {
        Self::NotSent(reason.to_string().into())
    }

    /// Whether this reply refuses the connection as such, whatever the command was.
    pub fn turns_away(frame: &[u8]) -> bool {
        Self::is_full(frame) || ["NOAUTH", "DENIED"].iter().any(|words| reply::mentions(frame, words))
    }

    pub fn is_full(frame: &[u8]) -> bool {
        reply::mentions(frame, "max number of clients")
    }

    pub fn reply(&self) -> Vec<u8> {
        match self {
            Self::Refused(frame) => frame.to_vec(),
            _ => encode::error_reply(format_args!("ERR snowshed: {self}")),
        }
    }

    /// Whether the credentials that the client gave are no longer good.
    pub fn locks_out(&self) -> bool {
        matches!(self, Self::Refused(frame)
            if reply::has_code(frame, "WRONGPASS") || reply::has_code(frame, "NOAUTH") || reply::mentions(frame, "AUTH <password>"))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(reason) => write!(f, "Redis is unavailable ({reason})"),
            Self::MaybeApplied(reason) => {
                write!(f, "lost the connection to Redis ({reason}); the command may have run")
            }
            Self::Refused(frame) => write!(f, "{}", reply::error(frame).unwrap_or_default().escape_ascii()),
        }
    }
}
