//! Finds clients that read protected keys straight from Redis. They get no protection, and may get an
//! envelope in place of a value.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    time::Duration,
};

use futures_util::future::join_all;
use redis::{RedisResult, cmd};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    time::{Instant, timeout_at},
};

use crate::{
    advice::checkup::{Finding, Level},
    config::Address,
    protect::{own_keys, rules::RuleSet},
    resp::inline,
    upstream::{CONNECTION_NAME, ControlClient},
};

/// `MONITOR` slows Redis, so it ends at whichever of these comes first.
const WATCH: Duration = Duration::from_secs(2);
const MAX_COMMANDS: usize = 20_000;
const MAX_BYTES: u64 = 64 << 20;
const READS: [&str; 5] = ["get", "mget", "getex", "getdel", "getset"];
const MAX_NAMED: usize = 5;

/// Whether a client that reads Redis directly may meet envelopes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Envelopes {
    None,
    /// A rule writes envelopes, but Redis holds none yet.
    Expected,
    Stored,
}

/// A line of `CLIENT LIST`.
struct Connection {
    address: String,
    name: String,
    last_command: String,
}

/// For each connection's address, whether any key that it read is protected.
type Readers = BTreeMap<String, bool>;

pub async fn check(
    control: &ControlClient,
    node: &Address,
    rules: &RuleSet,
    envelopes: Envelopes,
) -> Finding {
    let finding = find_direct_readers(control, node, rules, envelopes).await;
    finding.unwrap_or_else(|error| Level::Skipped.of(format!("clients that bypass the sidecar: {error}")))
}

/// A replica has its primary's envelopes, and applications often read it directly.
pub async fn check_replicas(
    control: &ControlClient,
    primary: &Address,
    rules: &RuleSet,
    envelopes: Envelopes,
) -> Vec<(Address, Finding)> {
    const HARM: &str = "a client that reads this replica directly gets envelopes for values";
    let info: String = control.query_on(primary, 0, cmd("INFO").arg("replication")).await.unwrap_or_default();
    let check = async |replica: Address| {
        let finding = match find_direct_readers(control, &replica, rules, envelopes).await {
            Ok(Finding { level: Level::Ok, text }) => Level::Ok.of(format!("{text}; {HARM}")),
            Ok(finding) => finding,
            Err(error) => Level::Warning.of(format!(
                "its clients cannot be listed ({error}), and {HARM}: give such clients a sidecar in front of it"
            )),
        };
        (replica, finding)
    };
    join_all(info.lines().filter_map(replica_in).map(check)).await
}

/// Reads a line such as `slave0:ip=10.0.0.8,port=6379,state=online,offset=14,lag=0`.
fn replica_in(line: &str) -> Option<Address> {
    let (_, fields) = line.strip_prefix("slave")?.split_once(':')?;
    let field = |name| fields.split(',').find_map(|field| field.strip_prefix(name));
    Some(Address::Tcp { host: field("ip=")?.into(), port: field("port=")?.parse().ok()? })
}

async fn find_direct_readers(
    control: &ControlClient,
    node: &Address,
    rules: &RuleSet,
    envelopes: Envelopes,
) -> RedisResult<Finding> {
    let mut connections = list(control, node).await?;
    // Hosted services forbid `MONITOR`, and leave only each connection's last command to go by.
    let readers = watch(control, node, rules).await.unwrap_or_default();
    connections.extend(list(control, node).await?);
    Ok(judge(&connections, &readers, envelopes))
}

async fn list(control: &ControlClient, node: &Address) -> RedisResult<Vec<Connection>> {
    let text: String = control.query_on(node, 0, cmd("CLIENT").arg("LIST")).await?;
    let connection = |line: &str| {
        let field = |name| line.split(' ').find_map(|field| field.strip_prefix(name)).map(str::to_owned);
        Some(Connection { address: field("addr=")?, name: field("name=")?, last_command: field("cmd=")? })
    };
    Ok(text.lines().filter_map(connection).collect())
}

async fn watch(control: &ControlClient, node: &Address, rules: &RuleSet) -> io::Result<Readers> {
    let mut lines = BufReader::new(control.monitor(node).await?.take(MAX_BYTES)).lines();
    let (mut readers, deadline) = (Readers::new(), Instant::now() + WATCH);
    for _ in 0..MAX_COMMANDS {
        let Ok(Ok(Some(line))) = timeout_at(deadline, lines.next_line()).await else { break };
        if let Some((db, address, keys)) = read_in(&line) {
            let is_protected = |key: &Vec<u8>| !own_keys::is_own(key) && rules.find(db, key).is_some();
            *readers.entry(address.into()).or_default() |= keys.iter().any(is_protected);
        }
    }
    Ok(readers)
}

/// Returns the database, client and keys in a line such as `1700000000.1 [0 10.0.0.7:4312] "GET" "post:1"`.
fn read_in(line: &str) -> Option<(u32, &str, Vec<Vec<u8>>)> {
    let (origin, command) = line.split_once(" [")?.1.split_once("] \"")?;
    // Scripts and Unix sockets have no address of their own.
    let (db, address) = origin.split_once(' ').filter(|(_, it)| *it != "lua" && !it.starts_with("unix:"))?;
    let mut words = inline::split(format!("\"{command}").as_bytes())?.into_iter();
    let name = String::from_utf8(words.next()?).ok()?.to_ascii_lowercase();
    let keys = words.take(if name == "mget" { usize::MAX } else { 1 }).collect();
    READS.contains(&name.as_str()).then_some((db.parse().ok()?, address, keys))
}

fn judge(connections: &[Connection], readers: &Readers, envelopes: Envelopes) -> Finding {
    let (sidecars, others): (Vec<_>, Vec<_>) = connections.iter().partition(|it| it.name == CONNECTION_NAME);
    let sidecar_hosts: BTreeSet<_> = sidecars.iter().map(|it| host(&it.address)).collect();
    let relayed: BTreeSet<_> = sidecars.iter().map(|it| it.address.as_str()).collect();
    // A client that a sidecar has given a connection of its own appears under its own name.
    let named = others.iter().filter(|it| !it.name.is_empty() && sidecar_hosts.contains(host(&it.address)));
    let maybe_relayed: BTreeSet<_> = named.map(|it| it.address.as_str()).collect();

    let caught =
        readers.iter().filter(|(_, is_protected)| **is_protected).map(|(address, _)| address.as_str());
    let (mut suspects, caught): (BTreeSet<_>, _) = caught
        .filter(|address| !relayed.contains(address))
        .partition(|address| maybe_relayed.contains(address));
    let idle =
        others.iter().filter(|it| READS.contains(&&*it.last_command) && !readers.contains_key(&it.address));
    suspects.extend(idle.map(|it| it.address.as_str()));

    let cure = "point them at a sidecar, or until then set stale = \"0s\"";
    let (level, harm) = match envelopes {
        Envelopes::Stored => {
            (Level::Fault, format!("get envelopes for values: {cure}, and run `snowshed unwrap`"))
        }
        Envelopes::Expected => (Level::Warning, format!("would get envelopes for values: {cure}")),
        Envelopes::None => {
            (Level::Warning, "send every miss to the database: point them at a sidecar".into())
        }
    };
    if !caught.is_empty() {
        level.of(format!(
            "clients at {} bypass the sidecar to read protected keys, and {harm} \
             (a sidecar of version 0.1 looks the same)",
            hosts(&caught),
        ))
    } else if !suspects.is_empty() {
        Level::Warning.of(format!(
            "clients at {} seem to bypass the sidecar; if they read protected keys, they {harm}",
            hosts(&suspects),
        ))
    } else {
        Level::Ok.of("no client was seen to bypass the sidecar")
    }
}

fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

fn hosts(addresses: &BTreeSet<&str>) -> String {
    let hosts = Vec::from_iter(addresses.iter().map(|address| host(address)).collect::<BTreeSet<_>>());
    match hosts.split_at_checked(MAX_NAMED) {
        Some((named, more @ [_, ..])) => format!("{} and {} more hosts", named.join(", "), more.len()),
        _ => hosts.join(", "),
    }
}
