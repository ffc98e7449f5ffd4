//! `snowshed bloom`: builds the filters of ids, and reports on them.

mod trial;

use std::{
    error::Error,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use clap::{Subcommand, builder::NonEmptyStringValueParser};
use indicatif::{HumanCount, ProgressBar, ProgressFinish};

use super::{
    progress,
    runtime::{Outcome, with_settings},
};
use crate::{
    admin::unix_seconds,
    cache::guard::store::{self, Load, Report},
    config::{Flags, Settings},
    protect::{
        bloom::{Names, Snapshot},
        id_list::IdList,
    },
    upstream::ControlClient,
};

const LARGEST_LIST: ByteSize = ByteSize::gib(2);
const MAX_IDS: usize = 100_000_000;

#[derive(Subcommand)]
pub enum Command {
    /// Build a filter from one id per line, and swap it in for every sidecar
    Load {
        /// The filter's name, as in a rule's `bloom`
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// The ids, or - for standard input
        file: PathBuf,
        /// Load the list even if it lacks most of the ids that are cached in Redis
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        flags: Flags,
    },
    /// Show each filter's state, age, size and false-positive rate
    Info {
        /// The filter to show [default: every filter that a rule names]
        name: Option<String>,
        #[command(flatten)]
        flags: Flags,
    },
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Load { name, file, force, flags } => with_settings(&flags, async |settings| {
            let list = checked_list(&settings, &name, &file)?;
            let control = ControlClient::new(&settings.upstream)?;
            if !force {
                trial::run(&control, &settings.rules, &name, &list).await?;
            }
            load(&control, &name, &list).await
        }),
        Command::Info { name, flags } => {
            with_settings(&flags, async |settings| info(&settings, name.as_deref()).await)
        }
    }
}

fn checked_list(settings: &Settings, name: &str, file: &Path) -> Result<IdList, String> {
    let configured = settings.rules.filter_names();
    if !configured.is_empty() && !configured.contains(&name) {
        return Err(format!("no rule has bloom = {name:?}; the rules name {configured:?}"));
    }
    read_list(file).map_err(|why| format!("{}: {why}", file.display()))
}

async fn load(control: &ControlClient, name: &str, list: &IdList) -> Outcome {
    let names = Names::of(name);
    let not_loaded = |error| format!("filter {name:?} was not loaded: {error}");
    let load = Load::begin(control, &names).await.map_err(not_loaded)?;

    let (snapshot, kept) = build(list, load.carried().collect())?;
    load.publish(&snapshot, list.count + kept, unix_seconds()).await.map_err(not_loaded)?;
    Ok(writeln!(
        io::stdout(),
        "loaded {} ids into {name:?}, and kept {kept} others added since the previous load: {}, {} false positives",
        list.count,
        ByteSize(snapshot.bytes().len() as u64),
        rate(&snapshot),
    )?)
}

/// Builds the filter from the list and from the ids added since the last load. Also returns how many of those
/// are not in the list. Most are, and so need no room of their own.
fn build(list: &IdList, mut added: foldhash::HashSet<&[u8]>) -> Result<(Snapshot, usize), &'static str> {
    let mut entries = 0;
    list.for_each(|id| {
        added.remove(id.as_bytes());
        entries += 1;
    });
    let mut snapshot = Snapshot::with_room_for(entries + added.len(), &rand::random())?;
    let (bar, mut done) = (progress_bar(Some(entries as u64), "{human_pos} ids"), 0);
    list.for_each(|id| {
        snapshot.add(id.as_bytes());
        done += 1;
        if done % 4096 == 0 {
            bar.set_position(done);
        }
    });
    added.iter().for_each(|id| snapshot.add(id));
    Ok((snapshot, added.len()))
}

fn read_list(file: &Path) -> Result<IdList, Box<dyn Error>> {
    let (source, size): (Box<dyn Read>, _) = if file == "-" {
        (Box::new(io::stdin()), None)
    } else {
        let file = File::open(file)?;
        let size = file.metadata()?.len();
        (Box::new(file), Some(size))
    };
    let (bar, mut bytes) = (progress_bar(size, "{bytes} read"), Vec::new());
    let is_too_large = |size| size > LARGEST_LIST.as_u64();
    if size.is_some_and(is_too_large)
        || is_too_large(bar.wrap_read(source.take(LARGEST_LIST.as_u64() + 1)).read_to_end(&mut bytes)? as u64)
    {
        return Err(format!("a list may take at most {LARGEST_LIST}").into());
    }
    let list = IdList::parse(bytes)?;
    if list.count > MAX_IDS {
        return Err(format!("a filter holds at most {} ids", HumanCount(MAX_IDS as u64)).into());
    }
    Ok(list)
}

fn progress_bar(length: Option<u64>, figures: &str) -> ProgressBar {
    let bar = progress::bar(figures).with_finish(ProgressFinish::AndClear);
    if let Some(length) = length {
        bar.set_length(length);
    }
    bar
}

async fn info(settings: &Settings, name: Option<&str>) -> Outcome {
    let names = name.map_or_else(|| settings.rules.filter_names(), |name| vec![name]);
    if names.is_empty() {
        return Err("no rule sets `bloom`; give a filter's name, or --config FILE".into());
    }
    let control = ControlClient::new(&settings.upstream)?;
    for name in names {
        let report = store::inspect(&control, &Names::of(name)).await;
        describe(
            name,
            &report.map_err(|error| format!("cannot read filter {name:?}: {error}"))?,
            &mut io::stdout(),
        )?;
    }
    Ok(())
}

fn describe(
    name: &str,
    Report { manifest, snapshot, added }: &Report,
    out: &mut impl Write,
) -> io::Result<()> {
    match snapshot {
        Ok(_) => writeln!(out, "filter {name:?} is active")?,
        Err(reason) => writeln!(out, "filter {name:?} {}; it refuses nothing", reason.explanation())?,
    }
    if let Some(manifest) = manifest {
        let age = Duration::from_secs(unix_seconds().saturating_sub(manifest.loaded_at));
        writeln!(out, "  age                  {}", humantime::format_duration(age))?;
        writeln!(out, "  size                 {}", ByteSize(manifest.bytes as u64))?;
        writeln!(out, "  ids                  {} loaded, {added} added since", manifest.ids)?;
    }
    writeln!(out, "  false-positive rate  {}", snapshot.as_ref().map_or("100%".into(), rate))
}

fn rate(snapshot: &Snapshot) -> String {
    format!("{:.2}%", snapshot.false_positive_rate() * 100.0)
}
