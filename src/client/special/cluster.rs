//! Makes a Cluster look like one server, for the commands that name no key.

use std::{rc::Rc, time::Instant};

use futures_util::future::join_all;
use rand::seq::IndexedRandom;

use crate::{
    cache::TxState,
    client::connection::{Client, Outcome},
    command::{Class, Command},
    config::Address,
    resp::{Request, encode, reply},
    upstream::{Batch, Failure, Lane, Node},
};

const NODE_ID: &str = "736e6f7773686564000000000000000000000000";
/// Each node has only a moment to name the primaries, and a slow one may need longer.
const DISCOVERY_RETRIES: usize = 5;

const ON_EVERY_NODE: &[(&str, &[&str])] = &[
    ("script", &["load", "flush", "exists"]),
    ("function", &["load", "delete", "flush", "restore"]),
    ("config", &["set", "resetstat", "rewrite"]),
    ("acl", &["setuser", "deluser", "load", "save"]),
    ("cluster", &["countkeysinslot"]),
];

pub fn fans_out(command: &Command) -> bool {
    let is_listed = |(name, subcommands): &(&str, &[&str])| {
        command.is(name) && subcommands.iter().any(|word| command.request.arg_is(1, word))
    };
    match command.class {
        Class::Flush | Class::Keys | Class::RandomKey => true,
        // `CLUSTERSCAN` walks the nodes by itself, with redirects.
        Class::Scan => command.is("scan"),
        Class::Plain => command.is("dbsize") || ON_EVERY_NODE.iter().any(is_listed),
        _ => false,
    }
}

/// Whether the command would only matter to a client that chose nodes for itself.
pub fn is_about_routing(command: &Command) -> bool {
    command.request.arity() == 1 && ["asking", "readonly", "readwrite"].iter().any(|name| command.is(name))
}

/// The Cluster's primaries, in an order that every sidecar agrees on.
async fn primaries(client: &Client) -> Result<Vec<Rc<Node>>, Failure> {
    let (upstream, mut retries) = (client.upstream(), 0..DISCOVERY_RETRIES);
    while let Err(failure) = upstream.discovery.discover().await {
        if upstream.is_any_down() || retries.next().is_none() {
            return Err(failure);
        }
    }
    let mut primaries = upstream.routes().primaries.clone();
    primaries.sort_by_cached_key(|node| node.address.to_string());
    Ok(primaries)
}

async fn call(client: &Client, node: &Rc<Node>, request: &Request, writes: bool) -> Outcome {
    let link = client.session().link(node, if writes { Lane::Main } else { Lane::Reads });
    if writes {
        client.session().note_write(&link);
    }
    link.call(&Batch::from(request)).await
}

pub async fn fan_out(client: &Client, command: &Command) -> Outcome {
    let (nodes, sent) = (primaries(client).await?, Instant::now());
    if command.class == Class::Scan {
        return scan(client, &command.request, &nodes).await;
    }
    let replies =
        join_all(nodes.iter().map(|node| call(client, node, &command.request, command.writes))).await;
    let merged = replies.into_iter().collect::<Result<Vec<_>, _>>().map(|replies| merge(command, &replies));
    let reply = merged.as_deref().unwrap_or(reply::OK);
    let context = client.caller.context(TxState::Alone, Instant::now());
    client.caller.completion().settle(command, reply, &context, sent);
    merged
}

async fn scan(client: &Client, request: &Request, nodes: &[Rc<Node>]) -> Outcome {
    let cursor = str::from_utf8(request.arg(1)).ok().and_then(|cursor| cursor.parse::<u64>().ok());
    let Some(cursor) = cursor.filter(|_| nodes.len() > 1) else { return client.ask(&request.into()).await };
    let Some((position, inner)) = client.shared.cursors.split(cursor) else {
        return Ok(encode::error_reply("ERR snowshed: this cursor is unknown here; start the scan again"));
    };
    let (position, inner) = (position.min(nodes.len() - 1), inner.to_string());
    let arguments: Vec<_> = [inner.as_bytes()].into_iter().chain(request.args_from(2)).collect();
    let page = call(client, &nodes[position], &Request::new(request.arg(0), arguments), false).await?;
    let mut parts = reply::elements(&page).into_iter().flatten();
    let next = parts.next().and_then(|cursor| str::from_utf8(reply::bulk(cursor)?).ok()?.parse::<u64>().ok());
    let Some((next, keys)) = next.zip(parts.next()) else { return Ok(page.clone()) };
    let cursor = client.shared.cursors.join((position + usize::from(next == 0)) % nodes.len(), next);
    Ok(encode::array_reply(&[&encode::bulk_reply(cursor.to_string().as_bytes())[..], keys]))
}

/// Tells a Cluster-aware client that this sidecar owns every slot, so that it cannot be bypassed.
pub fn as_the_only_node(client: &Client, request: &Request, resp3: bool) -> Option<Vec<u8>> {
    let (host, port) = match &*client.reached {
        Address::Tcp { host, port } => (host.clone(), *port),
        Address::Unix(path) => (path.display().to_string(), 0),
    };
    let (text, number) = (|text: &str| encode::bulk_reply(text.as_bytes()), encode::integer_reply);
    let map = |fields: &[(&str, Vec<u8>)]| encode::map_reply(fields, resp3);
    let list = |frames: &[Vec<u8>]| encode::array_reply(frames);
    Some(match request.arg(1).to_ascii_lowercase().as_slice() {
        b"myid" => text(NODE_ID),
        b"replicas" | b"slaves" => list(&[]),
        b"slots" => list(&[list(&[
            number(0),
            number(16383),
            list(&[text(&host), number(port.into()), text(NODE_ID), map(&[])]),
        ])]),
        b"nodes" => encode::text_reply(
            format!("{NODE_ID} {host}:{port}@0 myself,master - 0 0 1 connected 0-16383\n").as_bytes(),
            resp3,
        ),
        b"shards" => {
            let node = map(&[
                ("id", text(NODE_ID)),
                ("port", number(port.into())),
                ("ip", text(&host)),
                ("endpoint", text(&host)),
                ("role", text("master")),
                ("replication-offset", number(0)),
                ("health", text("online")),
            ]);
            list(&[map(&[("slots", list(&[number(0), number(16383)])), ("nodes", list(&[node]))])])
        }
        _ => return None,
    })
}

fn merge(command: &Command, replies: &[Vec<u8>]) -> Vec<u8> {
    let elements = |reply| reply::elements(reply).into_iter().flatten();
    let first = replies.first().cloned().unwrap_or_default();
    match replies.iter().find(|reply| reply::is_error(reply)) {
        Some(error) => error.clone(),
        None if command.class == Class::Keys => {
            encode::array_reply(&replies.iter().flat_map(|keys| elements(keys)).collect::<Vec<_>>())
        }
        None if command.class == Class::RandomKey => {
            let keys: Vec<_> = replies.iter().filter(|key| !reply::is_nil(key)).collect();
            keys.choose(&mut rand::rng()).map_or(first, |key| key.to_vec())
        }
        None if command.is("dbsize") || command.is("cluster") => {
            encode::integer_reply(replies.iter().filter_map(|count| reply::integer(count)).sum())
        }
        None if command.request.arg_is(1, "exists") => {
            let columns: Vec<Vec<_>> = replies.iter().map(|flags| elements(flags).collect()).collect();
            let everywhere = |script| columns.iter().filter_map(|flags| flags.get(script)).min();
            encode::array_reply(&(0..command.request.arity() - 2).filter_map(everywhere).collect::<Vec<_>>())
        }
        None => first,
    }
}
