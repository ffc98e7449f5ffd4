//! The questions that `doctor` puts to each primary.

use std::{collections::BTreeSet, time::Duration};

use redis::{Cmd, ErrorKind, FromRedisValue, InfoDict, RedisError, Value, cmd};

use crate::{
    advice::checkup::{self, Commands, Finding, Level},
    cache::guard::store,
    cache::scripts::with_acl_functions,
    config::{Address, Settings, Topology},
    operations::sweep::database_sizes,
    protect::{bloom::Names, own_keys},
    upstream::ControlClient,
};

const DAY: Duration = Duration::from_secs(24 * 3600);

pub struct Visit {
    pub findings: Vec<Finding>,
    /// The databases that have keys, or `None` if the server is of no use as it is.
    pub databases: Option<Vec<u32>>,
}

pub async fn visit(settings: &Settings, control: &ControlClient, node: &Address) -> Visit {
    let text = match control.query_on::<String>(node, 0, &cmd("INFO")).await {
        Ok(text) => text,
        Err(error) if is_forbidden(&error) => {
            let text = format!("reachable, but version and memory need INFO: {error}");
            let databases: BTreeSet<_> = settings.rules.iter().map(|rule| rule.db.unwrap_or(0)).collect();
            return Visit {
                findings: vec![Level::Skipped.of(text)],
                databases: Some(Vec::from_iter(databases)),
            };
        }
        Err(error) => return Visit { findings: vec![unreachable(&error)], databases: None },
    };
    let (info, topology) = (InfoDict::new(&text), &settings.upstream.topology);
    let commands = Commands {
        has_hello: has(control, node, cmd("HELLO").arg(0)).await,
        has_getex: has(control, node, &cmd("GETEX")).await,
    };
    let mut findings = vec![checkup::version(&info, commands)];
    let (is_cluster, is_single) =
        (matches!(topology, Topology::Cluster(_)), matches!(topology, Topology::Single(_)));
    let features = control.features_of(node).await.unwrap_or_default();
    // Some services pose as a Cluster of one node, which redirects nothing and so works with a plain URL.
    findings.extend(checkup::role(&info, is_cluster || !features.has_other_nodes, !is_single));
    findings.extend(features.losses().map(|loss| Level::Warning.of(loss)));
    findings.extend(features.workarounds().map(|text| Level::Ok.of(text)));
    if findings.iter().any(|finding| finding.level == Level::Fault) {
        return Visit { findings, databases: None };
    }
    if info.get::<String>("maxmemory_policy").is_none_or(|policy| policy.is_empty()) {
        findings.push(Level::Skipped.of("memory: INFO tells of no limit or eviction policy"));
    } else {
        findings.extend(checkup::memory(&info));
        findings.push(checkup::eviction_policy(&info));
    }
    findings.push(slow_log(control, node).await);
    Visit { findings, databases: Some(database_sizes(&text).into_keys().collect()) }
}

/// Whether the server has a command. `invalid` is a form of it that any server refuses, so asking changes
/// nothing.
async fn has(control: &ControlClient, node: &Address, invalid: &Cmd) -> bool {
    let answer = control.query_on::<Value>(node, 0, invalid).await;
    !answer.is_err_and(|error| is_unknown_command(&error))
}

fn is_unknown_command(error: &RedisError) -> bool {
    error.detail().is_some_and(|text| text.starts_with("unknown command"))
}

/// Whether an ACL refused the command, or it has been renamed away.
fn is_forbidden(error: &RedisError) -> bool {
    error.code() == Some("NOPERM") || is_unknown_command(error)
}

pub fn unreachable(error: &RedisError) -> Finding {
    let remedy = if error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH") {
        "give a valid user and password in `upstream`, or with `upstream_password_file`"
    } else {
        "check that it runs, and that `upstream` has its address and the right scheme"
    };
    Level::Fault.of(format!("cannot be reached ({error}): {remedy}"))
}

async fn slow_log(control: &ControlClient, node: &Address) -> Finding {
    let since = control.time_on(node).await.unwrap_or_default().saturating_sub(DAY).as_secs();
    let recent = |entry: &Vec<Value>| {
        let [_, at, micros, arguments, ..] = entry.as_slice() else { return None };
        let number = |value| u64::from_redis_value_ref(value).ok();
        let name = Vec::<u8>::from_redis_value_ref(arguments.as_sequence()?.first()?).ok()?;
        let name = name.to_ascii_uppercase().escape_ascii().to_string();
        (number(at)? >= since).then_some((name, Duration::from_micros(number(micros)?)))
    };
    match control.query_on::<Vec<Vec<Value>>>(node, 0, cmd("SLOWLOG").arg("GET").arg(128)).await {
        Ok(entries) => checkup::slow_log(&entries.iter().filter_map(recent).collect::<Vec<_>>()),
        Err(error) => Level::Skipped.of(format!("slow log: {error}")),
    }
}

/// Asks Redis what it would allow on a key of each rule, without running any of it.
pub async fn permissions(control: &ControlClient, keys: &[(&str, Vec<u8>)]) -> Vec<Finding> {
    const SAME_FOR_CLIENTS: &str = "the application's user needs the same";
    let user = control.credentials().and_then(|credentials| credentials.user);
    let user = format!("user \"{}\"", user.as_deref().unwrap_or(b"default").escape_ascii());
    let mut findings = Vec::new();
    for (rule, key) in keys {
        let mut question = cmd("EVAL");
        let script = with_acl_functions(include_str!("permissions.lua"));
        question.arg(script).arg(1).arg(key).arg(own_keys::lease_name(key, false));
        let lacking = match control.query::<Vec<String>>(0, key, &question).await {
            Err(error) if refuses_the_key(&error) => Ok(vec!["access to its keys".into()]),
            answer => answer,
        };
        match lacking {
            Ok(lacking) if lacking.is_empty() => {}
            Ok(lacking) => findings.push(Level::Fault.of(format!(
                "permissions: for rule {rule:?}, {user} lacks {}: grant that with ACL SETUSER; {SAME_FOR_CLIENTS}",
                lacking.join(", ")
            ))),
            Err(error) if is_forbidden(&error) => {
                return vec![Level::Fault.of(format!(
                    "permissions: {user} may not run scripts, so no stale value is kept: \
                     grant +eval +time +multi +exec with ACL SETUSER; {SAME_FOR_CLIENTS}"
                ))];
            }
            Err(error) => return vec![Level::Skipped.of(format!("permissions: {error}"))],
        }
    }
    if findings.is_empty() && !keys.is_empty() {
        findings.push(Level::Ok.of(format!("permissions: {user} has all that protection needs")));
    }
    findings
}

/// Whether an ACL refused a script's key, for which Redis asks both reading and writing.
fn refuses_the_key(error: &redis::RedisError) -> bool {
    error.code() == Some("NOPERM") && error.to_string().contains("to access")
}

/// Reports whether sidecars can read the filter and add to it, and whether they trust it.
pub async fn filter(control: &ControlClient, name: &str) -> Finding {
    const MAY_ADD: &str = "local may = redis.acl_check_cmd \
        return not may or may('hsetnx', KEYS[1], 'f', '') and may('hdel', KEYS[1], 'f')";
    const GRANT: &str = "grant ~snowshed:* +@read +@write +eval +info to the user in `upstream`";
    let (names, mut question) = (Names::of(name), cmd("EVAL"));
    question.arg(MAY_ADD).arg(1).arg(&names.ledger);
    let may_add = control.query::<bool>(0, &names.ledger, &question).await;
    match store::inspect(control, &names).await.map(|report| report.snapshot.err()) {
        Err(error) if is_forbidden(&error) => {
            Level::Fault.of(format!("may not be read, so it refuses nothing: {GRANT}"))
        }
        Err(error) => Level::Skipped.of(format!("its state: {error}")),
        Ok(_) if may_add.as_ref().map_or_else(refuses_the_key, |may| !may) => {
            Level::Fault.of(format!("may not be added to, so new rows would be refused: {GRANT}"))
        }
        Ok(Some(reason)) => Level::Warning
            .of(format!("{}; it refuses nothing until `snowshed bloom load`", reason.explanation())),
        Ok(None) => Level::Ok.of("is active"),
    }
}
