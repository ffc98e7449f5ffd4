//! Last touches to a reply: envelopes opened, snowshed's keys left out, its `INFO` section added.

use std::{rc::Rc, time::Instant};

use super::{Client, barrier::Outcome};
use crate::{
    cache::Context,
    command::{Class, Command, Connection},
    protect::own_keys,
    resp::{Request, encode, reply},
    upstream::IS_A_CLUSTER,
};

const RANDOM_TRIES: usize = 16;

impl Client {
    /// Appends the client's reply, unless it is a miss that has to be resolved.
    #[inline]
    pub(super) fn finish(
        &self,
        command: &Command,
        reply: &[u8],
        context: &Context,
        out: &mut Vec<u8>,
    ) -> bool {
        let start = out.len();
        let is_answered = self.amend(command, reply, context, out);
        if is_answered {
            self.cache().sample(command, || &out[start..], context);
        }
        is_answered
    }

    #[inline]
    fn amend(&self, command: &Command, reply: &[u8], context: &Context, out: &mut Vec<u8>) -> bool {
        let amended = match command.class {
            _ if reply::is_error(reply) => self.explain(reply),
            Class::Get | Class::MGet => return self.cache().open(command, reply, context, out),
            Class::Keys => without_own_keys(reply),
            Class::Scan => scan_without_own_keys(reply),
            Class::RandomKey => {
                reply::bulk(reply).is_some_and(own_keys::is_own).then(|| encode::nil(context.resp3).into())
            }
            Class::Info => self.with_own_section(&command.request, reply, context.resp3),
            Class::Connection(Connection::GetName) => Some(self.name_reply()),
            Class::Plain if command.is("cluster") && self.upstream().is_cluster() => {
                self.as_the_only_node(&command.request, context.resp3)
            }
            Class::Plain if command.is("acl") => {
                self.cache().forget_permissions();
                None
            }
            _ => None,
        };
        out.extend_from_slice(amended.as_deref().unwrap_or(reply));
        true
    }

    fn explain(&self, error: &[u8]) -> Option<Vec<u8>> {
        if reply::has_code(error, "READONLY") {
            self.upstream().doubt_routes();
        } else if reply::has_code(error, "NOPERM") && reply::mentions(error, "'info'") {
            self.identity().account.may_see_info.set(false);
        }
        // A client that followed this would bypass the sidecar.
        let is_moved = reply::has_code(error, "MOVED") && !self.upstream().is_cluster();
        if is_moved && self.service.cluster_warning.allows(Instant::now()) {
            tracing::error!("{IS_A_CLUSTER}");
        }
        is_moved.then(|| encode::error_reply(format_args!("ERR snowshed: {IS_A_CLUSTER}")))
    }

    fn with_own_section(&self, request: &Request, reply: &[u8], resp3: bool) -> Option<Vec<u8>> {
        self.identity().account.may_see_info.set(true);
        let sections = reply::text(reply).filter(|_| {
            asks_for(request, &["snowshed", "default", "all", "everything"]) || request.arity() == 1
        })?;
        let gap = if sections.is_empty() { "" } else { "\r\n" };
        Some(encode::text_reply(
            &[sections, gap.as_bytes(), self.service.console.info().as_bytes()].concat(),
            resp3,
        ))
    }

    /// What stands for Redis's part of `INFO` while it is away. Some clients are not ready until they get it.
    pub(super) fn info_from_memory(&self, command: &Command) -> Option<Vec<u8>> {
        let (identity, request) = (self.identity(), &command.request);
        if command.class != Class::Info
            || !identity.account.is_authenticated(Instant::now())
            || !identity.account.may_see_info.get()
        {
            return None;
        }
        let text = if asks_for(request, &["snowshed"]) {
            String::new()
        } else {
            self.upstream()
                .is_out(None)
                .then(|| format!("# Server\r\nredis_version:{}\r\n", self.service.redis_version.borrow()))?
        };
        Some(encode::text_reply(text.as_bytes(), identity.resp3))
    }

    pub(super) async fn random_key(self: &Rc<Self>, command: &Command) -> Outcome {
        let ask = async |command: &Command| {
            if self.upstream().is_cluster() {
                self.fan_out(command).await
            } else {
                self.forward(command).await
            }
        };
        for _ in 0..RANDOM_TRIES {
            let key = ask(command).await?;
            if !reply::bulk(&key).is_some_and(own_keys::is_own) {
                return Ok(key);
            }
        }
        // There is little but leases, so any other key will do.
        let mut cursor = b"0".to_vec();
        loop {
            let scan = Command::new(Request::new(b"SCAN", [&cursor[..], b"COUNT", b"1000"]));
            let page = ask(&scan).await?;
            let mut parts = reply::elements(&page).into_iter().flatten();
            cursor = parts.next().and_then(reply::bulk).unwrap_or(b"0").into();
            match parts.next().and_then(|keys| users_keys(keys)?.next()) {
                Some(key) => return Ok(key.into()),
                None if cursor == b"0" => return Ok(encode::nil(self.identity().resp3).into()),
                None => {}
            }
        }
    }
}

fn asks_for(info: &Request, sections: &[&str]) -> bool {
    (1..info.arity()).any(|at| sections.iter().any(|section| info.arg_is(at, section)))
}

fn users_keys(keys: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    Some(reply::elements(keys)?.filter(|key| !reply::bulk(key).is_some_and(own_keys::is_own)))
}

pub(super) fn without_own_keys(keys: &[u8]) -> Option<Vec<u8>> {
    memchr::memmem::find(keys, own_keys::MARK.as_bytes())?;
    Some(encode::array_reply(&users_keys(keys)?.collect::<Vec<_>>()))
}

fn scan_without_own_keys(page: &[u8]) -> Option<Vec<u8>> {
    let mut parts = reply::elements(page)?;
    Some(encode::array_reply(&[parts.next()?, &without_own_keys(parts.next()?)?]))
}
