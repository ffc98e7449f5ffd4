//! The upstream URL together with its passwords and certificates.

use super::{
    Address, Credentials, KeyPair, Secret, Topology, Upstream, UpstreamTls,
    address::{self, UpstreamUrl},
    error::Result,
    file::read_secret,
    table::{Entry, Table},
    values,
};

pub(super) fn parse(table: &Table) -> Result<Upstream> {
    let mut url = table.scalar("upstream", address::upstream_url)?.unwrap_or_else(|| UpstreamUrl {
        topology: Topology::Single(Address::Tcp { host: "127.0.0.1".into(), port: 6379 }),
        tls: false,
        user: None,
        password: None,
    });
    match &mut url.topology {
        Topology::Sentinel { credentials, .. } => *credentials = sentinel_credentials(table)?,
        _ => table
            .forbid(&["sentinel_user", "sentinel_password_file"], "needs a redis+sentinel:// `upstream`")?,
    }
    Ok(Upstream { credentials: credentials(table, &url)?, tls: tls(table, &url)?, topology: url.topology })
}

pub(super) fn key_pair(table: &Table, cert: &str, key: &str) -> Result<Option<KeyPair>> {
    match (table.get(cert), table.get(key)) {
        (Some(cert), Some(key)) => Ok(Some(KeyPair { cert: cert.path()?, key: key.path()? })),
        (Some(alone), None) => Err(alone.error(format!("needs `{key}` as well"))),
        (None, Some(alone)) => Err(alone.error(format!("needs `{cert}` as well"))),
        (None, None) => Ok(None),
    }
}

fn tls(table: &Table, url: &UpstreamUrl) -> Result<Option<UpstreamTls>> {
    if !url.tls {
        let reason = "needs an `upstream` that starts with rediss; this one is not encrypted";
        return table
            .forbid(&["upstream_ca", "upstream_tls_name", "upstream_cert", "upstream_key"], reason)
            .map(|()| None);
    }
    let client = key_pair(table, "upstream_cert", "upstream_key")?;
    let name = table.scalar("upstream_tls_name", address::host_name)?;
    Ok(Some(UpstreamTls { ca: table.path("upstream_ca")?, name, client }))
}

fn credentials(table: &Table, url: &UpstreamUrl) -> Result<Option<Credentials>> {
    // The URL competes with a setting only for the part that it has.
    let source = |setting: &str, in_url: bool| {
        if in_url { table.either("upstream", setting) } else { Ok(table.get(setting)) }
    };
    let user_source = source("upstream_user", url.user.is_some())?;
    let user = match user_source {
        Some(entry) if entry.name == "upstream_user" => Some(user_name(entry)?),
        _ => url.user.clone(),
    };
    let password = match source("upstream_password_file", url.password.is_some())? {
        Some(entry) if entry.name == "upstream_password_file" => Some(read_secret(entry)?),
        _ => url.password.clone().map(Secret),
    };
    match (password, user_source) {
        (None, Some(entry)) => Err(entry.error(
            "names a user but no password; write redis://user:password@host, \
             or redis://:password@host for the default user, or set `upstream_password_file`",
        )),
        (password, _) => Ok(password.map(|password| Credentials { user, password })),
    }
}

fn sentinel_credentials(table: &Table) -> Result<Option<Credentials>> {
    let Some(file) = table.get("sentinel_password_file") else {
        return table.forbid(&["sentinel_user"], "needs `sentinel_password_file` as well").map(|()| None);
    };
    let user = table.get("sentinel_user").map(user_name).transpose()?;
    Ok(Some(Credentials { user, password: read_secret(file)? }))
}

fn user_name(entry: &Entry) -> Result<Vec<u8>> {
    entry.text(values::name).map(String::into_bytes)
}
