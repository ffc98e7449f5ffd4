//! The most requested pages in a web server's log, in common or combined format.

use std::{
    cmp::Reverse,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    time::{Duration, SystemTime},
};

use super::target::target_of;
use crate::protect::words::sensitive_word;

const RECENT: Duration = Duration::from_secs(3600);
/// Only this much of the end of the log is read.
const MAX_BYTES: u64 = 256 << 20;
const LONGEST_LINE: u64 = 16 << 10;
/// When the counts take this much memory, the less requested half of the paths is forgotten.
const MAX_MEMORY: usize = 32 << 20;
const ENTRY_OVERHEAD: usize = 64;
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
/// The web server sends these by itself, so requesting them fills no cache.
const STATIC_FILES: &str = "css js mjs map wasm webmanifest txt ico png apng jpg jpeg gif svg webp avif bmp tif \
    tiff heic woff woff2 ttf otf eot mp3 m4a ogg wav mp4 m4v mov webm m3u8 vtt pdf zip gz tgz";

struct Entry<'a> {
    time: SystemTime,
    request: &'a str,
    status: u16,
}

/// Returns the `top` paths of the last hour's successful `GET`s, with the most requested first.
pub fn read(mut log: impl Read + Seek, top: usize, now: SystemTime) -> io::Result<Vec<String>> {
    let size = log.seek(SeekFrom::End(0))?;
    log.seek(SeekFrom::Start(size.saturating_sub(MAX_BYTES)))?;
    let (mut log, mut line) = (BufReader::new(log.take(MAX_BYTES)), Vec::new());
    let (mut counts, mut has_text, mut has_entries) = (Counts::default(), false, false);
    while log.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        has_text |= !line.trim_ascii().is_empty();
        for entry in String::from_utf8_lossy(&line).split('\r').filter_map(Entry::parse) {
            has_entries = true;
            entry.page(now).into_iter().for_each(|page| counts.add(page));
        }
        line.clear();
    }
    if has_text && !has_entries {
        return Err(io::Error::other("no line is in common or combined log format, as plain UTF-8 text"));
    }
    Ok(counts.ranked().take(top).map(|(page, _)| page).collect())
}

impl<'a> Entry<'a> {
    /// Parses a line such as `host - user [10/Oct/2000:13:55:36 -0700] "GET /a HTTP/1.1" 200 ...`.
    fn parse(line: &'a str) -> Option<Self> {
        let (start, rest) = line.split_once('"')?;
        let time = parse_time(start.trim_end().strip_suffix(']')?.rsplit_once('[')?.1)?;
        let (request, rest) = rest.split_once('"')?;
        Some(Self { time, request, status: rest.split_whitespace().next()?.parse().ok()? })
    }

    fn page(&self, now: SystemTime) -> Option<String> {
        let mut words = self.request.split_whitespace();
        let (method, target) = (words.next()?, words.next()?);
        let is_wanted =
            method.eq_ignore_ascii_case("GET") && self.status / 100 == 2 && self.time + RECENT >= now;
        // A link with a token in it may act when it is followed. A backslash is the log's own escape.
        let is_safe = || {
            !target.contains('\\')
                && target.split_once('?').is_none_or(|(_, query)| sensitive_word(query.as_bytes()).is_none())
        };
        (is_wanted && !is_static(target) && is_safe()).then(|| target_of(target))?
    }
}

fn is_static(target: &str) -> bool {
    let path = target.split_once('?').map_or(target, |(path, _)| path);
    let extension = path.rsplit_once('.').map_or("", |(_, extension)| extension);
    STATIC_FILES.split(' ').any(|known| known.eq_ignore_ascii_case(extension))
}

fn parse_time(text: &str) -> Option<SystemTime> {
    let (local, zone) = text.split_once(' ')?;
    let (date, clock) = local.split_once(':')?;
    let [day, month, year] = date.split('/').collect::<Vec<_>>()[..] else { return None };
    let month = 1 + MONTHS.iter().position(|name| name.eq_ignore_ascii_case(month))?;
    let as_if_utc = humantime::parse_rfc3339(&format!("{year}-{month:02}-{day:0>2}T{clock}Z")).ok()?;
    let zone: i16 = zone.trim().replace(':', "").parse().ok()?;
    let shift = Duration::from_mins(u64::from(zone.unsigned_abs() / 100 * 60 + zone.unsigned_abs() % 100));
    if zone < 0 { as_if_utc.checked_add(shift) } else { as_if_utc.checked_sub(shift) }
}

#[derive(Default)]
struct Counts {
    requests: foldhash::HashMap<String, u64>,
    memory: usize,
}

impl Counts {
    fn add(&mut self, page: String) {
        if self.memory > MAX_MEMORY {
            for (page, requests) in std::mem::take(self).ranked() {
                if self.memory < MAX_MEMORY / 2 {
                    self.raise(page, requests);
                }
            }
        }
        self.raise(page, 1);
    }

    fn raise(&mut self, page: String, by: u64) {
        *self.requests.entry(page).or_insert_with_key(|page| {
            self.memory += page.len() + ENTRY_OVERHEAD;
            0
        }) += by;
    }

    fn ranked(self) -> impl Iterator<Item = (String, u64)> {
        let mut pages: Vec<_> = self.requests.into_iter().collect();
        pages.sort_unstable_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
        pages.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn top(count: usize, log: &str) -> io::Result<Vec<String>> {
        read(io::Cursor::new(log), count, humantime::parse_rfc3339("2026-03-01T00:10:00Z").unwrap())
    }

    #[test]
    fn only_recent_successful_gets_count() {
        let log = r#"::1 - - [01/Mar/2026:00:00:00 +0000] "GET /once HTTP/1.1" 200 5
            a - ann [28/Feb/2026:15:30:00 -0800] "GET /twice?p=1 HTTP/2.0" 200 5 "-" "Browser [en]"
            site:80 a - - [01/Mar/2026:05:35:00 +0530] "GET /twice?p=1 HTTP/1.1" 206 - "-" "-"
            a - - [01/Mar/2026:00:05:00 +0100] "GET /old HTTP/1.1" 200 5
            a - - [01/Mar/2026:00:00:00 +0000] "POST /form HTTP/1.1" 200 5
            a - - [01/Mar/2026:00:00:00 +0000] "GET /moved HTTP/1.1" 301 5
            a - - [01/Mar/2026:00:00:00 +0000] "GET /missing HTTP/1.1" 404 200
            a - - [01/Mar/2026:00:00:00 +0000] "GET /unsubscribe?token=abc HTTP/1.1" 200 5
            a - - [01/Mar/2026:00:00:00 +0000] "\x16\x03" 400 5
            a - - [01/Mar/2026:00:00"#;
        assert_eq!(top(9, log).unwrap(), ["/twice?p=1", "/once"]);
        assert_eq!(top(1, log).unwrap(), ["/twice?p=1"]);
    }

    #[test]
    fn static_files_are_left_out() {
        let line = |path| format!("a - - [01/Mar/2026:00:00:00 +0000] \"GET {path} HTTP/1.1\" 200 5\n");
        let log = ["/a.css?ver=6.1", "/logo.PNG", "/a.html", "/find?q=a.js", "/node.js/"].map(line).concat();
        assert_eq!(top(9, &log).unwrap(), ["/a.html", "/find?q=a.js", "/node.js/"]);
    }

    #[test]
    fn another_format_is_named_but_an_empty_log_is_fine() {
        assert!(top(9, "{\"path\": \"/\"}\n").unwrap_err().to_string().contains("combined log format"));
        assert!(top(9, "\n").unwrap().is_empty());
    }

    #[test]
    fn a_crawler_cannot_push_out_a_popular_page() {
        let (mut counts, padding) = (Counts::default(), "x".repeat(8000));
        (0..2).for_each(|_| counts.add("/popular".into()));
        (0..MAX_MEMORY / 4000).for_each(|page| counts.add(format!("/{page}{padding}")));
        assert!(counts.requests.len() < MAX_MEMORY / 7000);
        assert_eq!(counts.ranked().next(), Some(("/popular".into(), 2)));
    }
}
