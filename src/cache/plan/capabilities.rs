//! Asks Redis what a user may do, so that snowshed's additions never make a command fail.

use std::time::{Duration, Instant};

use crate::{
    cache::scripts::{self, Call},
    protect::own_keys,
    resp::reply::{self, Frames},
    upstream::{Access, Account, Batch, Failure, Lane, Peek, Scope, Session, TRUSTED_FOR, WriteCapabilities},
};

/// An answer that may say more about one key or one moment than about the user is believed only this long.
const BRIEFLY_TRUSTED_FOR: Duration = Duration::from_secs(1);
const PREFIXES_TRIED: usize = 4;
/// With so many prefixes, it is worth a line in Redis's `ACL LOG` to ask about all keys at once.
const MANY_SCOPES: usize = 8;

/// One check of each kind runs at a time, and those who waited for it take its outcome.
pub struct PermissionChecker<'a>(pub &'a Session);

impl PermissionChecker<'_> {
    pub async fn peek(&self, key: &[u8]) -> Result<Option<Peek>, Failure> {
        let account = self.0.current().account.clone();
        let known = || account.permissions.at(Instant::now()).peek;
        if let Some(known) = known() {
            return Ok(known);
        }
        let _turn = account.permissions.asking_about_reads.lock().await;
        if let Some(known) = known() {
            return Ok(known);
        }
        let peek = if !is_forbidden(&self.ask(Lane::Reads, key, &[b"GETRANGE", key, b"0", b"0"]).await?) {
            Some(Peek::Header)
        } else {
            (!is_forbidden(&self.ask(Lane::Reads, key, &[b"GET", key]).await?)).then_some(Peek::Get)
        };
        if account.permissions.learn_peek(peek, Instant::now() + TRUSTED_FOR) != Some(peek) && peek.is_none()
        {
            tracing::warn!(
                "{} may not read strings, so its commands are not checked for envelopes",
                name(&account)
            );
        }
        Ok(peek)
    }

    pub async fn writes(&self, key: &[u8]) -> Result<WriteCapabilities, Failure> {
        let account = self.0.current().account.clone();
        let _turn = account.permissions.asking_about_writes.lock().await;
        if let Some(known) = account.permissions.at(Instant::now()).write {
            return Ok(known);
        }
        let mut question = Batch { frames: 2, ..Batch::default() };
        for call in [Call::Whole, Call::ByHash] {
            scripts::CAPABILITIES.write(&mut question.bytes, call, [key].into_iter(), &[]);
        }
        let answers = self.0.ask_on_shared_link(Lane::Main, Some(key), &question).await?;
        let mut answers = Frames(&answers);
        let (answer, by_hash) = (answers.take_frames(1), answers.take_frames(1));
        let capabilities = match reply::integer(answer) {
            Some(bits @ 1..) => WriteCapabilities {
                scripts: true,
                evalsha: !is_forbidden(by_hash),
                psetex: bits & 2 != 0,
                expire: bits & 4 != 0,
            },
            // Redis checks the permission, and then refuses this TTL.
            _ => WriteCapabilities {
                psetex: !is_forbidden(&self.ask(Lane::Main, key, &[b"PSETEX", key, b"0", b""]).await?)
                    && !is_forbidden(&self.ask(Lane::Main, key, &[b"SETEX", key, b"0", b""]).await?),
                ..WriteCapabilities::default()
            },
        };
        let is_sure = !reply::is_error(answer) || is_forbidden(answer);
        let until = Instant::now() + if is_sure { TRUSTED_FOR } else { BRIEFLY_TRUSTED_FOR };
        let had_scripts = account.permissions.learn_writes(capabilities, until).is_none_or(|it| it.scripts);
        if had_scripts && !capabilities.scripts {
            // Redis's message may name a key, so only its code is shown.
            let code = reply::error(answer).and_then(|text| text.split(|&byte| byte == b' ').next());
            tracing::warn!(
                "{} cannot run snowshed's scripts ({}), so its values get no envelope and none is served \
                 while it is refreshed; `snowshed doctor` says what to grant",
                name(&account),
                code.unwrap_or(b"a command that they use is denied").escape_ascii()
            );
        }
        Ok(capabilities)
    }

    /// Finds out whether the user has the access to this key, and if it can, to all that start like it.
    pub async fn access(&self, access: Access, peek: Option<Peek>, key: &[u8]) -> Result<(), Failure> {
        let account = self.0.current().account.clone();
        let permissions = &account.permissions;
        let _turn = match access {
            Access::Read => permissions.asking_about_reads.lock().await,
            Access::Script => permissions.asking_about_writes.lock().await,
        };
        if permissions.allows(access, key, Instant::now()).is_some() {
            return Ok(());
        }
        let is_allowed = async |key: &[u8]| {
            let answer = match (access, peek) {
                (Access::Script, _) => self.ask(Lane::Main, key, &[b"EVAL", b"return 1", b"1", key]).await,
                (_, Some(Peek::Get)) => self.ask(Lane::Reads, key, &[b"GET", key]).await,
                _ => self.ask(Lane::Reads, key, &[b"GETRANGE", key, b"0", b"0"]).await,
            };
            answer.map(|answer| !reply::has_code(&answer, "NOPERM"))
        };
        let learn = |start: &[u8], is_prefix, is_allowed| {
            permissions
                .learn_scope(Scope { access, start: start.into(), is_prefix, is_allowed }, Instant::now())
        };
        let mut ends: Vec<_> = (1..=key.len())
            .filter(|end| !key[end - 1].is_ascii_alphanumeric())
            .take(PREFIXES_TRIED)
            .collect();
        if ends.is_empty() || permissions.scopes_known() >= MANY_SCOPES {
            ends.insert(0, 0);
        }
        for prefix in ends.iter().map(|&end| &key[..end]) {
            // Only a pattern that ends in `*` here would match a name that no application uses.
            if is_allowed(&[prefix, own_keys::MARK.as_bytes(), b"test"].concat()).await? {
                learn(prefix, true, true);
                return Ok(());
            }
        }
        match ends.last() {
            _ if is_allowed(key).await? => learn(key, false, true),
            Some(&end @ 1..) => learn(&key[..end], true, false),
            _ => learn(key, false, false),
        }
        Ok(())
    }

    async fn ask(&self, lane: Lane, key: &[u8], question: &[&[u8]]) -> Result<Vec<u8>, Failure> {
        self.0.ask_on_shared_link(lane, Some(key), &Batch::of(question)).await
    }
}

fn name(account: &Account) -> String {
    let user = account.credentials.as_ref().and_then(|credentials| credentials.user.as_deref());
    format!("user \"{}\"", user.unwrap_or(b"default").escape_ascii())
}

/// Whether this error says that the command is not allowed on any key.
fn is_forbidden(frame: &[u8]) -> bool {
    reply::mentions(frame, "permissions to run") || reply::mentions(frame, "unknown command")
}
