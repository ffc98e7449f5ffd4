//! What every subcommand runs on: its settings, the log and the runtime.

use std::{
    error::Error,
    io::{self, IsTerminal},
};

use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::{
    admin::web::LINK_LOG_TARGET,
    config::{self, Flags, LogFormat, Settings},
};

pub type Outcome = Result<(), Box<dyn Error>>;

/// Loads the settings, starts the log, and runs `work` on the one thread that everything runs on.
pub fn with_settings(flags: &Flags, work: impl AsyncFnOnce(Settings) -> Outcome) -> Outcome {
    let settings = config::load(flags)?;
    start_logging(settings.log_format);
    // A turn should serve every ready client, so that their commands leave in one write.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .event_interval(1024)
        .build_local(Default::default())?;
    let outcome = runtime.block_on(work(settings));
    runtime.shutdown_background();
    outcome
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let link = format!("{LINK_LOG_TARGET}=info").parse();
    let filter = link.into_iter().fold(filter, EnvFilter::add_directive);
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => logger.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}
