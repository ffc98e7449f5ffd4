//! Addresses to listen on, and the upstream URL.

use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

use super::{Address, Topology};

const URL_FORMS: &str = "expected redis://host:port, unix:///path, redis+sentinel://host:port,host:port/name \
    or redis+cluster://host:port,host:port (rediss in place of redis for TLS)";
const ONLY_DATABASE_0: &str = "a database cannot be chosen here, because each client selects its own; \
    remove it, and set `db` on a rule to protect one database only";

/// What an upstream URL says, before the settings around it are added.
pub(super) struct UpstreamUrl {
    pub topology: Topology,
    pub tls: bool,
    pub user: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
}

pub(super) fn listener(text: &str) -> Result<Address, String> {
    let address = match text.split_once("://") {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => socket_path(path),
        Some(_) => None,
        None => host_and_port(text, None),
    };
    address.ok_or_else(|| "expected host:port, such as 127.0.0.1:6380 or [::1]:6380, or unix:///path".into())
}

// The URL is taken apart here, because the url crate does not accept a list of hosts.
pub(super) fn upstream_url(text: &str) -> Result<UpstreamUrl, String> {
    let (scheme, rest) = text.split_once("://").ok_or(URL_FORMS)?;
    let scheme = scheme.to_ascii_lowercase();
    // The login ends at the last @, so that no part of a password that was not encoded can pass for a host.
    let (login, place) = match rest.rsplit_once('@') {
        Some(_) if scheme == "unix" && rest.starts_with('/') => ("", rest),
        Some(parts) => parts,
        None => ("", rest),
    };
    if place.contains(['?', '#']) {
        return Err(
            "expected a URL with no ?options or #fragment; TLS and passwords have settings of their own"
                .into(),
        );
    }
    let (hosts, path) = place.split_once('/').unwrap_or((place, ""));
    let (topology, database) = match scheme.as_str() {
        "unix" => (Topology::Single(socket_path(place).ok_or(URL_FORMS)?), ""),
        "redis" | "rediss" => (Topology::Single(server(hosts, 6379)?), path),
        "redis+cluster" | "rediss+cluster" => (Topology::Cluster(servers(hosts, 6379)?), path),
        "redis+sentinel" | "rediss+sentinel" => {
            let (name, database) = path.split_once('/').unwrap_or((path, ""));
            let name = percent_decode_str(name).decode_utf8().ok().filter(|name| !name.is_empty());
            let name =
                name.ok_or("expected the primary's name at the end: redis+sentinel://host:port/name")?;
            let sentinels = servers(hosts, 26379)?;
            (Topology::Sentinel { sentinels, name: name.into(), credentials: None }, database)
        }
        _ => return Err(URL_FORMS.into()),
    };
    if !matches!(database, "" | "0") {
        return Err(ONLY_DATABASE_0.into());
    }
    let decode = |text: &str| percent_decode_str(text).collect::<Vec<u8>>();
    let (user, password) =
        login.split_once(':').map_or((login, None), |(user, password)| (user, Some(password)));
    Ok(UpstreamUrl {
        topology,
        tls: scheme.starts_with("rediss"),
        user: (!user.is_empty()).then(|| decode(user)),
        // `redis://:@host` is what a template gives when there is no password.
        password: password.filter(|_| login != ":").map(decode),
    })
}

pub(super) fn host_name(text: &str) -> Result<String, String> {
    match host_and_port(text, Some(0)) {
        Some(Address::Tcp { host, port: 0 }) => Ok(host),
        _ => Err("expected a host name with no port or wildcard, such as cache.example.com".into()),
    }
}

fn servers(list: &str, default_port: u16) -> Result<Vec<Address>, String> {
    list.split(',').map(|item| server(item.trim(), default_port)).collect()
}

fn server(text: &str, default_port: u16) -> Result<Address, String> {
    let address = host_and_port(text, Some(default_port));
    address.filter(|address| !matches!(address, Address::Tcp { port: 0, .. })).ok_or_else(|| URL_FORMS.into())
}

fn host_and_port(text: &str, default_port: Option<u16>) -> Option<Address> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok()?),
        _ => (text, default_port?),
    };
    let is_name = |host: &str| {
        !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_string(),
        None => is_name(host).then(|| host.to_ascii_lowercase())?,
    };
    Some(Address::Tcp { host, port })
}

fn socket_path(path: &str) -> Option<Address> {
    (path.starts_with('/') && !path.ends_with('/')).then(|| Address::Unix(path.into()))
}
