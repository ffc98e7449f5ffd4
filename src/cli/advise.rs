//! `snowshed advise`: samples the running sidecar and prints rules for it.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use super::{remote::Remote, runtime::Outcome};
use crate::{
    advice::{self, LONGEST_SAMPLE},
    config::{Flags, Settings},
};

#[derive(clap::Args)]
pub struct Options {
    /// How long to sample, up to 1h. Longer than the TTLs in use is best
    #[arg(long = "for", value_name = "DURATION", default_value = "60s", value_parser = length)]
    pub length: Duration,
    #[command(flatten)]
    pub flags: Flags,
}

fn length(text: &str) -> Result<Duration, &'static str> {
    let length = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    length
        .filter(|length| (Duration::from_millis(100)..=LONGEST_SAMPLE).contains(length))
        .ok_or("expected a duration from 100ms to 1h, such as 60s or 5m")
}

pub async fn run(settings: Settings, length: Duration) -> Outcome {
    let mut sidecar = Remote::connect(&settings).await?;
    let (address, how_long) = (&sidecar.address, humantime::format_duration(length));
    writeln!(io::stderr(), "Sampling {address} for {how_long}. Ctrl-C ends it early.")?;
    let sample = sidecar.sample(length, tokio::signal::ctrl_c()).await?;
    Ok(write!(io::stdout(), "{}", advice::report(&sample, Instant::now()))?)
}
