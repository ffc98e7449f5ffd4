//! Parsers for durations, sizes, rates and the other small values.

use std::{fmt::Display, ops::RangeInclusive, str::FromStr, time::Duration};

use bytesize::ByteSize;
use humantime::format_duration;

use super::table::Parser;
use crate::protect::{
    glob::Glob,
    rules::{Jitter, Span, Stale},
};

pub(super) const MILLISECOND: Duration = Duration::from_millis(1);
pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const HOUR: Duration = Duration::from_secs(3600);
const LONGEST_SPAN: Duration = Duration::from_secs(30 * 86_400);
const MAX_PATTERN_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 1024;

fn whole_millis(text: &str) -> Option<Duration> {
    // The text is put in lower case first, because humantime reads "5M" as five months.
    humantime::parse_duration(&text.to_lowercase())
        .ok()
        .filter(|length| length.subsec_nanos() % 1_000_000 == 0)
}

pub(super) fn duration(range: RangeInclusive<Duration>) -> impl Parser<Duration> {
    move |text: &str| {
        whole_millis(text).filter(|length| range.contains(length)).ok_or_else(|| {
            let (least, most) = (format_duration(*range.start()), format_duration(*range.end()));
            format!("expected a duration with its unit, such as \"500ms\" or \"2s\", from {least} to {most}")
        })
    }
}

pub(super) fn integer<T: FromStr + PartialOrd + Display>(range: RangeInclusive<T>) -> impl Parser<T> {
    move |text: &str| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
    }
}

pub(super) fn choice<T: Copy>(options: &[(&str, T)]) -> impl Parser<T> {
    move |text: &str| {
        let chosen = options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
            format!("expected one of: {}", names.join(", "))
        })
    }
}

pub(super) fn boolean(text: &str) -> Result<bool, String> {
    choice(&[("true", true), ("false", false)])(text)
}

fn span(text: &str, most_percent: f64) -> Option<Span> {
    match text.strip_suffix('%') {
        Some(number) => {
            let percent: f64 = number.trim_end().parse().ok()?;
            (percent.is_sign_positive() && percent <= most_percent).then_some(Span::Share(percent / 100.0))
        }
        None => whole_millis(text).filter(|length| *length <= LONGEST_SPAN).map(Span::Fixed),
    }
}

pub(super) fn jitter(text: &str) -> Result<Jitter, String> {
    let early = text.starts_with('-');
    // A whole TTL early would let a value expire as it is written.
    let span = span(text.strip_prefix(['-', '+']).unwrap_or(text), if early { 90.0 } else { 100.0 });
    span.map(|span| Jitter { span, early, chosen: true }).ok_or_else(|| {
        "expected a share of the TTL from \"-90%\" to \"100%\", or a duration such as \"30s\" or \"-30s\", up to 30d"
            .into()
    })
}

pub(super) fn stale(text: &str) -> Result<Stale, String> {
    match span(text, 10_000.0) {
        Some(Span::Share(0.0) | Span::Fixed(Duration::ZERO)) => Ok(Stale::Off),
        Some(span) => Ok(Stale::Window(span)),
        None if text.eq_ignore_ascii_case("auto") => Ok(Stale::Auto),
        None => Err(
            "expected \"auto\", a duration such as \"60s\" up to 30d, or a share of the TTL up to \"10000%\""
                .into(),
        ),
    }
}

/// `None` is "auto".
pub(super) fn auto_or<T>(
    parse: impl Fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |text| match text.eq_ignore_ascii_case("auto") {
        true => Ok(None),
        false => parse(text).map(Some).map_err(|expected| expected + ", or \"auto\""),
    }
}

/// `None` is "off".
pub(super) fn max_fills(text: &str) -> Result<Option<usize>, String> {
    match text.eq_ignore_ascii_case("off") {
        true => Ok(None),
        false => integer(1..=1_000_000)(text).map(Some).map_err(|expected| expected + ", or \"off\""),
    }
}

/// Parses a rate, and returns it per second.
pub(super) fn rate(text: &str) -> Result<f64, String> {
    let per_second = || {
        let (count, unit) = text.split_once('/')?;
        let seconds = choice(&[("s", 1.0), ("sec", 1.0), ("m", 60.0), ("min", 60.0)])(unit).ok()?;
        Some(count.trim_end().parse::<f64>().ok()? / seconds)
    };
    // The burst is one second's worth, so a lower rate would never admit anyone.
    let rate = per_second().filter(|rate| (1.0..=1e9).contains(rate));
    rate.ok_or_else(|| "expected a rate such as \"200/s\" or \"600/m\", from 1/s to 1000000000/s".into())
}

pub(super) fn size(text: &str) -> Result<u64, String> {
    let size = text.parse().ok().filter(|size| (ByteSize::kib(1)..=ByteSize::gib(64)).contains(size));
    size.map(|size| size.as_u64())
        .ok_or_else(|| "expected a size such as \"32MiB\", from 1KiB to 64GiB".into())
}

pub(super) fn pattern(text: &str) -> Result<Glob, String> {
    if text.is_empty() || text.len() > MAX_PATTERN_BYTES {
        return Err(format!("expected a pattern such as \"cache:*\", of 1 to {MAX_PATTERN_BYTES} bytes"));
    }
    Ok(Glob::new(text.as_bytes()))
}

pub(super) fn name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > MAX_NAME_BYTES || text.contains(char::is_control) {
        return Err(format!("expected a name of 1 to {MAX_NAME_BYTES} bytes, with no control characters"));
    }
    Ok(text.to_owned())
}

pub(super) fn hex_bytes(text: &str) -> Result<Vec<u8>, String> {
    let digits: String = text.split_whitespace().collect();
    hex::decode(digits).map_err(|_| "expected pairs of hexadecimal digits, such as \"4e3b\"".into())
}

pub(super) fn http_url(text: &str) -> Result<url::Url, String> {
    let url = url::Url::parse(text).ok().filter(|url| url.scheme() == "http" && text.contains("://"));
    let url = url.ok_or("expected an http:// URL, such as \"http://127.0.0.1:8080\"")?;
    if !url.username().is_empty() || url.password().is_some() || url.fragment().is_some() {
        return Err("expected a URL with no user, password or #fragment".into());
    }
    Ok(url)
}
