//! What a client's connection may ask of the whole sidecar: the `SNOWSHED` command, and its `INFO` section.

use std::{error::Error, rc::Rc};

use futures_util::future::LocalBoxFuture;
use tokio::task::spawn_blocking;

use super::{Sidecar, fleet, incidents, info, inspect, sample, tables};
use crate::{
    cache::{Cache, Caller},
    client::Console,
    resp::{self, Request, encode, reply},
};

const HELP: &[(&str, &str)] = &[
    ("INSPECT <key>", "Show the key's rule or why it has none, its logical and real TTL, and its lease."),
    (
        "PROTECT <rule>|* ON|OFF|RESET",
        "Switch protection on or off on every sidecar, whatever the settings say. RESET lets them decide again.",
    ),
    ("DEGRADE <rule> ON|OFF", "Keep the rule's misses from the database on every sidecar, or stop doing so."),
    (
        "EXPIRE <pattern> OVER <seconds> [PLAIN]",
        "Let matching protected keys expire at random moments in that time. PLAIN adds strings that have a TTL and no envelope, which might be locks.",
    ),
    (
        "SAMPLE <milliseconds>",
        "Watch all keys for that long, and reply with the JSON that `snowshed advise` reads.",
    ),
    ("RULES", "List the rules, each with its settings, diagnosis and counts."),
    ("FLEET", "List the sidecars that share this Redis, each with its version, rules, diagnosis and counts."),
    ("HOTKEYS [<count>]", "List the keys read most in the last minute. The default count is 20."),
    (
        "SHAPES [<count>]",
        "List the key shapes read most, with their fills, and what protection saved and cost.",
    ),
    ("RELOAD", "Read the settings again and apply their rules."),
    ("HELP", "Print this help."),
];

impl Console for Sidecar {
    fn info(&self) -> String {
        info::section(self)
    }

    fn max_memory(&self) -> Option<u64> {
        self.settings().max_memory
    }

    fn command<'a>(self: Rc<Self>, caller: &'a Caller, request: &'a Request) -> LocalBoxFuture<'a, Vec<u8>> {
        Box::pin(async move { run(&self, caller, request).await })
    }
}

async fn run(sidecar: &Sidecar, caller: &Caller, request: &Request) -> Vec<u8> {
    match (request.arg(1).to_ascii_lowercase().as_slice(), request.arity()) {
        (b"help", 2) | (_, 1) => help(),
        (b"inspect", 3) => {
            inspect::describe(caller, request.arg(2)).await.unwrap_or_else(|failure| failure.reply())
        }
        (b"degrade" | b"protect", 4) => match incidents::verb(request) {
            Some(verb) => incidents::order(sidecar, request.arg(2), verb).await,
            None => usage(request),
        },
        (b"expire", arity @ (5 | 6))
            if request.arg_is(3, "over") && (arity == 5 || request.arg_is(5, "plain")) =>
        {
            incidents::expire(sidecar, caller, request).await
        }
        (b"sample", 3) => sample::take(caller, request.arg(2)).await,
        (b"rules", 2) => tables::reply(&tables::rules(&sidecar.cache, true), caller.session.identity().resp3),
        (b"fleet", 2) => list_fleet(sidecar, caller.session.identity().resp3).await.unwrap_or_else(|error| {
            encode::error_reply(format_args!("ERR cannot read the fleet's records: {error}"))
        }),
        (b"hotkeys", 2 | 3) => list(tables::hot_keys, caller, request),
        (b"shapes", 2 | 3) => list(tables::shapes, caller, request),
        (b"reload", 2) => sidecar
            .reload()
            .map_or_else(|error| encode::error_reply(format_args!("ERR {error}")), |()| reply::OK.into()),
        _ => usage(request),
    }
}

async fn list_fleet(sidecar: &Sidecar, resp3: bool) -> Result<Vec<u8>, Box<dyn Error>> {
    let view = fleet::view(sidecar).await?;
    let encode = move || tables::reply(&view.0.iter().map(tables::member).collect::<Vec<_>>(), resp3);
    Ok(spawn_blocking(encode).await?)
}

fn list(table: fn(&Cache, usize) -> Vec<tables::Row>, caller: &Caller, request: &Request) -> Vec<u8> {
    match if request.arity() == 2 { Some(20) } else { resp::integer(request.arg(2)) } {
        Some(count @ 1..=1000) => {
            tables::reply(&table(&caller.cache, count as usize), caller.session.identity().resp3)
        }
        _ => encode::error_reply("ERR the count must be from 1 to 1000"),
    }
}

fn help() -> Vec<u8> {
    let entries = HELP.iter().flat_map(|(usage, meaning)| [usage.to_string(), format!("    {meaning}")]);
    let lines =
        ["SNOWSHED <subcommand> [<argument> ...]. Subcommands are:".into()].into_iter().chain(entries);
    encode::array_reply(&lines.map(|line| format!("+{line}\r\n")).collect::<Vec<_>>())
}

fn usage(request: &Request) -> Vec<u8> {
    match HELP.iter().find(|(usage, _)| usage.split(' ').next().is_some_and(|name| request.arg_is(1, name))) {
        Some((usage, _)) => encode::error_reply(format_args!("ERR usage: SNOWSHED {usage}")),
        None => encode::error_reply("ERR unknown subcommand. Try SNOWSHED HELP."),
    }
}
