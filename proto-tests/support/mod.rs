//! Real servers on loopback and a blocking client, for tests that see snowshed only from outside.

mod acceptor;
mod client;
mod cluster;
mod dice;
mod gateway;
mod origin;
mod port;
mod process;
mod redis;
mod relay;
mod reply;
mod sentinel;
mod sidecar;
mod site;
mod stampede;
mod tls;
mod waiting;
mod words;

pub use self::{
    client::{Client, Command},
    cluster::Cluster,
    dice::{dice, from_env},
    gateway::{Conversation, Gateway, Profile},
    origin::Origin,
    port::Port,
    process::{Process, Signal},
    redis::Redis,
    relay::Relay,
    reply::Reply,
    sentinel::Sentinel,
    sidecar::{Launch, Sidecar, rule, settings, snowshed},
    site::{Request, Site},
    stampede::{await_held, outlast_crowd, stampede},
    tls::Authority,
    waiting::{TIMEOUT, eventually, together, until},
    words::{Word, words},
};
