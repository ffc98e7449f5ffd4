//! A file with one URL or path per line, or a sitemap.

use std::io::{self, Read};

use super::{sitemap, target::target_of};

/// This is the largest size that the sitemap format allows.
const MAX_BYTES: u64 = 50 << 20;
const SEPARATORS: [char; 3] = [',', ';', '|'];

pub fn read(file: impl Read) -> io::Result<Vec<String>> {
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than 50 MiB"));
    }
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text =
        text.ok_or_else(|| io::Error::other("not UTF-8 text; save the file as UTF-8, uncompressed"))?;
    let targets = match trimmed(text) {
        xml if xml.starts_with('<') => sitemap::pages(xml),
        _ => pages_by_line(text),
    };
    let targets = targets.map_err(io::Error::other)?;
    if targets.is_empty() { Err(io::Error::other("it lists no page")) } else { Ok(targets) }
}

fn pages_by_line(text: &str) -> Result<Vec<String>, String> {
    let (mut targets, mut with_columns) = (Vec::new(), Vec::new());
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        // A spreadsheet adds empty columns.
        let cell = trimmed(trimmed(line).trim_matches(SEPARATORS));
        let quoted = ['"', '\''].into_iter().find_map(|quote| {
            cell.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
        });
        let page = trimmed(quoted.unwrap_or(cell));
        if page.is_empty() || page.starts_with('#') {
            continue;
        }
        // A heading or a note, unlike `post/1`, is not worth a request.
        let is_prose = !page.split_whitespace().next().is_some_and(|word| word.contains('/'));
        if quoted.is_none() && page.contains('/') && has_columns(page) {
            with_columns.push(number);
        }
        match target_of(page).filter(|_| !is_prose) {
            Some(target) => targets.push(target),
            None => tracing::warn!("skipping line {number} of `urls`: expected a /path or an http(s):// URL"),
        }
    }
    match with_columns.first() {
        Some(number) if with_columns.len() > targets.len() / 2 => Err(format!(
            "line {number} has more than a path or URL, as most do; list one per line, in quotes if it has a \
             comma or a space"
        )),
        _ => Ok(targets),
    }
}

/// Whether the line looks like a row of a table. A query may have commas of its own, so those do not count.
fn has_columns(line: &str) -> bool {
    let path = line.split_once('?').map_or(line, |(path, _)| path);
    path.contains(SEPARATORS) || line.contains(|letter: char| letter.is_whitespace() || letter == '"')
}

fn trimmed(text: &str) -> &str {
    text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_however_it_was_saved() {
        let file =
            "\u{feff}URL\r\n/\r\n\r\n# a note\n  \"/post/1\"\t\rhttps://example.com/post/2?a=b\npost/3";
        assert_eq!(read(file.as_bytes()).unwrap(), ["/", "/post/1", "/post/2?a=b", "/post/3"]);
    }

    #[test]
    fn columns_are_not_taken_for_part_of_a_path() {
        for rows in ["/a,7\n/b,5", "/a\t7", "  7 /a\n  5 /b", "\"/a\",\"7\"", "{\"url\":\"/a\"}"] {
            let error = read(format!("Pages\n{rows}").as_bytes()).unwrap_err().to_string();
            assert!(error.contains("line 2 has more than a path"), "{rows}: {error}");
        }
        assert_eq!(read(&b"/a;;\n\"/b,c\"\n/d?e=1,2\n"[..]).unwrap(), ["/a", "/b,c", "/d?e=1,2"]);
    }

    #[test]
    fn an_empty_list_is_a_mistake() {
        assert!(read(&b"# to do\n"[..]).unwrap_err().to_string().contains("no page"));
    }

    #[test]
    fn another_encoding_is_named() {
        for file in [&b"/\0a\0\n\0"[..], b"/caf\xe9\n"] {
            assert!(read(file).unwrap_err().to_string().contains("UTF-8"));
        }
    }
}
