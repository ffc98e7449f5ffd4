//! Moves whole filters to and from Redis, in steps too short to hold up other clients.

use std::io;

use redis::{Cmd, FromRedisValue, RedisResult, cmd};

use crate::{
    protect::bloom::{self, Inactive, MANIFEST, Manifest, Names, Snapshot, Survey, TRUSTED},
    upstream::ControlClient,
};

const CHUNK: usize = 128 << 10;
const FIELDS_AT_ONCE: usize = 1000;
/// If a load dies, Redis drops its upload after this time.
const DRAFT_SECONDS: u64 = 600;
const LOAD: &str = include_str!("load.lua");

type Field = Option<Vec<u8>>;

async fn query<T: FromRedisValue>(control: &ControlClient, names: &Names, command: &Cmd) -> RedisResult<T> {
    control.query(0, &names.ledger, command).await
}

async fn server(control: &ControlClient, names: &Names) -> RedisResult<Option<String>> {
    let info: String = query(control, names, &cmd("INFO")).await?;
    Ok(bloom::primary_in(info.as_bytes()))
}

/// The reason is [`Inactive::Checking`] if another load has replaced the snapshot meanwhile.
pub(super) async fn download(
    control: &ControlClient,
    names: &Names,
    manifest: &Manifest,
) -> RedisResult<Result<Snapshot, Inactive>> {
    let (mut bytes, mut checksum) = (Vec::with_capacity(manifest.bytes), crc32fast::Hasher::new());
    for first in (0..manifest.bytes).step_by(CHUNK) {
        let last = (first + CHUNK).min(manifest.bytes) - 1;
        let chunk: Vec<u8> =
            query(control, names, cmd("GETRANGE").arg(&names.snapshot).arg(first).arg(last)).await?;
        checksum.update(&chunk);
        bytes.extend(chunk);
    }
    if checksum.finalize() == manifest.checksum {
        return Ok(Snapshot::from_bytes(bytes).ok_or(Inactive::Corrupt));
    }
    let stored: Field = query(control, names, cmd("HGET").arg(&names.ledger).arg(MANIFEST)).await?;
    let is_current = stored.is_some_and(|stored| Manifest::parse(&stored).as_ref() == Ok(manifest));
    Ok(Err(if is_current { Inactive::Corrupt } else { Inactive::Checking }))
}

pub struct Report {
    pub manifest: Option<Manifest>,
    pub snapshot: Result<Snapshot, Inactive>,
    /// How many ids are in the ledger.
    pub added: usize,
}

pub async fn inspect(control: &ControlClient, names: &Names) -> RedisResult<Report> {
    let report = async {
        let fields = [MANIFEST, TRUSTED, bloom::LOADING];
        let [manifest, trusted, loading]: [Field; 3] =
            query(control, names, cmd("HMGET").arg(&names.ledger).arg(&fields)).await?;
        let server = server(control, names).await?;
        let survey = Survey {
            manifest: manifest.as_deref(),
            trusted: trusted.as_deref(),
            snapshot_bytes: query(control, names, cmd("STRLEN").arg(&names.snapshot)).await?,
            server,
        };
        let snapshot = match survey.judge() {
            Ok(manifest) => download(control, names, &manifest).await?,
            Err(reason) => Err(reason),
        };
        let fields: usize = query(control, names, cmd("HLEN").arg(&names.ledger)).await?;
        let added = fields.saturating_sub([&manifest, &trusted, &loading].into_iter().flatten().count());
        RedisResult::Ok(Report {
            manifest: manifest.and_then(|text| Manifest::parse(&text).ok()),
            snapshot,
            added,
        })
    };
    report.await.or_else(|error| match error.code() {
        Some("WRONGTYPE") => Ok(Report { manifest: None, snapshot: Err(Inactive::Corrupt), added: 0 }),
        _ => Err(error),
    })
}

/// A load under way. Ids that are added from its beginning on stay in the ledger, for the next one.
pub struct Load<'a> {
    control: &'a ControlClient,
    names: &'a Names,
    generation: String,
    server: String,
    /// The ledger's ids, as fields.
    carried: Vec<Vec<u8>>,
}

impl<'a> Load<'a> {
    pub async fn begin(control: &'a ControlClient, names: &'a Names) -> RedisResult<Self> {
        let server = server(control, names).await?;
        let server = server.ok_or_else(|| io::Error::other("INFO does not show a primary with a run_id"))?;
        let generation = format!("{:016x}", rand::random::<u64>());
        let mut load = Self { control, names, generation, server, carried: Vec::new() };
        load.step("begin", &[]).await?;
        let mut cursor = 0;
        loop {
            let mut scan = cmd("HSCAN");
            scan.arg(&names.ledger).arg(cursor).arg("COUNT").arg(FIELDS_AT_ONCE);
            let page: Vec<Vec<u8>>;
            (cursor, page) = query::<(u64, _)>(control, names, &scan).await?;
            load.carried.extend(page.into_iter().step_by(2).filter(|field| bloom::id_in(field).is_some()));
            if cursor == 0 {
                return Ok(load);
            }
        }
    }

    /// The ids added since the previous load, which the new snapshot must have.
    pub fn carried(&self) -> impl Iterator<Item = &[u8]> {
        self.carried.iter().filter_map(|field| bloom::id_in(field))
    }

    /// Puts the snapshot in force. After an error, the old filter stays as it was.
    pub async fn publish(&self, snapshot: &Snapshot, ids: usize, unix_seconds: u64) -> RedisResult<()> {
        let manifest =
            Manifest::new(snapshot, ids, self.generation.clone(), self.server.clone(), unix_seconds);
        let manifest = serde_json::to_vec(&manifest).map_err(io::Error::other)?;
        let mut upload = cmd("SET");
        upload.arg(self.names.draft(&self.generation)).arg(snapshot.bytes()).arg("EX").arg(DRAFT_SECONDS);
        query::<()>(self.control, self.names, &upload).await?;
        if !self.step("swap", &[manifest]).await? {
            let why = "another load began, or Redis lost an id or a key, while this one ran; run it again";
            return Err(io::Error::other(why).into());
        }
        for fields in self.carried.chunks(FIELDS_AT_ONCE) {
            // What stays in the ledger does no harm, and the next load takes it.
            if self.step("forget", fields).await != Ok(true) {
                break;
            }
        }
        Ok(())
    }

    async fn step(&self, step: &str, arguments: &[Vec<u8>]) -> RedisResult<bool> {
        let (names, mut script) = (self.names, cmd("EVAL"));
        script.arg(LOAD).arg(3).arg(&names.ledger).arg(&names.snapshot).arg(names.draft(&self.generation));
        query(self.control, names, script.arg(step).arg(&self.generation).arg(arguments)).await
    }
}
