//! Turns a line of a list, a sitemap's entry or a logged request into what a `GET` asks for.

use url::{Position, Url};

/// Returns the encoded path and query of a web address or a path. Any host in it is dropped.
pub fn target_of(text: &str) -> Option<String> {
    let is_whole = text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let url = match is_whole {
        true => Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?,
        false => Url::parse(&format!("http://base/{}", text.strip_prefix('/').unwrap_or(text))).ok()?,
    };
    Some(url[Position::BeforePath..Position::AfterQuery].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_always_a_path() {
        for (text, target) in [
            ("HTTPS://user@other.example:8443/a?b=c#d", Some("/a?b=c")),
            ("//other.example/a", Some("//other.example/a")),
            ("@other.example/a", Some("/@other.example/a")),
            ("/go?to=http://other.example/", Some("/go?to=http://other.example/")),
            ("/../caf\u{e9} noir", Some("/caf%C3%A9%20noir")),
            ("ftp://other.example/a", None),
        ] {
            assert_eq!(target_of(text).as_deref(), target);
        }
    }
}
