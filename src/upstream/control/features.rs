//! What a server can do, whoever the user is. Hosted services and older versions each lack something.
//!
//! A new feature is a row of [`Feature::describe`] and a question in [`Features::ask`].

use std::collections::{BTreeSet, HashMap};

use bb8::ManageConnection;
use redis::{FromRedisValue, InfoDict, RedisResult, Value};
use redis_protocol::types::REDIS_CLUSTER_SLOTS;

use super::direct::DirectClient;
use crate::{config::Address, protect::own_keys};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Reset,
    SlowLog,
    Scripts,
    SetNxGet,
    AclCheck,
    /// Transactions across slots. A server that lacks them is sharded, though it may have one plain address.
    CrossSlot,
    Tracking,
    RunId,
}

pub struct Description {
    /// The name under which `INFO` lists the feature.
    pub name: &'static str,
    pub what: &'static str,
    /// What is switched off without it, if snowshed has no other way: a name for `INFO`, and a sentence.
    pub loss: Option<(&'static str, &'static str)>,
}

impl Feature {
    pub fn describe(self) -> Description {
        let (name, what, loss) = match self {
            Self::Reset => ("reset", "RESET", None),
            Self::SlowLog => ("slowlog", "SLOWLOG", None),
            Self::Scripts => {
                ("scripts", "EVAL", Some(("envelopes", "no value is served while it is refreshed")))
            }
            Self::SetNxGet => ("set_nx_get", "SET NX GET", None),
            Self::AclCheck => ("acl_check_cmd", "redis.acl_check_cmd", None),
            Self::CrossSlot => ("cross_slot", "transactions across slots", None),
            Self::Tracking => {
                ("tracking", "CLIENT TRACKING BCAST", Some(("local", "`local` keeps no copies")))
            }
            Self::RunId => (
                "run_id",
                "a run_id in INFO",
                Some(("bloom", "Bloom filters refuse nothing, and a restart starts no warm-up")),
            ),
        };
        Description { name, what, loss }
    }
}

/// What one server has said about itself. A feature that could not be asked about is taken to be there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub version: Option<String>,
    pub lacking: BTreeSet<Feature>,
    /// Whether the server holds only some of the keys, and redirects the rest.
    pub has_other_nodes: bool,
}

impl Features {
    /// A sentence for each thing that is switched off.
    pub fn losses(&self) -> impl Iterator<Item = String> {
        self.lacking
            .iter()
            .map(|feature| feature.describe())
            .filter_map(|Description { what, loss, .. }| Some(format!("it lacks {what}, so {}", loss?.1)))
    }

    /// A sentence about the missing features that snowshed can do without.
    pub fn workarounds(&self) -> Option<String> {
        let described = self.lacking.iter().map(|feature| feature.describe());
        let names: Vec<_> = described.filter(|it| it.loss.is_none()).map(|it| it.what).collect();
        (!names.is_empty()).then(|| format!("snowshed works around what it lacks: {}", names.join(", ")))
    }

    /// Asks a server. The questions write nothing, so they work on a replica and during a pause.
    pub(super) async fn ask(client: &DirectClient, node: &Address) -> RedisResult<Self> {
        let [one, other] = ["a", "b"].map(own_keys::fleet_name);
        let questions: [&[&str]; 11] = [
            &["HELLO", "2"],
            &["INFO", "server"],
            &["CLUSTER", "INFO"],
            &["SLOWLOG", "LEN"],
            // Even a script that does nothing would wait for a pause to end.
            &["COMMAND", "INFO", "EVAL"],
            &["MULTI"],
            &["EXISTS", &one],
            &["EXISTS", &other],
            &["EXEC"],
            &["CLIENT", "TRACKING", "ON", "BCAST", "PREFIX", &one],
            &["RESET"],
        ];
        let mut pipeline = redis::pipe();
        for question in questions {
            pipeline.cmd(question[0]).arg(&question[1..]);
        }
        let mut connection = client.manager(node, 0).connect().await?.redis;
        let answers: [RedisResult<Value>; 11] = pipeline.ignore_errors().query_async(&mut connection).await?;
        let is_too_early =
            |answer: &&RedisResult<Value>| matches!(code(answer), Some("NOAUTH" | "BUSY" | "LOADING"));
        if let Some(Err(error)) = answers.iter().find(is_too_early) {
            return Err(error.clone());
        }
        Ok(interpret(answers))
    }
}

fn code(answer: &RedisResult<Value>) -> Option<&str> {
    answer.as_ref().err()?.code()
}

fn parsed<T: FromRedisValue>(answer: RedisResult<Value>) -> Option<T> {
    T::from_redis_value(answer.ok()?).ok()
}

fn interpret(answers: [RedisResult<Value>; 11]) -> Features {
    let [hello, info, cluster, slow_log, eval, _, _, second_key, exec, tracking, reset] = answers;
    // `NOPERM` is about the user, and shows that the command exists.
    let is_missing = |answer: &RedisResult<Value>| code(answer) == Some("ERR");
    let (hello, info, cluster): (Option<HashMap<String, Value>>, Option<InfoDict>, Option<InfoDict>) =
        (parsed(hello), parsed(info), parsed(cluster));
    let greeting = |name: &str| String::from_redis_value_ref(hello.as_ref()?.get(name)?).ok();
    let version = info.as_ref().and_then(|info| info.get("redis_version")).or_else(|| greeting("version"));
    let is_before_7 = version
        .as_ref()
        .and_then(|it: &String| it.split('.').next()?.parse::<u32>().ok())
        .is_some_and(|major| major < 7);
    let is_cluster = greeting("mode").as_deref() == Some("cluster");
    let has_every_slot = |it: InfoDict| {
        ["cluster_size", "cluster_slots_assigned"].map(|name| it.get(name))
            == [Some(1), Some(REDIS_CLUSTER_SLOTS)]
    };
    let findings = [
        (Feature::Reset, is_missing(&reset)),
        (Feature::SlowLog, is_missing(&slow_log)),
        (Feature::Scripts, eval.is_ok_and(|it| it == Value::Array(vec![Value::Nil]))),
        (Feature::SetNxGet, is_before_7),
        (Feature::AclCheck, is_before_7 || greeting("dragonfly_version").is_some()),
        (Feature::CrossSlot, is_cluster || [second_key, exec].iter().any(|it| code(it) == Some("CROSSSLOT"))),
        (Feature::Tracking, is_missing(&tracking)),
        (Feature::RunId, info.is_some_and(|info| !info.contains_key(&"run_id"))),
    ];
    Features {
        version,
        lacking: findings.into_iter().filter(|(_, is_lacking)| *is_lacking).map(|(it, _)| it).collect(),
        has_other_nodes: is_cluster && !cluster.is_some_and(has_every_slot),
    }
}
