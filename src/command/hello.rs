//! The arguments of `HELLO`.

use crate::resp::Request;

#[derive(Clone, Copy, Debug, Default)]
pub struct Hello<'a> {
    pub resp3: Option<bool>,
    /// A user and a password.
    pub login: Option<(&'a [u8], &'a [u8])>,
    pub name: Option<&'a [u8]>,
}

impl<'a> Hello<'a> {
    pub const NEEDS_LOGIN: &'static str = "NOAUTH HELLO must be called with the client already authenticated, \
        or with AUTH <user> <pass> after the protocol version";
    pub const BAD_NAME: &'static str =
        "ERR Client names cannot contain spaces, newlines or special characters.";

    /// Returns `None` for anything that Redis will refuse.
    pub fn parse(request: &'a Request) -> Option<Self> {
        let (mut arguments, mut hello) = (request.args_from(1), Self::default());
        hello.resp3 = match arguments.next() {
            None => None,
            Some(version @ (b"2" | b"3")) => Some(version == b"3"),
            Some(_) => return None,
        };
        while let Some(option) = arguments.next() {
            match option.to_ascii_lowercase().as_slice() {
                b"auth" => hello.login = Some((arguments.next()?, arguments.next()?)),
                b"setname" => hello.name = Some(arguments.next()?),
                _ => return None,
            }
        }
        Some(hello)
    }
}
