//! A file with one URL or path per line.

use std::io::{self, Read};

use super::target_of;

const MAX_BYTES: u64 = 16 << 20;

pub fn read(file: impl Read) -> io::Result<Vec<String>> {
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than 16 MiB"));
    }
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| io::Error::other("not UTF-8 text; save the file as UTF-8"))?;
    let mut targets = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let line = line.trim_matches(|letter: char| letter.is_whitespace() || "\u{feff}\"".contains(letter));
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // A heading or a note, unlike `post/1`, is not worth a request.
        let is_prose = !line.contains('/');
        match target_of(line).filter(|_| !is_prose) {
            Some(target) => targets.push(target),
            None => tracing::warn!("skipping line {number} of `urls`: expected a /path or an http(s):// URL"),
        }
    }
    if targets.is_empty() { Err(io::Error::other("it lists no page")) } else { Ok(targets) }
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
