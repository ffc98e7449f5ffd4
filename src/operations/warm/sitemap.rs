//! The pages of a sitemap.xml.

use quick_xml::de::from_str;
use serde::Deserialize;

use super::target::target_of;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Document {
    UrlSet {
        #[serde(default)]
        url: Vec<Entry>,
    },
    SitemapIndex {},
}

#[derive(Deserialize)]
struct Entry {
    loc: String,
}

pub fn pages(xml: &str) -> Result<Vec<String>, String> {
    let page = |Entry { loc }| {
        target_of(loc.trim()).ok_or_else(|| format!("the sitemap's {loc:?} is not an http(s):// URL"))
    };
    match from_str(xml).map_err(|error| format!("it starts as XML, but is not a sitemap: {error}"))? {
        Document::UrlSet { url } => url.into_iter().map(page).collect(),
        Document::SitemapIndex {} => {
            Err("it is an index of sitemaps; name one of those that it lists".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_addresses_of_pages_are_taken() {
        let xml = r#"<?xml version="1.0"?><?xml-stylesheet href="/a.xsl"?><!-- /comment -->
            <urlset xmlns="http://www.sitemaps.org/schemas/sitemap/0.9" xmlns:image="urn:image">
              <url><loc>
                https://example.com/a?b=1&amp;c=2
              </loc><lastmod>2026-01-01</lastmod></url>
              <url>
                <image:image><image:loc>https://example.com/b.png</image:loc></image:image>
                <loc><![CDATA[https://example.com/b/]]></loc>
              </url>
            </urlset>"#;
        assert_eq!(pages(xml).unwrap(), ["/a?b=1&c=2", "/b/"]);
    }

    #[test]
    fn other_xml_is_refused() {
        for (xml, cause) in [
            (
                "<sitemapindex><sitemap><loc>http://a/1.xml</loc></sitemap></sitemapindex>",
                "index of sitemaps",
            ),
            ("<rss><channel><link>http://a/</link></channel></rss>", "not a sitemap"),
            ("<urlset><url><loc>http://a/</loc></url><url><lo", "not a sitemap"),
            (&format!("<urlset>{}", "<a>".repeat(100_000)), "not a sitemap"),
        ] {
            assert!(pages(xml).unwrap_err().contains(cause), "{cause}");
        }
    }
}
