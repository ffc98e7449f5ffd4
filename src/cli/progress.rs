//! The progress bar of the subcommands, which shows only on a terminal.

use indicatif::{ProgressBar, ProgressStyle};

/// `figures` is an indicatif template.
pub fn bar(figures: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {figures}, {{eta}} left"));
    ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
